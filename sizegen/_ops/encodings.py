"""Replaces a call's graphs by panels of their encodings: whole and cached where they fit, else by blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from torch import Tensor

from sizegen._graph.adjacency import Adjacency
from sizegen._graph.block import MAX_BYTE_HOPS, TiledWalks
from sizegen._graph.memory import recycling
from sizegen._graph.panels import MAX_TILED_BYTES, check_segments, hop_panel, tiled_walk_panel, walk_panel
from sizegen._ops import cache
from sizegen._ops.blocks import Planner, call_rows, term_rows
from sizegen._ops.call import Backend, Call, Kind, Term

_Panel = tuple[Tensor, ...]


def block_bytes(call: Call) -> int:
    """The memory of one block's panels or scratch. A GPU needs more rows at once to be kept busy."""
    return (512 if call.query.is_cuda else 256) * 2**20


class _Encoding(ABC):
    """A graph's term, whose `variant` tells it from other encodings of that graph."""

    variant: Hashable
    bytes_per_pair: int  # of `panel`, at most
    small_bytes_per_pair: int  # of `small_panel`

    def __init__(self, parameters: Tensor, graph: Sequence[Tensor], segments: Tensor | None) -> None:
        self.parameters, self.adjacency, self.segments = parameters, Adjacency(*graph), segments

    @abstractmethod
    def panel(self, rows: range) -> _Panel: ...

    def small_panel(self, rows: range) -> _Panel | None:
        """`panel`, unless that would take more than `small_bytes_per_pair`."""
        return self.panel(rows)

    @abstractmethod
    def term(self, panel: _Panel) -> Term: ...

    def check(self) -> None:
        if self.segments is not None:
            check_segments(self.adjacency, self.segments)

    def cached_panel(self, nodes: int, size: int) -> _Panel:
        def compute() -> _Panel:
            self.check()
            panel = self.panel(range(nodes))
            # The lists fill only the start of their buffer, and the cache would not count the rest.
            return panel._replace(entries=panel.entries.clone()) if isinstance(panel, TiledWalks) else panel

        segments = None if self.segments is None else self.segments.numpy().tobytes()
        return cache.fetch(self.adjacency, (self.variant, segments), size, compute)


class _Hops(_Encoding):
    def __init__(self, term: Term, segments: Tensor | None) -> None:
        table, *graph = term.tensors
        super().__init__(table, graph, segments)
        self.variant = self.cap = table.shape[1] - 2
        self.bytes_per_pair = self.small_bytes_per_pair = 1 if self.cap <= MAX_BYTE_HOPS else 4

    def panel(self, rows: range) -> _Panel:
        return (hop_panel(self.adjacency, rows, self.cap, self.segments),)

    def term(self, panel: _Panel) -> Term:
        return Term(Kind.HOPS, (self.parameters, *panel))


class _Walks(_Encoding):
    def __init__(self, term: Term, segments: Tensor | None, tiled: bool) -> None:
        weight, steps, *graph = term.tensors
        super().__init__(weight, graph, segments)
        self.steps, self.tiled = tuple(steps.tolist()), tiled
        self.variant = (self.steps, tiled)
        self.bytes_per_pair = self.small_bytes_per_pair = 4 * len(self.steps)
        if tiled:
            self.small_bytes_per_pair = MAX_TILED_BYTES * len(self.steps)

    def panel(self, rows: range) -> _Panel:
        panel = walk_panel(self.adjacency, rows, self.steps, self.segments, tiled=self.tiled)
        return (panel,) if isinstance(panel, Tensor) else panel

    def small_panel(self, rows: range) -> _Panel | None:
        return (
            tiled_walk_panel(self.adjacency, rows, self.steps, self.segments)
            if self.tiled
            else self.panel(rows)
        )

    def term(self, panel: _Panel) -> Term:
        return Term(
            Kind.TILED_WALKS if isinstance(panel, TiledWalks) else Kind.WALKS, (self.parameters, *panel)
        )


def for_each_block(backend: Backend, call: Call, visit: Callable[[Call, int, int], None]) -> None:
    """Call `visit(block, start, stop)` on blocks of the call's rows that the back end can take."""
    rows, nodes = call.query.shape[2], call.key.shape[2]
    graphs = [
        index for index, term in enumerate(call.terms) if term.kind in (Kind.GRAPH_HOPS, Kind.GRAPH_WALKS)
    ]
    if not graphs:
        return visit(call, 0, rows)

    width = nodes if call.segments is None else int(call.segments.diff().max())
    terms, cached_size = list(call.terms), 0
    streamed: dict[int, _Encoding] = {}
    for index in graphs:
        encoding = (
            _Hops(terms[index], call.segments)
            if terms[index].kind == Kind.GRAPH_HOPS
            else _Walks(terms[index], call.segments, backend.READS_TILED_WALKS)
        )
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

    def try_visit(start: int, stop: int, *, small: bool) -> bool:
        """The panels live only in here, so they are freed before the next ones are made."""
        block, rows = call_rows(call, start, stop), range(call.first_row + start, call.first_row + stop)
        terms = list(block.terms)
        for index, encoding in walks_first:
            if (panel := encoding.small_panel(rows) if small else encoding.panel(rows)) is None:
                return False
            terms[index] = encoding.term(panel)
        visit(replace(block, terms=tuple(terms)), start, stop)
        return True

    walks_first = sorted(encodings.items(), key=lambda item: isinstance(item[1], _Hops))  # only they can fail
    planner, budget = Planner(call), block_bytes(call)
    most = sum(encoding.bytes_per_pair for encoding in encodings.values())
    fewest = sum(encoding.small_bytes_per_pair for encoding in encodings.values())
    for start, stop in planner.blocks(budget, cost_per_pair=fewest):
        parts = planner.blocks(budget, range(start, stop), cost_per_pair=most)
        if len(parts) == 1 or not try_visit(start, stop, small=True):
            for part in parts:
                try_visit(*part, small=False)
