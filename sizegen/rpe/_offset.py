"""The encoding of the offset between two positions of a sequence."""

import warnings
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from sizegen._bias import Encoding, Interval, Layout, look_up, per_head, span_of, table_range

_FARTHEST_START = 2**50  # from here on every pair reads an end of the table


class Offset(Encoding, name="offset"):
    """`table[h, clamp(j - i, -R, R) + R]`. T5's bias is of this form, with R = 128.

    Args:
        table: `(H, 2R + 1)`. An entry of -inf hides its pairs.
        query_start: The position of the first query, for decoding against cached keys.
    """

    _roles: ClassVar = {"table": per_head("(H, 2R + 1)")}
    _number_types: ClassVar = {"query_start": int}

    def __init__(self, table: Tensor, *, query_start: int = 0) -> None:
        self.table = table
        self.query_start = query_start
        Offset._validate(self)

    def _validate(self) -> None:
        super()._validate()
        if self.table.shape[1] % 2 == 0:
            raise ValueError(f"table must have an odd number of columns, 2R + 1, not {self.table.shape[1]}")
        start = self.query_start
        is_index = isinstance(start, Tensor) and start.ndim == 0 and not start.is_floating_point()
        if not is_index and not isinstance(start, (int, np.integer, torch.SymInt)):
            raise TypeError(f"query_start must be an integer, not {type(start).__name__}")

    def _check(self, layout: Layout) -> None:
        if layout.causal and not torch.compiler.is_compiling():
            queries, keys = layout.queries, layout.keys
            if self.query_start > 0 and queries < keys:
                warnings.warn(
                    "is_causal=True ignores Offset's query_start, so the first query sees the first key alone. "
                    "To decode against cached keys, pass "
                    "attn_mask=torch.nn.attention.bias.causal_lower_right(L, S) in place of is_causal",
                    stacklevel=5,
                )

    def _numbers(self) -> dict[str, int]:
        start = (
            int(self.query_start) if isinstance(self.query_start, (np.integer, Tensor)) else self.query_start
        )
        return {"query_start": max(-_FARTHEST_START, min(start, _FARTHEST_START))}

    @staticmethod
    def _formula(rows: slice, cols: slice, table: Tensor, query_start: int) -> Tensor:
        reach = table.shape[1] // 2
        i = torch.arange(*span_of("rows", rows), device=table.device) + query_start
        j = torch.arange(*span_of("cols", cols), device=table.device)
        return look_up(table, (j - i[:, None]).clamp(-reach, reach) + reach)

    @staticmethod
    def _bounds(offsets: Interval, table: Tensor, query_start: int) -> Interval:
        return table_range(table, Interval(*(end + table.shape[1] // 2 - query_start for end in offsets)))
