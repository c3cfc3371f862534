"""Runs the check of first use on each kind of term, side by side, and prints each verdict as it comes.

It needs none of the compiled modules, so a graph's terms are given random panels.
"""

import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from typing import Any

import torch

import sizegen
from sizegen import rpe
from sizegen._attention import usable_device
from sizegen._attention.call import Call, KernelFailure
from sizegen._attention.triton import trust
from sizegen._bias import KINDS, Term

TOKENS = 139
CASES = [(None, torch.bfloat16, False), ("distance", torch.float32, True), ("distance", torch.float16, True)]
CASES += [
    (name, torch.bfloat16, False)
    for name in ("distance", "offset", "hops", "radial", "low_rank", "walks", "dense")
]

PUBLIC = ("window", "smooth within", "edges", "grid", "periodic", "typed cubic", "score_mod", "mask_mod")
CASES += [(name, torch.bfloat16, False) for name in PUBLIC]


def options_of(name: str, device: torch.device) -> dict[str, Any]:
    """For the terms whose check needs operands that make sense, which a public call provides."""
    torch.manual_seed(0)
    with device:
        points, types = torch.rand(TOKENS, 3, requires_grad=True), torch.randint(2, (TOKENS,))
        table = torch.randn(1, 2, 2, 9, requires_grad=True)
        if name == "score_mod":
            return {name: lambda score, b, h, i, j: score.tanh() + table[h, types[i], types[j], (i - j) % 9]}
        if name == "mask_mod":
            return {name: lambda b, h, i, j: (types[i] == types[j]) & ((i - j).abs() < 40)}
        biases = {
            "window": lambda: rpe.Window(20, 20),
            "smooth within": lambda: rpe.Within(points, 0.5, smooth=True),
            "edges": lambda: rpe.Edges(torch.randint(TOKENS, (2, 36)), table.view(36, 1)),
            "grid": lambda: rpe.Grid(torch.randint(9, (TOKENS, 2)), table[:, 0]),
            "periodic": lambda: rpe.Distance(points, table[:, 0, 0, 0], cell=torch.eye(3)),
            "typed cubic": lambda: rpe.Radial(points, table, 1.0, types=types, interpolation="cubic"),
        }
        return {"bias": biases[name]()}


def term_of(name: str, device: torch.device) -> Term:
    kind = KINDS[name]
    shapes = {"head": (1, 1 if name in ("distance", "walks") else 9), "pair": (1, 1, TOKENS, TOKENS)}
    operands = {
        operand: torch.zeros(
            shapes.get(role.per, (1, 1, TOKENS, 3)),
            dtype=torch.uint8 if operand == "hops" else None,
            device=device,
        )
        for operand, role in kind._roles.items()
    }
    numbers = {number: False if own is bool else own(1) for number, own in kind._number_types.items()}
    return Term(kind, operands, numbers)


def use_for_the_first_time(name: str | None, features: torch.Tensor, pool: bool) -> None:
    if name in PUBLIC:
        tensors = [features.requires_grad_()] * 3
        sizegen.attention(*tensors, **options_of(name, features.device), backend="triton")
        return
    call = Call(
        features, features, features, (term_of(name, features.device),) if name else (), 1.0, pool=pool
    )
    trained = tuple(address for address in call.addresses() if address[1] not in ("hops", "walks"))
    trust.job_for(call._replace(trained=trained))


def check(name: str | None, dtype: torch.dtype, pool: bool) -> tuple[bool, str]:
    torch.set_num_threads(1)
    if "--simulate" in sys.argv:
        import gpu_sim

        gpu_sim.install(90)
    began, device = time.monotonic(), usable_device("triton")
    features = torch.zeros(1, 1, TOKENS, 16 if pool else 64, dtype=dtype, device=device)
    case = f"{name or 'no bias'}, {dtype}{', pooled' if pool else ''}"
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # as of smaller tiles standing in
            use_for_the_first_time(name, features, pool)
    except (KernelFailure, UserWarning) as failure:
        return False, f"FAILED {case}: {failure}"
    return True, f"passed {case}, in {time.monotonic() - began:.0f} s"


def main() -> int:
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(SIZEGEN_CACHE_DIR=empty, SIZEGEN_SELF_CHECK="1")
        with ProcessPoolExecutor(min(len(CASES), os.cpu_count() or 1), get_context("spawn")) as workers:
            failures = 0
            for future in as_completed([workers.submit(check, *case) for case in CASES]):
                passed, line = future.result()
                failures += not passed
                print(line, flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
