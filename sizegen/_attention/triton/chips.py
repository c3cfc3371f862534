"""The chip that Triton's active driver compiles for. That driver may be a simulator's, whose tensors are the CPU's."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton

_NO_CHANGE = contextlib.nullcontext()


class Chip(NamedTuple):
    name: str
    capability: int  # 0 unless it is NVIDIA's
    multiprocessors: int
    compiler: str  # tells the versions of Triton and ptxas


_INTERPRETER = Chip("Triton's interpreter", 90, 2, "")


def is_interpreted() -> bool:
    return triton.knobs.runtime.interpret


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments lie."""
    other = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if other else _NO_CHANGE


def current() -> Chip:
    if is_interpreted():
        return _INTERPRETER
    driver = triton.runtime.driver.active
    return describe(driver, driver.get_current_device())


@functools.cache
def describe(driver: Any, index: int) -> Chip:
    target, device = driver.get_current_target(), driver.get_active_torch_device()
    if target.backend != "cuda":
        return Chip(f"a {target.backend} device", 0, 0, "")
    return Chip(
        name=torch.cuda.get_device_name(device) if device.type == "cuda" else f"simulated sm_{target.arch}",
        capability=target.arch,
        multiprocessors=driver.utils.get_device_properties(index)["multiprocessor_count"],
        compiler=f"Triton {triton.__version__}, {triton.compiler.make_backend(target).hash()}",
    )


def why_unsuited(device: torch.device, dtype: torch.dtype) -> str | None:
    if is_interpreted():
        return "Triton's interpreter has no bfloat16 arithmetic" if dtype == torch.bfloat16 else None
    try:
        served = _device_type(triton.runtime.driver.active)
        if device.type != served:
            return f"the tensors are on {device}, but Triton's driver takes {served} tensors"
        with selected(device):
            chip = current()
    except Exception as error:  # it builds a module and runs ptxas, which can fail in many ways
        cause = (
            f"Triton does not start ({error})" if torch.cuda.is_available() else "torch sees no CUDA device"
        )
        return f"{cause} (with TRITON_INTERPRET=1 it runs on the CPU, slowly)"
    if chip.capability < 80:
        return f"it needs an NVIDIA GPU of compute capability 8.0 or later, not {chip.name}"
    return None


@functools.cache
def _device_type(driver: Any) -> str:
    return driver.get_active_torch_device().type
