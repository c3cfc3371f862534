"""Times tilings on this chip, climbing from each pass's present one to its fastest neighbour."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._attention.call import KernelFailure
from sizegen._attention.triton import chips, store, tilings, trust
from sizegen._attention.triton.tilings import Family, Pass, Tiling, Tilings

_SINGLE_PASS_START = Tiling(128, 64, 8, 2)
_LEAST_GAIN = 0.98  # a smaller one may be noise
_ROUNDS, _LEAST_SECONDS, _ENOUGH_SECONDS = 3, 0.05, 1.0


class Tuned(NamedTuple):
    chip: str
    tilings: Tilings
    before: tuple[float, float]  # seconds of the forward pass, and of the backward pass
    after: tuple[float, float]
    timed: int
    refused: list[str]  # why each candidate that failed its check did
    finished: bool  # or else the time ran out
    file: Path


def tune(attend: Callable[[], Tensor], leaves: Sequence[Tensor], seconds: float) -> Tuned:
    """Stores the fastest tilings found for calls like `attend()`. Each run writes to fresh outputs and gradients."""
    if chips.is_interpreted():
        raise RuntimeError("Triton's interpreter has no tiles to time; unset TRITON_INTERPRET")
    store.folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=store.folder()).close()  # fails now, rather than after the timing
    deadline = time.monotonic() + seconds
    with trust.on_trial(None) as trial:
        upstream = torch.ones_like(attend())
    assert trial.last_job is not None
    chip, start = trial.last_job.chip, trial.last_job.tilings
    family = Family.of(trial.last_job.call, trial.last_job.variant.precision)
    times: dict[tuple[bool, Tilings], float] = {}
    refused: list[str] = []

    def seconds_of(candidate: Tilings, backward: bool) -> float:
        if (backward, candidate) not in times:
            try:
                with trust.on_trial(candidate) as trial:
                    output = attend()
                    run = (
                        (lambda: torch.autograd.grad(output, leaves, upstream, retain_graph=True))
                        if backward
                        else attend
                    )
                    applies = trial.last_job is not None and trial.last_job.tilings == candidate
                    times[backward, candidate] = _time(run, upstream.device) if applies else math.inf
            except KernelFailure as failure:
                refused.append(f"{candidate}: {failure}")
                times[backward, candidate] = math.inf
        return times[backward, candidate]

    def step(best: Tilings, which: Pass) -> Tilings:
        backward = which != "forward"
        for tiling in getattr(best, which).neighbours():
            candidate = best._replace(**{which: tiling})
            if time.monotonic() < deadline and seconds_of(candidate, backward) < _LEAST_GAIN * seconds_of(
                best, backward
            ):
                best = candidate
        return best

    before = seconds_of(start, False), seconds_of(start, True)
    best, single = start._replace(both=None), start.both or _SINGLE_PASS_START
    # One step of each pass in turn, so that a short time still serves them all.
    while time.monotonic() < deadline:
        previous = best, single
        for which in ("forward", "keys", "queries"):
            best = step(best, which)
        if seconds_of(best._replace(both=single), True) < math.inf:
            single = step(best._replace(both=single), "both").both or single
        if (best, single) == previous:
            break
    finished = time.monotonic() < deadline
    best = min([best, best._replace(both=single)], key=lambda candidate: seconds_of(candidate, True))
    after = seconds_of(best, False), seconds_of(best, True)
    if math.inf in after:
        raise KernelFailure(f"no tiling passed its check. {refused[0]}")
    timed = sum(own < math.inf for own in times.values())
    return Tuned(
        chip.name, best, before, after, timed, refused, finished, tilings.remember(family, chip, best)
    )


def _time(run: Callable[[], object], device: torch.device) -> float:
    """The shortest time of a call, which leaves out the first one's compiling. Short calls are timed in batches."""

    def batch(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - began) / calls

    batch(1)
    once = batch(1)
    calls = math.ceil(_LEAST_SECONDS / once)
    return once if once > _ENOUGH_SECONDS else min(once, *(batch(calls) for _ in range(_ROUNDS)))
