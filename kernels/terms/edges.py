"""table[entry] on the few pairs that have an entry.

A row's entries are sorted by key. Each row first narrows them to the tile's range of keys, and each pair then
searches what is left, which is seldom more than two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Packing, Tile, View, view
from sizegen.kernels.tables import look_up, row_of
from sizegen.kernels.tiles import address, of_keys, of_rows

SUMS_BY_PASS = True
_NO_KEY = tl.constexpr(2**31 - 1)


class Operands(NamedTuple):
    table: View
    starts: Any
    key_of: Any  # each entry
    end: int = 1


class Gradients(NamedTuple):
    table: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    # A pair's low half is its key.
    return Operands(
        view(operands["table"].contiguous()), operands["starts"].int(), operands["pairs"].int()
    ), 0


def needs_natural_unit(operands: dict[str, Tensor]) -> bool:
    """As for a float mask, which may also hold NaN for padding."""
    return True


@triton.jit
def _key_at(term: Operands, entry: tl.tensor) -> tl.tensor:
    return look_up(term.key_of, entry).to(tl.int32, bitcast=True)


@triton.jit
def _search(term: Operands, entry: tl.tensor, last: tl.tensor, count: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The last from `entry` to `last` whose key is at most `key`, or else `entry`. No range passes `count`."""
    while count > 1:
        probe = tl.minimum(entry + count // 2, last)
        entry = tl.where(_key_at(term, probe) <= key, probe, entry)
        count -= count // 2
    return entry


@triton.jit
def _entries_in_range(term: Operands, tile: Tile) -> tl.tuple:
    """Each row's first and last entry among the tile's range of keys, and whether it has any."""
    starts = term.starts + tile.place.first_row + tile.rows.index
    first = tl.load(starts, mask=tile.rows.valid, other=0)
    stop = tl.load(starts + 1, mask=tile.rows.valid, other=0)
    lowest = tl.min(tl.where(tile.keys.valid, tile.keys.index, _NO_KEY))
    highest = tl.max(tl.where(tile.keys.valid, tile.keys.index, -1))
    count, last = tl.max(stop - first), tl.maximum(stop - 1, first)
    low, high = _search(term, first, last, count, lowest), _search(term, first, last, count, highest)
    low = tl.minimum(low + (_key_at(term, low) < lowest).to(tl.int32), high)
    key = _key_at(term, high)
    return low, high, (stop > first) & (key >= lowest) & (key <= highest)


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    first, last, has_any = _entries_in_range(term, tile)
    count = tl.max(tl.where(has_any, last - first + 1, 0))
    entries = tl.full(logits.shape, -1, tl.int32)
    if count > 0:
        keys, start = of_keys(tile.keys.index, TRANSPOSED), of_rows(first, TRANSPOSED)
        entry = _search(term, tl.broadcast_to(start, logits.shape), of_rows(last, TRANSPOSED), count, keys)
        real = of_rows(has_any, TRANSPOSED) & of_keys(tile.keys.valid, TRANSPOSED)
        is_edge = real & (_key_at(term, entry) == keys)
        logits += tl.where(is_edge, look_up(row_of(term.table, tile), entry), 0.0)
        entries = tl.where(is_edge, entry, -1)
    return logits, (entries, count)


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    gradient: tl.tensor,
    reused: tl.tuple,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    entries, count = reused
    if into.table is not None:  # noqa: SIM102 (one is decided when compiling, and the other when running)
        if count > 0:
            addresses = address(into.table, tile.place.batch, tile.place.head, 0, entries)
            tl.store(addresses, gradient, mask=entries >= 0)
    return sums
