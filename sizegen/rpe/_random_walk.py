"""The encoding of the probabilities that random walks on a graph lead from one node to another."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    GRAPH_ROLES,
    Encoding,
    OfGraph,
    Panels,
    Term,
    adjacency_of,
    checked_steps,
    per_head,
    per_pair,
    per_query,
    span_of,
    walk_rows,
    whole,
)
from sizegen._graph import MAX_TILED_BYTES, Graph, TiledWalks, tiled_walk_panel, walk_panel

_WEIGHT = per_head("(H, len(steps))")


class _Walks(Encoding, name="walks"):
    """What the kernels compute. `walks` is `(steps, 1, L, W)`, and holds n P^k."""

    _roles: ClassVar = {"weight": _WEIGHT, "walks": per_pair()}

    @staticmethod
    def _formula(rows: slice, cols: slice, weight: Tensor, walks: Tensor) -> Tensor:
        return torch.einsum("hs,snij->nhij", weight, walks.to(weight.dtype))


class _TiledWalks(Encoding, name="tiled_walks"):
    """`_Walks` as a list for each tile of 64 x 64 pairs. All but the weight are contiguous.

    `places` is `(1, 1, L, 1)` int64, `starts` `(steps, bands, T)` int64, and `entries` `(E, 2)` int32. Row i is
    lane places[i] % 64 of band places[i] // 64, and a segment's rows have consecutive places. Tile t of a band
    and step is entries starts[step, band, t] to starts[step, band, t + 1]. An entry is a cell,
    64 * (column % 64) + lane, and the bits of a float32. A pair's value is the sum of its entries.
    """

    _roles: ClassVar = {"weight": _WEIGHT, "places": per_query(), "starts": whole(), "entries": whole()}
    _in_any_order = False


class _WalkPanels(Panels):
    def __init__(self, term: Term, segments: Tensor | None, compressed: bool) -> None:
        super().__init__(term, segments, compressed)
        self.steps, self.compressed = tuple(term.operands["steps"].tolist()), compressed
        self.variant = (self.steps, compressed)
        self.bytes_per_pair = 4 * len(self.steps)
        self.small_bytes_per_pair = MAX_TILED_BYTES * len(self.steps) if compressed else self.bytes_per_pair

    def make(self, rows: range) -> Term:
        return _as_term(walk_panel(self.adjacency, rows, self.steps, self.segments, tiled=self.compressed))

    def make_small(self, rows: range) -> Term | None:
        if not self.compressed:
            return self.make(rows)
        lists = tiled_walk_panel(self.adjacency, rows, self.steps, self.segments)
        return None if lists is None else _as_term(lists)


def _as_term(panel: Tensor | TiledWalks) -> Term:
    if isinstance(panel, Tensor):
        return Term(_Walks, {"walks": panel[:, None]}, {})
    return Term(_TiledWalks, panel._asdict() | {"places": panel.places.view(1, 1, -1, 1)}, {})


class RandomWalk(OfGraph, name="random_walk"):
    """`sum_s weight[h, s] * n * (P ** steps[s])[i, j]`, with P the graph's transition matrix.

    The powers are matrix powers. In a ragged batch, n is the size of the segment.

    Args:
        graph: One graph over all tokens.
        weight: `(H, len(steps))`.
        steps: The lengths of the walks.
    """

    _roles: ClassVar = {"weight": _WEIGHT, **GRAPH_ROLES, "steps": whole()}
    _panels = _WalkPanels

    def __init__(self, graph: Graph, weight: Tensor, steps: Sequence[int] = (3,)) -> None:
        self.graph = graph
        self.weight = weight
        self.steps = checked_steps(steps)
        RandomWalk._validate(self)

    def _validate(self) -> None:
        super()._validate()
        columns, steps = self.weight.shape[1], len(checked_steps(self.steps))
        if columns != steps:
            raise ValueError(f"weight has {columns} columns, but there are {steps} steps")

    def _operands(self) -> dict[str, Tensor]:
        return super()._operands() | {"steps": torch.tensor(self.steps, device="cpu")}

    @staticmethod
    def _formula(rows: slice, cols: slice, weight: Tensor, steps: Tensor, **graph: Tensor) -> Tensor:
        adjacency = adjacency_of(graph)
        powers = walk_rows(list(adjacency), *span_of("rows", rows, adjacency.num_nodes), steps, weight.dtype)
        return adjacency.num_nodes * torch.einsum("hs,sij->hij", weight, powers[..., cols])
