"""Rows of a graph's encodings in plain torch. They are torch ops, so that `torch.compile` traces past their loops.

Each gives rows `start` to `stop` against nodes `first` to `last`, which hold those rows and which no edge leaves.
"""

import torch
from torch import Tensor

from sizegen._graph import plain
from sizegen._graph.adjacency import Adjacency
from sizegen._modes import OP_TAGS

_ROWS = "Tensor[] adjacency, SymInt start, SymInt stop, SymInt first, SymInt last"
torch.library.define("sizegen::hop_rows", f"({_ROWS}) -> Tensor", tags=OP_TAGS)
torch.library.define(
    "sizegen::walk_rows", f"({_ROWS}, SymInt[] steps, ScalarType dtype) -> Tensor", tags=OP_TAGS
)
hop_rows = torch.ops.sizegen.hop_rows.default
walk_rows = torch.ops.sizegen.walk_rows.default


def _out_edges(tensors: list[Tensor], first: int, last: int) -> Adjacency:
    """Of these nodes alone, so that a ragged batch costs the sum of its squared sizes. `plain` reads no others."""
    whole = Adjacency(*tensors)
    starts = whole.out_starts[first : last + 1]
    edges = slice(int(starts[0]), int(starts[-1]))
    return whole._replace(
        out_starts=starts - edges.start, out_nodes=whole.out_nodes[edges] - first, weight=whole.weight[edges]
    )


@torch.library.impl("sizegen::hop_rows", "default")
def _hop_rows(adjacency: list[Tensor], start: int, stop: int, first: int, last: int) -> Tensor:
    hops = plain.hop_rows(_out_edges(adjacency, first, last), range(start - first, stop - first))
    return hops.clone(memory_format=torch.contiguous_format)


@torch.library.register_fake("sizegen::hop_rows")
def _hop_rows_shape(adjacency: list[Tensor], start: int, stop: int, first: int, last: int) -> Tensor:
    return adjacency[0].new_empty((stop - start, last - first), dtype=torch.int64)


@torch.library.impl("sizegen::walk_rows", "default")
def _walk_rows(
    adjacency: list[Tensor],
    start: int,
    stop: int,
    first: int,
    last: int,
    steps: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return plain.walk_rows(
        _out_edges(adjacency, first, last), range(start - first, stop - first), steps, dtype
    )


@torch.library.register_fake("sizegen::walk_rows")
def _walk_rows_shape(
    adjacency: list[Tensor],
    start: int,
    stop: int,
    first: int,
    last: int,
    steps: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return adjacency[0].new_empty((len(steps), stop - start, last - first), dtype=dtype)
