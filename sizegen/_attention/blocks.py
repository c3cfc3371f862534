"""Cuts a call into blocks of query rows, each of which fits a budget of memory."""

import bisect
import functools

import numpy as np

from sizegen._attention.call import Call

_TILE_ROWS = 64  # a smaller block would leave a kernel's tile partly empty
# One bit-parallel search serves 512 sources. On one large graph, an odd number would leave threads waiting.
_ROUND_ROWS = (1024, 512)

# The budgets are read at each use, and by type of device: a GPU needs more rows at once to be kept busy.
BYTES = {"cpu": 256 * 2**20, "gpu": 512 * 2**20}  # of one block's panels or scratch
PAIRS = {"cpu": 2**22, "gpu": 2**26}  # that plain torch computes at once; each has several temporaries


def byte_budget(call: Call) -> int:
    return BYTES["cpu" if call.query.is_cpu else "gpu"]


def pair_budget(call: Call) -> int:
    """For each batch and head."""
    return PAIRS["cpu" if call.query.is_cpu else "gpu"] // max(1, call.query.shape[0] * call.query.shape[1])


def width(call: Call, start: int, stop: int) -> int:
    """That of a per-pair operand for these rows."""
    if call.segments is None:
        return call.key.shape[2]
    of_rows, of_keys = (bounds.numpy() for bounds in call.bounds())
    first, last = of_rows.searchsorted([call.first_row + start, call.first_row + stop - 1], "right")
    return int(np.diff(of_keys[first - 1 : last + 1]).max(initial=0))


def row_blocks(
    call: Call, budget: int, within: range | None = None, *, per_pair: int = 0, per_row: int = 0
) -> list[tuple[int, int]]:
    """Consecutive blocks that each cost at most `budget`, or else are one tile high."""

    def cost(start: int, stop: int) -> int:
        return (stop - start) * (per_row + (per_pair and per_pair * width(call, start, stop)))

    start, end = (0, call.query.shape[2]) if within is None else (within.start, within.stop)
    blocks = []
    while start < end:
        rows = budget // max(1, cost(start, start + 1))
        if call.segments is not None and cost(start, min(end, start + rows)) > budget:
            rows = bisect.bisect(
                range(start + 1, start + rows + 1), budget, key=functools.partial(cost, start)
            )
        if rows < end - start:
            units = _ROUND_ROWS if call.segments is None else _ROUND_ROWS[1:]
            unit = next((unit for unit in units if unit <= rows), _TILE_ROWS)
            rows = max(_TILE_ROWS, rows - rows % unit)
        blocks.append((start, min(end, start + rows)))
        start += rows
    return blocks


def runs_of_segments(call: Call, pairs: int) -> list[int]:
    """Cuts for `Call.split`, such that a run, padded to its longest segment, has at most this many pairs.

    A segment that has more stands alone.
    """
    row_counts, key_counts = (bounds.diff().tolist() for bounds in call.bounds())
    cuts, rows, longest = [0], 0, 1
    for index, (own_rows, own_keys) in enumerate(zip(row_counts, key_counts, strict=True)):
        if index > 0 and (rows + own_rows) * max(longest, own_keys) > pairs:
            cuts.append(index)
            rows, longest = 0, 1
        rows, longest = rows + own_rows, max(longest, own_keys)
    return [*cuts, len(row_counts)]
