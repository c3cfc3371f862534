"""Large CPU buffers, from csrc/cpu/graph/memory.h, which also gives the kernels their scratch memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from sizegen import _native

_LARGE = 1 << 22

# While recycling, a list that holds the `Memory` from its first use on: a call on a GPU needs none.
_shared: ContextVar[list[Any] | None] = ContextVar("shared", default=None)


@contextmanager
def recycling() -> Iterator[None]:
    """Until it ends, the memory of freed buffers serves the next ones."""
    token = _shared.set([])
    try:
        yield
    finally:
        _shared.reset(token)


def current_memory() -> Any:
    shared = _shared.get()
    if shared is None:
        shared = []
    if not shared:
        shared.append(_native.load("_graph_cpu").Memory())
    return shared[0]


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(current_memory().allocate(size)).view(dtype).view(shape)
