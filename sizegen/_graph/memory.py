"""Large CPU buffers. Fresh pages, which the system must fault in and clear, would double a panel's cost."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64
_LARGE = 1 << 22

_freed: ContextVar[list[np.ndarray] | None] = ContextVar("freed", default=None)


@contextmanager
def recycling() -> Iterator[None]:
    """Until it ends, the memory of freed buffers serves the next ones."""
    freed: list[np.ndarray] = []
    token = _freed.set(freed)
    try:
        yield
    finally:
        _freed.reset(token)
        freed.clear()


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    freed = _freed.get()
    memory = freed.pop(0) if freed else None
    if memory is None or len(memory) < size + _CACHE_LINE:
        # NumPy asks Linux for huge pages, and torch does not. The margin is for sparse rows, whose size varies.
        memory = np.empty(size + size // 8, np.uint8)
    offset = -memory.ctypes.data % _CACHE_LINE
    aligned = memory[offset : offset + size]
    if freed is not None:
        weakref.finalize(aligned, freed.append, memory)
    return torch.from_numpy(aligned).view(dtype).view(shape)
