"""Triton's own CUDA driver, pointed at the simulator. CPU tensors stand for the GPU's."""

import functools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver, library_dirs
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from gpu_sim import library

# The most shared memory that one program may have, by compute capability.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}

compiled: list[CompiledKernel] = []
"""The distinct kernels that were launched or warmed up, in order. One that did not fit the chip is left out."""
_hashes: set[str] = set()


class UnsupportedPTX(NotImplementedError):
    """The kernel uses something that the interpreter lacks."""


class Finding(NamedTuple):
    what: str
    kernel: str
    line: str  # in the kernel's Python source, as "file.py:12"
    opcode: str
    times: int

    def __str__(self) -> str:
        return f"{self.what} in {self.kernel} at {self.line} ({self.opcode}, {self.times} times)"


def install(
    capability: int = 90,
    multiprocessors: int = 2,
    execute: bool = True,
    assemble: bool = False,
    *,
    matrix_rounding: Literal["truncate", "nearest"] = "truncate",
    ignore_barriers: bool = False,
    reverse_order: bool = False,
) -> None:
    """Makes Triton compile for this chip, and launch on the simulator. Call it again to change anything.

    Args:
        capability: 80 for an A100, 90 for an H100, and so on.
        multiprocessors: What the driver reports. It does not change how programs run.
        execute: If false, kernels are compiled and checked to fit, but launches do nothing.
        assemble: Also run ptxas, which `hazards` and `main_loop` need.
        matrix_rounding: How matrix units round their sums to float32.
        ignore_barriers: A control: a kernel that needs its barriers must then be reported.
        reverse_order: Run the last program, and the last warp, first.
    """
    if capability not in _SHARED_KIB:
        raise ValueError(f"capability must be one of {list(_SHARED_KIB)}, not {capability!r}")
    if matrix_rounding not in ("truncate", "nearest"):
        raise ValueError(f"matrix_rounding must be 'truncate' or 'nearest', not {matrix_rounding!r}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("gpu_sim needs compiled kernels: unset TRITON_INTERPRET before importing Triton")
    truncate = matrix_rounding == "truncate"
    library.load().sim_configure(
        _SHARED_KIB[capability] << 10, execute, truncate, ignore_barriers, reverse_order
    )
    driver = _driver()
    driver.capability, driver.multiprocessors, driver.assemble = capability, multiprocessors, assemble
    triton.runtime.driver.set_active(driver)


def findings() -> list[Finding]:
    """The faults seen since the last call: bad addresses, races, uninitialised reads and divergence."""
    return _take_reports(of_notes=False)


def notes() -> list[Finding]:
    """What was seen since the last call that is legal, such as atomics whose order is not fixed."""
    return _take_reports(of_notes=True)


def _take_reports(of_notes: bool) -> list[Finding]:
    rows = (line.split("\t") for line in library.load().sim_take_reports(of_notes).decode().splitlines())
    return [Finding(what, kernel, line, opcode, int(times)) for what, kernel, line, opcode, times in rows]


class _Driver(CudaDriver):
    capability: int
    multiprocessors: int
    assemble: bool

    def __init__(self) -> None:
        super().__init__()
        # Triton keeps its kernels by device, so each way of compiling is a device of its own.
        self.get_current_device = lambda: 2 * self.capability + self.assemble
        self.get_current_stream = lambda device=None: 0
        self.get_device_capability = lambda device=None: divmod(self.capability, 10)
        self.set_current_device = lambda device: None
        properties = self.utils.get_device_properties
        self.utils.get_device_properties = lambda device=None: (
            properties(0) | {"multiprocessor_count": self.multiprocessors}
        )

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


@functools.cache
def _driver() -> _Driver:
    with triton.knobs.nvidia.scope():
        triton.knobs.nvidia.libcuda_path = str(library.build().parent)
        driver = _Driver()
        library_dirs()  # cached from here on, for the versions of Triton that link a launcher for each kernel
    triton.knobs.runtime.kernel_load_start_hook.add(_send_ptx)
    _make_assembly_optional(driver)
    _watch_launches()
    return driver


def _send_ptx(module: Any, function: Any, name: str, files: dict[str, str], key: str) -> None:
    ptx = next(path for file, path in files.items() if file.endswith(".ptx"))
    library.load().sim_next_ptx(Path(ptx).read_bytes())


def _make_assembly_optional(driver: _Driver) -> None:
    """Kernels without machine code get their own keys, so a real GPU never finds one in Triton's cache."""
    make_cubin, key = CUDABackend.make_cubin, CUDABackend.hash
    CUDABackend.make_cubin = lambda *args: make_cubin(*args) if driver.assemble else b"not assembled"
    CUDABackend.hash = lambda backend: key(backend) + ("" if driver.assemble else "-not-assembled")


def _watch_launches() -> None:
    """Tells the simulator which memory each launch may touch, and records its kernel."""
    run, native, lock = JITFunction.run, library.load(), threading.RLock()

    @functools.wraps(run)
    def watched(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        with lock:
            try:
                for region in _regions((*args, *kwargs.values())):
                    native.sim_add_region(*region)
                kernel = run(function, *args, **kwargs)
            except Exception:
                if what := native.sim_take_unsupported():
                    message = f"{function.__name__} uses PTX that gpu_sim does not interpret: {what.decode()}"
                    raise UnsupportedPTX(message) from None
                raise
            finally:
                native.sim_clear_regions()
            if isinstance(kernel, CompiledKernel):
                _record(kernel)
            return kernel

    JITFunction.run = watched


def _record(kernel: CompiledKernel) -> None:
    if len(_hashes) != len(compiled):  # the caller has cleared or cut the list
        _hashes.clear()
        _hashes.update(other.hash for other in compiled)
    if kernel.hash not in _hashes:
        _hashes.add(kernel.hash)
        compiled.append(kernel)


def _tensors(argument: Any) -> Iterator[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for member in argument:
            yield from _tensors(member)
    elif isinstance(getattr(argument, "base", None), torch.Tensor):  # a descriptor, or `triton.reinterpret`
        yield argument.base


def _regions(arguments: tuple[Any, ...]) -> list[tuple[int, int, int]]:
    """Each tensor's first byte, end, and the bytes to a record of races. Those that overlap are merged."""
    spans = []
    for tensor in _tensors(arguments):
        if tensor.numel():
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            spans.append(
                (tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, min(tensor.itemsize, 2))
            )
    regions: list[tuple[int, int, int]] = []
    for begin, end, grain in sorted(spans):
        if regions and begin < regions[-1][1]:
            begin, other_end, other_grain = regions.pop()
            end, grain = max(end, other_end), min(grain, other_grain)
        regions.append((begin, end, grain))
    return regions
