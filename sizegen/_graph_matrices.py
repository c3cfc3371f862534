"""Graphs as SciPy matrices, to take them apart and put them side by side. `import sizegen` does not load this."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sizegen._graph import Graph


def to_matrix(graph: Graph) -> sparse.csr_array:
    """The adjacency matrix: float64 weights, or int8 ones for an unweighted graph."""
    edges, n = graph.to("cpu")._adjacency, graph.num_nodes
    values = edges.weight.numpy() if len(edges.weight) else np.ones(len(edges.out_nodes), dtype=np.int8)
    return sparse.csr_array((values, edges.out_nodes.numpy(), edges.out_starts.numpy()), shape=(n, n))


def induced_subgraph(
    matrix: sparse.csr_array, nodes: Tensor, directed: bool, device: torch.device | str
) -> Graph:
    """The graph on `nodes`, which may repeat, of a matrix from `to_matrix`."""
    chosen = nodes.cpu().numpy()
    return _from_matrix(matrix[chosen][:, chosen].tocoo(), directed, device)


def disjoint_union(graphs: Sequence[Graph], device: torch.device | str) -> Graph:
    union = sparse.block_diag([to_matrix(graph) for graph in graphs], format="coo")
    return _from_matrix(union, any(graph.directed for graph in graphs), device)


def _from_matrix(matrix: sparse.coo_array, directed: bool, device: torch.device | str) -> Graph:
    edges = torch.from_numpy(np.stack(matrix.coords)).to(device)
    weight = torch.from_numpy(matrix.data).to(device) if matrix.dtype.kind == "f" else None
    return Graph(edges, matrix.shape[0], weight=weight, directed=directed)
