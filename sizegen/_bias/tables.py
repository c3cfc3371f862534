"""Reading a table of per-head parameters, `(H, T)`, for pairs and for tiles."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sizegen._bias.intervals import Interval

# A search asks at every level of its tree. It passes views of its own, which die with it.
_envelopes, _ranges = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_MOST_ENVELOPED = 2**18  # columns; the envelopes take 32 bytes for each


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


def table_range(table: Tensor, columns: Interval) -> Interval:
    """Of `table[h, low : high + 1]`, in float64, for columns `(H|1, tiles|1)`. It is exact for a single column."""
    if table not in _ranges:
        if table.shape[1] > _MOST_ENVELOPED:
            _ranges[table] = [end.double()[:, None] for end in table.aminmax(dim=1)]
        else:
            signed = torch.stack([-table.double(), table.double()])
            _ranges[table] = signed.cummax(2).values, signed.flip(2).cummax(2).values.flip(2)
    heads = torch.arange(len(table), device=table.device)[:, None]
    first, last = (end.clamp(0, table.shape[1] - 1).long() for end in columns)
    low, high = _ranges[table]
    if table.shape[1] <= _MOST_ENVELOPED:
        least, high = torch.minimum(low[:, heads, last], high[:, heads, first])
        low = -least
    single = table[heads, first].double()
    return Interval(single.where(first == last, low), single.where(first == last, high))
