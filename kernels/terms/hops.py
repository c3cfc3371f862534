"""table[hops[i, j]]"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Packing, Tile, View, coded, decoded, view
from sizegen.kernels.tables import add_to_columns, in_unit, look_up, look_up_short, row_of
from sizegen.kernels.tiles import load_pairs

_SHORT, _LISTED = tl.constexpr(1), tl.constexpr(2)
_LANES = tl.constexpr(64)  # of a listed panel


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
    form = _SHORT.value * (table.shape[1] <= 32) + _LISTED.value * numbers["listed"]
    return Operands(view(table), coded(table.shape[1] - 1), packing.pair_view(operands["hops"])), form


@triton.jit
def _load_listed(hops: View, tile: Tile, TRANSPOSED: tl.constexpr) -> tl.tensor:
    inner = tile.rows if TRANSPOSED else tile.keys
    lanes = (tile.outer.place - tile.place.key_origin) % _LANES + tl.arange(0, tile.outer.index.shape[0])
    lines = (inner.place + tl.arange(0, inner.index.shape[0])).to(tl.int64) * _LANES
    return tl.load(hops.data + lines[None, :] + lanes[:, None], mask=inner.valid[None, :], other=0)


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    FORM: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    if FORM & _LISTED:
        hops = _load_listed(term.hops, tile, TRANSPOSED).to(tl.int32)
    else:
        hops = load_pairs(term.hops, 0, tile, TRANSPOSED).to(tl.int32)
    if FORM & _SHORT:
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
    FORM: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if into.table is not None:
        add_to_columns(into.table, decoded(term.last), tile, gradient, hops)
    return sums
