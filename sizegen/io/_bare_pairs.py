"""The commonest large table, two bare cells a line, parsed without a Python string for each line."""

import string

import numpy as np

from sizegen.io._names import LONGEST_SORTED_NAME

_NAME_CHARACTERS = (string.ascii_letters + string.digits + "_-+.:@=").encode()


def parse_bare_pairs(block: str, separator: str, are_names: bool) -> np.ndarray | None:
    """(2, lines) of int64 or of bytes; None unless each line is a cell, the separator and a cell."""
    data, mark = block.encode() + b"\n", separator.encode()
    skeleton = data.translate(None, _NAME_CHARACTERS if are_names else string.digits.encode())
    if skeleton != (mark + b"\n") * (len(skeleton) // 2):
        return None
    if not are_names:
        ids = np.fromstring(data.replace(mark, b" "), np.int64, sep=" ")
        # An empty cell gives no value, and one that overflows gives the largest.
        return ids.reshape(-1, 2).T if len(ids) == len(skeleton) and ids.max() < 10**18 else None
    characters = np.frombuffer(data.replace(mark, b"\n") + bytes(LONGEST_SORTED_NAME), np.uint8)
    ends = np.flatnonzero(characters == ord("\n"))
    lengths = np.diff(ends, prepend=-1) - 1
    if not lengths.all() or (width := int(lengths.max())) > LONGEST_SORTED_NAME:
        return None
    names = np.ndarray(len(data), f"S{width}", characters, strides=1)[ends - lengths]
    # Each name still runs on into the next.
    names.view(np.uint8)[:] *= np.tri(width + 1, width, -1, np.uint8).take(lengths, axis=0).ravel()
    return names.reshape(-1, 2).T
