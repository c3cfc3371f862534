"""One large graph as a domain. It is the graphon that is constant on each pair of its nodes."""

import math
from typing import Any

import torch
from torch import Tensor

from sizegen._digest import digest
from sizegen._graph import Graph
from sizegen._graph_matrices import induced_subgraph, to_matrix
from sizegen.domains._base import Domain, Tokens, lift

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class LargeGraph(Domain):
    """Samples are the subgraphs that nodes drawn with replacement induce; the whole graph is their limit.

    `features` is (N, f). By default they are made of a node's degree in the whole graph and of a fixed
    pseudo-random label, which keeps the nodes of a regular graph apart.
    """

    encodings = ("walk", "shortest-path", "none")

    def __init__(self, graph: Graph, features: Tensor | None = None, *, name: str = "graph") -> None:
        if not graph.num_nodes:
            raise ValueError(f"{name}: the graph has no nodes")
        self.name = name
        self._graph = graph.to("cpu")
        self._matrix = to_matrix(self._graph)
        edges, n = self._graph._adjacency, graph.num_nodes
        structure = (self._matrix.data, edges.out_nodes.numpy(), edges.out_starts.numpy())
        if features is None:
            self._digest = digest(*structure)
            self._features = _default_features(edges.out_starts.diff())
        else:
            self._features = torch.as_tensor(features).detach().to("cpu", torch.float32)
            if self._features.dim() != 2 or len(self._features) != n or not self._features.isfinite().all():
                raise ValueError(
                    f"features must be finite, of shape ({n}, f); got {tuple(self._features.shape)}"
                )
            self._digest = digest(*structure, self._features.numpy())
        self.num_features = self._features.shape[1]

    def __len__(self) -> int:
        return self._graph.num_nodes

    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        device = generator.device
        nodes = torch.randint(len(self), (n,), generator=generator, device=device).cpu()
        graph = induced_subgraph(self._matrix, nodes, self._graph.directed, device)
        return Tokens(self._features[nodes].to(device), graph=graph)

    def quadrature(self, size: int) -> Tokens:
        """The whole graph, whatever `size` is."""
        return Tokens(self._features, graph=self._graph)

    def _expected_edges(self, n: int) -> float:
        return self._matrix.nnz * (n / len(self)) ** 2

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "kind": "graph", "directed": self._graph.directed, "digest": self._digest}


def _default_features(degrees: Tensor) -> Tensor:
    size = degrees.double().log1p()
    label = (_GOLDEN_RATIO * torch.arange(len(degrees), dtype=torch.float64)).frac()
    square = torch.stack([size / size.max().clamp(min=1), label], 1)
    return lift((2 * square - 1) / math.sqrt(2)).float()
