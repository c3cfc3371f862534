"""Reading a table of per-head parameters, `(H, T)`, for pairs and for tiles."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sizegen._bias.intervals import Interval

# A search asks at every level of its tree. It passes views of its own, which die with it.
_envelopes = WeakIdKeyDictionary()


def look_up(table: Tensor, columns: Tensor) -> Tensor:
    """`table[:, columns]`. Torch adds up its gradient pair by pair, which float32 is too short for."""
    if not table.requires_grad or table.is_mps:
        return table[:, columns]
    return table.double()[:, columns].to(table.dtype)


def visible_columns(table: Tensor) -> tuple[int, int]:
    """The first and the last column that is not -inf in every head; column 0 if there is none."""
    columns = (table != -torch.inf).any(0).nonzero()[:, 0].tolist() or [0]
    return columns[0], columns[-1]


def table_bound(table: Tensor, columns: Interval) -> Tensor:
    """A bound on `table[h, low : high + 1]`, for columns `(1, tiles)` that are clamped to the table first.

    It is tight for a table that rises to one peak, and costs nothing for each column of each tile.
    """
    if table not in _envelopes:
        _envelopes[table] = table.cummax(1).values, table.flip(1).cummax(1).values.flip(1)
    up_to, onwards = _envelopes[table]
    last_column = table.shape[1] - 1
    first = columns.low[0].nan_to_num(0).clamp(0, last_column).long()
    last = columns.high[0].nan_to_num(last_column).clamp(0, last_column).long()
    return torch.minimum(up_to[:, last], onwards[:, first])
