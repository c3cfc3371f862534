"""Replaces a call's graphs by panels of their encodings: whole and cached where they fit, else by blocks."""

from collections.abc import Callable

from sizegen._attention import blocks, cache, skipping
from sizegen._attention.call import Call, Kernels
from sizegen._attention.plan import Side
from sizegen._bias import Panels, Term
from sizegen._graph import recycling
from sizegen._modes import without_autocast

_Visit = Callable[[Call, int, int], None]


def for_each_block(
    kernels: Kernels, call: Call, visit: _Visit, sides: tuple[Side, ...], *, compressed: bool = True
) -> None:
    """Call `visit(block, start, stop)` on blocks of the call's rows that the kernels can take.

    A block that comes with plans has all the rows, and its plans cover a part of one of these `sides`.
    Without `compressed`, every panel is one that plain torch can index.
    """
    for term in call.terms:
        if term.kind._panels is not None:
            # Autocast reaches inside an op, where it would round the matrix products of dense walks.
            with without_autocast(call.query.device):
                return _with_panels(
                    kernels, call, visit, sides, compressed and kernels.READS_COMPRESSED_PANELS
                )
    visit(call, 0, call.query.shape[2])


def _with_panels(
    kernels: Kernels, call: Call, visit: _Visit, sides: tuple[Side, ...], compressed: bool
) -> None:
    rows, nodes = call.query.shape[2], call.key.shape[2]
    sources = {
        index: term.kind._panels(term, call.segments, compressed)
        for index, term in enumerate(call.terms)
        if term.kind._panels is not None
    }
    index, source = next(iter(sources.items()))
    if len(sources) == 1 and (parts := skipping.neighbourhoods(kernels, call, source, sides)) is not None:
        for plans, panel in parts:
            visit(_with_panel(call, index, panel)._replace(plans=plans), 0, rows)
            del plans, panel  # before the next are made
        return

    cached_size, streamed = 0, {}
    for index, source in sources.items():
        size = (
            nodes
            * (nodes if call.segments is None else int(call.segments.diff().max()))
            * source.bytes_per_pair
        )
        # The terms of one call must fit together, or each would evict another at every call.
        if cache.fits(cached_size + size):
            cached_size += size
            call = _with_panel(call, index, _cached(source, size))
            if rows != nodes:
                own = call.terms[index].take(slice(call.first_row, call.first_row + rows))
                call = _with_panel(call, index, own)
        else:
            source.check()
            streamed[index] = source
    if not streamed:
        return visit(call, 0, rows)
    with recycling():
        _stream(call, streamed, visit)


def _with_panel(call: Call, index: int, panel: Term) -> Call:
    """The panel takes the term's place, and its parameters, so that their gradients keep their addresses."""
    known = call.terms[index].operands | panel.operands
    term = panel._replace(operands={name: known[name] for name in panel.kind._roles})
    return call._replace(terms=(*call.terms[:index], term, *call.terms[index + 1 :]))


def _cached(source: Panels, size: int) -> Term:
    def compute() -> Term:
        source.check()
        panel = source.make(range(source.adjacency.num_nodes))
        # A list fills only the start of its buffer, and the cache would not count the rest.
        lists = {
            name: x.clone() for name, x in panel.operands.items() if panel.kind._roles[name].per == "whole"
        }
        return panel._replace(operands=panel.operands | lists)

    segments = None if source.segments is None else source.segments.numpy().tobytes()
    return cache.fetch(source.adjacency, (type(source), source.variant, segments), size, compute)


def _stream(call: Call, sources: dict[int, Panels], visit: _Visit) -> None:
    """Plans blocks for compressed panels, and cuts one again if its panels turn out to have filled in."""

    def try_visit(start: int, stop: int, *, small: bool) -> bool:
        """The panels live only in here, so they are freed before the next ones are made."""
        block, rows = call.rows(start, stop), range(call.first_row + start, call.first_row + stop)
        for index, source in likeliest_to_fail:
            if (panel := source.make_small(rows) if small else source.make(rows)) is None:
                return False
            block = _with_panel(block, index, panel)
        visit(block, start, stop)
        return True

    likeliest_to_fail = sorted(
        sources.items(), key=lambda item: item[1].small_bytes_per_pair - item[1].bytes_per_pair
    )
    budget = blocks.byte_budget(call)
    most = sum(source.bytes_per_pair for source in sources.values())
    fewest = sum(source.small_bytes_per_pair for source in sources.values())
    for start, stop in blocks.row_blocks(call, budget, per_pair=fewest):
        parts = blocks.row_blocks(call, budget, range(start, stop), per_pair=most)
        if len(parts) == 1 or not try_visit(start, stop, small=True):
            for part in parts:
                try_visit(*part, small=False)
