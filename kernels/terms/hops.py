"""table[hops[i, j]]"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.column_sums import add_to_columns
from sizegen.kernels.structs import Packing, Tile, View, coded, decoded, view, view_in_runs
from sizegen.kernels.tables import SHORT, in_unit, look_up, look_up_short, row_of, width_of
from sizegen.kernels.tiles import load_pairs, load_pairs_in_runs

SUMS_BY_WARP = True
READS_RUNS = True
_LISTED, _IN_RUNS = tl.constexpr(4), tl.constexpr(8)  # added to the table's `width_of`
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
    form = width_of(table.shape[1]) + _LISTED.value * numbers["listed"] + _IN_RUNS.value * packing.in_runs
    hops = view_in_runs(operands["hops"]) if packing.in_runs else packing.pair_view(operands["hops"])
    return Operands(view(table), coded(table.shape[1] - 1), hops), form


@triton.jit
def _load_listed(hops: View, tile: Tile, TRANSPOSED: tl.constexpr) -> tl.tensor:
    inner = tile.rows if TRANSPOSED else tile.keys
    lanes = (tile.outer.place - tile.place.key_origin) % _LANES + tl.arange(0, tile.outer.index.shape[0])
    lines = (inner.place + tl.arange(0, inner.index.shape[0])).to(tl.int64) * _LANES
    return tl.load(hops.data + lines[None, :] + lanes[:, None], mask=inner.valid[None, :], other=0)


@triton.jit
def bias(
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    FORM: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    if _LISTED & FORM:
        hops = _load_listed(term.hops, tile, TRANSPOSED).to(tl.int32)
    elif _IN_RUNS & FORM:
        hops = load_pairs_in_runs(term.hops, tile, TRANSPOSED).to(tl.int32)
    else:
        hops = load_pairs(term.hops, 0, tile, TRANSPOSED).to(tl.int32)
    if FORM % 4 == SHORT:
        return look_up_short(row_of(term.table, tile), decoded(term.last), hops), hops
    else:
        # The end of a run may hold anything.
        hops = tl.minimum(hops.to(tl.uint32), decoded(term.last).to(tl.uint32)).to(tl.int32)
        return look_up(row_of(term.table, tile), hops), hops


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
        add_to_columns(into.table, decoded(term.last), tile, gradient, hops, None, FORM % 4, V)
    return sums
