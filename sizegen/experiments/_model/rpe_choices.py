"""The encodings that `--rpe` names: each one's bias on a sample, its limit, its stability and its cost."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from sizegen import rpe
from sizegen._checks import require_count, require_positive
from sizegen._graph import Graph
from sizegen.domains import Domain, Graphon, Tokens

FARTHEST_HOP = 8  # that has its own entry in the shortest-path table
_USUAL_WALK, _LONGEST_WALK = 3, 10_000

# Rough costs on a CPU, in pairs of tokens attended to. Estimates take only their ratios from here.
EDGE_WORK = 200.0  # sampling and sorting one non-zero
_PANEL_WORK = 1.5  # writing one pair's encoding and reading it back
_SCATTER_WORK = 4.0  # following one edge from one source
_SWEEP_WORK = 0.12  # one edge of a walk step for one source, with many sources side by side
_DENSE_WORK = 0.02  # one multiply-add of a matrix product
_BFS_WORK = 0.01  # one edge for one source, 512 of them at once

EDGE_BYTES = 48  # the peak for one non-zero, while its graph is built
_PANEL_BYTES = 2**30  # the attention op's cache and blocks, at most


class Encoding(ABC):
    """To add one, subclass this, and list it in `_KINDS` and in the `encodings` of the domains that it suits."""

    name: ClassVar[str]
    num_parameters: int = 1
    has_limit: ClassVar[bool] = True  # whether it is defined on a quadrature rule
    is_random: ClassVar[bool] = False  # whether it depends on more than a pair's own two tokens

    @abstractmethod
    def bias(self, tokens: Tokens, parameters: Tensor) -> rpe.Bias | None:
        """The bias on a sample, or its limit on a rule. `parameters` is `(heads, num_parameters)`."""

    @abstractmethod
    def stability(self, domain: Domain) -> float | None:
        """The paper's rho: a sampled value is within about n^-rho of its limit. None where none is known."""

    @property
    def title(self) -> str:
        return f"{self.name} encoding"

    def settings(self) -> dict[str, Any]:
        return {"rpe": self.name}

    def bound_exponent(self, domain: Domain) -> float | None:
        """The exponent of the paper's bound, n^(-1 / (D + 2)) + n^-rho; None where it gives none."""
        rho = self.stability(domain)
        return None if rho is None or domain.dimension is None else -min(1 / (domain.dimension + 2), rho)

    def work(self, domain: Domain, n: int) -> float:
        """The cost of drawing n tokens and attending over them once, in pairs."""
        edges = domain._expected_edges(n)
        return n * (n + self._row_work(n, edges)) + EDGE_WORK * edges

    def memory(self, domain: Domain, n: int) -> float:
        """The bytes that a sample's graph and its encoding take."""
        return EDGE_BYTES * domain._expected_edges(n)

    def _row_work(self, n: int, edges: float) -> float:
        """The cost of making one token's row of the encoding."""
        return 0.0


class NoEncoding(Encoding):
    name, title, num_parameters = "none", "no encoding", 0

    def bias(self, tokens: Tokens, parameters: Tensor) -> None:
        return None

    def stability(self, domain: Domain) -> float:
        return math.inf


class Distance(Encoding):
    name = "distance"

    def bias(self, tokens: Tokens, parameters: Tensor) -> rpe.Bias:
        if tokens.points is None:
            raise ValueError("the distance encoding needs tokens with points")
        return rpe.Distance(tokens.points, parameters[:, 0])

    def stability(self, domain: Domain) -> float:
        return math.inf


class _OfGraph(Encoding):
    is_random = True

    def memory(self, domain: Domain, n: int) -> float:
        return super().memory(domain, n) + min(_PANEL_BYTES, 12 * n * n)

    def _graph(self, tokens: Tokens) -> Graph:
        if tokens.graph is None:
            raise ValueError(f"the {self.name} encoding needs tokens with a graph")
        return tokens.graph


