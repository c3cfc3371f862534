"""Checks of what users pass to `Graph`."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sizegen._graph.adjacency import repeated_edge

MAX_NODES = 2**31 - 2**16  # kernels hold a node, rounded up to a whole tile, in an int32
_BYTES_A_NODE = 24  # at the least, while a graph is built
_ALWAYS_FITTING_NODES = 1 << 20  # asking for the machine's memory would slow small graphs


def as_tensor(values: Any, device: torch.device | None) -> Tensor:
    """Tensors stay where they are; arrays and lists go to `device`, Python floats as float64."""
    if isinstance(values, Tensor):
        return values.detach()
    return torch.as_tensor(np.require(values, requirements=["C", "W"]), device=device)


def as_ids(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    ids = as_tensor(values, device)
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise TypeError(f"{name} must hold integer node ids, not {ids.dtype}")
    return ids if ids.dtype == torch.int32 else ids.long()


def count_nodes(ids: Tensor, name: str, num_nodes: int | None) -> int:
    """The number of nodes, given or implied, once every id is known to be below it."""
    lowest, highest = torch.stack(ids.aminmax()).tolist() if ids.numel() else (0, -1)
    if lowest < 0:
        raise ValueError(f"{name} has the negative node id {lowest}")
    if num_nodes is None:
        if highest >= MAX_NODES:
            raise ValueError(
                f"{name} has the node id {highest}; renumber the nodes from 0, below {MAX_NODES}"
            )
        return highest + 1
    if highest >= num_nodes:
        raise ValueError(
            f"{name} has the node id {highest}, but the graph has {num_nodes} nodes, counted from 0"
        )
    return num_nodes


def as_weights(values: Any, edge_index: Tensor) -> Tensor:
    if isinstance(values, Tensor) and values.requires_grad and torch.is_grad_enabled():
        warnings.warn(
            "weight requires a gradient, but a Graph's weights get none; pass weight.detach(). To learn them, "
            "write the encoding as a sizegen.rpe.Bias",
            stacklevel=3,
        )
    weight = as_tensor(values, edge_index.device)
    if weight.is_complex():
        raise TypeError(f"weight must be real, not {weight.dtype}")
    if weight.shape != edge_index.shape[1:]:
        raise ValueError(
            f"weight must have shape ({edge_index.shape[1]},), one an edge, not {tuple(weight.shape)}"
        )
    if weight.device != edge_index.device:
        raise ValueError(f"weight is on {weight.device}, but edge_index is on {edge_index.device}")
    weight = weight.double()
    invalid = (~(weight.isfinite() & (weight >= 0))).nonzero()
    if len(invalid):
        at = int(invalid[0])
        edge = tuple(edge_index[:, at].tolist())
        raise ValueError(f"weights must be finite and not negative, but edge {edge} has {float(weight[at])}")
    return weight


def warn_of_parallel_edges(edge_index: Tensor) -> None:
    """For edges that carry a weight, which other libraries would add up."""
    if edge := repeated_edge(edge_index):
        warnings.warn(
            f"parallel edges, such as {edge}, count as one edge, and their weights are not added. To add them, "
            "pass their SciPy matrix to Graph.from_scipy, as networkx.to_scipy_sparse_array makes it",
            stacklevel=3,
        )


def check_nodes_fit(num_nodes: int, device: torch.device) -> None:
    advice = "Nodes are counted from 0 to the largest id, so renumber them if the ids have gaps"
    if num_nodes > _ALWAYS_FITTING_NODES:
        check_fits(num_nodes * _BYTES_A_NODE, device, f"a graph of {num_nodes:,} nodes", advice)


def memory_of(device: torch.device) -> int:
    """All the bytes that this process could have there."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or no limit on it
        return memory


def check_fits(size: float, device: torch.device, what: str, advice: str) -> None:
    if size > (memory := memory_of(device)):
        raise MemoryError(
            f"{what} would take about {size / 1e9:,.1f} GB, and {device} has {memory / 1e9:,.1f} GB. {advice}"
        )
