"""Which back ends exist, why one cannot run, and which one `auto` picks."""

import functools
import importlib
from typing import cast

import torch
from torch import Tensor

from sizegen import _native
from sizegen._modes import constant_when_compiled
from sizegen._ops.call import Backend

NAMES = ("cpu", "triton", "reference")
FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TRITON_MAX_HEAD_SIZE = 256
TRITON_MAX_RANK = 64  # of LowRank factors held in a tile; wider ones arrive as dense blocks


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
    return _why_no_triton(device, dtype)


def require_name(name: str) -> str:
    if name != "auto" and name not in NAMES:
        raise ValueError(f"backend must be 'auto', 'cpu', 'triton' or 'reference', not {name!r}")
    return name


def resolve(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The back end that runs a call: the named one, or an error that says why it cannot."""
    if name == "auto":
        fast = "cpu" if device.type == "cpu" else "triton"
        return fast if why_unavailable(fast, device, dtype) is None else "reference"
    require_name(name)
    reason = why_unavailable(name, device, dtype)
    if reason is not None:
        raise RuntimeError(f"backend={name!r} cannot run: {reason}")
    return name


def choose(name: str, query: Tensor, value: Tensor) -> str:
    """`resolve`, for a call whose head sizes are known."""
    chosen = resolve(name, query.device, query.dtype)
    limit = TRITON_MAX_HEAD_SIZE
    if chosen == "triton" and (query.shape[-1] > limit or value.shape[-1] > limit):
        if name == "triton":
            raise RuntimeError(f"backend='triton' cannot run: it takes head sizes up to {limit}")
        return "reference"
    return chosen


def usable_device(name: str) -> torch.device:
    """Where a back end runs on this machine, if it runs at all."""
    return torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"sizegen._ops.{name}"))


@functools.cache
def _why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed; `pip install triton` adds it"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, not {triton.__version__}"
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter has no bfloat16 arithmetic" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        problem = f"the tensors are on {device}" if torch.cuda.is_available() else "torch sees no CUDA device"
        return f"{problem} (with TRITON_INTERPRET=1 it runs on the CPU, slowly)"
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None
