"""Walks the queries' tree and the keys' tree together, and keeps the pairs of nodes that may matter."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._attention.call import Call, Kernels
from sizegen._attention.plan import LEAF, Plan, Side
from sizegen._attention.skipping.trees import Boxes, is_same, trees_of
from sizegen._bias import Interval, Term

# (level, rows, keys) -> (H|1, pairs): whether those pairs of nodes may matter.
Keeps = Callable[[int, Tensor, Tensor], Tensor]

_FEWEST_TESTED = 512  # testing fewer pairs costs as much as testing these
_TESTED_AT_ONCE = {"cpu": 2**15, "gpu": 2**22}
# The walk stops at coarser nodes once it holds more pairs than this, which keeps its memory linear.
_PAIRS_PER_TOKEN, _FEWEST_PAIRS = 1 / 4, 2**16
# Large nodes run faster, so up to this level it also stops when a step drops little.
_TALLEST_LEVEL, _LEAST_DROPPED = 2, 0.1


class Found(NamedTuple):
    level: int
    rows: Tensor
    keys: Tensor
    kept: Tensor  # (H|1, pairs)


class Search:
    def __init__(self, kernels: Kernels, call: Call, terms: Sequence[Term], lead: Term, samples: int) -> None:
        """The tokens are ordered by the coordinates of `lead`, if it has any."""
        self.call, self.terms, self.shape = call, terms, call.shape()
        self.points = lead.coordinates()
        self.rows, self.keys = trees_of(kernels, call, self.points, samples)
        self._boxes: dict[tuple[int, str], Boxes] = {}
        self._constants: dict[int, Tensor] = {}

    def is_in_trees(self, role: str, operand: Tensor) -> bool:
        return (
            self.points is not None
            and role in ("query", "key")
            and is_same(operand, self.points[role == "key"])
        )

    def bounds(
        self, level: int, rows: Tensor, keys: Tensor, key_level: int | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Whether causality and padding leave any pair of these nodes, `(1, pairs)`; and each term's bound there."""
        nodes = {"query": (level, rows), "key": (level if key_level is None else key_level, keys)}
        i, j = self.rows.positions.at(*nodes["query"]), self.keys.positions.at(*nodes["key"])
        first_row = self.shape.first_row
        offsets = Interval((j.low - i.high)[..., 0] - first_row, (j.high - i.low)[..., 0] - first_row)
        possible = offsets.low <= (0 if self.call.causal else torch.finfo(torch.float64).max)
        bounds = []
        for index, term in enumerate(self.terms):
            if index in self._constants:
                bounds.append(self._constants[index])
                continue
            boxes = {
                name: self._boxes_of(index, name).at(*nodes[role.per])
                for name, role in term.kind._roles.items()
                if role.per in nodes
            }
            bounds.append(term.bound(offsets, boxes))
            if bounds[-1].shape[1] != len(rows):
                self._constants[index] = bounds[-1]
        return possible, bounds

    def visible(self, level: int, rows: Tensor, keys: Tensor) -> Tensor:
        """A `Keeps` that drops only what is hidden."""
        kept, bounds = self.bounds(level, rows, keys)
        for bound in bounds:
            kept = kept & (bound != -torch.inf)
        return kept

    def walk(self, keeps: Keeps) -> Found:
        top = len(self.rows.levels) - 1
        rows = keys = torch.arange(len(self.rows.levels[top].start), device=self.call.query.device)
        budget = max(
            _FEWEST_PAIRS, _PAIRS_PER_TOKEN * self.rows.samples * (self.rows.tokens + self.keys.tokens)
        )
        before = math.inf
        for level in range(top, -1, -1):
            if len(rows) >= _FEWEST_TESTED or level <= _TALLEST_LEVEL:
                found = self._tested(keeps, level, rows, keys)
                rows, keys, area = found.rows, found.keys, int(found.kept.sum()) << 2 * level
                settled = level <= _TALLEST_LEVEL and area > (1 - _LEAST_DROPPED) * before
                if level == 0 or settled or len(rows) > budget:
                    break
                before = area
            rows, keys = self._children(level, rows, keys)
        return found

    def plan(self, found: Found, side: Side) -> Plan:
        trees, nodes = (self.rows, self.keys), (found.rows, found.keys)
        (outer_tree, inner_tree), (outer, inner) = (
            (trees, nodes) if side == "queries" else (trees[::-1], nodes[::-1])
        )
        outers, inners = outer_tree.levels[found.level], inner_tree.levels[found.level]
        count, heads = len(outers.start), len(found.kept)
        # In rising order, so that the one short node of a sequence comes last.
        ranking = (outer * len(inners.start) + inner).argsort()
        head, entry = found.kept[:, ranking].nonzero().unbind(1)
        outer, inner = outer[ranking][entry], inner[ranking][entry]
        firsts = torch.searchsorted(
            head * count + outer, torch.arange(heads * count + 1, device=outer.device)
        )
        lengths = torch.nn.functional.pad((inners.stop - inners.start)[inner].cumsum(0), (1, 0))[
            firsts
        ].diff()
        origin = torch.tensor(self.shape.bounds()[1], device=outer.device)[outers.segment]
        columns = [outers.start, outers.stop, 0 * origin, lengths, origin, outers.segment, firsts[:-1]]
        tiles = torch.stack([column.view(-1, count).expand(heads, -1) for column in columns], 2)
        tiles = tiles.view(heads, outer_tree.samples, -1, len(columns)).transpose(0, 1).contiguous()
        reordered = outer_tree.is_reordered or inner_tree.is_reordered
        orders = (outer_tree.order, inner_tree.order) if reordered else (None, None)
        visits = torch.nn.functional.pad(inners.start[inner].int(), (0, 1))  # never empty
        return Plan(tiles, orders[0], orders[1], visits, LEAF << found.level, LEAF << found.level)

    def _boxes_of(self, index: int, name: str) -> Boxes:
        if (index, name) not in self._boxes:
            per, operand = self.terms[index].kind._roles[name].per, self.terms[index].operands[name]
            tree = self.rows if per == "query" else self.keys
            known = tree.points if self.is_in_trees(per, operand) else None
            self._boxes[index, name] = known or tree.boxes(operand)
        return self._boxes[index, name]

    def _tested(self, keeps: Keeps, level: int, rows: Tensor, keys: Tensor) -> Found:
        step, parts = _TESTED_AT_ONCE["cpu" if rows.is_cpu else "gpu"], []
        for own_rows, own_keys in zip(rows.split(step), keys.split(step), strict=True):
            kept = keeps(level, own_rows, own_keys)
            chosen = (kept[0] if len(kept) == 1 else kept.any(0)).nonzero()[:, 0]
            parts.append((own_rows[chosen], own_keys[chosen], kept[:, chosen]))
        return Found(level, *(torch.cat(column, -1) for column in zip(*parts, strict=True)))

    def _children(self, level: int, rows: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        for side, tree in enumerate((self.rows, self.keys)):
            own, other = (keys, rows) if side else (rows, keys)
            left = tree.levels[level].left[own]
            twins = (tree.levels[level].right[own] != left).nonzero()[:, 0]
            own, other = torch.cat([left, left[twins] + 1]), torch.cat([other, other[twins]])
            rows, keys = (other, own) if side else (own, other)
        return rows, keys
