"""Allocates results and scratch memory, and calls the kernels in csrc/cuda on torch's current stream.

Given CPU tensors, the same kernels run on the host, slowly. Tests use that on graphs too large to simulate.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sizegen import _native
from sizegen._graph import products
from sizegen._graph.block import MAX_BYTE_HOPS, Block, cut_into_tiles

_Stream = tuple[int, int] | None

_ALIGNMENT = 16  # of a panel's rows, in elements
_FREE_SCRATCH = 1 << 27  # bytes that a call may use however small its panel is
_MAX_TEAMS = 4096
_MAX_WIDTH_TO_PULL = 1024  # in segments this small, a step over every edge costs less than a decision
_MAX_PUSHED_FILL = 1 / 8
_MIN_PRODUCT_DENSITY = 1 / 4
_PROBED_ROWS = 16
_MAX_PUSHED_STEPS = 256  # one launch takes them all, and cannot be interrupted
_OLD_DRIVER = (
    "cudaErrorInsufficientDriver",
    "cudaErrorCallRequiresNewerDriver",
    "cudaErrorUnsupportedPtxVersion",
)


def why_unavailable(device: torch.device) -> str | None:
    """Why these kernels cannot run on a GPU, and the way out. None if they can."""
    if torch.version.hip:
        return "the graph kernels are written for NVIDIA's GPUs, and this torch is built for ROCm"
    if reason := _native.why_missing("_graph_cuda"):
        return reason
    with _stream_on(device) as stream:
        failure = stream and _module().probe(stream[0])
    if not failure:
        return None
    error, words = failure
    built = "CUDA {}.{}".format(*_module().CUDA_VERSION)
    if error in _OLD_DRIVER:
        return (
            f"sizegen was built with {built}, which is too new for the NVIDIA driver ({words}); update the "
            "driver, or reinstall sizegen with an nvcc no newer than the CUDA version that nvidia-smi shows"
        )
    if error == "cudaErrorNoKernelImageForDevice":
        return (
            f"sizegen has no machine code for {device} ({words}); the graph kernels need a GPU of compute "
            "capability 8.0 or later"
        )
    return (
        f"{built} cannot load the graph kernels on {device} ({words}); check the NVIDIA driver, or "
        "reinstall sizegen with the nvcc of torch's own CUDA version"
    )


def capped_hops(block: Block, cap: int) -> Tensor:
    """min(distance, cap), and cap + 1 where unreachable: (rows, width), bytes if they hold that."""
    panel = empty_panel(1, block, torch.uint8 if cap <= MAX_BYTE_HOPS else torch.int32)[0]
    _find_hops(block, cap, cap + 1, panel)
    return panel


def distances(block: Block) -> Tensor:
    """Contiguous int32 (rows, width), -1 where unreachable."""
    result = block.sources.new_empty((len(block.sources), block.width))
    rows = max(16 * _FREE_SCRATCH // block.width // 4096, 1) * 1024  # bounds the scratch memory
    for sources, part in zip(block.sources.split(rows), result.split(rows), strict=True):
        _find_hops(block._replace(sources=sources), block.width, -1, part)
    return result


def dense_walks(block: Block, steps: tuple[int, ...], scaled: bool) -> Tensor:
    """float32 (steps, rows, width) of P^k, times the segment's size if `scaled`."""
    panel = empty_panel(len(steps), block, torch.float32)
    if max(steps) > 1 and products.density(block) >= _MIN_PRODUCT_DENSITY:
        products.fill_walks(block, steps, scaled, panel)
        return panel
    with _stream_on(block.adjacency.device) as stream:
        _Walks(block, stream, panel.nbytes).fill(steps, scaled, panel)
    for slot, step in enumerate(steps):
        if steps.index(step) != slot:
            panel[slot] = panel[steps.index(step)]
    return panel


