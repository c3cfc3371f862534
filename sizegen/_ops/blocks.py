"""Cuts a call into blocks of query rows."""

import bisect
import itertools
from dataclasses import replace
from typing import Any

from sizegen._ops.call import Call, Gradients, Kind, Rows

_TILE_ROWS = 64  # a smaller block would leave a kernel's tile partly empty
_BFS_ROWS = 512  # sources that one bit-parallel search serves

# For each kind, which of its tensors has one entry a row, and along which dimension.
_ROW_AXIS = {
    Kind.DENSE: (0, 2),
    Kind.DISTANCE: (1, 1),
    Kind.RADIAL: (1, 1),
    Kind.LOW_RANK: (0, 2),
    Kind.HOPS: (1, 0),
    Kind.WALKS: (1, 1),
    Kind.TILED_WALKS: (1, 0),
}


class Planner:
    """Chooses blocks for a call. Rows count from the call's first row."""

    def __init__(self, call: Call) -> None:
        self.first_row, self.rows, self.keys = call.first_row, call.query.shape[2], call.key.shape[2]
        self.bounds = None if call.segments is None else call.segments.tolist()

    def segments_touching(self, start: int, stop: int) -> list[tuple[int, int]]:
        assert self.bounds is not None
        first = bisect.bisect_right(self.bounds, self.first_row + start) - 1
        last = bisect.bisect_left(self.bounds, self.first_row + stop)
        return [
            (begin, end) for begin, end in itertools.pairwise(self.bounds[first : last + 1]) if begin < end
        ]

    def width(self, start: int, stop: int) -> int:
        """The width of a panel for these rows."""
        if self.bounds is None:
            return self.keys
        return max(end - begin for begin, end in self.segments_touching(start, stop))

    def blocks(
        self, budget: int, within: range | None = None, *, cost_per_pair: int = 0, cost_per_row: int = 0
    ) -> list[tuple[int, int]]:
        """Consecutive blocks that each cost at most `budget`, or else are one tile high."""
        start, end = (0, self.rows) if within is None else (within.start, within.stop)

        def stop_for(start: int, width: int) -> int:
            rows = budget // max(1, cost_per_pair * width + cost_per_row)
            if rows >= end - start:
                return end
            rows -= rows % (_BFS_ROWS if rows > _BFS_ROWS else _TILE_ROWS)
            return min(end, start + max(rows, _TILE_ROWS))

        blocks = []
        while start < end:
            farthest = stop_for(start, self.width(start, start + 1))
            stop = stop_for(start, self.width(start, farthest))
            blocks.append((start, stop))
            start = stop
        return blocks


def term_rows(kind: Kind, tensors: tuple[Any, ...], start: int, stop: int) -> tuple[Any, ...]:
    """A term's tensors, or their gradient buffers, for these rows."""
    if kind not in _ROW_AXIS:
        return tensors
    index, axis = _ROW_AXIS[kind]
    tensor = tensors[index]
    if tensor is None or tensor.shape[axis] == 1:
        return tensors
    return (*tensors[:index], tensor.narrow(axis, start, stop - start), *tensors[index + 1 :])


def call_rows(call: Call, start: int, stop: int) -> Call:
    if stop - start == call.query.shape[2]:
        return call
    return replace(
        call,
        query=call.query[:, :, start:stop],
        terms=tuple(
            term._replace(tensors=term_rows(term.kind, term.tensors, start, stop)) for term in call.terms
        ),
        first_row=call.first_row + start,
        row_weight=None if call.row_weight is None else call.row_weight[:, start:stop],
    )


def saved_rows(rows: Rows, start: int, stop: int) -> Rows:
    return Rows(rows.output[:, :, start:stop], rows.statistics[..., start:stop])


def gradient_rows(into: Gradients, call: Call, start: int, stop: int) -> Gradients:
    terms = zip(call.terms, into.terms, strict=True)
    return into._replace(
        query=None if into.query is None else into.query[:, :, start:stop],
        terms=tuple(term_rows(term.kind, buffers, start, stop) for term, buffers in terms),
    )
