import functools
from typing import NamedTuple

import pytest
import torch

import sizegen
from sizegen import _native


class Target(NamedTuple):
    """A back end on a device."""

    backend: str
    device: str

    @property
    def attention(self):
        return functools.partial(sizegen.attention, backend=self.backend)

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    @property
    def half_dtypes(self):
        return [torch.float16] if self.interpreted else [torch.float16, torch.bfloat16]


TRITON = ["triton-interpreter"] if not torch.cuda.is_available() else []
TRITON += [pytest.param("triton-cuda", marks=pytest.mark.gpu)]
EVERY_CPU = [f"cpu-{name}" for name in _native.supported_instruction_sets()]


def adapt_interpreter(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

    call = InterpretedFunction.__call__

    def quick_call(self, *args, **kwargs):
        """The launch has patched triton.language already; doing so at each helper call doubles the time."""
        ours = self.fn.__module__.startswith("sizegen.")
        return self.rewrite()(*args, **kwargs) if ours else call(self, *args, **kwargs)

    def dot(self, a, b, total, *_):
        """As on matrix units, and unlike in BLAS, an entry's rounding must not depend on its place in a tile."""
        product = a.data.astype("float64") @ b.data.astype("float64")
        return TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def make_target(name, monkeypatch):
    backend, _, detail = name.partition("-")
    if backend == "triton":
        pytest.importorskip("triton")
    if detail == "interpreter":
        adapt_interpreter(monkeypatch)
    if backend == "cpu":
        monkeypatch.setenv("SIZEGEN_ISA", detail)
    return Target(backend, "cuda" if detail == "cuda" else "cpu")


@pytest.fixture(params=["reference", *EVERY_CPU, *TRITON])
def target(request, monkeypatch):
    """Every back end, and every instruction set that this CPU runs."""
    return make_target(request.param, monkeypatch)


@pytest.fixture(params=[EVERY_CPU[0], *TRITON])
def fast(request, monkeypatch):
    """Each fast back end once."""
    return make_target(request.param, monkeypatch)


@pytest.fixture(params=[*EVERY_CPU, TRITON[-1]])
def native(request, monkeypatch):
    """The back ends that are quick enough for large inputs."""
    return make_target(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """NaN in fresh buffers, so that a value left unwritten shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def small_blocks(monkeypatch, no_cache):
    """Streams everything, 64 rows at a time."""
    monkeypatch.setattr("sizegen._ops.encodings.block_bytes", lambda call: 1)
    monkeypatch.setattr("sizegen._dense_blocks.max_pairs", lambda device: 1)
