"""Builds the native modules with ninja. None links libtorch, so one build serves every torch version.

A source named `*.simd.cpp` is compiled once for each instruction set, with SIZEGEN_ISA naming it. Those in
a folder called `terms` are listed by name in the macro SIZEGEN_FOR_EACH_TERM.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma -mf16c -mbmi -mbmi2"
    INSTRUCTION_SETS["avx512"] = INSTRUCTION_SETS["avx2"] + " -mavx512f -mavx512bw -mavx512dq -mavx512vl"

NVCC = shutil.which("nvcc") or shutil.which(
    "nvcc", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"
)


def cuda_targets() -> str:
    """Machine code for Ampere, and for Hopper and Blackwell if this nvcc knows them.

    All of it is made from one PTX, which the tests simulate, and which the driver compiles for other chips.
    """
    known = subprocess.run([NVCC, "--list-gpu-code"], capture_output=True, text=True, check=False).stdout
    later = [chip for chip in ("sm_90", "sm_100", "sm_120") if chip in known.split()]
    return f"-arch=compute_80 -code={','.join(['compute_80', 'sm_80', *later])}"


CUDA_TARGETS = cuda_targets() if NVCC else ""


def native_module(name: str, folder: str, *, optional: bool = False) -> Extension:
    sources = sorted(str(path) for path in Path(folder).rglob("*") if path.suffix in (".cpp", ".cu"))
    headers = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".h", ".cuh"))
    return Extension(f"sizegen.{name}", sources, depends=headers, optional=optional)


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp, ext.name).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        with (folder / "build.ninja").open("w") as file:
            write_build_file(ninja.Writer(file), [Path(source).resolve() for source in ext.sources], module)
        program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
        if subprocess.run([program, "-C", folder], check=False).returncode:
            # setuptools turns this error into a warning for an optional module.
            raise CompileError(f"{ext.name} did not build; the compiler's output is above")


def write_build_file(writer: ninja.Writer, sources: list[Path], module: Path) -> None:
    includes = shlex.join(
        f"-I{p}" for p in (Path("csrc").resolve(), pybind11.get_include(), sysconfig.get_path("include"))
    )
    cxx, extra = os.environ.get("CXX", "c++"), os.environ.get("CXXFLAGS", "")
    common = f"-std=c++17 -O3 {includes} -MD -MF $out.d -c $in -o $out"
    tracked = {"depfile": "$out.d", "deps": "gcc"}
    writer.rule(
        "cpp", f"{cxx} {common} -fPIC -fvisibility=hidden -fno-math-errno -Wall $isa {extra}", **tracked
    )
    # The CUDA kernels, which the tests also run on the host, read memory as more than one type.
    host_flags = "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing"
    writer.rule("cu", f"{NVCC} {common} {CUDA_TARGETS} {host_flags}", **tracked)
    terms = [source.name.split(".")[0] for source in sources if source.parent.name == "terms"]
    listing = shlex.quote("-DSIZEGEN_FOR_EACH_TERM(X,isa)=" + " ".join(f"X(isa,{name})" for name in terms))
    objects = []
    for source in sources:
        targets = INSTRUCTION_SETS if source.name.endswith(".simd.cpp") else {"baseline": ""}
        for name, flags in targets.items():
            variables = {"isa": f"-DSIZEGEN_ISA={name} {flags} {listing if source.stem == 'module' else ''}"}
            target = f"{source.parent.name}/{source.name}.{name}.o"
            objects += writer.build(target, source.suffix[1:], str(source), variables=variables)
    if any(source.suffix == ".cu" for source in sources):
        writer.rule("link", f"{NVCC} -shared {CUDA_TARGETS} $in -o $out")
    else:
        late_binding = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
        writer.rule("link", f"{cxx} -shared $in -o $out {late_binding} {extra}")
    writer.build(str(module), "link", objects)


modules = [
    native_module("_attention_cpu", "csrc/cpu/attention"),
    native_module("_graph_cpu", "csrc/cpu/graph"),
]
if NVCC:
    modules.append(native_module("_graph_cuda", "csrc/cuda", optional=True))

setup(
    packages=sorted({*find_packages(include=["sizegen*"]), "sizegen.kernels", "sizegen.kernels.terms"}),
    ext_modules=modules,
    cmdclass={"build_ext": NinjaBuild},
)
