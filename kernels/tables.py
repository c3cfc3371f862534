"""Reading per-head parameters, in the unit of the logits; and the reverse, summing gradients into their columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Place, Tile, View
from sizegen.kernels.tiles import add_vector, address

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def in_unit(table: Tensor, unit: float) -> Tensor:
    """finfo.min must not overflow to -inf, which would hide a row that holds nothing else."""
    return torch.maximum(table * unit, table.clamp(max=_LOWEST.value)).contiguous()


@triton.jit
def load_in_unit(weights: View, place: Place, column: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """One number, as `in_unit` would give it."""
    weight = tl.load(address(weights, 0, place.head, 0, column))
    return tl.maximum(weight * V.unit, tl.minimum(weight, _LOWEST), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_of(table: View, tile: Tile) -> tl.tensor:
    return address(table, 0, tile.place.head, 0, 0)


@triton.jit
def look_up(row: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`row[index]`, for a contiguous float32 row."""
    if _INTERPRETED:
        return tl.load(row + index)
    else:
        # tl.load would move the tile through shared memory into a layout of its own, and back.
        code: tl.constexpr = "{ .reg .u64 a; mad.wide.u32 a, $2, 4, $1; ld.global.nc.f32 $0, [a]; }"
        return tl.inline_asm_elementwise(code, "=f,l,r", [row.to(tl.int64), index], tl.float32, True, 1)


@triton.jit
def look_up_short(row: tl.tensor, last: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`row[index]` for at most 32 entries: each lane of a warp holds one, and a shuffle fetches it."""
    if _INTERPRETED:
        return tl.load(row + index)
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        entry = look_up(row, tl.minimum(lane, last))
        code: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
        return tl.inline_asm_elementwise(code, "=f,f,r", [entry, index], tl.float32, True, 1)


@triton.jit
def _column_sum(gradient: tl.tensor, position: tl.tensor, column: tl.tensor) -> tl.tensor:
    """What a table column gets from each outer token. Positions between columns share linearly."""
    if position.dtype.is_floating():
        return tl.sum(gradient * tl.maximum(1 - tl.abs(position - column), 0.0), 1)
    else:
        return tl.sum(tl.where(position == column, gradient, 0.0), 1)


@triton.jit
def add_to_columns(sums: View, last: tl.tensor, tile: Tile, gradient: tl.tensor, position: tl.tensor) -> None:
    """A histogram over only the table columns that this tile reads.

    The last column stands apart: it holds the unreachable or cut-off pairs, often far from the other columns.
    """
    highest = tl.max(tl.where(position < last, position, -1))
    if position.dtype.is_floating():
        highest = tl.ceil(highest)
    lowest, highest = tl.min(position).to(tl.int32), tl.minimum(highest.to(tl.int32), last - 1)
    if lowest <= highest:  # Triton prefetches in the outer loop only if no loop stands directly inside it
        for column in range(lowest, highest + 1):
            add_vector(sums, tile.place, tile.outer, column, _column_sum(gradient, position, column))
    add_vector(sums, tile.place, tile.outer, last, _column_sum(gradient, position, last))


@triton.jit
def add_by_index(sums: tl.tensor, index: tl.tensor, end: tl.tensor, gradient: tl.tensor) -> None:
    """`sums[index] += gradient` where the index is below `end`, in a fixed order, with one sum for each that occurs."""
    entry = tl.min(index)
    while entry < end:
        tl.atomic_add(sums + entry, tl.sum(tl.where(index == entry, gradient, 0.0)), sem="relaxed")
        entry = tl.min(tl.where(index > entry, index, end))
