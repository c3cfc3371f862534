"""Reads the graphs of other libraries as arguments of `Graph`, without importing those libraries."""

from typing import Any, NamedTuple

import numpy as np


class EdgeList(NamedTuple):
    edge_index: Any
    num_nodes: int | None
    weight: Any
    directed: bool


def read_scipy(matrix: Any) -> EdgeList:
    if not hasattr(matrix, "tocsr"):
        raise TypeError(f"expected a SciPy sparse array or matrix, not {type(matrix).__name__}")
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"an adjacency matrix must be square, not {matrix.shape}")
    compressed = matrix.tocsr(copy=True)
    compressed.sum_duplicates()
    compressed.eliminate_zeros()
    entries = compressed.tocoo()
    weight = None if (entries.data == 1).all() else entries.data
    return EdgeList(np.stack([entries.row, entries.col]), matrix.shape[0], weight, directed=True)


def read_networkx(graph: Any, weight: str | None) -> EdgeList:
    if not hasattr(graph, "is_multigraph"):
        raise TypeError(f"expected a NetworkX graph, not {type(graph).__name__}")
    position = {node: index for index, node in enumerate(graph)}
    edges = list(graph.edges(data=True))
    pairs = np.array([(position[tail], position[head]) for tail, head, _ in edges], np.int64).reshape(-1, 2)
    weights = np.array([1 if weight is None else data.get(weight, 1) for *_, data in edges], np.float64)
    return EdgeList(pairs.T, len(position), None if (weights == 1).all() else weights, graph.is_directed())


def read_pyg(data: Any, weight: str | None) -> EdgeList:
    if getattr(data, "edge_index", None) is None:
        raise TypeError(
            f"expected a homogeneous PyG Data or Batch with an edge_index, not {type(data).__name__}"
        )
    weights = None if weight is None else getattr(data, weight, None)
    if weights is None and weight not in (None, "edge_weight"):
        raise ValueError(f"the data has no attribute {weight!r} to take weights from")
    if weights is not None and weights.ndim == 2:
        weights = weights.squeeze(1)
    return EdgeList(data.edge_index, data.num_nodes, weights, directed=True)
