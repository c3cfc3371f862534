"""Replaces a call's graphs by panels of their encodings: whole and cached where they fit, else by blocks."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from sizegen._graph.adjacency import Adjacency
from sizegen._graph.memory import recycling
from sizegen._graph.panels import MAX_TILED_BYTES, check_segments, hop_panel, tiled_walk_panel, walk_panel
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
        # The same for `small_panel`.
        self.tiles = bool(self.steps) and self.adjacency.device.type == "cpu"
        self.fewest_bytes_per_pair = self.bytes_per_pair
        if self.steps and self.tiles:
            self.fewest_bytes_per_pair = MAX_TILED_BYTES * len(self.steps)

    def check(self) -> None:
        if self.segments is not None:
            check_segments(self.adjacency, self.segments)

    def panel(self, rows: range) -> tuple[Tensor, ...]:
        if self.steps is None:
            return (hop_panel(self.adjacency, rows, self.cap, self.segments),)
        panel = walk_panel(self.adjacency, rows, self.steps, self.segments)
        return (panel,) if isinstance(panel, Tensor) else tuple(panel)

    def small_panel(self, rows: range) -> tuple[Tensor, ...] | None:
        if self.steps and self.tiles:
            return tiled_walk_panel(self.adjacency, rows, self.steps, self.segments)
        return self.panel(rows)

    def cached_panel(self, nodes: int, size: int) -> tuple[Tensor, ...]:
        def compute() -> tuple[Tensor, ...]:
            self.check()
            return self.panel(range(nodes))

        segments = None if self.segments is None else self.segments.numpy().tobytes()
        return cache.fetch(self.adjacency, (self.steps or self.cap, segments), size, compute)

    def term(self, panel: tuple[Tensor, ...]) -> Term:
        kind = Kind.HOPS if self.steps is None else Kind.WALKS if len(panel) == 1 else Kind.TILED_WALKS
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
    with recycling():
        _stream(call, streamed, visit)


def _stream(call: Call, encodings: dict[int, _Encoding], visit: Callable[[Call, int, int], None]) -> None:
    """Plans blocks for compressed panels, and cuts one again if its walks turn out to have filled in."""

    def try_visit(
        start: int, stop: int, make: Callable[[_Encoding, range], tuple[Tensor, ...] | None]
    ) -> bool:
        """The panels live only in here, so they are freed before the next ones are made."""
        block = call_rows(call, start, stop)
        terms = list(block.terms)
        for index, encoding in sorted(encodings.items(), key=lambda item: not item[1].tiles):
            if (panel := make(encoding, range(call.first_row + start, call.first_row + stop))) is None:
                return False
            terms[index] = encoding.term(panel)
        visit(replace(block, terms=tuple(terms)), start, stop)
        return True

    planner, budget = Planner(call), block_bytes(call)
    most = sum(encoding.bytes_per_pair for encoding in encodings.values())
    fewest = sum(encoding.fewest_bytes_per_pair for encoding in encodings.values())
    for start, stop in planner.blocks(budget, cost_per_pair=fewest):
        parts = planner.blocks(budget, range(start, stop), cost_per_pair=most)
        if len(parts) == 1 or not try_visit(start, stop, _Encoding.small_panel):
            for part in parts:
                try_visit(*part, _Encoding.panel)
