"""Encodings of a graph whose nodes are the tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sizegen._checks import require_tensor
from sizegen._graph import Graph
from sizegen.rpe._base import BuiltIn, Layout, bounds
from sizegen.rpe._graph_rows import hop_rows, walk_rows


class OfGraph(BuiltIn):
    """An encoding of a graph, with one tensor of parameters. A subclass defines `_segment_block`."""

    def __init__(self, graph: Graph, name: str, parameters: Tensor, layout: str) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a sizegen.Graph, not {type(graph).__name__}")
        require_tensor(name, parameters, layout, 2, 2)
        if graph.device != parameters.device:
            raise ValueError(
                f"graph is on {graph.device}, but {name} is on {parameters.device}; use graph.to()"
            )
        self.graph = graph

    def _check(self, layout: Layout) -> None:
        if self.graph.num_nodes != layout.queries or self.graph.num_nodes != layout.keys:
            raise ValueError(
                f"{type(self).__name__}'s graph has {self.graph.num_nodes} nodes, "
                f"but there are {layout.queries} queries and {layout.keys} keys"
            )
        for name, parameters in self._tensors().items():
            self._check_heads(name, parameters, layout)

    def _block(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        nodes = self.graph.num_nodes
        return self._segment_block(slice(*bounds("rows", rows, nodes)), slice(0, nodes), dtype)[..., cols]


def checked_steps(steps: Sequence[int]) -> tuple[int, ...]:
    if isinstance(steps, int) or not all(isinstance(step, (int, np.integer)) for step in steps):
        raise TypeError(f"steps must be a sequence of integers, such as (3,), not {steps!r}")
    if len(steps) == 0 or min(steps) < 0:
        raise ValueError(f"steps must hold at least one step count, and none below 0, not {steps!r}")
    return tuple(int(step) for step in steps)


class RandomWalk(OfGraph):
    """`sum_s weight[h, s] * n * (P ** steps[s])[i, j]`, with P the graph's transition matrix.

    The powers are matrix powers. In a ragged batch, n is the size of the segment.

    Args:
        graph: One graph over all tokens.
        weight: `(H, len(steps))`.
        steps: The lengths of the walks.
    """

    def __init__(self, graph: Graph, weight: Tensor, steps: Sequence[int] = (3,)) -> None:
        super().__init__(graph, "weight", weight, "(H, len(steps))")
        self.steps = checked_steps(steps)
        if weight.shape[1] != len(steps):
            raise ValueError(f"weight has {weight.shape[1]} columns, but there are {len(steps)} steps")
        self.weight = weight

    def _tensors(self) -> dict[str, Tensor]:
        return {"weight": self.weight}

    def _segment_block(self, rows: slice, segment: slice, dtype: torch.dtype) -> Tensor:
        span = (rows.start, rows.stop, segment.start, segment.stop)
        powers = walk_rows(list(self.graph._adjacency), *span, list(self.steps), dtype)
        return (segment.stop - segment.start) * torch.einsum("hs,sij->hij", self.weight.to(dtype), powers)


class ShortestPath(OfGraph):
    """`table[h, min(dist(i, j), D)]`, with distances in hops; the last column where j is unreachable from i.

    Args:
        graph: One graph over all tokens.
        table: `(H, D + 2)`. An entry of -inf hides its pairs.
    """

    def __init__(self, graph: Graph, table: Tensor) -> None:
        super().__init__(graph, "table", table, "(H, D + 2)")
        if table.shape[1] < 2:
            raise ValueError(f"table must have at least 2 columns, D + 2, not {table.shape[1]}")
        self.table = table

    def _tensors(self) -> dict[str, Tensor]:
        return {"table": self.table}

    def _segment_block(self, rows: slice, segment: slice, dtype: torch.dtype) -> Tensor:
        cap = self.table.shape[1] - 2
        hops = hop_rows(list(self.graph._adjacency), rows.start, rows.stop, segment.start, segment.stop)
        return self.table.to(dtype)[:, hops.clamp(max=cap).masked_fill(hops < 0, cap + 1)]
