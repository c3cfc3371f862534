"""Picks the kernels for a device. A GPU that cannot run the CUDA kernels borrows the CPU's."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from sizegen._graph import cpu, cuda
from sizegen._graph.adjacency import Adjacency
from sizegen._graph.block import Block

_STAGED_ENTRIES = 1 << 26  # of a result, on their way from the CPU


class Kernels(Protocol):
    def capped_hops(self, block: Block, cap: int) -> Tensor: ...
    def distances(self, block: Block) -> Tensor: ...
    def dense_walks(self, block: Block, steps: tuple[int, ...], scaled: bool) -> Tensor: ...


def kernels_for(device: torch.device) -> Kernels:
    if device.type not in KERNELS:
        raise RuntimeError(
            f"the graph kernels run on the CPU and on CUDA, not on {device}; use graph.to('cpu')"
        )
    return KERNELS[device.type](device)


@functools.cache
def _gpu_kernels(device: torch.device) -> Kernels:
    reason = cuda.why_unavailable(device)
    if reason is None:
        return cuda
    warnings.warn(
        f"distances and walks of graphs on {device} are computed on the CPU and copied, which is slower: {reason}",
        RuntimeWarning,
        stacklevel=1,  # the user's call lies at no fixed depth, behind torch's dispatcher
    )
    return _ThroughCpu()


KERNELS: dict[str, Callable[[torch.device], Kernels]] = {"cpu": lambda _: cpu, "cuda": _gpu_kernels}


class _ThroughCpu:
    """Runs the C++ kernels on a copy of the graph, and lays their results out as the CUDA kernels would."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, ...], Adjacency] = {}

    def capped_hops(self, block: Block, cap: int) -> Tensor:
        return _moved(cpu.capped_hops(self._on_cpu(block), cap)[None], block)[0]

    def distances(self, block: Block) -> Tensor:
        result = block.sources.new_empty((len(block.sources), block.width))
        copy = self._on_cpu(block)
        rows = max(_STAGED_ENTRIES // block.width // 512, 1) * 512  # the GPU may have the larger memory
        for start in range(0, len(result), rows):
            part = copy._replace(sources=copy.sources[start : start + rows])
            result[start : start + rows].copy_(cpu.distances(part))
        return result

    def dense_walks(self, block: Block, steps: tuple[int, ...], scaled: bool) -> Tensor:
        return _moved(cpu.dense_walks(self._on_cpu(block), steps, scaled), block)

    def _on_cpu(self, block: Block) -> Block:
        from sizegen._graph.panels import check_segments  # which imports this module

        adjacency = self._copy_of(block.adjacency)
        if block.width < adjacency.num_nodes:
            # The CUDA kernels survive an edge across segments, but the C++ ones would write out of bounds.
            ends = block.bounds.new_tensor([0, adjacency.num_nodes])
            check_segments(adjacency, torch.cat([ends[:1], block.bounds, ends[1:]]))
        return block._replace(adjacency=adjacency, sources=block.sources.cpu())

    def _copy_of(self, adjacency: Adjacency) -> Adjacency:
        """Kept while the graph lives. An op sees new tensor objects, but the storages are the graph's own."""
        storages = [tensor.untyped_storage() for tensor in adjacency]
        key = tuple(map(id, storages))
        if key not in self._copies:
            self._copies[key] = adjacency.to(torch.device("cpu"))
            weakref.finalize(storages[0], self._copies.pop, key, None)
        return self._copies[key]


def _moved(panel: Tensor, block: Block) -> Tensor:
    """A CPU panel has the rows of a column adjacent. Slabs cross as they are, and the GPU transposes them."""
    result = cuda.empty_panel(len(panel), block, panel.dtype)
    columns = max(_STAGED_ENTRIES // len(block.sources), 1)
    for slot in range(len(panel)):
        for start in range(0, block.width, columns):
            slab = panel[slot].mT[start : start + columns].to(result.device)
            result[slot, :, start : start + columns].copy_(slab.mT)
    return result
