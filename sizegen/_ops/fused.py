"""Runs a problem on a fast back end. What only plain torch can compute arrives there in dense blocks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sizegen import _dense_blocks
from sizegen._modes import uncompiled
from sizegen._ops import autograd
from sizegen._ops.blocks import Planner, call_rows
from sizegen._ops.call import Call, Kind, Term
from sizegen._ops.lowering import flatten_batch, lower
from sizegen._problem import Problem
from sizegen.rpe._base import Bias, checked_block


def attend(problem: Problem, backend: str) -> Tensor:
    call, streamed = lower(problem, backend)
    if streamed and call.query.numel() > 0 and call.key.numel() > 0:
        in_blocks = _attend_in_blocks
        # Traced, the loop would be unrolled, and again for each length.
        if problem.segments is not None or (problem.custom and not _fits_one_block(call)):
            in_blocks = uncompiled(in_blocks)
        output = in_blocks(call, streamed, problem, backend)
    else:
        output = autograd.attend(call, problem.pool, backend)
    batch = problem.query.shape[:-3]
    if len(batch) == 1 or (problem.pool and problem.segments is not None):
        return output
    return output.reshape(*batch, *output.shape[1:])


def _fits_one_block(call: Call) -> bool:
    return math.prod(call.query.shape[:3]) * call.key.shape[2] <= _dense_blocks.max_pairs(call.query.device)


def _attend_in_blocks(call: Call, streamed: list[Bias], problem: Problem, backend: str) -> Tensor:
    """One op call for each block of rows. Autograd then finds every tensor that the biases read."""
    batch, heads = call.query.shape[:2]
    planner = Planner(call)
    blocks = planner.blocks(_dense_blocks.max_pairs(call.query.device), cost_per_pair=batch * heads)

    def attend_rows(call: Call, start: int, stop: int) -> Tensor:
        block = call_rows(call, start, stop)
        panels = tuple(
            Term(Kind.DENSE, (_panel(bias, start, stop, planner, problem.query),)) for bias in streamed
        )
        return autograd.attend(replace(block, terms=block.terms + panels), problem.pool, backend)

    if len(blocks) == 1:
        return attend_rows(call, *blocks[0])
    # Autograd sums the blocks' gradients in the inputs' dtype, and half precision would lose them.
    call = replace(call, query=call.query.float(), key=call.key.float(), value=call.value.float())
    reads = problem.tensors()
    outputs = [_dense_blocks.run(attend_rows, call, start, stop, reads=reads) for start, stop in blocks]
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
