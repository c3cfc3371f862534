"""The sum over steps of weight[step] * walks[step, i, j]."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Packing, Tile, View, view
from sizegen.kernels.tables import load_in_unit
from sizegen.kernels.tiles import add_vector, load_pairs


class Operands(NamedTuple):
    weight: View
    walks: View  # with the step in the place of the batch
    end: int = 1


class Gradients(NamedTuple):
    weight: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    return Operands(view(operands["weight"]), packing.pair_view(operands["walks"])), operands["weight"].shape[
        1
    ]


@triton.constexpr_function
def _unroll(steps: int) -> int:
    """Long loops would only cost registers."""
    return steps if steps <= 4 else 1


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    STEPS: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    for step in tl.range(0, STEPS, loop_unroll_factor=_unroll(STEPS)):
        logits = tl.fma(
            load_pairs(term.walks, step, tile, TRANSPOSED),
            load_in_unit(term.weight, tile.place, step, V),
            logits,
        )
    return logits, 0


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    gradient: tl.tensor,
    reused: tl.tensor,
    STEPS: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if into.weight is not None:
        for step in tl.range(0, STEPS, loop_unroll_factor=_unroll(STEPS)):
            walks = load_pairs(term.walks, step, tile, TRANSPOSED)
            add_vector(into.weight, tile.place, tile.outer, step, tl.sum(gradient * walks, 1))
    return sums
