"""Repeats a small CPU call without checking it again, since the checks would take longer than its arithmetic.

This serves inference with one encoding whose checks read only shapes, dtypes and numbers. When a call has the
same ones as an earlier call, its tensors take the place of that call's, in what the kernels were told then.
"""

from typing import Any

import torch
from torch import Tensor

from sizegen import rpe
from sizegen._attention import autograd, backends
from sizegen._attention.arguments import Request, has_own_options
from sizegen._attention.prepared import Prepared
from sizegen._attention.skipping import limits
from sizegen._bias import Encoding

_KINDS = (rpe.Distance, rpe.LowRank, rpe.Offset, rpe.Radial)
_MOST_KNOWN = 256
_known: dict[Any, Any] = {}


def signature(request: Request) -> tuple[Any, list[Tensor]] | None:
    """All that the checks of this request would read, and its tensors; None if it is not of the kind to repeat."""
    bias: Any = request.bias
    if torch.compiler.is_compiling() or type(bias) not in _KINDS or not _is_bare(request, bias):
        return None
    tensors = [*request[:3], *bias._operands().values()]
    for x in tensors:
        if (
            not (type(x) is Tensor or type(x) is torch.nn.Parameter)
            or not x.is_cpu
            or x.dtype is not torch.float32
        ):
            return None
        if x.is_nested or x.layout is not torch.strided:
            return None
    if not autograd.is_plain(tensors) or torch.is_autocast_enabled("cpu"):
        return None
    numbers = [getattr(bias, name) for name in bias._number_types]
    settings = request.is_causal, request.scale, request.enable_gqa, request.backend, *numbers
    if not all(type(x) in (bool, int, float, str, type(None)) for x in settings):
        return None
    return (type(bias), *settings, *map(type, settings), *[x.shape for x in tensors]), tensors


def _is_bare(request: Request, bias: Encoding) -> bool:
    if request.attn_mask is not None or has_own_options(request):
        return False
    unchanged = bias._keeps_formula() and not getattr(bias, "_options", ())
    return unchanged and type(request.dropout_p) is float and request.dropout_p == 0


def repeated(key: Any, tensors: list[Tensor]) -> Tensor | None:
    """The result, if such a call has been remembered."""
    repeat = _known.get(key)
    return repeat and repeat(*tensors)


def remember(key: Any, tensors: list[Tensor], prepared: Prepared, result: Tensor) -> None:
    """After the call has run. It is left out if any tensor was broadcast, or if it might skip."""
    call = prepared.call
    if prepared.backend != "cpu" or prepared.unfused or result.ndim > 4:
        return
    if any(not 0 < given.numel() == own.numel() for given, own in zip(tensors, call.tensors(), strict=True)):
        return
    if not limits.is_large(call, call.query.shape[2] * call.key.shape[2]):
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = backends.load("cpu").repeater(call, result.shape)  # type: ignore[attr-defined]
