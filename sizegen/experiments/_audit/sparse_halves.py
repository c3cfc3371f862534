"""Two half-sized samples of a sparse graphon that share the noise of the whole sample's edges.

A smaller sample is denser, so the subgraph on half of the nodes has too few edges. Drawing them anew would leave
their noise in the paired step. Instead, nodes of the same rank in latent order are partners, and an edge between
the halves moves into one of them, with one end replaced by its partner. Thinning those edges, and adding some
fresh ones, gives every pair exactly its probability, independently.
"""

import torch
from torch import Tensor

from sizegen._graph import Graph
from sizegen.domains import Graphon, Tokens


def sparse_halves(
    graphon: Graphon, tokens: Tokens, parts: list[Tensor], probes: int, generator: torch.Generator
) -> list[Tokens]:
    """`parts` are the rows of the two halves, each of which starts with the same `probes` rows."""
    assert tokens.points is not None and tokens.graph is not None
    latent, edges = tokens.points[:, 0].double(), tokens.graph.edge_index
    parts = [rows.to(latent.device) for rows in parts]
    halves = []
    for rows, others in (parts, parts[::-1]):
        half = _Half(graphon, latent, rows, others, probes)
        graph = Graph(half.edges(edges, generator), len(rows))
        halves.append(Tokens(tokens.features[rows], tokens.points[rows], graph))
    return halves


class _Half:
    """A pair of its nodes is `(2, m)`, in its own numbering, with the lower rank first."""

    def __init__(self, graphon: Graphon, latent: Tensor, rows: Tensor, others: Tensor, probes: int) -> None:
        self._graphon, self._latent, self._probes = graphon, latent, probes
        order, other_order = (latent[own[probes:]].argsort(stable=True) + probes for own in (rows, others))
        self._rank = torch.arange(len(rows), device=rows.device)  # probes rank lowest
        self._rank[order] = self._rank[probes:].clone()
        self._rows, self._partners = rows, rows.clone()
        self._partners[order] = others[other_order]

    def edges(self, whole: Tensor, generator: torch.Generator) -> Tensor:
        def thinned(pairs: Tensor, shares: Tensor) -> Tensor:
            draws = torch.rand(len(shares), generator=generator, device=shares.device, dtype=shares.dtype)
            return pairs[:, draws < shares]

        own, moved = self._pairs(whole, self._rows), self._pairs(whole, self._partners)
        _, lacking, offered = self._probabilities(moved)
        moved = thinned(moved, (lacking / offered).where(offered > 0, 0))

        drawn = self._graphon._sample_at(self._latent[self._rows], generator).graph
        assert drawn is not None
        fresh = self._ordered(drawn.edge_index)
        wanted, lacking, offered = self._probabilities(fresh)
        fresh = thinned(fresh, (lacking - offered) / (1 - offered) / wanted)
        return torch.cat([own, moved, fresh], 1)

    def _pairs(self, whole: Tensor, far_ends: Tensor) -> Tensor:
        """The pairs (u, v) for which the whole sample joins u's row to `far_ends[v]`."""
        places = whole.new_full((2, len(self._latent)), -1)
        places[0, self._rows] = places[1, far_ends] = torch.arange(len(self._rows), device=whole.device)
        pairs = places.gather(1, whole)
        return self._ordered(pairs[:, (pairs >= 0).all(0)])

    def _ordered(self, pairs: Tensor) -> Tensor:
        return pairs[:, self._rank[pairs[0]] < self._rank[pairs[1]]]

    def _probabilities(self, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of an edge in the half; of one given that the whole sample has none there; and of one moving there."""
        graphon, (first, second) = self._graphon, pairs
        x, in_whole = self._latent[self._rows[first]], graphon._sparsity(len(self._latent))
        affinity = graphon._evaluate(x, self._latent[self._rows[second]])
        wanted, present = graphon._sparsity(len(self._rows)) * affinity, in_whole * affinity
        offered = in_whole * graphon._evaluate(x, self._latent[self._partners[second]])
        return wanted, (wanted - present) / (1 - present), offered * (first >= self._probes)
