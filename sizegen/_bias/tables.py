"""Reading a table of per-head parameters, `(H, T)`, for pairs and for tiles."""

import torch
from torch import Tensor

from sizegen._bias.intervals import Interval


def look_up(table: Tensor, columns: Tensor) -> Tensor:
    """`table[:, columns]`. Torch adds up its gradient pair by pair, which float32 is too short for."""
    if not table.requires_grad or table.is_mps:
        return table[:, columns]
    return table.double()[:, columns].to(table.dtype)


def table_range(table: Tensor, columns: Interval) -> Interval:
    """Bounds on `table[h, low : high + 1]`, for columns `(..., 1, tiles)` that are clamped to the table first.

    They are tight for a table that rises to one peak, and cost nothing for each column of each tile.
    """
    heads = torch.arange(len(table), device=table.device)[:, None]
    first, last = (column.clamp(0, table.shape[1] - 1).long() for column in columns)

    def largest(values: Tensor) -> Tensor:
        up_to, onwards = values.cummax(1).values, values.flip(1).cummax(1).values.flip(1)
        return torch.minimum(up_to[heads, last], onwards[heads, first])

    return Interval(-largest(-table), largest(table))