def empty_panel(depth: int, block: Block, dtype: torch.dtype) -> Tensor:
    """(depth, rows, width), with aligned rows."""
    padded = -(-block.width // _ALIGNMENT) * _ALIGNMENT
    return block.sources.new_empty((depth, len(block.sources), padded), dtype=dtype)[..., : block.width]


def _find_hops(block: Block, cap: int, unreachable: int, out: Tensor) -> None:
    begin, end = int(block.bounds[0]), int(block.bounds[-1])
    most_rows = int(np.diff(_row_bounds(block)).max())
    search = functools.partial(_module().Search, begin, end - begin, block.width, most_rows, cap)
    with _stream_on(block.adjacency.device) as stream:
        groups = _upload(_groups(block), block)
        scratch = out.new_empty(search().bytes, dtype=torch.uint8)
        result = out.data_ptr(), out.element_size(), out.stride(0)
        _module().hops(stream, _job(block, groups), search(scratch.data_ptr()), unreachable, *result)


class _Walks:
    """Pushes walks along their own edges while they are sparse, then pulls them over all edges."""

    def __init__(self, block: Block, stream: _Stream, panel_bytes: int) -> None:
        self.block, self.stream = block, stream
        self.budget = max(panel_bytes, _FREE_SCRATCH)
        self.groups = _upload(_groups(block), block)
        self.mean_degree = len(block.adjacency.out_nodes) / block.adjacency.num_nodes

    def fill(self, steps: tuple[int, ...], scaled: bool, out: Tensor) -> None:
        listed_steps = _upload(np.array(steps), self.block)
        panel = _module().WalkPanel(
            listed_steps.data_ptr(), len(steps), scaled, out.data_ptr(), *out.stride()[:2]
        )
        last = max(steps)
        pushed = self._steps_to_push(last)
        if pushed == last:
            self._push(self.groups, panel, pushed, self.budget)
            return
        group_size = _module().GROUP_ROWS * self.block.width
        at_once = min(max(self.budget // (4 * group_size * out.element_size()), 1), len(self.groups))
        rows, spare = out.new_empty((2, at_once * group_size))
        for groups in self.groups.split(at_once):
            self._push(groups, panel, pushed, self.budget // 2, last_rows=rows.data_ptr())
            job = _job(self.block, groups)
            _module().pull(self.stream, job, panel, pushed, last, rows.data_ptr(), spare.data_ptr())

    def _steps_to_push(self, last: int) -> int:
        if last <= 1 or self.block.width <= _MAX_WIDTH_TO_PULL:
            return min(last, 1)
        last = min(last, _MAX_PUSHED_STEPS)
        short_size = int(_MAX_PUSHED_FILL * self.block.width)
        if self.mean_degree <= short_size ** (1 / (last - 1)):
            return last
        # Only a trial tells a mesh, whose walks stay short, from an expander. It costs one wait.
        sample = self.groups[:: max(len(self.groups) // _PROBED_ROWS, 1)].clone()
        sample[:, 1] = 1  # one row of each
        short_rows = self.groups.new_zeros(last)
        probe = {"short_rows": short_rows.data_ptr(), "short_size": short_size}
        self._push(sample, _module().WalkPanel(), last - 1, self.budget, **probe)
        return int((2 * short_rows.cpu() >= len(sample)).sum())

    def _push(self, groups: Tensor, panel: Any, steps: int, budget: int, **outputs: int) -> None:
        words = _module().LIST_WORDS * self.block.width
        teams = max(min(budget // (4 * words), len(groups) * _module().GROUP_ROWS, _MAX_TEAMS), 1)
        scratch = groups.new_empty(teams * words)
        job = _job(self.block, groups)
        _module().push(self.stream, job, panel, steps, teams, self.mean_degree, scratch.data_ptr(), **outputs)


def _module() -> ModuleType:
    return _native.load("_graph_cuda")


@contextmanager
def _stream_on(device: torch.device) -> Iterator[_Stream]:
    if device.type == "cpu":
        yield None
    else:
        with torch.cuda.device(device):
            yield torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream


def _job(block: Block, groups: Tensor) -> Any:
    adjacency = block.adjacency
    addresses = [tensor.data_ptr() for tensor in adjacency]
    return _module().Job(
        out_edges=addresses[:3],
        in_edges=addresses[3:6],
        component=adjacency.component.data_ptr() if len(adjacency.component) else 0,
        sources=block.sources.data_ptr(),
        groups=groups.data_ptr(),
        group_count=len(groups),
        width=block.width,
    )


def _row_bounds(block: Block) -> np.ndarray:
    inner = block.bounds.numpy()[1:-1] - block.first_source
    return np.concatenate([[0], inner, [len(block.sources)]])


def _groups(block: Block) -> np.ndarray:
    """One row for each `Group` of csrc/cuda/graph.cuh, with its fields as columns."""
    size = _module().GROUP_ROWS
    bounds, row_bounds = block.bounds.numpy(), _row_bounds(block)
    segment, rank = cut_into_tiles(np.diff(row_bounds), size)
    first_row = row_bounds[segment] + rank * size
    rows = np.minimum(row_bounds[segment + 1] - first_row, size)
    return np.stack([first_row, rows, bounds[segment], np.diff(bounds)[segment], rank], axis=1)


def _upload(table: np.ndarray, block: Block) -> Tensor:
    """As int32 on the block's device. From pinned memory, the copy does not wait for the stream."""
    tensor = torch.from_numpy(table.astype(np.int32))
    return (
        tensor.pin_memory().to(block.sources.device, non_blocking=True) if block.sources.is_cuda else tensor
    )
