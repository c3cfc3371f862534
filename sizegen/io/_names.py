"""Numbering nodes that have names."""

import re
import unicodedata
from collections import defaultdict
from itertools import count

import numpy as np

from sizegen._messages import quoted
from sizegen.io._cells import is_missing

LONGEST_SORTED_NAME = 32  # names that wait to be sorted all take the room of the longest
_ROWS_AT_ONCE = 2**15


def _order_by_hash(rows: np.ndarray) -> np.ndarray:
    """Each row's place rides in the low bits of its hash, since `sort` is far faster than `argsort`."""
    factors: np.ndarray = np.random.default_rng(0).integers(2**64, size=rows.shape[1:], dtype=np.uint64) | 1
    keys, low_bits = np.empty(len(rows), np.uint64), np.uint64(2 ** len(rows).bit_length() - 1)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE].T
        hashes = sum((word ^ word >> 32) * factor for word, factor in zip(part, factors, strict=True))
        places = np.arange(start, start + part.shape[1], dtype=np.uint64)
        keys[start : start + _ROWS_AT_ONCE] = hashes & ~low_bits | places
    keys.sort()
    keys &= low_bits
    return keys.view(np.int64)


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
        words = names.view(np.uint64).reshape(len(names), -1)
        order, is_first = _order_by_hash(words), np.ones(len(names), bool)
        for start in range(0, len(names), _ROWS_AT_ONCE):
            run = words.take(order[start : start + _ROWS_AT_ONCE + 1], axis=0).T
            is_first[start + 1 : start + _ROWS_AT_ONCE + 1] = sum(word[1:] != word[:-1] for word in run)
        firsts = np.flatnonzero(is_first)
        distinct = names[order[firsts]]
        del names, words
        # Strings that are made in order are later sorted several times faster.
        by_name, run_codes, codes = distinct.argsort(), np.empty_like(firsts), np.empty_like(order)
        run_codes[by_name] = self.encode(list(map(bytes.decode, distinct[by_name].tolist())))
        codes[order] = run_codes.repeat(np.diff(firsts, append=len(order)))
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
