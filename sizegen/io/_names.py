"""Numbering nodes that have names.

A dict of a million names misses the cache on each look-up, so names stay as UTF-8 in one array, and are sorted
by a hash instead.
"""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sizegen._messages import quoted
from sizegen.io._cells import is_missing


def pack_names(names: Iterable[str]) -> NDArray[np.uint8]:
    """Each name followed by a line break, so that packed runs can be concatenated."""
    return np.frombuffer("\n".join([*names, ""]).encode(), np.uint8)


def number_names(packed: NDArray[np.uint8]) -> tuple[list[str], NDArray[np.int64]]:
    """The distinct names in no particular order, and the place of each packed name among them."""
    places = np.flatnonzero(packed == ord("\n")) + 1  # where each name ends, until it is numbered
    lengths = np.diff(places, prepend=0).astype(np.int32)
    names: list[str] = []
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        chosen = lengths == length
        distinct, codes = _distinct_rows(sliding_window_view(packed, length)[places[chosen] - length])
        places[chosen] = codes + len(names)
        names += distinct.tobytes().decode().split("\n")[:-1]
    return names, places


def _distinct_rows(rows: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    random = np.random.default_rng(0)
    while True:  # again only if two names share a hash
        factors = random.integers(2**64, size=rows.shape[1], dtype=np.uint64)
        hashes, codes = np.unique(np.einsum("ij,j->i", rows, factors), return_inverse=True)
        examples = np.empty(len(hashes), dtype=np.int64)
        examples[codes] = np.arange(len(codes))
        distinct = rows.take(examples, 0)
        if np.array_equal(distinct.take(codes, 0), rows):
            return distinct, codes


def sort_names(names: list[str], notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct names in order, and the place of each given name among them."""
    # Names that look the same are the same, however the accents and spaces were typed.
    text = unicodedata.normalize("NFC", "\n".join(names)).replace("\xa0", " ")
    names = text.split("\n")
    order = sorted(range(len(names)), key=names.__getitem__)
    ordered = np.array(names, dtype=object)[order]
    is_new = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    ranks = np.empty(len(names), dtype=np.int64)
    ranks[order] = np.cumsum(is_new) - 1

    loose = unicodedata.normalize("NFKC", text + "\n").casefold().replace(".\n", "\n").split("\n")[:-1]
    if len(set(loose)) < is_new.sum():
        first: dict[str, str] = {}
        name, key = next((n, k) for n, k in zip(names, loose, strict=True) if first.setdefault(k, n) != n)
        notes.append(f"Kept similar names, such as {quoted(first[key])} and {quoted(name)}, apart.")
    if missing := next((name for name in names if len(name) <= len("null") and is_missing(name)), None):
        notes.append(f"Read {quoted(missing)} as a node; if it marks a missing value, delete its rows.")
    if escaped := re.search(r"\\x[89a-f][0-9a-f]", text):
        name = names[text.count("\n", 0, escaped.start())]
        notes.append(f"Names such as {quoted(name)} hold escapes; save the file as UTF-8 to spell them.")
    return ordered[is_new], ranks
