"""A stored value for each pair, or a flag that hides it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import INFINITY, Packing, Place, Tile, Tokens, View
from sizegen.kernels.tiles import add_vector, load_pairs, load_vector, of_keys, pairs


class Operands(NamedTuple):
    entries: View  # with the keys as its tokens, if it is the same for all rows
    end: int = 1


class Gradients(NamedTuple):
    entries: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    entries = operands["entries"]
    entries = entries.view(torch.uint8) if entries.dtype == torch.bool else entries
    by_key = entries.shape[2] == 1 and not packing.ragged
    return Operands(packing.pair_view(entries.mT if by_key else entries)), by_key


def needs_natural_unit(operands: dict[str, Tensor]) -> bool:
    return operands["entries"].is_floating_point()


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    BY_KEY: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    if BY_KEY:
        entries = of_keys(
            load_vector(term.entries, tile.place.batch, tile.place.head, tile.keys, 0, 0), TRANSPOSED
        )
    else:
        entries = load_pairs(term.entries, tile.place.batch, tile, TRANSPOSED)
    if entries.dtype.is_floating():
        return logits + entries.to(tl.float32), 0
    else:
        return tl.where(entries != 0, logits, -INFINITY), 0


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tensor,
    tile: Tile,
    gradient: tl.tensor,
    reused: tl.tensor,
    BY_KEY: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if into.entries is not None:
        if TRANSPOSED:
            sums += tl.sum(gradient, 1)
        else:
            addresses, mask = pairs(into.entries, tile.place.batch, tile, False)
            tl.store(addresses, gradient, mask=mask)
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
    if TRANSPOSED and into.entries is not None:
        add_vector(into.entries, place, outer, 0, sums)
