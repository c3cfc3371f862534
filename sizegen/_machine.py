"""The machine that runs a cell: its devices, its free memory, and how records describe it."""

import functools
import importlib.metadata
import platform

import numpy
import psutil
import scipy
import torch


def parse_device(device: torch.device | str) -> torch.device:
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu, cuda or cuda:N, got {str(device)!r}")
    return parsed


def require_device(device: torch.device) -> None:
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device {device} is not available: torch {torch.__version__} sees {count} CUDA devices"
        )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


@functools.cache
def versions() -> dict[str, str]:
    try:
        own = importlib.metadata.version("sizegen")
    except importlib.metadata.PackageNotFoundError:  # a checkout that is not installed
        own = "unknown"
    libraries = {module.__name__: str(module.__version__) for module in (torch, numpy, scipy)}
    return {"sizegen": own, "python": platform.python_version(), **libraries}


def hardware(device: torch.device) -> dict[str, str | int | None]:
    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "cores": psutil.cpu_count(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }
