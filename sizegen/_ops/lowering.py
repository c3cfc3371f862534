"""Turns a `Problem` into the `Call` that the kernels take."""

import math

import torch
from torch import Tensor

from sizegen._ops import backends
from sizegen._ops.call import Call, Kind, Term
from sizegen._problem import Problem
from sizegen.rpe import Distance, LowRank, Offset, Radial, RandomWalk, ShortestPath
from sizegen.rpe._base import Bias, BuiltIn


def lower(problem: Problem, backend: str) -> tuple[Call, list[Bias]]:
    """The call, and the biases that it leaves out, which must be streamed to it in dense blocks."""
    batch = tuple(problem.query.shape[:-3])
    terms, streamed = _terms(problem, batch, backend)
    query, key, value = (flatten_batch(tensor, batch, 3) for tensor in problem[:3])
    mass = None if problem.key_mass is None else flatten_batch(problem.key_mass, batch, 1)
    call = Call(
        query=query,
        key=key,
        value=value,
        terms=tuple(terms),
        scale=problem.scale,
        causal=problem.causal,
        first_row=0,
        log_mass=None if mass is None else mass.log().float(),
        row_weight=None if mass is None or problem.query_mass is None else mass.float(),
        segments=problem.segments,
        dropout=problem.dropout,
        seed=torch.randint(2**62, (1,), device=query.device) if problem.dropout > 0 else None,
    )
    return call, streamed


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


def _term(bias: BuiltIn, batch: tuple[int, ...], backend: str) -> Term | None:
    """None for what this back end's kernels cannot compute."""
    if isinstance(bias, (Distance, Radial)):
        points = [flatten_batch(x.float(), batch, 2) for x in (bias.points, bias.key_points)]
        if isinstance(bias, Distance):
            return Term(Kind.DISTANCE, (bias.weight.float().unsqueeze(1), *points))
        return Term(Kind.RADIAL, (bias.table.float(), *points), bias.cutoff)
    if isinstance(bias, LowRank) and (backend != "triton" or bias.left.shape[-1] <= backends.TRITON_MAX_RANK):
        return Term(Kind.LOW_RANK, tuple(flatten_batch(x.float(), batch, 3) for x in (bias.left, bias.right)))
    if isinstance(bias, Offset):
        return Term(Kind.OFFSET, (bias.table.float(),), bias.query_start)
    if isinstance(bias, ShortestPath):
        return Term(Kind.GRAPH_HOPS, (bias.table.float(), *bias.graph._adjacency))
    if isinstance(bias, RandomWalk):
        steps = torch.tensor(bias.steps, device="cpu")
        return Term(Kind.GRAPH_WALKS, (bias.weight.float(), steps, *bias.graph._adjacency))
    return None


def _terms(problem: Problem, batch: tuple[int, ...], backend: str) -> tuple[list[Term], list[Bias]]:
    terms, streamed = [], list(problem.custom)
    for part in problem.built_in:
        term = _term(part, batch, backend)
        if term is None:
            streamed.append(part)
        else:
            terms.append(term)
    mask = problem.mask
    if mask is not None:
        mask = mask.float() if mask.dtype == torch.float64 else mask
        if _flattens_as_view(mask, batch):
            terms.append(Term(Kind.DENSE, (flatten_batch(mask, batch, 3),)))
        else:
            streamed.append(_StreamedMask(mask))
    return terms, streamed


def _flattens_as_view(mask: Tensor, batch: tuple[int, ...]) -> bool:
    shared = math.prod(mask.shape[:-3]) == 1
    return len(batch) <= 1 or shared or (mask.shape[:-3] == batch and mask.is_contiguous())


class _StreamedMask(Bias):
    """A mask shared along only some batch dimensions, which flattening the batch would expand whole."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def block(self, rows: slice, cols: slice) -> Tensor:
        mask = self.mask if self.mask.shape[-2] == 1 else self.mask[..., rows, :]
        return torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
