"""Runs a problem on a fast back end. What only plain torch can compute arrives there in dense blocks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sizegen._modes import uncompiled
from sizegen._ops import autograd, backends
from sizegen._ops.blocks import Planner, call_rows
from sizegen._ops.call import Call, Kind, Term
from sizegen._ops.lowering import flatten_batch, lower
from sizegen._problem import Problem, fits_one_block, pairs_per_block, run_block
from sizegen.rpe import LowRank
from sizegen.rpe._base import Bias, checked_block


def attend(problem: Problem, backend: str) -> Tensor:
    batch = tuple(problem.query.shape[:-3])
    terms, streamed = _terms(problem, batch, backend)
    query, key, value = (flatten_batch(tensor, batch, 3) for tensor in problem[:3])
    mass = None if problem.key_mass is None else flatten_batch(problem.key_mass, batch, 1)
    call = Call(
        query=query,
        key=key,
        value=value,
        terms=tuple(terms),
        scale=query.shape[-1] ** -0.5 if problem.scale is None else problem.scale,
        causal=problem.causal,
        first_row=0,
        log_mass=None if mass is None else mass.log().float(),
        row_weight=None if mass is None or problem.query_mass is None else mass.float(),
        segments=problem.segments,
        dropout=problem.dropout,
        seed=torch.randint(2**62, (1,), device=query.device) if problem.dropout > 0 else None,
    )
    if streamed and query.numel() > 0 and key.numel() > 0:
        in_blocks = _attend_in_blocks
        # Traced, the loop would be unrolled, and again for each length.
        if problem.segments is not None or (problem.custom and not fits_one_block(problem)):
            in_blocks = uncompiled(in_blocks)
        output = in_blocks(call, streamed, problem, backend)
    else:
        output = autograd.attend(call, problem.pool, backend)
    if len(batch) == 1 or (problem.pool and problem.segments is not None):
        return output
    return output.reshape(*batch, *output.shape[1:])


def _terms(problem: Problem, batch: tuple[int, ...], backend: str) -> tuple[list[Term], list[Bias]]:
    """What the kernels compute, and the biases that must be streamed to them."""
    terms, streamed = [], list(problem.custom)
    for part in problem.built_in:
        if (
            backend == "triton"
            and isinstance(part, LowRank)
            and part.left.shape[-1] > backends.TRITON_MAX_RANK
        ):
            streamed.append(part)
        else:
            terms.append(lower(part, batch))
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


def _attend_in_blocks(call: Call, streamed: list[Bias], problem: Problem, backend: str) -> Tensor:
    """One op call for each block of rows. Autograd then finds every tensor that the biases read."""
    batch, heads = call.query.shape[:2]
    planner = Planner(call)
    blocks = planner.blocks(pairs_per_block(call.query.device), cost_per_pair=batch * heads)
    if len(blocks) > 1:
        # Autograd sums the blocks' gradients in the inputs' dtype, and half precision would lose them.
        call = replace(call, query=call.query.float(), key=call.key.float(), value=call.value.float())

    def attend_rows(start: int, stop: int) -> Tensor:
        block = call_rows(call, start, stop)
        panels = tuple(
            Term(Kind.DENSE, (_panel(bias, start, stop, planner, problem.query),)) for bias in streamed
        )
        return autograd.attend(replace(block, terms=block.terms + panels), problem.pool, backend)

    outputs = [run_block(attend_rows, start, stop, recompute=len(blocks) > 1) for start, stop in blocks]
    return torch.stack(outputs).sum(0) if problem.pool else torch.cat(outputs, -2)


def _panel(bias: Bias, start: int, stop: int, planner: Planner, query: Tensor) -> Tensor:
    """The bias of these rows as a DENSE term's tensor: each row against its own segment, padded on the right."""

    def block(rows: slice, cols: slice) -> Tensor:
        return flatten_batch(checked_block(bias, rows, cols, query).float(), tuple(query.shape[:-3]), 3)

    if planner.bounds is None:
        return block(slice(start, stop), slice(0, planner.keys))
    pieces = []
    for first, last in planner.segments_touching(start, stop):
        rows = slice(max(start, first), min(stop, last))
        pieces.append(block(rows, slice(first, last)).expand(-1, -1, rows.stop - rows.start, last - first))
    heads, width = max(piece.shape[1] for piece in pieces), max(piece.shape[3] for piece in pieces)
    padded = [torch.nn.functional.pad(piece, (0, width - piece.shape[3])) for piece in pieces]
    return torch.cat([piece.expand(-1, heads, -1, -1) for piece in padded], 2)
