"""Attention in plain torch, for any dtype and device: the definition that the kernels must meet."""

import itertools
import math

import torch
from torch import Tensor

from sizegen import _dense_blocks
from sizegen._modes import without_autocast
from sizegen._problem import Problem
from sizegen.rpe._base import checked_block


def attend(problem: Problem) -> Tensor:
    # Half precision is for storage only. Converting once also sums the blocks' gradients in float32.
    dtype = torch.promote_types(problem.query.dtype, torch.float32)
    query, key, value = (tensor.to(dtype) for tensor in problem[:3])
    if key.shape[-3] != query.shape[-3]:
        key, value = (
            tensor.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for tensor in (key, value)
        )
    problem = problem._replace(query=query, key=key, value=value)

    if problem.segments is None:
        return _attend_segment(problem, slice(0, query.shape[-2]), slice(0, key.shape[-2]))
    segments = [slice(*bounds) for bounds in itertools.pairwise(problem.segments.tolist())]
    outputs = [_attend_segment(problem, segment, segment) for segment in segments or [slice(0, 0)]]
    return torch.stack(outputs)[: len(segments)] if problem.pool else torch.cat(outputs, -2)


def _attend_segment(problem: Problem, rows: slice, cols: slice) -> Tensor:
    pairs_per_row = math.prod(problem.query.shape[:-2]) * (cols.stop - cols.start)
    step = max(16, _dense_blocks.max_pairs(problem.query.device) // max(1, pairs_per_row))
    if problem.query.shape[-2] <= step:  # any loop would pin the length under torch.compile
        output = _attend_rows(problem, rows, cols)
    else:
        starts = range(rows.start, max(rows.stop, rows.start + 1), step)  # a segment may be empty
        blocks, reads = [slice(start, min(start + step, rows.stop)) for start in starts], problem.tensors()
        output = torch.cat(
            [_dense_blocks.run(_attend_rows, problem, block, cols, reads=reads) for block in blocks], -2
        )
    if problem.query_mass is not None:
        mass = problem.query_mass[..., None, rows, None].to(output.dtype)
        output = output * mass if problem.pool else output.masked_fill(mass == 0, 0)
    return output.sum(-2) if problem.pool else output


def _attend_rows(problem: Problem, rows: slice, cols: slice) -> Tensor:
    # A user's code runs under the caller's autocast, as it would in a model that stores its bias.
    custom = []
    if problem.query[..., rows, :].numel() > 0 and cols.stop > cols.start:
        for bias in problem.custom:  # torch.compile would pin a slice that a comprehension captured
            custom.append(checked_block(bias, rows, cols, problem.query))
    with without_autocast(problem.query.device):
        logits = _logits(problem, rows, cols, custom)
        nothing_visible = (logits == -math.inf).all(-1, keepdim=True)
        shares = logits.masked_fill(nothing_visible, 0).softmax(-1).masked_fill(nothing_visible, 0)
        return torch.nn.functional.dropout(shares, problem.dropout) @ problem.value[..., cols, :]


def _logits(problem: Problem, rows: slice, cols: slice, custom: list[Tensor]) -> Tensor:
    query, dtype = problem.query, problem.query.dtype
    logits = problem.scale * query[..., rows, :] @ problem.key[..., cols, :].mT
    if logits.numel() == 0:
        return logits

    for part in problem.built_in:
        logits = logits + part._segment_block(rows, cols, dtype)
    for block in custom:
        logits = logits + block.to(dtype)
    if problem.mask is not None:
        mask = problem.mask if problem.mask.shape[-2] == 1 else problem.mask[..., rows, :]
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask.to(dtype)
    if problem.key_mass is not None:
        mass = problem.key_mass[..., None, None, cols]
        logits = (logits + mass.log().to(dtype)).masked_fill(mass == 0, -math.inf)
    if problem.query_mass is not None:
        logits = logits.masked_fill(problem.query_mass[..., None, rows, None] == 0, -math.inf)
    if problem.causal:
        i, j = (torch.arange(span.start, span.stop, device=query.device) for span in (rows, cols))
        logits = logits.masked_fill(j > i[:, None], -math.inf)
    return logits
