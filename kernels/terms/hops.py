"""table[hops[i, j]]"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Packing, Tile, View, coded, decoded, view
from sizegen.kernels.tables import add_to_columns, in_unit, look_up, look_up_short, row_of
from sizegen.kernels.tiles import load_pairs


class Operands(NamedTuple):
    table: View
    last: int  # coded
    hops: View
    end: int = 1


class Gradients(NamedTuple):
    table: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    table = in_unit(operands["table"], packing.unit)
    return Operands(view(table), coded(table.shape[1] - 1), packing.pair_view(operands["hops"])), table.shape[
        1
    ] <= 32


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    SHORT: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    hops = load_pairs(term.hops, 0, tile, TRANSPOSED).to(tl.int32)
    if SHORT:
        return logits + look_up_short(row_of(term.table, tile), decoded(term.last), hops), hops
    else:
        return logits + look_up(row_of(term.table, tile), hops), hops


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    gradient: tl.tensor,
    hops: tl.tensor,
    SHORT: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if into.table is not None:
        add_to_columns(into.table, decoded(term.last), tile, gradient, hops)
    return sums
