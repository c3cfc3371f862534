"""The encodings that `--rpe` names: each one's bias on a sample, its limit, its stability and its cost."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sizegen import rpe
from sizegen._checks import require_count
from sizegen.domains import Domain, Graphon, Tokens
from sizegen.domains._graphons import GraphonRule

NAMES = ("none", "distance", "walk", "shortest-path")
FARTHEST_HOP = 8  # that has its own entry in the shortest-path table
_LONGEST_WALK = 10_000

# Rough costs on a CPU, in pairs of tokens attended to. Estimates take only their ratios from here.
EDGE_WORK = 200.0  # sampling and sorting one non-zero
_PANEL_WORK = 1.5  # writing one pair's encoding and reading it back
_SCATTER_WORK = 4.0  # following one edge from one source
_SWEEP_WORK = 0.12  # one edge of a walk step for one source, with many sources side by side
_DENSE_WORK = 0.02  # one multiply-add of a matrix product
_BFS_WORK = 0.01  # one edge for one source, 512 of them at once

EDGE_BYTES = 48  # the peak for one non-zero, while its graph is built
_PANEL_BYTES = 2**30  # the attention op's cache and blocks, at most


@dataclass(frozen=True)
class Encoding:
    """One of `NAMES`. `steps` is the length of the walk."""

    name: str
    steps: int = 3

    @classmethod
    def choose(cls, domain: Domain, name: str | None = None, steps: int | None = None) -> "Encoding":
        """The named encoding, or the domain's default, once it is known to suit the domain."""
        name = domain.encodings[0] if name is None else name
        if name not in domain.encodings:
            raise ValueError(
                f"rpe must be one of {', '.join(domain.encodings)} for {domain.name}, got {name!r}"
            )
        if steps is not None and name != "walk":
            raise ValueError(f"steps applies only to the walk encoding, not to {name}")
        return cls(name) if steps is None else cls(name, checked_steps(steps))

    def settings(self) -> dict[str, Any]:
        return {"rpe": self.name} | ({"steps": self.steps} if self.name == "walk" else {})

    @property
    def num_parameters(self) -> int:
        return {"none": 0, "shortest-path": FARTHEST_HOP + 2}.get(self.name, 1)

    @property
    def has_limit(self) -> bool:
        """Whether it is defined on a quadrature rule. Hop counts on a graphon have no pointwise limit."""
        return self.name != "shortest-path"

    def bias(self, tokens: Tokens, parameters: Tensor) -> rpe.Bias | None:
        """The bias on a sample, or its limit on a rule. `parameters` is `([heads,] num_parameters)`."""
        parameters = torch.atleast_2d(parameters)
        if self.name == "none":
            return None
        if self.name == "distance":
            if tokens.points is None:
                raise ValueError("the distance encoding needs tokens with points")
            return rpe.Distance(tokens.points, parameters[:, 0])
        if self.name == "walk" and isinstance(tokens, GraphonRule):
            return _Stored(parameters[..., None] * walk_limit(tokens, self.steps))
        if tokens.graph is None:
            raise ValueError(f"the {self.name} encoding needs tokens with a graph")
        if self.name == "walk":
            return rpe.RandomWalk(tokens.graph, parameters, (self.steps,))
        return rpe.ShortestPath(tokens.graph, parameters)

    def stability(self, domain: Domain) -> float | None:
        """The paper's rho: a sampled value is within about n^-rho of its limit. None where none is known."""
        if self.name in ("none", "distance"):
            return math.inf
        if self.name == "walk" and isinstance(domain, Graphon) and domain._alpha > 0.5:
            return min(domain._alpha / 2, domain._alpha - 0.5)
        return None

    def bound_exponent(self, domain: Domain) -> float | None:
        """The exponent of the paper's bound, n^(-1 / (D + 2)) + n^-rho; None where it gives none."""
        rho = self.stability(domain)
        return None if rho is None or domain.dimension is None else -min(1 / (domain.dimension + 2), rho)

    def work(self, domain: Domain, n: int) -> float:
        """The cost of drawing n tokens and attending over them once, in pairs."""
        edges = domain._expected_edges(n)
        per_source = float(n)
        if self.name == "shortest-path":
            per_source += _PANEL_WORK * n + _BFS_WORK * min(edges, 64 * n)  # dense graphs exit early
        elif self.name == "walk":
            degree = reached = edges / n
            for _ in range(self.steps - 1):
                per_source += min(_SCATTER_WORK * reached * degree, _SWEEP_WORK * edges, _DENSE_WORK * n * n)
                reached = min(n, reached * degree)
            per_source += _PANEL_WORK * reached
        return n * per_source + EDGE_WORK * edges

    def memory(self, domain: Domain, n: int) -> float:
        """The bytes that a sample's graph and its encoding take."""
        panels = min(_PANEL_BYTES, 12 * n * n) if self.name in ("walk", "shortest-path") else 0
        return EDGE_BYTES * domain._expected_edges(n) + panels


def checked_steps(steps: int) -> int:
    return require_count("steps", steps, maximum=_LONGEST_WALK)


@functools.lru_cache(maxsize=2)  # an ascent asks for the same one at every step
def walk_limit(rule: GraphonRule, steps: int) -> Tensor:
    """The limit of n P^steps at the nodes of a graphon's rule, `(m, m)`.

    It is the `steps`-fold composition of K(x, y) = W(x, y) / the integral of W(x, z) dz.
    """
    assert rule.weights is not None
    affinity, masses = rule.affinity.double(), rule.weights.double()
    degrees = (affinity @ masses)[:, None]
    kernel = affinity / degrees.where(degrees > 0, 1)
    return ((kernel * masses).matrix_power(steps - 1) @ kernel).float()


class _Stored(rpe.Bias):
    def __init__(self, values: Tensor) -> None:
        self.values = values

    def block(self, rows: slice, cols: slice) -> Tensor:
        return self.values[:, rows, cols]
