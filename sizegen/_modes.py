"""Steps out of autocast, `torch.compile` and CUDA graphs, where they would spoil a computation."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NO_CHANGE = contextlib.nullcontext()

# For every op of this package. They plan on the host and fill a cache, neither of which a CUDA graph could replay.
OP_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)


def is_observed(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a mode, a transform, a subclass, a lazy view, a tracer or the profiler would act on an op's call."""
    return (
        torch.overrides.has_torch_function(tensors)
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
        or torch._C._is_tracing()
        or any(map(torch._C._dispatch_isTensorSubclassLike, tensors))
        or any(map(torch.Tensor.is_neg, tensors))
        or any(map(torch.Tensor._is_zerotensor, tensors))
    )


def may_be_differentiated(tensor: torch.Tensor) -> bool:
    """Under a transform or in forward mode, `requires_grad` does not tell."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def autocasts(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocasts(device.type) else _NO_CHANGE


def uncompiled(function: _Function) -> _Function:
    """For code whose loops depend on values: one clean graph break, in place of a graph for each input."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)
    return function


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
