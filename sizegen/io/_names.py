"""Numbering nodes that have names."""

import re
import unicodedata
from collections import defaultdict
from itertools import count

import numpy as np

from sizegen._messages import quoted
from sizegen.io._cells import is_missing


class Names:
    """Gives each distinct name a code, in no particular order."""

    def __init__(self) -> None:
        self.codes: defaultdict[str, int] = defaultdict(count().__next__)

    def encode(self, names: list[str]) -> np.ndarray:
        return np.fromiter(map(self.codes.__getitem__, names), np.int64, len(names))

    def encode_bytes(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """Replaces the parts that hold ASCII names by their codes.

        A dict of a million names misses the cache on each look-up. So equal names are first brought together,
        by sorting on a hash, and only the first of each run is looked up. A shared hash just splits a run.
        """
        if not (chosen := [part for part in parts if part.dtype.kind == "S"]):
            return parts
        names = np.concatenate(chosen, dtype=f"S{-(-max(part.itemsize for part in chosen) // 8) * 8}")
        words, low_bits = names.view(np.uint64).reshape(len(names), -1), len(names).bit_length()
        order = words @ (np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64) | 1)
        order >>= low_bits
        order <<= low_bits
        order |= np.arange(len(names), dtype=np.uint64)
        order.sort()
        order &= 2**low_bits - 1
        codes = np.empty(len(names), np.int64)
        for places in np.array_split(order.view(np.int64), len(names) // 2**16 + 1):
            run = names.take(places)
            is_first = np.concatenate([[True], run[1:] != run[:-1]])
            codes[places] = self.encode(run[is_first].astype(str).tolist())[is_first.cumsum() - 1]
        pieces = iter(np.split(codes, np.cumsum([len(part) for part in chosen])))
        return [next(pieces) if part.dtype.kind == "S" else part for part in parts]

    def sort(self, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The distinct names in order, and the place of each code among them."""
        # Names that look the same are the same, however the accents and spaces were typed.
        text = unicodedata.normalize("NFC", "\n".join(self.codes)).replace("\xa0", " ")
        names = text.split("\n")
        order = sorted(range(len(names)), key=names.__getitem__)
        ordered, ranks = np.array(names, dtype=object)[order], np.empty(len(names), np.int64)
        is_new = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        ranks[order] = is_new.cumsum() - 1
        loose = unicodedata.normalize("NFKC", text + "\n").casefold().replace(".\n", "\n")[:-1]
        if loose != text and len(set(keys := loose.split("\n"))) < is_new.sum():
            first: dict[str, str] = {}
            name, key = next((n, k) for n, k in zip(names, keys, strict=True) if first.setdefault(k, n) != n)
            notes.append(f"Kept similar names, such as {quoted(first[key])} and {quoted(name)}, apart.")
        if missing := next((name for name in names if len(name) <= len("null") and is_missing(name)), None):
            notes.append(f"Read {quoted(missing)} as a node; if it marks a missing value, delete its rows.")
        if escaped := re.search(r"\\x[89a-f][0-9a-f]", text):
            name = names[text.count("\n", 0, escaped.start())]
            notes.append(f"Names such as {quoted(name)} hold escapes; save the file as UTF-8 to spell them.")
        return ordered[is_new], ranks
