"""A graph's encoding between some of its nodes as rows and others as keys. Every rank holds the whole graph."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sizegen._attention import blocks, cache
from sizegen._attention.call import Call
from sizegen._attention.plan import Plan, Side
from sizegen._attention.shares.whole import bounds_of
from sizegen._attention.skipping.hops import reversed_edges
from sizegen._bias import Panels, Term
from sizegen._graph import TILE_SOURCES, near_nodes


def source_of(term: Term, segments: Tensor | None) -> Panels:
    """Its panels are not compressed, so that columns can be cut from them."""
    assert term.kind._panels is not None
    return term.kind._panels(term, segments, False)


def reached(term: Term, rows: slice) -> Tensor:
    """Flags the nodes that the encoding does not hide from all these rows."""
    source = source_of(term, None)
    graph, reach = source.adjacency, source.reach()
    flags = torch.full((graph.num_nodes,), reach is None, device=graph.device)
    flags[rows] = True
    for _ in range(reach or 0):
        flags[graph.out_nodes[flags.repeat_interleave(graph.out_starts.diff())]] = True
    return flags


def panel(term: Term, call: Call, own: slice, rows: slice, keys: slice) -> Term:
    """For `rows`, which are among a rank's `own`. If the keys start inside a segment, it holds all the rows."""
    source, bounds = source_of(term, call.segments), bounds_of(call)[1].numpy()
    size = (own.stop - own.start) * blocks.width(call, own.start, own.stop) * source.bytes_per_pair
    # The searches reach all keys at once, so the panel is worth keeping for the other shares.
    if cache.fits(size * sum(other.kind._panels is not None for other in call.terms)):
        question = (type(source), source.variant, bounds.tobytes(), own.start, own.stop)
        made = cache.fetch(source.adjacency, question, size, lambda: source.make(range(own.start, own.stop)))
    else:
        own, made = rows, source.make(range(rows.start, rows.stop))
    skipped = max(0, keys.start - int(bounds[bounds.searchsorted(rows.start, "right") - 1]))
    columns = slice(skipped, skipped + keys.stop - keys.start)
    inside = slice(rows.start - own.start, rows.stop - own.start)
    return _with_parameters(term, {name: x[..., inside, columns] for name, x in made.operands.items()}, made)


def _with_parameters(term: Term, pairs: dict[str, Tensor], made: Term) -> Term:
    known = term.operands | pairs
    return made._replace(operands={name: known[name] for name in made.kind._roles})


def neighbourhoods(
    term: Term, whole: Call, call: Call, rows: slice, keys: slice, side: Side, on_host: bool
) -> Iterator[tuple[Plan, Term]]:
    """For an encoding with a reach: plans that cover one side of `call` in parts, with their panels."""
    source, device = source_of(term, whole.segments), call.query.device
    reach, graph = source.reach(), source.adjacency
    assert reach is not None
    outer, inner, edges = (rows, keys, graph) if side == "queries" else (keys, rows, reversed_edges(graph))
    tiles = call.shape().plan(side, TILE_SOURCES, False, torch.int64, device).tiles
    firsts = tiles[0, 0, :, 0].cpu().numpy() + outer.start
    order = torch.arange(graph.num_nodes, dtype=torch.int32, device=device)
    most, done = blocks.byte_budget(call) // TILE_SOURCES, 0
    while done < len(firsts):
        near = near_nodes(edges, order, bounds_of(whole)[1], firsts[done:], reach, most, on_host)
        kept = (inner.start <= near.nodes) & (near.nodes < inner.stop)
        stops = kept.cumsum(0)[near.starts[1:] - 1]
        plan = Plan(tiles[:, :, done : done + len(stops)], order[None], height=TILE_SOURCES)
        kept = kept.nonzero()[:, 0]
        kept = torch.nn.functional.pad(kept, (0, 1))  # never empty; no tile visits the last
        listed = source.listed(near.hops[kept])
        yield (
            plan.with_lists(near.nodes[kept] - inner.start, stops),
            _with_parameters(term, listed.operands, listed),
        )
        done += len(stops)


class Formula(NamedTuple):
    """The encoding as an unfused summand, for the reference. Each segment is a graph of its own."""

    parts: list[Term]
    bounds: Tensor

    @classmethod
    def of(cls, term: Term, call: Call) -> Self:
        bounds = bounds_of(call)[1]
        lengths = bounds.diff().tolist()
        return cls([term] if len(lengths) == 1 else list(term.kind._split(term, lengths, lengths)), bounds)

    def block(self, rows: slice, cols: slice) -> Tensor:
        segment = int(self.bounds.numpy().searchsorted(rows.start, "right")) - 1
        first = int(self.bounds[segment])
        rows, cols = (slice(span.start - first, span.stop - first) for span in (rows, cols))
        return self.parts[segment].block(rows, cols)[None]

    def tensors(self) -> list[Tensor]:
        return self.parts[0].tensors()
