"""The forward and backward passes of a whole call, block by block on one back end's kernels."""

import numpy as np
import torch
from torch import Tensor

from sizegen._attention import blocks, panels, skipping
from sizegen._attention.call import Call, Gradients, Kernels, Softmax


def allocate(call: Call) -> tuple[Softmax | None, Tensor | None]:
    """The softmax state, if the call needs it; and the call's result, unless that is the state's output."""
    query, value_size = call.query, call.value.shape[3]
    batch, heads, rows, _ = query.shape
    state = result = None
    if call.trained or not call.pool:
        dtype = torch.float32 if call.pool or call.trains_terms() else query.dtype
        output = query.new_empty((batch, heads, rows, value_size), dtype=dtype)
        state = Softmax(output, query.new_empty((2, batch, heads, rows), dtype=torch.float32))
    if call.pool:
        groups = batch if call.segments is None else call.segments.shape[0] - 1
        result = query.new_zeros((groups, heads, value_size), dtype=torch.float32)
    elif call.lse:
        result = query.new_empty((batch, heads, rows, value_size + 1), dtype=torch.float32)
    return state, result


def forward(kernels: Kernels, call: Call) -> tuple[Softmax | None, Tensor | None]:
    state, result = allocate(call)
    unit = 1.0

    def visit(block: Call, start: int, stop: int) -> None:
        nonlocal unit
        own = state and state.rows(start, stop)
        kernels.forward(skipping.planned(kernels, block), own, result if call.pool else None)
        if call.lse:
            unit = kernels.logit_unit(block)

    if not is_empty(call):
        panels.for_each_block(kernels, call, visit, ("queries",))
    elif state is not None:
        state.output.zero_()
        state.statistics.zero_()
    if call.lse:
        assert state is not None and result is not None
        result[..., :-1], result[..., -1] = state.output, state.lse(unit)
        if call.row_weight is not None:
            result[..., -1].masked_fill_(call.row_weight[:, None] == 0, -torch.inf)
    return state, result


def backward(kernels: Kernels, call: Call, state: Softmax, upstream: Tensor) -> list[Tensor]:
    """The gradient of each of `call.trained`."""
    inputs = [call.at(address)[1] for address in call.trained]
    buffers = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in inputs]
    into = dict(zip(call.trained, buffers, strict=True))
    if call.row_weight is not None and not call.pool:
        # Padding gives no gradient, even where a later layer sends it NaN.
        upstream = upstream.where(call.row_weight[:, None, :, None] > 0, 0)
    if call.lse:  # nor does a row that sees no key: arithmetic on its -inf sends it NaN
        upstream = upstream.where(state.statistics[1, ..., None] != 0, 0)

    def run(block: Call, start: int, stop: int) -> None:
        block = skipping.planned(kernels, block)
        if stop - start == call.query.shape[2]:
            return kernels.backward(block, state, upstream, into)
        rows = slice(start, stop)
        own: Gradients = {address: call.at(address)[0].take(buffer, rows) for address, buffer in into.items()}
        kernels.backward(block, state.rows(start, stop), upstream if call.pool else upstream[:, :, rows], own)

    def visit(block: Call, start: int, stop: int) -> None:
        scratch, budget = kernels.scratch_per_row(block), blocks.byte_budget(call)
        if scratch * (stop - start) <= budget or block.plans is not None:
            return run(block, start, stop)
        for begin, end in blocks.row_blocks(block, budget, per_row=scratch):
            if not is_empty(part := block.rows(begin, end)):
                run(part, start + begin, start + end)

    if not is_empty(call):
        panels.for_each_block(kernels, call, visit, kernels.SIDES)
    return [
        buffer if buffer.dtype == tensor.dtype else buffer.to(tensor.dtype)
        for buffer, tensor in zip(buffers, inputs, strict=True)
    ]


def is_empty(call: Call) -> bool:
    """Whether it has no pair."""
    if call.query.numel() == 0 or call.value.numel() == 0:
        return True
    if call.row_segments is None:
        return False
    row_bounds, key_bounds = call.shape().bounds()
    return not (np.diff(row_bounds) * np.diff(key_bounds)).any()
