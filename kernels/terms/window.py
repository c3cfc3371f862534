"""0 where least <= j - i <= greatest, and -inf elsewhere."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import INFINITY, Packing, Tile, coded, decoded
from sizegen.kernels.tiles import of_keys, of_rows

LOAD = 0
_FARTHEST = 2**30 - 2  # coded, a greater offset would not fit 32 bits


class Operands(NamedTuple):
    least: int  # coded
    greatest: int


class Gradients(NamedTuple):
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    return Operands(*(coded(max(-_FARTHEST, min(numbers[name], _FARTHEST))) for name in Operands._fields)), 0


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
    rows, keys, least, greatest = tile.rows, tile.keys, decoded(term.least), decoded(term.greatest)
    corner = keys.start - rows.start - tile.place.first_row
    if V.ordered | (corner - rows.index.shape[0] + 1 < least) | (corner + keys.index.shape[0] - 1 > greatest):
        offsets = of_keys(corner + keys.steps, TRANSPOSED) - of_rows(rows.steps, TRANSPOSED)
        logits = tl.where((offsets >= least) & (offsets <= greatest), logits, -INFINITY)
    return logits, 0
