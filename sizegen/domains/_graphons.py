"""Graphons: a sample of n nodes joins x and y with probability n^(alpha - 1) W(x, y).

Sampling skips from edge to edge by geometric gaps (Batagelj and Brandes, 2005), on the generator's device,
so it never visits all n^2 pairs of a sparse graph.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import roots_legendre
from torch import Tensor

from sizegen._digest import digest
from sizegen._graph import Graph
from sizegen.domains._base import Domain, Tokens, lift, uniform

_CHUNK = 1 << 20  # candidate edges drawn at once
_MOST_NODES = 1024  # of a rule, whose affinity is a dense matrix
_PROBE_NODES = 64


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GraphonRule(Tokens):
    """A rule's nodes have no graph, but the `(n, n)` values of W."""

    affinity: Tensor

    def _walk_limit(self, steps: int) -> Tensor:
        return _composed_kernel(self, steps)


@functools.lru_cache(maxsize=2)  # an ascent asks for the same one at every step
def _composed_kernel(rule: GraphonRule, steps: int) -> Tensor:
    """The `steps`-fold composition of K(x, y) = W(x, y) / the integral of W(x, z) dz."""
    assert rule.weights is not None
    affinity, masses = rule.affinity.double(), rule.weights.double()
    degrees = (affinity @ masses)[:, None]
    kernel = affinity / degrees.where(degrees > 0, 1)
    return ((kernel * masses).matrix_power(steps - 1) @ kernel).float()


