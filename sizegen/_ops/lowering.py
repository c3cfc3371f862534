"""Turns built-in encodings into the terms that the kernels take."""

import math

import torch
from torch import Tensor

from sizegen._ops.call import Kind, Term
from sizegen.rpe import Distance, LowRank, Offset, Radial, RandomWalk, ShortestPath
from sizegen.rpe._base import BuiltIn


def flatten_batch(tensor: Tensor, batch: tuple[int, ...], trailing: int) -> Tensor:
    """Merge all but the `trailing` last dimensions into one, of size 1 if the tensor is shared by the batch."""
    missing = max(len(batch), 1) + trailing - tensor.dim()
    tensor = tensor[(None,) * missing] if missing else tensor
    if len(batch) <= 1:
        return tensor
    rest = tensor.shape[-trailing:]
    if math.prod(tensor.shape[:-trailing]) == 1:
        return tensor.reshape(1, *rest)
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def lower(bias: BuiltIn, batch: tuple[int, ...]) -> Term:
    if isinstance(bias, (Distance, Radial)):
        points = tuple(flatten_batch(x.float(), batch, 2) for x in (bias.points, bias.key_points))
        if isinstance(bias, Distance):
            return Term(Kind.DISTANCE, (bias.weight.float()[:, None], *points))
        return Term(Kind.RADIAL, (bias.table.float(), *points), bias.cutoff)
    if isinstance(bias, LowRank):
        return Term(Kind.LOW_RANK, tuple(flatten_batch(x.float(), batch, 3) for x in (bias.left, bias.right)))
    if isinstance(bias, Offset):
        return Term(Kind.OFFSET, (bias.table.float(),), bias.query_start)
    if isinstance(bias, ShortestPath):
        return Term(Kind.GRAPH_HOPS, (bias.table.float(), *bias.graph._adjacency))
    assert isinstance(bias, RandomWalk)
    steps = torch.tensor(bias.steps, device="cpu")
    return Term(Kind.GRAPH_WALKS, (bias.weight.float(), steps, *bias.graph._adjacency))
