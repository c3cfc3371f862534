"""The encoding of the offset between two positions of a sequence."""

import numpy as np
import torch
from torch import Tensor

from sizegen._checks import require_tensor
from sizegen.rpe._base import BuiltIn, Layout, bounds


class Offset(BuiltIn):
    """`table[h, clamp(j - i, -R, R) + R]`. T5's bias is of this form, with R = 128.

    Args:
        table: `(H, 2R + 1)`. An entry of -inf hides its pairs.
        query_start: The position of the first query, for decoding against cached keys.
    """

    def __init__(self, table: Tensor, *, query_start: int = 0) -> None:
        require_tensor("table", table, "(H, 2R + 1)", 2, 2)
        if table.shape[1] % 2 == 0:
            raise ValueError(f"table must have an odd number of columns, 2R + 1, not {table.shape[1]}")
        if not isinstance(query_start, (int, np.integer, torch.SymInt)):
            raise TypeError(f"query_start must be an integer, not {type(query_start).__name__}")
        self.table = table
        self.query_start = query_start

    def _tensors(self) -> dict[str, Tensor]:
        return {"table": self.table}

    def _check(self, layout: Layout) -> None:
        self._check_heads("table", self.table, layout)

    def _block(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        reach = self.table.shape[1] // 2
        i = torch.arange(*bounds("rows", rows), device=self.table.device) + self.query_start
        j = torch.arange(*bounds("cols", cols), device=self.table.device)
        return self.table.to(dtype)[:, (j - i[:, None]).clamp(-reach, reach) + reach]
