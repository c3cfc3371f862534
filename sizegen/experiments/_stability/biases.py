"""Graph encodings whose stability is in question, and their limits on a graphon, as ordinary biases."""

import inspect

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import eigsh
from torch import Tensor

from sizegen._graph import Graph
from sizegen._graph_matrices import to_matrix
from sizegen.domains import Graphon, Tokens
from sizegen.experiments._model.rpe_choices import FARTHEST_HOP
from sizegen.rpe import Bias, LowRank

LARGEST_RESISTANCE = 8192  # nodes: it inverts a dense matrix
EIGENVECTORS = 3
_RULE_SIZE = 1024  # which a graphon turns into 256 nodes
_DENSE_SPECTRUM = 64  # nodes, up to which an iterative solver gains nothing
_NULL_EIGENVALUE = 1e-9
# A repeated eigenvalue makes ARPACK restart at random, and only newer SciPy takes a seed for that.
_FIXED_RESTARTS = {"rng": 0} if "rng" in inspect.signature(eigsh).parameters else {}


class Walks(Bias):
    """n P^steps, from the graph kernels. `rpe.RandomWalk.block` is their slow reference."""

    def __init__(self, graph: Graph, steps: int) -> None:
        self.graph, self.steps = graph, steps

    def block(self, rows: slice, cols: slice) -> Tensor:
        n = self.graph.num_nodes
        return n * self.graph.walk_power(self.steps, torch.arange(n)[rows]).to_dense()[:, cols]


class Hops(Bias):
    """The column of `rpe.ShortestPath`'s table that each pair reads."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def block(self, rows: slice, cols: slice) -> Tensor:
        hops = self.graph.shortest_paths(torch.arange(self.graph.num_nodes)[rows])[:, cols]
        return hops.clamp(max=FARTHEST_HOP).masked_fill(hops < 0, FARTHEST_HOP + 1).float()


class Resistance(Bias):
    """The mean degree times the effective resistance, which alone would vanish as degrees grow.

    It is L+_ii + L+_jj - 2 L+_ij, with L+ the Laplacian's pseudo-inverse; so it is finite across components.
    """

    def __init__(self, graph: Graph) -> None:
        if graph.num_nodes > LARGEST_RESISTANCE:
            raise ValueError(f"resistance needs n^2 memory, and takes at most {LARGEST_RESISTANCE:,} nodes")
        adjacency = symmetric_matrix(graph)
        laplacian = torch.from_numpy(csgraph.laplacian(adjacency).toarray()).to(graph.device)
        component = torch.from_numpy(csgraph.connected_components(adjacency)[1]).to(graph.device)
        null_space = (component[:, None] == component) / component.bincount()[component].double()
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(laplacian + null_space)) - null_space
        self.inverse = inverse * (float(adjacency.sum()) / graph.num_nodes)

    def block(self, rows: slice, cols: slice) -> Tensor:
        diagonal = self.inverse.diagonal()
        return (diagonal[rows, None] + diagonal[cols] - 2 * self.inverse[rows, cols]).float()


class Spectral(Bias):
    """n sum_r lambda_r u_r(i) u_r(j), over the largest eigenvalues of D^-1/2 A D^-1/2.

    Unlike the eigenvectors, it does not depend on their signs, or on the basis of an eigenspace.
    """

    def __init__(self, graph: Graph) -> None:
        adjacency, n = symmetric_matrix(graph), graph.num_nodes
        degrees = adjacency.sum(1)
        scaling = sparse.diags_array(np.where(degrees > 0, degrees, 1) ** -0.5)
        normalised = scaling @ adjacency @ scaling
        if not degrees.any():
            values, vectors = np.zeros(1), np.zeros((n, 1))
        elif n <= _DENSE_SPECTRUM:
            values, vectors = (part[..., -EIGENVECTORS:] for part in np.linalg.eigh(normalised.toarray()))
        else:
            start = np.random.default_rng(0).random(n)
            values, vectors = eigsh(normalised, EIGENVECTORS, which="LA", v0=start, **_FIXED_RESTARTS)
        self.values, self.vectors = (
            torch.tensor(part, device=graph.device) for part in (n * values, vectors)
        )

    def block(self, rows: slice, cols: slice) -> Tensor:
        return (self.vectors[rows] * self.values @ self.vectors[cols].T).float()


def symmetric_matrix(graph: Graph) -> sparse.csr_array:
    adjacency = to_matrix(graph).astype(np.float64)
    if graph.directed and (adjacency != adjacency.T).nnz:
        raise ValueError("resistance and spectral encodings need an undirected graph")
    adjacency.eliminate_zeros()
    return adjacency


class GraphonLimits:
    """The encodings' limits at the latent positions of a graphon's sample, by quadrature in float64.

    With d(x) the integral of W(x, z) dz, K(x, y) = W(x, y) / d(x) is the limit of the walk's operator.
    """

    def __init__(self, graphon: Graphon, tokens: Tokens) -> None:
        rule = graphon.quadrature(_RULE_SIZE).to(tokens.features.device)
        assert tokens.points is not None and rule.points is not None and rule.weights is not None
        self.graphon, self.latent, self.masses = graphon, tokens.points.double(), rule.weights.double()
        nodes = rule.points.double()
        self.inner, self.outer = (graphon._evaluate(x, nodes.T) for x in (nodes, self.latent))
        self.inner_degrees, self.degrees = (_positive(w @ self.masses) for w in (self.inner, self.outer))

    def walks(self, steps: int) -> Bias:
        """The `steps`-fold composition of K."""
        if steps == 1:
            return _Kernel(self.graphon, self.latent, self.degrees)
        step = self.inner / self.inner_degrees[:, None] * self.masses
        left = self.outer / self.degrees[:, None] * self.masses @ step.matrix_power(steps - 2)
        return LowRank(left, self.outer / self.inner_degrees)

    def resistance(self) -> Bias:
        """Mean degree times 1 / d(x) + 1 / d(y), after von Luxburg, Radl and Hein (arXiv 1003.1266)."""
        return _SumOffDiagonal(self.masses @ self.inner @ self.masses / self.degrees)

    def spectral(self) -> Bias:
        """The same sum for the operator W(x, y) / sqrt(d(x) d(y)), its eigenfunctions extended by Nystrom."""
        scaling = (self.masses / self.inner_degrees).sqrt()
        values, vectors = torch.linalg.eigh(scaling[:, None] * self.inner * scaling)
        values, vectors = values[-EIGENVECTORS:], vectors[:, -EIGENVECTORS:]
        images = self.outer / self.degrees.sqrt()[:, None] * scaling @ vectors  # eigenvalue x eigenfunction
        # Past the rule's rank, and below zero, the sample's largest eigenvalues are noise that tends to 0.
        return LowRank(images / values.where(values > _NULL_EIGENVALUE, torch.inf), images)


def _positive(degrees: Tensor) -> Tensor:
    return degrees.where(degrees > 0, 1)


class _Kernel(Bias):
    def __init__(self, graphon: Graphon, latent: Tensor, degrees: Tensor) -> None:
        self.graphon, self.latent, self.degrees = graphon, latent, degrees

    def block(self, rows: slice, cols: slice) -> Tensor:
        return self.graphon._evaluate(self.latent[rows], self.latent[cols].T) / self.degrees[rows, None]


class _SumOffDiagonal(Bias):
    def __init__(self, terms: Tensor) -> None:
        self.terms = terms

    def block(self, rows: slice, cols: slice) -> Tensor:
        nodes = torch.arange(len(self.terms), device=self.terms.device)
        return (self.terms[rows, None] + self.terms[cols]) * (nodes[rows, None] != nodes[cols])
