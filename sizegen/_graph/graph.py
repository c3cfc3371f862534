"""The public graph type."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from sizegen._checks import require_count
from sizegen._graph import all_pairs, checks, convert
from sizegen._graph.adjacency import Adjacency, build_adjacency

_DISTANCE_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Graph:
    """An immutable graph, on the device of its `edge_index`, in memory proportional to its edges.

    An edge that is repeated, or listed both ways in an undirected graph, is one edge. Self-loops are kept.

    Args:
        edge_index: Integer (2, E), as a tensor, an array or lists: edge e runs from `edge_index[0, e]` to
            `edge_index[1, e]`.
        num_nodes: By default, the largest id plus one.
        weight: (E,), finite and not negative; repeats of an edge must agree, and are not added. Weights shape
            the random walk and get no gradient. Distances count hops whatever the weights.
        directed: If false, each edge also runs the other way.
    """

    def __init__(
        self, edge_index: Any, num_nodes: int | None = None, *, weight: Any = None, directed: bool = False
    ) -> None:
        edges = checks.as_ids(edge_index, "edge_index")
        if edges.shape == (0,):
            edges = edges.reshape(2, 0)
        if edges.ndim != 2 or len(edges) != 2:
            hint = "; transpose a list of pairs" if edges.shape[1:] == (2,) else ""
            raise ValueError(f"edge_index must have shape (2, E), not {tuple(edges.shape)}{hint}")
        if num_nodes is not None:
            num_nodes = require_count("num_nodes", num_nodes, 0, checks.MAX_NODES)
        num_nodes = checks.count_nodes(edges, "edge_index", num_nodes)
        checks.check_nodes_fit(num_nodes, edges.device)
        weight = None if weight is None else checks.as_weights(weight, edges)

        with torch.inference_mode(False):  # a graph made for validation may be trained on later
            self._adjacency = build_adjacency(edges, num_nodes, weight, directed)
        self._directed = bool(directed)
        self._num_edges = len(self._adjacency.out_nodes)
        if not directed:
            loops = edges[0][edges[0] == edges[1]].unique()
            self._num_edges = (self._num_edges + len(loops)) // 2
        if weight is not None and self._num_edges < edges.shape[1]:
            checks.warn_of_parallel_edges(edges)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """The directed graph with an edge of weight `matrix[i, j]` from i to j wherever that is not zero."""
        return cls._from_edge_list(convert.read_scipy(matrix))

    @classmethod
    def from_networkx(cls, graph: Any, *, weight: str | None = "weight") -> Self:
        """Node i is `list(graph)[i]`. An edge without the attribute named by `weight` weighs 1."""
        edges = convert.read_networkx(graph, weight)
        if graph.is_multigraph() and edges.weight is None:  # the constructor warns of weighted ones
            checks.warn_of_parallel_edges(torch.from_numpy(edges.edge_index))
        return cls._from_edge_list(edges)

    @classmethod
    def from_pyg(cls, data: Any, *, weight: str | None = "edge_weight") -> Self:
        """The directed graph of a PyTorch Geometric `Data` or `Batch`, weighted if it has `edge_weight`."""
        return cls._from_edge_list(convert.read_pyg(data, weight))

    @classmethod
    def _from_edge_list(cls, edges: convert.EdgeList) -> Self:
        return cls(edges.edge_index, edges.num_nodes, weight=edges.weight, directed=edges.directed)

    @property
    def num_nodes(self) -> int:
        """Nodes are numbered from 0, and isolated ones count."""
        return self._adjacency.out_starts.shape[0] - 1

    @property
    def num_edges(self) -> int:
        """Distinct edges, self-loops included. An undirected edge counts once."""
        return self._num_edges

    @property
    def edge_index(self) -> Tensor:
        """The edges as a new int64 (2, E) tensor, sorted, as PyTorch Geometric expects them.

        An undirected edge stands both ways, and a self-loop once.
        """
        heads = self._adjacency.out_nodes
        tails = torch.repeat_interleave(self._adjacency.out_starts.diff(), output_size=len(heads))
        return torch.stack([tails, heads.long()])

    @property
    def directed(self) -> bool:
        """If false, each edge runs both ways."""
        return self._directed

    @property
    def device(self) -> torch.device:
        """Where the edges are, and so where distances and walks are computed."""
        return self._adjacency.out_starts.device

    def to(self, device: torch.device | str | int) -> Self:
        """This graph on `device`; itself if it is already there."""
        target = torch.empty(0, device=device).device  # resolves "cuda" to the current device
        if target == self.device:
            return self
        moved = copy.copy(self)
        with torch.inference_mode(False):
            moved._adjacency = self._adjacency.to(target)
        return moved

    def walk_power(self, k: int, rows: Any = None) -> Tensor:
        """Those rows of P^k, all by default, as a float32 sparse CSR tensor of shape (len(rows), n).

        P = D^-1 A, with D the weighted out-degree. A node with no out-edge has a zero row.
        """
        k = require_count("k", k, 0, checks.MAX_NODES)
        return all_pairs.walk_power(self._adjacency, self._nodes(rows, "rows"), k)

    def shortest_paths(self, sources: Any = None, *, dtype: torch.dtype = torch.int32) -> Tensor:
        """The hops from each source, all nodes by default, to every node: (len(sources), n).

        An unreachable node gets -1. A value that does not fit in `dtype` is an error.
        """
        if dtype not in _DISTANCE_DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, _DISTANCE_DTYPES))}, not {dtype}")
        return all_pairs.shortest_paths(self._adjacency, self._nodes(sources, "sources"), dtype)

    def _nodes(self, given: Any, name: str) -> Tensor:
        if given is None:
            return torch.arange(self.num_nodes, dtype=torch.int32, device=self.device)
        nodes = checks.as_ids(given, name, self.device)
        if nodes.ndim != 1:
            raise ValueError(f"{name} must be one-dimensional, not of shape {tuple(nodes.shape)}")
        checks.count_nodes(nodes, name, self.num_nodes)
        # As in torch's own indexing, indices may be on the CPU whatever the device of the data.
        if nodes.device not in (self.device, torch.device("cpu")):
            raise ValueError(f"{name} is on {nodes.device}, but the graph is on {self.device}")
        return nodes.to(self.device, torch.int32).contiguous()

    # A pickle holds a plain dict in place of `Adjacency`, and so names no private module.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_adjacency": self._adjacency._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _adjacency=Adjacency(**state["_adjacency"]).trainable())

    def __repr__(self) -> str:
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, directed={self.directed}, "
            f"device='{self.device}')"
        )
