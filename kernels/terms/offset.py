"""table[clamp(j - i, -R, R) + R]"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Packing, Place, Tile, Tokens, View, coded, decoded, view
from sizegen.kernels.tables import add_by_index, in_unit, look_up, row_of
from sizegen.kernels.tiles import address, of_keys, of_rows, zero_vector

SUMS_BY_TILE = True
_FARTHEST = 2**30 - 2  # a shift past this reads the same columns, and would not fit 32 bits


class Operands(NamedTuple):
    table: View
    last: int  # coded
    shift: int  # coded: the column of j = i
    end: int = 1


class Gradients(NamedTuple):
    table: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    table = in_unit(operands["table"], packing.unit)
    shift = max(-_FARTHEST, min(table.shape[1] // 2 - numbers["query_start"], _FARTHEST))
    return Operands(view(table), coded(table.shape[1] - 1), coded(shift)), 0


@triton.jit
def _corner(term: Operands, tile: Tile) -> tl.tensor:
    """The table column, not yet clamped, of a tile's first query and first key."""
    return tile.keys.start - tile.rows.start - tile.place.first_row + decoded(term.shift)


@triton.jit
def _columns(corner: tl.tensor, tile: Tile, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return of_keys(corner + tile.keys.steps, TRANSPOSED) - of_rows(tile.rows.steps, TRANSPOSED)


@triton.jit
def _is_clamped(corner: tl.tensor, last: tl.tensor, tile: Tile, V: tl.constexpr) -> tl.tuple:
    """Whether a whole tile reads the table's first column, and whether its last. Nearly all tiles do one."""
    before = corner + tile.keys.index.shape[0] - 1 <= 0
    after = corner - tile.rows.index.shape[0] + 1 >= tl.maximum(last, 1)
    return before & (not V.ordered), after & (not V.ordered)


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
    row, corner, last = row_of(term.table, tile), _corner(term, tile), decoded(term.last)
    before, after = _is_clamped(corner, last, tile, V)
    if before | after:
        logits += tl.where(before, tl.load(row), tl.load(row + last))
    else:
        logits += look_up(row, tl.minimum(tl.maximum(_columns(corner, tile, TRANSPOSED), 0), last))
    return logits, 0


@triton.jit
def zero_sums(SIZE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Of the table's first column, and of its last."""
    return zero_vector(V.outer), zero_vector(V.outer)


@triton.jit
def _sums_of(table: View, place: Place) -> tl.tensor:
    return address(table, place.slot, place.head, place.tile, 0)


@triton.jit
def _add_to_diagonals(
    table: View,
    last: tl.tensor,
    place: Place,
    corner: tl.tensor,
    gradient: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Rotating row r left by r puts each diagonal into one column, in as many pieces as it wraps.

    The next tile adds to the same entries, but only after the barrier in its own sum, so the order is fixed.
    """
    OUTER: tl.constexpr = gradient.shape[0]
    INNER: tl.constexpr = gradient.shape[1]
    across = tl.arange(0, INNER)
    source = across[None, :] + tl.arange(0, OUTER)[:, None]
    rotated = tl.gather(gradient, source % INNER, 1)
    for wraps in tl.static_range((OUTER + INNER - 2) // INNER + 1):
        sums = tl.sum(tl.where(source // INNER == wraps, rotated, 0.0), 0)
        diagonal = across - wraps * INNER
        columns = corner - diagonal if TRANSPOSED else corner + diagonal
        addresses = address(table, place.slot, place.head, place.tile, columns)
        tl.atomic_add(addresses, sums, mask=(columns > 0) & (columns < last), sem="relaxed")


@triton.jit
def differentiate(
    sums: tl.tuple,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    gradient: tl.tensor,
    reused: tl.tensor,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    of_first, of_last = sums
    if into.table is not None:
        corner, last = _corner(term, tile), decoded(term.last)
        before, after = _is_clamped(corner, last, tile, V)
        if before | after:
            total = tl.sum(gradient, 1)
            of_first += tl.where(before, total, 0.0)
            of_last += tl.where(before, 0.0, total)
        else:
            columns = _columns(corner, tile, TRANSPOSED)
            of_first += tl.sum(tl.where(columns <= 0, gradient, 0.0), 1)
            of_last += tl.sum(tl.where(columns >= tl.maximum(last, 1), gradient, 0.0), 1)
            if V.ordered:
                add_by_index(
                    _sums_of(into.table, tile.place), tl.where(columns > 0, columns, last), last, gradient
                )
            else:
                _add_to_diagonals(into.table, last, tile.place, corner, gradient, TRANSPOSED)
    return of_first, of_last


@triton.jit
def store_sums(
    sums: tl.tuple,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    place: Place,
    outer: Tokens,
    TRANSPOSED: tl.constexpr,
) -> None:
    if into.table is not None:
        first = _sums_of(into.table, place)
        tl.atomic_add(first, tl.sum(sums[0]), sem="relaxed")
        tl.atomic_add(first + decoded(term.last), tl.sum(sums[1]), sem="relaxed")
