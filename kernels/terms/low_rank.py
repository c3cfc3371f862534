"""left_i . right_j"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Packing, Place, Tile, Tokens, View, view
from sizegen.kernels.tiles import add_features, load_features, zero_features

MOST_COLUMNS = 64  # of factors held in a tile
LOAD = 2


class Operands(NamedTuple):
    left: View
    right: View
    end: int = 1


class Gradients(NamedTuple):
    left: View | None = None
    right: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    left, right = operands["left"], operands["right"]
    return Operands(view(left, aligned=True), view(right, aligned=True)), left.shape[3]


@triton.jit
def _factors(term: Operands, tile: Tile, RANK: tl.constexpr, OF_KEYS: tl.constexpr) -> tl.tensor:
    if OF_KEYS:
        return load_features(term.right, tile.place.batch, tile.place.head, tile.keys, RANK)
    else:
        return load_features(term.left, tile.place.batch, tile.place.head, tile.rows, RANK)


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    RANK: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    outer, inner = _factors(term, tile, RANK, TRANSPOSED), _factors(term, tile, RANK, not TRANSPOSED)
    return tl.fma(tl.dot(outer, tl.trans(inner), input_precision="tf32x3"), V.unit, logits), inner


@triton.jit
def zero_sums(RANK: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return zero_features(V.outer, RANK)


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    gradient: tl.tensor,
    inner: tl.tensor,
    RANK: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if into.left is not None or into.right is not None:
        sums = tl.dot(gradient, inner, sums, input_precision="tf32x3")
    return sums


@triton.jit
def store_sums(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    place: Place,
    outer: Tokens,
    TRANSPOSED: tl.constexpr,
) -> None:
    if into.left is not None or into.right is not None:
        add_features(into.right if TRANSPOSED else into.left, place, outer, sums)
