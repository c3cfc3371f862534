"""Reads the graphs of other libraries as arguments of `Graph`, without importing those libraries."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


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
    if not hasattr(data, "edge_index"):
        raise TypeError(f"expected a homogeneous PyG Data or Batch, not {type(data).__name__}")
    edge_index = _no_edges(data) if data.edge_index is None else data.edge_index
    weights = None if weight is None else getattr(data, weight, None)
    if weights is None and weight not in (None, "edge_weight"):
        raise ValueError(f"the data has no attribute {weight!r} to take weights from")
    if weights is not None and weights.ndim == 2:
        weights = weights.squeeze(1)
    return EdgeList(edge_index, data.num_nodes, weights, directed=True)


def _no_edges(data: Any) -> Tensor:
    """An empty `edge_index`, on the device of the data's nodes."""
    for name in ("adj", "adj_t"):
        if getattr(data, name, None) is not None:
            raise TypeError(
                f"the data has its edges in {name}, but Graph reads only edge_index; set that too"
            )
    per_node = (getattr(data, name, None) for name in ("x", "pos", "batch"))
    device = next((tensor.device for tensor in per_node if isinstance(tensor, Tensor)), None)
    return torch.empty(2, 0, dtype=torch.int64, device=device)
