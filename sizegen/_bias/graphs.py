"""What the encodings of a graph share. The graph's nodes are the tokens, and its tensors are whole operands."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sizegen._bias.encoding import Encoding
from sizegen._bias.roles import Layout, whole
from sizegen._bias.term import Term
from sizegen._graph import Adjacency, Graph, check_segments

GRAPH_ROLES = {f"graph_{field}": whole() for field in Adjacency._fields}


def adjacency_of(operands: Mapping[str, Tensor]) -> Adjacency:
    return Adjacency(*[operands[name] for name in GRAPH_ROLES])


class OfGraph(Encoding):
    graph: Graph

    def _operands(self) -> dict[str, Tensor]:
        own = {name: getattr(self, name) for name, role in self._roles.items() if role.per != "whole"}
        return own | dict(zip(GRAPH_ROLES, self.graph._adjacency, strict=True))

    def _validate(self) -> None:
        if not isinstance(self.graph, Graph):
            raise TypeError(f"graph must be a sizegen.Graph, not {type(self.graph).__name__}")
        super()._validate()
        for name, role in self._roles.items():
            if role.per != "whole" and (device := getattr(self, name).device) != self.graph.device:
                raise ValueError(
                    f"graph is on {self.graph.device}, but {name} is on {device}; use graph.to()"
                )

    def _check(self, layout: Layout) -> None:
        nodes = self.graph.num_nodes
        if nodes != layout.queries or nodes != layout.keys:
            raise ValueError(
                f"{type(self).__name__}'s graph has {nodes} nodes, "
                f"but there are {layout.queries} queries and {layout.keys} keys"
            )

    @classmethod
    def _split(cls, term: Term, rows: list[int], keys: list[int]) -> Sequence[Term]:
        adjacency, bounds = adjacency_of(term.operands), [0, *itertools.accumulate(keys)]
        check_segments(adjacency, torch.tensor(bounds, device="cpu"))
        graphs = (_between(adjacency, *span) for span in itertools.pairwise(bounds))
        return [
            part._replace(operands=part.operands | dict(zip(GRAPH_ROLES, graph, strict=True)))
            for part, graph in zip(super()._split(term, rows, keys), graphs, strict=True)
        ]


def _between(graph: Adjacency, first: int, last: int) -> Adjacency:
    """The graph on these nodes, which no edge enters or leaves."""

    def one_way(starts: Tensor, nodes: Tensor, *values: Tensor) -> list[Tensor]:
        edges = slice(int(starts[first]), int(starts[last]))
        return [starts[first : last + 1] - edges.start, nodes[edges] - first, *(own[edges] for own in values)]

    *outgoing, weight = one_way(graph.out_starts, graph.out_nodes, graph.out_probability, graph.weight)
    incoming = one_way(graph.in_starts, graph.in_nodes, graph.in_probability)
    return Adjacency._make([*outgoing, *incoming, weight, graph.component[first:last] - first])


class Panels(ABC):
    """Computes panels of a graph's encoding: one entry for each of some rows and each key of their segments.

    A panel is a term without the parameters, which it shares by name with the encoding.
    """

    variant: Hashable  # tells these panels from those of other encodings of the same graph
    bytes_per_pair: int  # of `make`, at most
    small_bytes_per_pair: int  # of `make_small`

    def __init__(self, term: Term, segments: Tensor | None, compressed: bool) -> None:
        """`compressed` says whether the back end reads compressed panels."""
        self.adjacency, self.segments = adjacency_of(term.operands), segments

    @abstractmethod
    def make(self, rows: range) -> Term: ...

    def make_small(self, rows: range) -> Term | None:
        """`make`, unless that would take more than `small_bytes_per_pair`."""
        return self.make(rows)

    def reach(self) -> int | None:
        """The most hops between a visible pair, if `listed` can stand for the encoding."""
        return None

    def listed(self, hops: Tensor) -> Term:
        """The panel, from `NearNodes.hops`."""
        raise NotImplementedError

    def check(self) -> None:
        if self.segments is not None:
            check_segments(self.adjacency, self.segments)


def checked_steps(steps: Sequence[int]) -> tuple[int, ...]:
    if isinstance(steps, int) or not all(isinstance(step, (int, np.integer)) for step in steps):
        raise TypeError(f"steps must be a sequence of integers, such as (3,), not {steps!r}")
    if len(steps) == 0 or min(steps) < 0 or max(steps) >= 2**31:
        raise ValueError(
            f"steps must hold at least one step count, and none below 0 or above 2^31 - 1, not {steps!r}"
        )
    return tuple(int(step) for step in steps)
