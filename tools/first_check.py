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

import torch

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
    return Term(kind, operands, {number: own(1) for number, own in kind._number_types.items()})


def check(name: str | None, dtype: torch.dtype, pool: bool) -> tuple[bool, str]:
    torch.set_num_threads(1)
    if "--simulate" in sys.argv:
        import gpu_sim

        gpu_sim.install(90)
    began, device = time.monotonic(), usable_device("triton")
    features = torch.zeros(1, 1, TOKENS, 16 if pool else 64, dtype=dtype, device=device)
    call = Call(features, features, features, (term_of(name, device),) if name else (), 1.0, pool=pool)
    call = call._replace(
        trained=tuple(address for address in call.addresses() if address[1] not in ("hops", "walks"))
    )
    case = f"{name or 'no bias'}, {dtype}{', pooled' if pool else ''}"
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # as of smaller tiles standing in
            trust.job_for(call)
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