class Walk(_OfGraph):
    name = "walk"

    def __init__(self, steps: int | None = None) -> None:
        self.steps = require_count("steps", _USUAL_WALK if steps is None else steps, maximum=_LONGEST_WALK)

    @property
    def title(self) -> str:
        return f"{self.steps}-step walk encoding"

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"steps": self.steps}

    def bias(self, tokens: Tokens, parameters: Tensor) -> rpe.Bias:
        if (limit := tokens._walk_limit(self.steps)) is not None:
            return _Stored(parameters[..., None] * limit)
        return rpe.RandomWalk(self._graph(tokens), parameters, (self.steps,))

    def stability(self, domain: Domain) -> float | None:
        if isinstance(domain, Graphon) and domain._alpha > 0.5 and not is_short_walk(self.steps):
            return min(domain._alpha / 2, domain._alpha - 0.5)
        return None

    def _row_work(self, n: int, edges: float) -> float:
        work, degree, reached = 0.0, edges / n, edges / n
        for _ in range(self.steps - 1):
            work += min(_SCATTER_WORK * reached * degree, _SWEEP_WORK * edges, _DENSE_WORK * n * n)
            reached = min(n, reached * degree)
        return work + _PANEL_WORK * reached


class ShortestPath(_OfGraph):
    name, num_parameters = "shortest-path", FARTHEST_HOP + 2
    has_limit = False  # hop counts on a graphon have no pointwise limit

    def bias(self, tokens: Tokens, parameters: Tensor) -> rpe.Bias:
        return rpe.ShortestPath(self._graph(tokens), parameters)

    def stability(self, domain: Domain) -> None:
        return None

    def _row_work(self, n: int, edges: float) -> float:
        return _PANEL_WORK * n + _BFS_WORK * min(edges, 64 * n)  # dense graphs exit early


class Local(Encoding):
    """Another encoding of points, with the keys beyond `radius` hidden."""

    def __init__(self, inner: Encoding, radius: float) -> None:
        self.inner, self.radius = inner, require_positive("radius", radius)
        self.num_parameters = inner.num_parameters

    @property
    def title(self) -> str:
        return f"{self.inner.title}, radius {self.radius:g}"

    def settings(self) -> dict[str, Any]:
        return self.inner.settings() | {"radius": self.radius}

    def bias(self, tokens: Tokens, parameters: Tensor) -> rpe.Bias:
        if tokens.points is None:
            raise ValueError("a radius needs tokens with points")
        within, own = rpe.Within(tokens.points, self.radius), self.inner.bias(tokens, parameters)
        return within if own is None else own + within

    def stability(self, domain: Domain) -> None:
        """The paper's bound needs logits that are Lipschitz in the points, and a cutoff is not."""
        return None


def is_short_walk(steps: int | None) -> bool:
    """One step is the adjacency matrix, and two keep a diagonal that does not settle: neither is stable.

    The first release stored a bound for them all the same, so results ask this too.
    """
    return steps is not None and steps < 3


_KINDS: tuple[type[Encoding], ...] = (NoEncoding, Distance, Walk, ShortestPath)
CHOICES = {kind.name: kind for kind in _KINDS}


def named(name: str, steps: int | None = None, radius: float | None = None) -> Encoding:
    """`steps` is the length of a walk; the others ignore it."""
    encoding = Walk(steps) if name == Walk.name else CHOICES[name]()
    return encoding if radius is None else Local(encoding, radius)


def choose(
    domain: Domain, name: str | None = None, steps: int | None = None, radius: float | None = None
) -> Encoding:
    """The named encoding, or the domain's default, once it is known to suit the domain."""
    name = domain.encodings[0] if name is None else name
    if name not in (offered := [own for own in domain.encodings if own in CHOICES]):
        raise ValueError(f"rpe must be one of {', '.join(offered)} for {domain.name}, got {name!r}")
    if steps is not None and name != Walk.name:
        raise ValueError(f"steps applies only to the walk encoding, not to {name}")
    if radius is not None and (Distance.name not in offered or CHOICES[name].is_random):
        raise ValueError(
            f"radius applies only to points, with the distance encoding or none; not to {domain.name}"
        )
    return named(name, steps, radius)


class _Stored(rpe.Bias):
    def __init__(self, values: Tensor) -> None:
        self.values = values

    def block(self, rows: slice, cols: slice) -> Tensor:
        return self.values[:, rows, cols]
