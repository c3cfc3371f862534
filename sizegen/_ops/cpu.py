"""The C++ back end: hands NumPy views of a call's tensors to csrc/cpu/attention."""

import numpy as np
import torch
from torch import Tensor

from sizegen import _native
from sizegen._ops.call import Call, Gradients, Rows

READS_TILED_WALKS = True


def forward(call: Call, rows: Rows | None, pooled: Tensor | None) -> None:
    output, statistics = (None, None) if rows is None else rows
    _native.load("_attention_cpu").forward(
        _view_call(call),
        _view(output),
        _view(statistics),
        _view(pooled),
        _native.instruction_set(),
        _native.thread_pool(),
    )


def backward(call: Call, rows: Rows, upstream: Tensor, into: Gradients) -> None:
    _native.load("_attention_cpu").backward(
        _view_call(call),
        _view(rows.output),
        _view(rows.statistics),
        _view(upstream),
        _view(into.query),
        _view(into.key),
        _view(into.value),
        [[_view(gradient) for gradient in term] for term in into.terms],
        _native.instruction_set(),
        _native.thread_pool(),
    )


def scratch_per_row(call: Call, into: Gradients) -> int:
    """Nothing: the kernels' memory depends on the number of threads, not of rows."""
    return 0


def _view(tensor: Tensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    # NumPy has no bfloat16, so the kernels read int16 as that.
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _view_call(call: Call) -> tuple[object, ...]:
    return (
        _view(call.query),
        _view(call.key),
        _view(call.value),
        [(term.kind, [_view(tensor) for tensor in term.tensors], term.number) for term in call.terms],
        call.scale,
        call.causal,
        call.first_row,
        _view(call.log_mass),
        _view(call.row_weight),
        _view(call.segments),
        call.dropout,
        0 if call.seed is None else int(call.seed),
    )
