"""The encoding of the number of hops between two nodes of a graph."""

from typing import ClassVar

from torch import Tensor

from sizegen._bias import (
    GRAPH_ROLES,
    Encoding,
    Interval,
    OfGraph,
    Panels,
    Term,
    adjacency_of,
    hop_rows,
    look_up,
    per_head,
    per_pair,
    span_of,
    visible_columns,
)
from sizegen._graph import MAX_BYTE_HOPS, Graph, hop_panel

_TABLE = per_head("(H, D + 2)")


class _Hops(Encoding, name="hops"):
    """What the kernels compute. `hops` is `(1, 1, L, W)`, uint8 or int32: the table's column for each pair.

    If it is `listed`, it has a row for each token in the plan's lists, and a column for each token of that tile.
    """

    _roles: ClassVar = {"table": _TABLE, "hops": per_pair()}
    _number_types: ClassVar = {"listed": bool}

    @staticmethod
    def _formula(rows: slice, cols: slice, table: Tensor, hops: Tensor, listed: bool) -> Tensor:
        return look_up(table, hops[0].long()).movedim(0, -3)

    @staticmethod
    def _bound(offsets: Interval, table: Tensor, hops: Tensor, listed: bool) -> Tensor:
        return table.amax(1, keepdim=True)


class _HopPanels(Panels):
    def __init__(self, term: Term, segments: Tensor | None, compressed: bool) -> None:
        super().__init__(term, segments, compressed)
        self.table = term.operands["table"]
        self.variant = self.cap = self.table.shape[1] - 2
        self.bytes_per_pair = self.small_bytes_per_pair = 1 if self.cap <= MAX_BYTE_HOPS else 4

    def make(self, rows: range) -> Term:
        hops = hop_panel(self.adjacency, rows, self.cap, self.segments)
        return Term(_Hops, {"hops": hops[None, None]}, {"listed": False})

    def reach(self) -> int | None:
        farthest = visible_columns(self.table)[1]
        return farthest if farthest < min(self.cap, MAX_BYTE_HOPS + 1) else None

    def listed(self, hops: Tensor) -> Term:
        return Term(_Hops, {"hops": hops[None, None]}, {"listed": True})


class ShortestPath(OfGraph, name="shortest_path"):
    """`table[h, min(dist(i, j), D)]`, with distances in hops; the last column where j is unreachable from i.

    Args:
        graph: One graph over all tokens.
        table: `(H, D + 2)`. An entry of -inf hides its pairs. Where all columns past some k < D are -inf,
            each search stops at k hops, and the time follows the pairs that are left.
    """

    _roles: ClassVar = {"table": _TABLE, **GRAPH_ROLES}
    _panels = _HopPanels

    def __init__(self, graph: Graph, table: Tensor) -> None:
        self.graph = graph
        self.table = table
        ShortestPath._validate(self)

    def _validate(self) -> None:
        super()._validate()
        if self.table.shape[1] < 2:
            raise ValueError(f"table must have at least 2 columns, D + 2, not {self.table.shape[1]}")

    @staticmethod
    def _formula(rows: slice, cols: slice, table: Tensor, **graph: Tensor) -> Tensor:
        adjacency, cap = adjacency_of(graph), table.shape[1] - 2
        hops = hop_rows(list(adjacency), *span_of("rows", rows, adjacency.num_nodes))[:, cols]
        return look_up(table, hops.clamp(max=cap).masked_fill(hops < 0, cap + 1))
