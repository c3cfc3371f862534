"""Rows of a graph's encodings in plain torch. They are torch ops, so that `torch.compile` traces past their loops."""

import torch
from torch import Tensor

from sizegen import _graph
from sizegen._graph import Adjacency
from sizegen._modes import OP_TAGS

_ROWS = "Tensor[] adjacency, SymInt start, SymInt stop"
torch.library.define("sizegen::hop_rows", f"({_ROWS}) -> Tensor", tags=OP_TAGS)
torch.library.define(
    "sizegen::walk_rows", f"({_ROWS}, Tensor steps, ScalarType dtype) -> Tensor", tags=OP_TAGS
)
hop_rows = torch.ops.sizegen.hop_rows.default
walk_rows = torch.ops.sizegen.walk_rows.default


@torch.library.impl("sizegen::hop_rows", "default")
def _hop_rows(adjacency: list[Tensor], start: int, stop: int) -> Tensor:
    hops = _graph.hop_rows(Adjacency(*adjacency), range(start, stop))
    return hops.clone(memory_format=torch.contiguous_format)


@torch.library.register_fake("sizegen::hop_rows")
def _hop_rows_shape(adjacency: list[Tensor], start: int, stop: int) -> Tensor:
    return adjacency[0].new_empty((stop - start, adjacency[0].shape[0] - 1), dtype=torch.int64)


@torch.library.impl("sizegen::walk_rows", "default")
def _walk_rows(adjacency: list[Tensor], start: int, stop: int, steps: Tensor, dtype: torch.dtype) -> Tensor:
    return _graph.walk_rows(Adjacency(*adjacency), range(start, stop), steps.tolist(), dtype)


@torch.library.register_fake("sizegen::walk_rows")
def _walk_rows_shape(
    adjacency: list[Tensor], start: int, stop: int, steps: Tensor, dtype: torch.dtype
) -> Tensor:
    return adjacency[0].new_empty((steps.shape[0], stop - start, adjacency[0].shape[0] - 1), dtype=dtype)
