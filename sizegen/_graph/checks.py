"""Checks of what users pass to `Graph`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_NODES = 2**31 - 2**16  # kernels hold a node, rounded up to a whole tile, in an int32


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


def memory_of(device: torch.device) -> int:
    """All the bytes that this process could have there."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or no limit on it
        return memory


def check_fits(size: float, device: torch.device, what: str, argument: str) -> None:
    if size > (memory := memory_of(device)):
        raise MemoryError(
            f"{what} would take about {size / 1e9:,.1f} GB, and {device} has {memory / 1e9:,.1f} GB. Ask for "
            f"row blocks, as in {argument}=torch.arange(start, stop); sizegen.attention does that by itself"
        )
