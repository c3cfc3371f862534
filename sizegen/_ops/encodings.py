"""Replaces a call's graphs by panels of their encodings: whole and cached where they fit, else by blocks."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from sizegen._graph.memory import recycling
from sizegen._graph.panels import Adjacency, check_segments, hop_panel, walk_panel
from sizegen._ops import cache
from sizegen._ops.blocks import Planner, call_rows, term_rows
from sizegen._ops.call import Call, Kind, Term


def block_bytes(call: Call) -> int:
    """The memory of one block's panels or scratch. A GPU needs more rows at once to be kept busy."""
    return (512 if call.query.is_cuda else 256) * 2**20


class _Encoding:
    def __init__(self, term: Term, segments: Tensor | None) -> None:
        self.parameters, *graph = term.tensors
        self.steps = tuple(graph.pop(0).tolist()) if term.kind == Kind.GRAPH_WALKS else None
        self.cap = self.parameters.shape[1] - 2
        self.adjacency = Adjacency(*graph)
        self.segments = segments
        self.bytes_per_pair = 4 * len(self.steps) if self.steps else 1 if self.cap < 255 else 4

    def check(self) -> None:
        if self.segments is not None:
            check_segments(self.adjacency, self.segments)

    def panel(self, rows: range) -> tuple[Tensor, ...]:
        if self.steps is None:
            return (hop_panel(self.adjacency, rows, self.cap, self.segments),)
        panel = walk_panel(self.adjacency, rows, self.steps, self.segments)
        return (panel,) if isinstance(panel, Tensor) else tuple(panel)

    def cached_panel(self, nodes: int, size: int) -> tuple[Tensor, ...]:
        def compute() -> tuple[Tensor, ...]:
            self.check()
            return self.panel(range(nodes))

        segments = None if self.segments is None else self.segments.numpy().tobytes()
        return cache.fetch(self.adjacency, (self.steps or self.cap, segments), size, compute)

    def term(self, panel: tuple[Tensor, ...]) -> Term:
        kind = Kind.HOPS if self.steps is None else Kind.WALKS if len(panel) == 1 else Kind.SPARSE_WALKS
        return Term(kind, (self.parameters, *panel))


def for_each_block(call: Call, visit: Callable[[Call, int, int], None]) -> None:
    """Call `visit(block, start, stop)` on blocks of the call's rows that a back end can take."""
    rows, nodes = call.query.shape[2], call.key.shape[2]
    graphs = [
        index for index, term in enumerate(call.terms) if term.kind in (Kind.GRAPH_HOPS, Kind.GRAPH_WALKS)
    ]
    if not graphs:
        return visit(call, 0, rows)

    width = nodes if call.segments is None else int(call.segments.diff().max())
    terms, streamed, cached_size = list(call.terms), {}, 0
    for index in graphs:
        encoding = _Encoding(terms[index], call.segments)
        size = nodes * width * encoding.bytes_per_pair
        # The terms of one call must fit together, or each would evict another at every call.
        if cache.fits(cached_size + size):
            cached_size += size
            whole = encoding.term(encoding.cached_panel(nodes, size))
            terms[index] = Term(whole.kind, term_rows(*whole[:2], call.first_row, call.first_row + rows))
        else:
            encoding.check()
            streamed[index] = encoding
    call = replace(call, terms=tuple(terms))
    if not streamed:
        return visit(call, 0, rows)

    def with_panels(block: Call) -> Call:
        sources = range(block.first_row, block.first_row + block.query.shape[2])
        panels = {index: encoding.term(encoding.panel(sources)) for index, encoding in streamed.items()}
        return replace(block, terms=tuple(panels.get(index, term) for index, term in enumerate(block.terms)))

    bytes_per_pair = sum(encoding.bytes_per_pair for encoding in streamed.values())
    with recycling():
        for start, stop in Planner(call).blocks(block_bytes(call), cost_per_pair=bytes_per_pair):
            # No name holds the panels, so they are freed before the next ones are made.
            visit(with_panels(call_rows(call, start, stop)), start, stop)
