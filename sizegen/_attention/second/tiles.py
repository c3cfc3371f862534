"""Groups a plan's tiles, so that one torch call serves many, and moves their share of a tensor out and back.

In a group, the axis of its N tiles takes the place of the batch. Each tile has all the keys that its rows see.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._attention.call import Call
from sizegen._attention.plan import LEAF, Plan
from sizegen._bias import Role

# Pairs of all heads in a group, by type of device. Each has some tens of temporaries, which should stay in a cache.
CELLS = {"cpu": 2**19, "gpu": 2**23}
# A tile's keys are copied and summed into for however few rows, so this many rows may take this much more.
_FEWEST_ROWS, _MOST_EXCESS = 32, 4


class Tiles(NamedTuple):
    """A short tile repeats its last row and its last key."""

    batch: Tensor  # (N,)
    rows: Tensor  # (N, height)
    keys: Tensor  # (N, width)
    real: Tensor  # (N, 1, height, width): neither token is such a repeat
    origin: Tensor  # (N, 1): the key in column 0 of a panel
    lanes: Tensor  # (N, height): each row's rank in the plan's uncut tile
    places: Tensor  # (N, width): those of the keys, in the plan's lists

    def take(self, role: Role, tensor: Tensor, heads: int = 0, listed: bool = False) -> Tensor:
        """An operand's share. With `heads`, a per-token one is repeated to have that many."""
        if role.per == "pair":
            return tensor[self._pairs(role, tensor, listed)]
        if role.per not in ("query", "key"):
            return tensor
        lines = self._lines(role, tensor, heads)
        return tensor.flatten(0, 2).index_select(0, lines.view(-1)).view(*lines.shape, tensor.shape[3])

    def add(self, role: Role, total: Tensor, share: Tensor) -> None:
        """The transpose of `take`."""
        if role.per == "pair":
            total.index_put_(self._pairs(role, total, False), share, accumulate=True)
        elif role.per in ("query", "key"):
            lines = self._lines(role, total, share.shape[1])
            total.flatten(0, 2).index_add_(0, lines.view(-1), share.flatten(0, 2).to(total.dtype))
        else:
            total += share

    def _lines(self, role: Role, tensor: Tensor, heads: int) -> Tensor:
        batch, own_heads, count, _ = tensor.shape
        head = torch.arange(heads or own_heads, device=tensor.device) * own_heads // (heads or own_heads)
        firsts = (self.batch[:, None] % batch * own_heads + head) * count
        return firsts[..., None] + (self.rows if role.per == "query" else self.keys)[:, None]

    def _pairs(self, role: Role, tensor: Tensor, listed: bool) -> tuple[Any, ...]:
        """Without heads, the tiles take the operand's second axis."""
        if listed:
            return slice(None), 0, self.places[:, None], self.lanes[..., None]
        first = self.rows.new_zeros(1, 1, 1)
        rows = self.rows[..., None] if tensor.shape[2] > 1 else first
        columns = (self.keys - self.origin)[:, None] if tensor.shape[3] > 1 else first
        if not role.heads:
            return slice(None), 0, rows, columns
        heads = torch.arange(tensor.shape[1], device=tensor.device)[:, None, None]
        return (self.batch % len(tensor)).view(-1, 1, 1, 1), heads, rows[:, None], columns[:, None]


def groups(call: Call, least_cells: int) -> Iterator[Tiles]:
    """Of a planned call whose heads share a plan. A group may have `least_cells`, whatever the budget."""
    batch, heads = call.query.shape[:2]
    plan = call.plan("queries", LEAF, torch.int64)
    pairs = max(CELLS["cpu" if call.query.is_cpu else "gpu"], least_cells) // heads
    table = plan.tiles[:, 0].expand(batch, -1, -1).flatten(0, 1).cpu().numpy()
    table = _cut(np.column_stack([table, np.arange(batch).repeat(plan.tiles.shape[2])]), pairs)
    heights, widths = table[:, 1] - table[:, 0], table[:, 3] - table[:, 2]
    order = np.lexsort((-heights, -widths))  # so that a group's tiles are alike, and little is padding
    heights, widths, on_device = heights[order], widths[order], torch.from_numpy(table[order]).to(plan.tiles)
    first = 0
    while first < len(order):
        width = int(widths[first])
        ahead = slice(first, first + max(1, pairs // (width * int(heights[first]))))
        tallest = np.maximum.accumulate(heights[ahead])
        fits = (tallest * np.arange(1, len(tallest) + 1) * width <= pairs) & (2 * widths[ahead] >= width)
        count = max(1, int(fits.sum()))
        yield _listed(plan, on_device[first : first + count], int(tallest[count - 1]), width)
        first += count


def _cut(table: np.ndarray, pairs: int) -> np.ndarray:
    """Cuts wide tiles into fewer rows, drops those without keys, and adds each one's first lane as a column."""
    table = table[table[:, 3] > table[:, 2]]
    fitting = pairs / (table[:, 3] - table[:, 2])
    heights = np.maximum(fitting, np.minimum(_MOST_EXCESS * fitting, _FEWEST_ROWS)).clip(1, LEAF)
    heights = 2 ** np.log2(heights).astype(np.int64)
    counts = -((table[:, 0] - table[:, 1]) // heights)
    table, heights = table.repeat(counts, 0), heights.repeat(counts)
    lanes = (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts)) * heights
    table[:, 0] += lanes
    table[:, 1] = np.minimum(table[:, 1], table[:, 0] + heights)
    return np.column_stack([table, lanes])


def _listed(plan: Plan, table: Tensor, height: int, width: int) -> Tiles:
    start, stop, first, last, origin, _, first_visit, batch, lane = table[..., None].unbind(1)
    rows, keys = (torch.arange(size, device=table.device) for size in (height, width))
    real = (start + rows < stop)[:, None, :, None] & (first + keys < last)[:, None, None]
    rows = (start + rows).minimum(stop - 1)
    lanes = rows - start + lane
    keys = places = (first + keys).minimum(last - 1)
    if plan.visits is not None:
        keys = plan.visits[first_visit + places // plan.width] + places % plan.width
    if plan.outer_order is not None:
        rows = plan.outer_order[batch % len(plan.outer_order), rows].long()
    if plan.inner_order is not None:
        keys = plan.inner_order[batch % len(plan.inner_order), keys].long()
    return Tiles(batch[:, 0], rows, keys, real, origin, lanes, places)
