"""Compiles the Triton kernels for real GPUs, with no GPU, and checks the machine code.

The back end's own launchers run on meta tensors, so what is compiled is what a GPU would be given. Each kernel
must fit the chip's shared memory and use its matrix units; in the main configurations it must not spill.

    python scripts/compile_kernels.py            every entry of the tile table and every term, on each chip
    python scripts/compile_kernels.py --quick    a representative few
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from sizegen._ops import triton as backend
from sizegen._ops.call import Call, Gradients, Kind, Rows, Term
from sizegen._ops.triton import launch, tilings

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
LENGTH = 65_536
SMALL_KERNELS = ("merge_splits", "prepare_rows", "prepare_keys")  # no matrix products, and little to hold
MAIN_TERMS = ("none", "distance", "offset", "hops")
OTHER_TERMS = ("radial", "walks", "low-rank", "mask", "flags", "key-mask", "points")


class Case(NamedTuple):
    capability: int
    dtype: torch.dtype
    size: int
    terms: tuple[str, ...]
    pool: bool = False
    awkward: bool = False  # odd lengths, so no divisibility hints; causal, masses and dropout
    ragged: bool = False
    deterministic: bool = False

    def __str__(self) -> str:
        flags = [name for name in ("pool", "awkward", "ragged", "deterministic") if getattr(self, name)]
        return f"sm_{self.capability} {str(self.dtype)[6:]} d={self.size} {'+'.join(self.terms)} {' '.join(flags)}"

    @property
    def is_main(self) -> bool:
        plain = not (self.awkward or self.ragged) and len(self.terms) == 1 and self.terms[0] in MAIN_TERMS
        return plain and self.dtype != torch.float32 and self.size <= 64


def every_case() -> list[Case]:
    cases = []
    for chip in SHARED_BYTES:
        for width, size in tilings.TILINGS:
            dtype = torch.float32 if width == 4 else torch.bfloat16
            cases += [Case(chip, dtype, size, ("distance",), pool) for pool in (False, True)]
            cases += [Case(chip, dtype, size, ("mask", "low-rank", "offset"), awkward=True)]
        cases += [
            Case(chip, torch.bfloat16, 64, (term,), pool) for term in MAIN_TERMS for pool in (False, True)
        ]
        cases += [Case(chip, torch.bfloat16, 64, (term,), deterministic=True) for term in MAIN_TERMS]
        cases += [Case(chip, torch.float16, 64, (term,)) for term in OTHER_TERMS]
        cases += [Case(chip, torch.float16, 32, ("hops", "walks", "points"), True, True, True)]
    return list(dict.fromkeys(cases))


def quick_cases() -> list[Case]:
    return [
        Case(90, torch.bfloat16, 64, ("distance",)),
        Case(90, torch.bfloat16, 64, ("hops",), pool=True),
        Case(80, torch.bfloat16, 64, ("offset",)),
        Case(86, torch.float32, 256, ("mask",), awkward=True),
        Case(86, torch.float16, 32, ("radial", "walks", "low-rank"), True, True, True),
    ]


def meta(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def make_term(name: str, heads: int, n: int) -> tuple[Term, int]:
    """The term, and how many of its leading tensors get a gradient."""
    points = (meta(1, n, 3), meta(1, n, 3))
    return {
        "distance": (Term(Kind.DISTANCE, (meta(heads, 1), *points)), 1),
        "points": (Term(Kind.DISTANCE, (meta(heads, 1), *points)), 3),
        "radial": (Term(Kind.RADIAL, (meta(heads, 32), *points), 1.0), 3),
        "offset": (Term(Kind.OFFSET, (meta(heads, 257),)), 1),
        "low-rank": (Term(Kind.LOW_RANK, (meta(1, heads, n, 64), meta(1, heads, n, 64))), 2),
        "hops": (Term(Kind.HOPS, (meta(heads, 18), meta(n, n, dtype=torch.uint8))), 1),
        "walks": (Term(Kind.WALKS, (meta(heads, 3), meta(3, n, n))), 1),
        "mask": (Term(Kind.DENSE, (meta(1, 1, n, n),)), 1),
        "flags": (Term(Kind.DENSE, (meta(1, 1, n, n, dtype=torch.bool),)), 0),
        "key-mask": (Term(Kind.DENSE, (meta(1, 1, 1, n),)), 1),
    }[name]


def run_passes(case: Case) -> None:
    heads, n = 8, 1001 if case.awkward else LENGTH
    features = meta(1, heads, n, case.size, dtype=case.dtype)
    terms = [make_term(name, heads, n) for name in case.terms if name != "none"]
    masses = meta(1, n) if case.awkward else None
    call = Call(
        query=features,
        key=features,
        value=features,
        terms=tuple(term for term, _ in terms),
        scale=0.1,
        causal=case.awkward,
        first_row=0,
        log_mass=masses,
        row_weight=masses,
        segments=torch.tensor([0, 40, n]) if case.ragged else None,
        dropout=0.1 if case.awkward else 0.0,
        seed=meta(1, dtype=torch.int64) if case.awkward else None,
    )
    rows = Rows(features.float() if case.pool else features, meta(2, 1, heads, n))
    pooled = meta(2 if case.ragged else 1, heads, case.size) if case.pool else None
    buffers = tuple(
        tuple(x if i < count else None for i, x in enumerate(term.tensors)) for term, count in terms
    )
    backend.forward(call, rows, pooled)
    backend.backward(
        call, rows, features if pooled is None else pooled, Gradients(*[features.float()] * 3, buffers)
    )


def compile_case(case: Case) -> list[Any]:
    target = GPUTarget("cuda", case.capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: case.capability,  # Triton keeps one target for each device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    torch.use_deterministic_algorithms(case.deterministic)
    kernels = []

    def compile_only(kernel: Any, device: torch.device, programs: int, **arguments: Any) -> None:
        compiled = kernel.warmup(grid=(programs,), **arguments)
        if compiled.metadata.shared > SHARED_BYTES[case.capability]:
            raise triton.OutOfResources(
                compiled.metadata.shared, SHARED_BYTES[case.capability], "shared memory"
            )
        kernels.append(compiled)

    with (
        mock.patch.object(launch, "start", compile_only),
        mock.patch.object(tilings, "chip", lambda device: tilings.Chip(case.capability, 100)),
    ):
        run_passes(case)
    return kernels


def registers_and_spills(kernel: Any) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack)


def check(case: Case) -> tuple[str, bool]:
    """A report on the case's kernels, and whether they pass."""
    try:
        kernels = compile_case(case)
    except triton.OutOfResources as error:
        return f"{case}\n  FAILED: {error}", False
    lines, passed = [str(case)], True
    for kernel in kernels:
        if kernel.name in SMALL_KERNELS:
            continue
        registers, spills = registers_and_spills(kernel)
        unit = next((name for name in ("wgmma", "mma.sync") if name in kernel.asm["ptx"]), None)
        faults = ["no matrix units"] * (unit is None) + ["spills"] * (case.is_main and spills > 0)
        faults += ["no wgmma"] * (case.is_main and case.capability == 90 and unit != "wgmma")
        passed &= not faults
        lines.append(
            f"  {kernel.name:16} {registers:3} registers {spills:5} B spilled {kernel.metadata.shared:6} B shared "
            f"{kernel.metadata.num_stages} stages {unit}{''.join(f'  FAILED: {fault}' for fault in faults)}"
        )
    return "\n".join(lines), passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="compile a representative few")
    cases = quick_cases() if parser.parse_args().quick else every_case()
    failures = 0
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for report, passed in pool.map(check, cases):
            print(report, flush=True)
            failures += not passed
    print(
        f"Triton {triton.__version__}: {len(cases) - failures} of {len(cases)} cases compile as they should"
    )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
