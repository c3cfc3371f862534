"""A few hundred pairs of a call, whose bounds tell cheaply how much a search could skip."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._attention.call import Call
from sizegen._attention.plan import LEAF, Shape
from sizegen._bias import Interval, Term

_DRAWN = 256
_OWN = 32  # more pairs, of a row with its own key, which usually has the greatest bias


@functools.lru_cache(maxsize=32)
def visited_pairs(shape: Shape) -> int:
    """Of one batch and head, without lists."""
    return int(_tiles(shape)[0].sum())


def _tiles(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    tiles = shape.plan("queries", LEAF, False, torch.int64, torch.device("cpu")).tiles[0, 0].numpy()
    return (tiles[:, 1] - tiles[:, 0]) * (tiles[:, 3] - tiles[:, 2]), tiles


@functools.lru_cache(maxsize=32)
def _draw(shape: Shape, batch: int) -> np.ndarray:
    (areas, tiles), random = _tiles(shape), np.random.default_rng(0)
    start, stop, first, last = tiles[random.choice(len(tiles), _DRAWN + _OWN, p=areas / areas.sum()), :4].T
    rows, keys = (random.integers(low, high, len(low)) for low, high in ((start, stop), (first, last)))
    keys[_DRAWN:] = (rows + shape.first_row).clip(first, last - 1)[_DRAWN:]
    return np.stack([random.integers(batch, size=len(rows)), rows, keys, keys - rows - shape.first_row])


class Sample(NamedTuple):
    batches: Tensor
    rows: Tensor
    keys: Tensor
    offsets: Tensor
    real: Tensor | None  # neither token is padding

    @classmethod
    def of(cls, call: Call) -> "Sample":
        batches, rows, keys, offsets = torch.from_numpy(_draw(call.shape(), len(call.query))).to(
            call.query.device
        )
        real = None
        if call.log_mass is not None:
            real = call.log_mass[batches % len(call.log_mass), keys] > -torch.inf
            if call.row_weight is not None:
                real &= call.row_weight[batches % len(call.row_weight), rows] > 0
        return cls(batches, rows, keys, offsets.double()[None], real)

    def bound(self, term: Term) -> Tensor:
        """`(H|1, pairs)`"""
        boxes = {}
        for name, role in term.kind._roles.items():
            if role.per in ("query", "key"):
                operand, tokens = term.operands[name], self.rows if role.per == "query" else self.keys
                own = operand[self.batches % len(operand), :, tokens].transpose(0, 1).double()
                boxes[name] = Interval(own, own)
        return term.bound(Interval(self.offsets, self.offsets), boxes).expand(-1, len(self.rows))

    def saving(self, bound: Tensor, margin: float = torch.inf, among: Tensor | None = None) -> Tensor:
        """The share of the pairs, for each head, that are hidden or lie this far below the best."""
        counted = torch.ones_like(bound, dtype=torch.bool) if among is None else among
        counted = counted if self.real is None else counted & self.real
        best = bound.where(counted, -torch.inf).amax(1, keepdim=True)
        negligible = ((bound == -torch.inf) | (bound < best - margin)) & counted
        return negligible[:, :_DRAWN].sum(1) / counted[:, :_DRAWN].sum(1).clamp(min=1)
