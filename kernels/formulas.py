"""What the kernels that are written from formulas share. sizegen/_attention/triton/formulas.py writes those."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Place, Tokens, View, coded, decoded
from sizegen.kernels.tables import look_up
from sizegen.kernels.tiles import address

# An exact sum has an integer for each 8 powers of two, which holds 2^32 addends; and one for what is not finite.
_BINS = tl.constexpr(33)
_MOST_COPIES, _COPIED_SUMS = 1024, 2**18


class SharedSums(NamedTuple):
    """A per-head gradient that all programs add to: `(H|1, columns, copies)` float64; or, exact, int64 in `_BINS`.

    Tokens take the copies in turn, so that few atomics meet. Sums of integers do not depend on their order.
    """

    data: Any
    by_head: int  # coded
    copy_bits: int  # coded


def shared_sums(gradient: Tensor, exact: bool) -> SharedSums:
    bins = _BINS.value if exact else 1
    copy_bits = max(1, min(_MOST_COPIES, _COPIED_SUMS // (gradient.numel() * bins))).bit_length() - 1
    data = gradient.new_zeros(
        (*gradient.shape, 1 << copy_bits, bins), dtype=torch.int64 if exact else torch.float64
    )
    return SharedSums(data, coded(gradient.shape[1] if len(gradient) > 1 else 0), coded(copy_bits))


def total(sums: SharedSums) -> Tensor:
    totals = sums.data.sum(2)
    if totals.is_floating_point():
        return totals[..., 0]
    units = torch.arange(-150, 106, 8, dtype=torch.float64, device=totals.device).exp2()
    return (totals[..., :-1] * units).sum(-1).masked_fill(totals[..., -1] != 0, torch.nan)


@triton.jit
def add_shared(
    sums: SharedSums, place: Place, tokens: tl.tensor, column: tl.tensor, addend: tl.tensor
) -> None:
    bits = decoded(sums.copy_bits)
    entry = ((place.head.to(tl.int64) * decoded(sums.by_head) + column) << bits) + (
        tokens & ((1 << bits) - 1)
    )
    entry, addend = tl.broadcast(entry, addend)
    if sums.data.dtype.element_ty == tl.float64:
        tl.atomic_add(sums.data + entry, addend.to(tl.float64), mask=addend != 0, sem="relaxed")
    else:
        word = addend.to(tl.int32, bitcast=True)
        exponent = (word >> 23) & 255
        digits = ((word & 0x7FFFFF) | tl.where(exponent > 0, 0x800000, 0)).to(tl.int64)
        digits = digits << (tl.maximum(exponent, 1) & 7).to(tl.int64)
        bin = tl.where(exponent == 255, _BINS - 1, exponent >> 3)
        signed = tl.where((word < 0) & (exponent < 255), -digits, digits)
        tl.atomic_add(sums.data + entry * _BINS + bin, signed, mask=addend != 0, sem="relaxed")


@triton.jit
def add_to_head(
    sums: SharedSums, place: Place, outer: Tokens, column: tl.constexpr, addends: tl.tensor
) -> None:
    add_shared(sums, place, outer.index, column, tl.where(outer.valid, addends, 0.0))


@triton.jit
def inside(index: tl.tensor, last: tl.tensor) -> tl.tensor:
    """What is proved of an index does not cover a tile's padding."""
    return tl.minimum(index.to(tl.uint32), decoded(last).to(tl.uint32)).to(tl.int32)


@triton.jit
def entries(table: View, place: Place, index: tl.tensor) -> tl.tensor:
    """Of contiguous rows."""
    row = address(table, 0, place.head, 0, 0)
    if table.data.dtype.element_ty == tl.float32:
        return look_up(row, index)
    else:
        return tl.load(row + index)


@triton.jit
def defined(part: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    return tl.where(part == part, part, gradient * 0)


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Ties go to the even one."""
    whole: tl.constexpr = 2.0**23 if x.dtype == tl.float32 else 2.0**52
    rounder = tl.where(x < 0, -whole, whole).to(x.dtype)
    return tl.where(tl.abs(x) < whole, (x + rounder) - rounder, x)


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    y = tl.where(y == 0, 1, y)
    quotient = x // y  # towards 0
    return quotient - ((quotient * y != x) & ((x < 0) != (y < 0))).to(x.dtype)
