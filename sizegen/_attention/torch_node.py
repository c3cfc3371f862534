"""Gives a second derivative to a call that went to torch's flash kernel, which has none."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from sizegen._attention import autograd, backends
from sizegen._attention.call import Call
from sizegen._bias import Dense


def watch(output: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> None:
    """`output` is the kernel's own, without dropout. Transforms always make a graph, and would always pay."""
    if (
        output.requires_grad
        and not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
    ):
        output.grad_fn.register_hook(functools.partial(_with_graph, mask, causal, scale))  # type: ignore[union-attr]


def _with_graph(
    mask: Tensor | None, causal: bool, scale: float | None, gradients: Sequence[Any], upstreams: Sequence[Any]
) -> tuple[Tensor | None, ...] | None:
    """Under `create_graph=True`, our gradients in place of torch's. If it returns None, torch's refusal stands."""
    if not torch.is_grad_enabled() or upstreams[0] is None:
        return None
    node: Any = torch._C._current_autograd_node()
    try:
        query, key, value = node._saved_query, node._saved_key, node._saved_value
    except (AttributeError, CheckpointError):  # a checkpoint gives each tensor out only once
        return None
    backend = "cpu" if query.is_cpu else "triton"
    if backends.why_unavailable(backend, query.device, query.dtype) is not None:
        return None
    terms = () if mask is None else (Dense.term(mask),)
    call = Call(query, key, value, terms, query.shape[3] ** -0.5 if scale is None else scale, causal)
    wanted = [gradient is not None for gradient in gradients[:3]]
    ours = iter(autograd.gradients(call, backend, upstreams[0], wanted + [False] * len(terms)))
    return *(next(ours) if needed else None for needed in wanted), *gradients[3:]
