"""`sizegen doctor`: which back ends run on this machine, and whether they give the right numbers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sizegen import _machine as machine
from sizegen import _native, rpe
from sizegen._attention import BACKENDS, attention, usable_device, why_unavailable
from sizegen._graph import Graph, why_cuda_unavailable

__all__ = ["Diagnosis", "diagnose"]

_TOLERANCE = 1e-4  # relative to the largest entry; float32 rounding gives about 1e-6
_TOKENS = 83  # more than one tile of rows, and a multiple of none

_State = Literal[True] | str


@dataclass
class Diagnosis:
    """What `diagnose` found, and `sizegen doctor --json` prints.

    Attributes:
        backends: For each attention back end, True or the reason why it does not work.
        errors: Of each working back end against float64, relative to the largest entry.
        graph_kernels: As `backends`, for "cpu" and "cuda".
        cuda_extension: Whether the CUDA module was built.
        instruction_set: That of the CPU kernels, or None without them.
        threads: Torch's, which the CPU kernels share.
        gpus: The names of the CUDA devices.
        versions: Of sizegen, Python and the main libraries.
        healthy: False when a part that should run failed its check.
    """

    backends: dict[str, _State] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    graph_kernels: dict[str, _State] = field(default_factory=dict)
    cuda_extension: bool = False
    instruction_set: str | None = None
    threads: int = 1
    gpus: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    healthy: bool = True


def diagnose() -> Diagnosis:
    """Tries every attention back end, forward and backward, and the graph kernels, on a small problem."""
    found = Diagnosis(
        cuda_extension=_native.why_missing("_graph_cuda") is None,
        instruction_set=None if _native.why_missing("_attention_cpu") else _native.instruction_set(),
        threads=torch.get_num_threads(),
        gpus=[torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        versions=dict(machine.versions()),
    )

    def state(reason: str | None, measure_error: Callable[[], float]) -> tuple[_State, float | None]:
        if reason is not None:
            return reason, None
        try:
            if (error := measure_error()) <= _TOLERANCE:
                return True, error
            reason = f"its results are wrong, by {error:.1e} of their size"
        except Exception as failure:
            reason = " ".join(f"its check failed with {type(failure).__name__}: {failure}".split())
        found.healthy = False
        return reason, None

    for name in BACKENDS:
        device = usable_device(name)
        reason = why_unavailable(name, device, torch.float32)
        found.backends[name], error = state(reason, functools.partial(_attention_error, name, device))
        if error is not None:
            found.errors[name] = error
    for name in ("cpu", "cuda"):
        reason = _why_no_graph_kernels(name)
        found.graph_kernels[name], _ = state(reason, functools.partial(_graph_error, name))
    return found


def _why_no_graph_kernels(device: str) -> str | None:
    if device == "cpu":
        return _native.why_missing("_graph_cpu")
    if not torch.cuda.is_available():
        return _native.why_missing("_graph_cuda") or "torch sees no CUDA device"
    reason = why_cuda_unavailable(torch.device(device))
    return reason and f"{reason}. Graphs on a GPU use the CPU kernels, which is slower"


def _attention_error(backend: str, device: torch.device) -> float:
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, _TOKENS, 16)] * 3 + [(2,)]
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    points = torch.rand((_TOKENS, 3), generator=generator)

    def by_definition(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Tensor:
        distances = (points.double()[:, None] - points).norm(dim=-1)
        return (query @ key.mT / 4 + weight[:, None, None] * distances).softmax(-1) @ value

    def by_backend(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Tensor:
        return attention(query, key, value, bias=rpe.Distance(points.to(device), weight), backend=backend)

    def output_and_gradients(function: Callable[..., Tensor], tensors: list[Tensor]) -> list[Tensor]:
        output = function(*(tensor.requires_grad_() for tensor in tensors))
        return [output.detach(), *torch.autograd.grad(output.square().sum(), tensors)]

    expected = output_and_gradients(by_definition, [tensor.double() for tensor in inputs])
    actual = output_and_gradients(by_backend, [tensor.to(device) for tensor in inputs])
    return _largest_error(actual, expected)


def _graph_error(device: str) -> float:
    edges = np.random.default_rng(0).random((_TOKENS, _TOKENS)) < 0.04
    graph = Graph(torch.from_numpy(np.stack(edges.nonzero())), _TOKENS, directed=True).to(device)
    hops = np.nan_to_num(sparse.csgraph.shortest_path(sparse.csr_array(edges), unweighted=True), posinf=-1)
    walks = np.linalg.matrix_power(edges / edges.sum(1, keepdims=True).clip(1), 3)
    actual = [graph.shortest_paths(), graph.walk_power(3).to_dense()]
    return _largest_error(actual, [torch.from_numpy(hops), torch.from_numpy(walks)])


def _largest_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = [(a.cpu() - e).abs().max() / e.abs().max() for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())  # torch's max keeps a NaN, where Python's may drop it
