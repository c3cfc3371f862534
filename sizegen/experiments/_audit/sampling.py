"""The samples of an audit: with probes first, without replacement, and split into halves."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sizegen import domains
from sizegen._graph import Graph
from sizegen._graph_matrices import induced_subgraph, to_matrix
from sizegen.domains import Domain, Graphon, LargeGraph, PointSet, Tokens
from sizegen.experiments._audit.sparse_halves import sparse_halves
from sizegen.experiments._runner import Context

Source = Domain | Graph | Tensor | np.ndarray | str | os.PathLike[str]


def as_domain(given: Any) -> Domain:
    if isinstance(given, Graph):
        return LargeGraph(given)
    if isinstance(given, Tensor | np.ndarray):
        return PointSet(
            given.detach().cpu().double() if isinstance(given, Tensor) else given, normalise=False
        )
    if not isinstance(given, Domain | str | os.PathLike):
        raise TypeError(
            "domain must be a Domain, a Graph, an array, a name or a file, or a list of those; "
            f"not {type(given).__name__}"
        )
    return domains.load(given)


def token_count(domain: Domain) -> int | None:
    """None unless the domain is finite."""
    return len(domain) if isinstance(domain, LargeGraph | PointSet) else None


@dataclass
class Sampler:
    """Of one domain, whose reference is its `whole` or samples. `index` is its place in the audit's list."""

    domain: Domain
    index: int
    probes: int
    replacement: bool
    reference_size: int
    whole: bool

    def sample(self, n: int, generator: torch.Generator, context: Context) -> Tokens:
        count, fresh = token_count(self.domain), n - self.probes
        if not self.probes and (self.replacement or count is None):
            return self.domain.sample(n, generator)
        if count is not None:
            # NumPy draws without replacement in time n, and torch in time `count`.
            seed = torch.randint(2**62, (), generator=generator, device=generator.device)
            random, probes = np.random.default_rng(int(seed)), self._probe_rows(context)
            if self.replacement:
                return self._rows(np.r_[probes, random.integers(count, size=fresh)], context)
            rows = random.choice(count, n, replace=False)
            return self._rows(np.r_[probes, rows[~np.isin(rows, probes)][:fresh]], context)
        fixed = context.generator("probes", self.index)
        if isinstance(self.domain, Graphon):
            parts = ((self.probes, fixed), (fresh, generator))
            latent = [
                torch.rand(size, generator=own, device=own.device, dtype=torch.float64) for size, own in parts
            ]
            return self.domain._sample_at(torch.cat(latent), generator)
        first, rest = self.domain.sample(self.probes, fixed), self.domain.sample(fresh, generator)
        if not self._is_divisible(first):
            raise ValueError(
                f"probes cannot be joined to the samples of {self.domain.name}, which hold more than features and "
                "points; pass a Graph or a Graphon"
            )
        points = (
            None if first.points is None or rest.points is None else torch.cat([first.points, rest.points])
        )
        return Tokens(torch.cat([first.features, rest.features]), points)

    def halves(self, tokens: Tokens, generator: torch.Generator, context: Context) -> list[Tokens]:
        """Two samples of half the size, each after the probes. Where possible they are made of `tokens`."""
        half = (len(tokens) - self.probes) // 2
        if not self._is_divisible(tokens):
            return [self.sample(self.probes + half, generator, context) for _ in range(2)]
        starts = (self.probes, self.probes + half)
        parts = [torch.cat([torch.arange(self.probes), start + torch.arange(half)]) for start in starts]
        if isinstance(self.domain, Graphon) and self.domain._alpha < 1:
            return sparse_halves(self.domain, tokens, parts, self.probes, generator)
        matrix = None if tokens.graph is None else to_matrix(tokens.graph)
        return [_take(tokens, matrix, rows) for rows in parts]

    def everything(self, context: Context) -> Tokens:
        """The whole of a finite domain."""
        probes = self._probe_rows(context)
        return self._rows(np.r_[probes, np.delete(np.arange(len(self._all[0])), probes)], context)

    def _is_divisible(self, tokens: Tokens) -> bool:
        """Whether some of its tokens are a sample too. A user's own graph may join, say, nearest neighbours."""
        known_edges = tokens.graph is None or isinstance(self.domain, Graphon | LargeGraph)
        return type(tokens) is Tokens and tokens.weights is None and known_edges

    @functools.cached_property
    def _all(self) -> tuple[Tokens, sparse.csr_array | None]:
        rule = self.domain.quadrature(token_count(self.domain) or 0)
        assert rule is not None
        return Tokens(rule.features, rule.points, rule.graph), None if rule.graph is None else to_matrix(
            rule.graph
        )

    def _probe_rows(self, context: Context) -> np.ndarray:
        random = np.random.default_rng(context.seed_for("probes", self.index))
        return random.choice(len(self._all[0]), self.probes, replace=False)

    def _rows(self, rows: np.ndarray, context: Context) -> Tokens:
        return _take(*self._all, torch.from_numpy(rows)).to(context.device)


def _take(tokens: Tokens, matrix: sparse.csr_array | None, rows: Tensor) -> Tokens:
    graph = tokens.graph
    if graph is not None and matrix is not None:
        graph = induced_subgraph(matrix, rows, graph.directed, graph.device)
    return Tokens(tokens.features[rows], None if tokens.points is None else tokens.points[rows], graph)
