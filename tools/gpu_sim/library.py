"""Builds the stand-in for libcuda from `native/`, once for each version of its sources, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

_NAME = "libcuda.so.1"
_SOURCES = Path(__file__).parent / "native"
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fPIC",
    "-fvisibility=hidden",
    "-shared",
    f"-Wl,-soname,{_NAME}",
]
if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
    _FLAGS += ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]


def cache_folder() -> Path:
    if folder := os.environ.get("GPU_SIM_CACHE"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu_sim"


@functools.cache
def build() -> Path:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    units, headers = sorted(_SOURCES.glob("*.cpp")), sorted(_SOURCES.glob("*.h"))
    key = repr(
        (command, platform.machine(), platform.libc_ver(), [file.read_bytes() for file in units + headers])
    )
    path = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:16] / _NAME
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            # One translation unit compiles fastest. The rename lets several processes build at once.
            whole, built = Path(scratch, "whole.cpp"), Path(scratch, _NAME)
            whole.write_text("".join(f'#include "{unit.absolute()}"\n' for unit in units))
            try:
                subprocess.run([*command, whole, "-o", built], check=True, capture_output=True, text=True)
            except FileNotFoundError as error:
                raise RuntimeError(
                    f"gpu_sim needs a C++17 compiler, and {command[0]!r} is missing; set CXX"
                ) from error
            except subprocess.CalledProcessError as error:
                raise RuntimeError(f"gpu_sim could not be built:\n{error.stderr}") from None
            built.replace(path)
    return path


def why_unavailable() -> str | None:
    """Why this process cannot use the simulator, or None. Triton opens whichever driver was loaded first."""
    torch.cuda.is_available()  # loads NVIDIA's, if torch is ever going to
    try:
        loaded = ctypes.CDLL(_NAME, os.RTLD_NOLOAD)
    except OSError:
        return None
    if hasattr(loaded, "sim_configure"):
        return None
    return "this process has loaded NVIDIA's driver, which gpu_sim cannot replace"


@functools.cache
def load() -> ctypes.CDLL:
    if reason := why_unavailable():
        raise RuntimeError(reason)
    library = ctypes.CDLL(str(build()))
    library.sim_add_region.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int]
    library.sim_take_reports.restype = library.sim_take_unsupported.restype = ctypes.c_char_p
    return library
