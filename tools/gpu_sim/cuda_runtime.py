"""Runs a Python extension written in CUDA C++: its own host code launches its PTX on the simulator."""

import ctypes
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.overrides import TorchFunctionMode

from gpu_sim import library

NVCC = shutil.which("nvcc") or shutil.which(
    "nvcc", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"
)
_RUNTIME = Path(__file__).parent / "runtime" / "cudart.cpp"
_FLAGS = ["-std=c++17", "-arch=compute_80", "-code=compute_80", "-lineinfo", "-shared", "-cudart=none"]
_FLAGS += ["-cudadevrt=none", "-Xcompiler=-fPIC,-fvisibility=hidden"]


class CudaExtension:
    """A pybind11 module, built against a stand-in for the CUDA runtime.

    Args:
        name: The one that it gives to `PYBIND11_MODULE`.
        folder: Its `.cpp` files, and one `.cu` file. It is built again when any file in there changes.
        include: Where its `#include` paths start.

    Attributes:
        module: The Python module. Call it within `running`, with the addresses of CPU tensors.
        ptx: Of all its kernels.
    """

    def __init__(self, name: str, folder: Path, include: Path) -> None:
        library.load()
        path = _build(folder.absolute(), include.absolute())
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self.ptx = path.with_suffix(".ptx").read_text()
        self._runtime = ctypes.CDLL(str(path))
        self._runtime.cudart_allocate.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int]
        self._runtime.cudart_free.argtypes = [ctypes.c_uint64]
        self.configure()

    def configure(self, *, ptx: str | None = None, reverse_order: bool = False, load_error: int = 0) -> None:
        """Sets how launches run from now on, and starts counting them anew.

        Args:
            ptx: In place of the module's own, to plant a fault.
            reverse_order: Run the last block, and the last warp, first.
            load_error: The `cudaError_t` of a machine that cannot load the kernels.
        """
        self._runtime.cudart_configure((ptx or self.ptx).encode(), reverse_order, load_error)

    def launches(self) -> dict[str, int]:
        """How often each kernel has run, by its mangled name."""
        entries = re.findall(r"\.entry (\w+)", self.ptx)
        return {entry: self._runtime.cudart_launches(entry.encode()) for entry in entries}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Kernels may touch a storage from when a tensor's `data_ptr` is taken in here, until it is freed."""
        with _DeviceMemory(self._runtime) as memory:
            try:
                yield
            finally:
                memory.free_all()


class _DeviceMemory(TorchFunctionMode):
    def __init__(self, runtime: ctypes.CDLL) -> None:
        super().__init__()
        self.runtime = runtime
        self.finalizers: list[weakref.finalize] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.data_ptr and result:
            storage = args[0].untyped_storage()
            begin = storage.data_ptr()
            self.runtime.cudart_allocate(begin, begin + storage.nbytes(), min(args[0].itemsize, 4))
            self.finalizers.append(weakref.finalize(storage, self.runtime.cudart_free, begin))
        elif function in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
            result.untyped_storage().fill_(0xFF)  # NaN or -1, so that what is read but never written shows
        return result

    def free_all(self) -> None:
        for free in self.finalizers:
            free()


def _build(folder: Path, include: Path) -> Path:
    if NVCC is None:
        raise RuntimeError("gpu_sim needs nvcc to build a CUDA extension; put it on PATH, or set CUDA_HOME")
    # Torch ships pybind11's headers, which an installed environment otherwise lacks.
    includes = [include, Path(torch.__file__).parent / "include", sysconfig.get_path("include")]
    files = [_RUNTIME, *sorted(file for file in folder.iterdir() if file.is_file())]
    (kernels,) = folder.glob("*.cu")
    sources = [kernels, _RUNTIME, *folder.glob("*.cpp")]
    versions = (
        subprocess.check_output([NVCC, "--version"]),
        torch.__version__,
        sysconfig.get_config_var("SOABI"),
    )
    key = repr((_FLAGS, versions, [file.read_bytes() for file in files]))
    path = library.cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:16] / "extension.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                command = [NVCC, *_FLAGS, *(f"-I{each}" for each in includes), "--keep", "-o", path.name]
                command += [*map(str, sources), f"-Xlinker={library.build()}"]
                done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
                if done.returncode:
                    raise RuntimeError(f"{folder} could not be built for gpu_sim:\n{done.stderr}")
                Path(scratch, f"{kernels.stem}.ptx").replace(path.with_suffix(".ptx"))
                Path(scratch, path.name).replace(path)
    return path
