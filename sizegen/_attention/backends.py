"""Which back ends exist, why one cannot run, and which one `auto` picks."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from sizegen import _native
from sizegen._attention.call import Kernels
from sizegen._bias import Term
from sizegen._modes import constant_when_compiled

BACKENDS = ("cpu", "triton", "reference")
FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TRITON_MAX_HEAD_SIZE = 256
_TOO_WIDE = f"it takes head sizes up to {TRITON_MAX_HEAD_SIZE}"
_warned: set[str] = set()


@constant_when_compiled
def why_unavailable(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end cannot run on such tensors, or None when it can."""
    if name == "reference":
        return None
    if dtype not in FAST_DTYPES:
        return f"it takes float32, float16 and bfloat16, not {dtype}"
    if name == "cpu":
        return (
            _native.why_missing("_attention_cpu") if device.type == "cpu" else f"the tensors are on {device}"
        )
    return _why_no_triton() or load("triton").why_unsuited(device, dtype)  # type: ignore[attr-defined]


def require_backend(name: str) -> str:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'cpu', 'triton' or 'reference', not {name!r}")
    return name


def resolve_backend(name: str, device: torch.device, dtype: torch.dtype, too_large: str | None = None) -> str:
    """The back end that runs a call: the named one, or an error that says why it cannot."""
    chosen = require_backend(name) if name != "auto" else "cpu" if device.type == "cpu" else "triton"
    reason = why_unavailable(chosen, device, dtype) or (too_large if chosen == "triton" else None)
    if reason is None:
        return chosen
    if name != "auto":
        raise RuntimeError(f"backend={name!r} cannot run: {reason}")
    if chosen == "triton" and device.type != "meta":
        warn_of_reference(f"the Triton kernels cannot run: {reason}")
    return "reference"


def choose(name: str, query: Tensor, value: Tensor) -> str:
    """`resolve_backend`, for a call whose head sizes are known."""
    wide = query.shape[-1] > TRITON_MAX_HEAD_SIZE or value.shape[-1] > TRITON_MAX_HEAD_SIZE
    return resolve_backend(name, query.device, query.dtype, _TOO_WIDE if wide else None)


@constant_when_compiled
def warn_of_reference(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"sizegen uses its reference back end, which is much slower, because {reason}", stacklevel=2
        )


def fuses(name: str, term: Term) -> bool:
    """Whether this back end computes the term itself."""
    kind = term.kind
    if name == "reference" or kind._panels is not None or kind._has_program():
        return True
    most = _most_columns(name, kind._name)
    for operand, role in kind._roles.items():
        if role.per in ("query", "key") and term.operands[operand].shape[3] > most:
            return False
    return most > 0


def usable_device(name: str) -> torch.device:
    """Where a back end runs on this machine, if it runs at all."""
    return torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")


def tuner() -> Callable[..., Any]:
    """`triton.tuning.tune`, which cannot be imported without Triton."""
    return load("triton").tune  # type: ignore[attr-defined]


@functools.cache
def load(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"sizegen._attention.{name}"))


@constant_when_compiled
def _most_columns(backend: str, term: str) -> float:
    return load(backend).most_columns(term)


@functools.cache
def _why_no_triton() -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed; `pip install triton` adds it"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, not {triton.__version__}"
    return None