class Graphon(Domain):
    """The graphon `function(x, y)` on [0, 1]^2: symmetric, elementwise on float64 tensors, in [0, `peak`].

    Sampling draws candidates at the rate `peak` and thins them, so a tight `peak` makes it cheaper.
    Mean degrees grow as n^`alpha`; 1 gives dense graphs.
    """

    num_features = 2
    dimension = 1
    encodings = ("walk", "shortest-path", "none")

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        *,
        alpha: float = 1.0,
        peak: float = 1.0,
        name: str = "graphon",
    ) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must lie in [0, 1], got {alpha}")
        if not 0 < peak <= 1:
            raise ValueError(f"peak must lie in (0, 1], got {peak}")
        self._function, self._alpha, self._peak, self.name = function, float(alpha), float(peak), name
        nodes, masses = self._rule(_PROBE_NODES)
        affinity = self._evaluate(nodes[:, None], nodes)
        if not torch.allclose(affinity, affinity.T):
            raise ValueError("a graphon must be symmetric: function(x, y) differs from function(y, x)")
        self._density = float(masses @ affinity @ masses)
        # Rounded, so that the last bits of another machine's exp do not make it a different graphon.
        self._digest = digest((affinity / peak).numpy().round(6))

    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        return self._sample_at(uniform(generator, n), generator)

    def quadrature(self, size: int) -> Tokens:
        # One dimension needs far fewer nodes than the two of a surface, for the same spacing.
        nodes, masses = self._rule(min(8 * math.isqrt(size), size, _MOST_NODES))
        affinity = self._evaluate(nodes[:, None], nodes).float()
        return GraphonRule(
            self._features(nodes), nodes[:, None].float(), weights=masses.float(), affinity=affinity
        )

    def _expected_edges(self, n: int) -> float:
        return n * (n - 1) * self._sparsity(n) * self._density

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "alpha": self._alpha, "peak": self._peak, "digest": self._digest}

    def _with_alpha(self, alpha: float) -> Self:
        other = copy.copy(self)
        other._alpha = alpha
        return other

    def _sample_at(self, latent: Tensor, generator: torch.Generator) -> Tokens:
        graph = _graph(self._edges(latent, generator), len(latent), generator.device)
        return Tokens(self._features(latent), latent[:, None].float(), graph)

    def _sparsity(self, n: int) -> float:
        return max(n, 1) ** (self._alpha - 1)

    def _rule(self, count: int) -> tuple[Tensor, Tensor]:
        nodes, masses = map(torch.from_numpy, roots_legendre(count))
        return (nodes + 1) / 2, masses / 2

    def _features(self, latent: Tensor) -> Tensor:
        return lift(2 * latent[:, None] - 1).float()

    def _evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = torch.broadcast_tensors(x, y)
        values = torch.as_tensor(self._function(x, y), dtype=x.dtype, device=x.device).expand(x.shape)
        if not ((values >= 0) & (values <= self._peak * (1 + 1e-6))).all():
            found = f"{values.min():g} to {values.max():g}"
            raise ValueError(f"the graphon's values must lie in [0, {self._peak:g}], found {found}")
        return values

    def _edges(self, latent: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        for pairs in _pairs_within(len(latent), self._sparsity(len(latent)) * self._peak, generator):
            yield pairs[:, self._peak * uniform(generator, pairs.shape[1]) < self._evaluate(*latent[pairs])]


class BlockModel(Graphon):
    """A stochastic block model. Features are one-hot blocks, and its rule, one token a block, is exact.

    `probabilities` is a symmetric (K, K) matrix; `proportions`, the K shares of nodes, default to equal.
    """

    def __init__(
        self,
        probabilities: ArrayLike,
        proportions: ArrayLike | None = None,
        *,
        alpha: float = 1.0,
        name: str = "blocks",
    ) -> None:
        matrix = np.array(probabilities, dtype=np.float64)
        if matrix.ndim != 2 or not matrix.size or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"probabilities must be a square matrix, got shape {matrix.shape}")
        shares = np.ones(len(matrix)) if proportions is None else np.array(proportions, dtype=np.float64)
        if shares.shape != (len(matrix),) or not (np.isfinite(shares) & (shares > 0)).all():
            raise ValueError(f"proportions must be {len(matrix)} positive numbers, one for each block")
        self._probabilities = torch.from_numpy(matrix)
        self._proportions = torch.from_numpy(shares / shares.sum())
        self.num_features = len(matrix)
        super().__init__(self._affinity, alpha=alpha, name=name)

    def settings(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "alpha": self._alpha,
            "probabilities": self._probabilities.tolist(),
            "proportions": self._proportions.tolist(),
        }

    def _blocks(self, latent: Tensor) -> Tensor:
        bounds = self._proportions.cumsum(0)[:-1].to(latent.device)
        return torch.bucketize(latent.contiguous(), bounds, right=True)

    def _affinity(self, x: Tensor, y: Tensor) -> Tensor:
        return self._probabilities.to(x.device)[self._blocks(x), self._blocks(y)]

    def _rule(self, count: int) -> tuple[Tensor, Tensor]:
        return self._proportions.cumsum(0) - self._proportions / 2, self._proportions

    def _features(self, latent: Tensor) -> Tensor:
        return torch.eye(self.num_features, device=latent.device)[self._blocks(latent)]

    def _edges(self, latent: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        """Each pair of blocks at its own rate, so no candidate is wasted however uneven the rates."""
        blocks = self._blocks(latent)
        members = [(blocks == block).nonzero()[:, 0] for block in range(self.num_features)]
        rates = (self._sparsity(len(latent)) * self._probabilities).tolist()
        for a, b in itertools.combinations_with_replacement(range(self.num_features), 2):
            rows, columns = members[a], members[b]
            if a == b:
                yield from (rows[pairs] for pairs in _pairs_within(len(rows), rates[a][a], generator))
            else:
                for hits in _successes(len(rows) * len(columns), rates[a][b], generator):
                    yield torch.stack([rows[hits // len(columns)], columns[hits % len(columns)]])


def _successes(trials: int, probability: float, generator: torch.Generator) -> Iterator[Tensor]:
    """The positions of the successes among independent trials, in rising chunks."""
    last = -1
    log_failure = math.log1p(-probability) if probability < 1 else -math.inf
    while probability > 0 and last < trials - 1:
        expected = (trials - 1 - last) * probability
        count = min(_CHUNK, math.ceil(expected + 4 * math.sqrt(expected)) + 1)
        gaps = uniform(generator, count).neg_().log1p_().div_(log_failure).clamp_(max=trials).long() + 1
        positions = last + gaps.cumsum(0)
        last = int(positions[-1])
        yield positions if last < trials else positions[positions < trials]


def _pairs_within(n: int, probability: float, generator: torch.Generator) -> Iterator[Tensor]:
    """Each unordered pair of n nodes with the given probability, as (2, m) chunks."""
    # Pair t joins node t mod n to the one t div n + 1 places further round a circle.
    for hits in _successes(n * (n - 1) // 2, probability, generator):
        first = hits % n
        yield torch.stack([first, (first + hits // n + 1) % n])


def _graph(chunks: Iterable[Tensor], n: int, device: torch.device) -> Graph:
    empty = torch.empty((2, 0), dtype=torch.int32, device=device)
    return Graph(torch.cat([empty, *(chunk.int() for chunk in chunks)], 1), n)
