"""Taking graphs apart and putting them side by side."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sizegen._graph import Graph
from sizegen.domains._base import Tokens
from sizegen.io._edges import to_matrix


def induced_subgraph(
    matrix: sparse.csr_array, nodes: Tensor, directed: bool, device: torch.device | str
) -> Graph:
    """The graph on `nodes`, which may repeat, of a matrix from `to_matrix`."""
    chosen = nodes.cpu().numpy()
    return _from_matrix(matrix[chosen][:, chosen].tocoo(), directed, device)


def join_samples(samples: Sequence[Tokens]) -> Tokens:
    """The samples one after another, with no edges between them: the tokens of a ragged batch."""
    if len(samples) == 1:
        return samples[0]
    features = torch.cat([sample.features for sample in samples])
    points = [sample.points for sample in samples if sample.points is not None]
    graphs = [sample.graph for sample in samples if sample.graph is not None]
    graph = None
    if len(graphs) == len(samples):
        union = sparse.block_diag([to_matrix(graph) for graph in graphs], format="coo")
        graph = _from_matrix(union, any(graph.directed for graph in graphs), features.device)
    return Tokens(features, torch.cat(points) if len(points) == len(samples) else None, graph)


def _from_matrix(matrix: sparse.coo_array, directed: bool, device: torch.device | str) -> Graph:
    edges = torch.from_numpy(np.stack(matrix.coords)).to(device)
    weight = torch.from_numpy(matrix.data).to(device) if matrix.dtype.kind == "f" else None
    return Graph(edges, matrix.shape[0], weight=weight, directed=directed)
