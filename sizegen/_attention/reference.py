"""Attention in plain torch, for any dtype and device: the definition that the kernels must meet.

It holds all of a call's logits, so `streaming` gives it one block of rows at a time.
"""

import math

import torch
from torch import Tensor

from sizegen._attention.call import Call, working_dtype
from sizegen._modes import without_autocast


def attend(call: Call) -> Tensor:
    if call.segments is None:
        return _attend_segment(call)
    count = len(call.segments) - 1
    results = [_attend_segment(segment) for segment in call.split(list(range(count + 1)))]
    return torch.cat(results)[:count] if call.pool else torch.cat(results, 2)


def logits_and_values(call: Call) -> tuple[Tensor, Tensor]:
    """Of a call with one segment or none, for each of the query's heads."""
    dtype = working_dtype(call.query)
    query, key, value = call.query.to(dtype), call.key.to(dtype), call.value.to(dtype)
    if key.shape[1] != query.shape[1]:
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    with without_autocast(query.device):
        logits = call.scale * query @ key.mT
        return _with_terms(logits, call) if logits.numel() > 0 else logits, value


def _attend_segment(call: Call) -> Tensor:
    logits, value = logits_and_values(call)
    with without_autocast(value.device):
        nothing_visible = (logits == -math.inf).all(-1, keepdim=True)
        shares = logits.masked_fill(nothing_visible, 0).softmax(-1).masked_fill(nothing_visible, 0)
        output = torch.nn.functional.dropout(shares, call.dropout) @ value
    if call.row_weight is not None:
        weight = call.row_weight[:, None, :, None]
        output = output * weight if call.pool else output.masked_fill(weight == 0, 0)
    if call.lse:
        lse = logits.masked_fill(nothing_visible, 0).logsumexp(-1, keepdim=True)
        return torch.cat([output, lse.masked_fill(nothing_visible, -math.inf)], -1)
    return output.sum(2) if call.pool else output


def _with_terms(logits: Tensor, call: Call) -> Tensor:
    rows, cols = slice(call.first_row, call.first_row + logits.shape[2]), slice(0, logits.shape[3])
    for term in call.terms:
        result = term.formula(rows, cols, logits)
        if result.dtype == torch.bool:
            logits = logits.masked_fill(~result, -math.inf)
        elif term.kind._changes_score:
            logits = result.to(logits.dtype) + 0 * logits  # the function may ignore the score, or its shape
        else:
            logits = logits + result.to(logits.dtype)
    if call.log_mass is not None:
        log_mass = call.log_mass[:, None, None]
        logits = (logits + log_mass).masked_fill(log_mass == -math.inf, -math.inf)
    if call.row_weight is not None:
        logits = logits.masked_fill(call.row_weight[:, None, :, None] == 0, -math.inf)
    if call.causal:
        i = torch.arange(rows.start, rows.stop, device=logits.device)
        logits = logits.masked_fill(torch.arange(cols.stop, device=logits.device) > i[:, None], -math.inf)
    return logits
