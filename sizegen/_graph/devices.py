"""Picks the kernels for a device. Each module has `capped_hops`, `distances` and `dense_walks`."""

from types import ModuleType

import torch

from sizegen._graph import cpu, cuda

KERNELS = {"cpu": cpu, "cuda": cuda}


def kernels_for(device: torch.device) -> ModuleType:
    if device.type not in KERNELS:
        raise RuntimeError(
            f"the graph kernels run on the CPU and on CUDA, not on {device}; use graph.to('cpu')"
        )
    return KERNELS[device.type]
