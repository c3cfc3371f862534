"""Reading per-head parameters, in the unit of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Place, Tile, View
from sizegen.kernels.tiles import address

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# A short table fits the lanes of a warp. The columns of a wide one are too many to compare as float16.
SHORT, MEDIUM, WIDE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def width_of(columns: int) -> int:
    return (SHORT if columns <= 32 else MEDIUM if columns <= 2**14 else WIDE).value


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
    if INTERPRETED:
        return tl.load(row + index)
    else:
        # tl.load would move the tile through shared memory into a layout of its own, and back.
        code: tl.constexpr = "{ .reg .u64 a; mad.wide.u32 a, $2, 4, $1; ld.global.nc.f32 $0, [a]; }"
        return tl.inline_asm_elementwise(code, "=f,l,r", [row.to(tl.int64), index], tl.float32, True, 1)


@triton.jit
def _load_two(row: tl.tensor, index: tl.tensor) -> tl.tuple:
    code: tl.constexpr = "{ .reg .u64 a; mad.wide.u32 a, $3, 8, $2; ld.global.nc.v2.f32 {$0, $1}, [a]; }"
    operands = [row.to(tl.int64), index]
    return tl.inline_asm_elementwise(code, "=f,=f,l,r", operands, (tl.float32, tl.float32), True, 1)


@triton.jit
def _lane() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)


@triton.jit
def _from_lane(entry: tl.tensor, lane: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
    return tl.inline_asm_elementwise(code, "=f,f,r", [entry, lane], tl.float32, True, 1)


@triton.jit
def look_up_short(row: tl.tensor, last: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`row[index]` for at most 32 entries: each lane of a warp holds one, and a shuffle fetches it."""
    if INTERPRETED:
        return tl.load(row + tl.minimum(index, last))
    else:
        return _from_lane(look_up(row, tl.minimum(_lane(), last)), index)


@triton.jit
def look_up_two(row: tl.tensor, last: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`row[2 * index]` and its neighbour. Of the index of a `SHORT` table, only five bits count."""
    if INTERPRETED:
        return tl.load(row + 2 * index), tl.load(row + 2 * index + 1)
    elif WIDTH == SHORT:
        first, second = _load_two(row, tl.minimum(_lane(), last))
        return _from_lane(first, index), _from_lane(second, index)
    else:
        return _load_two(row, index)


@triton.jit
def add_by_index(sums: tl.tensor, index: tl.tensor, end: tl.tensor, gradient: tl.tensor) -> None:
    """`sums[index] += gradient` where the index is below `end`, in a fixed order, with one sum for each that occurs."""
    entry = tl.min(index)
    while entry < end:
        tl.atomic_add(sums + entry, tl.sum(tl.where(index == entry, gradient, 0.0)), sem="relaxed")
        entry = tl.min(tl.where(index > entry, index, end))
