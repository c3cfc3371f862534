"""Picks a call's tilings, and lets no variant of the kernels run until it has passed its check on this chip."""

import contextlib
import os
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from sizegen._attention.call import Call, KernelFailure
from sizegen._attention.plan import LEAF
from sizegen._attention.triton import chips, gradients, self_check, store
from sizegen._attention.triton.packing import Job, has_whole_tiles, matmul_precision, pack
from sizegen._attention.triton.tilings import Family, Tilings, suits_wide_tiles, tuned_or_listed

_verdicts: dict[Hashable, Tilings | str] = {}  # the tilings that passed, or why none did


@dataclass
class Trial:
    """Tilings that every call takes for a while. They are always checked, and nothing stands in for them."""

    tilings: Tilings | None  # None for the call's usual ones
    last_job: Job | None = None


_trials: list[Trial] = []


@contextlib.contextmanager
def on_trial(tilings: Tilings | None) -> Iterator[Trial]:
    _trials.append(Trial(tilings))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()


def job_for(call: Call) -> Job:
    chip, precision = chips.current(), matmul_precision(call)
    on_trial = _trials[-1].tilings if _trials else None
    wished = on_trial or tuned_or_listed(Family.of(call, precision), chip)
    if wished.both is not None and not gradients.one_pass_suffices(call):
        wished = wished._replace(both=None)
    if not suits_wide_tiles(call):
        wished = wished.narrowed()
    if call.plans is not None:
        wished = wished.within(LEAF)
    job = pack(call, chip, wished, has_whole_tiles(call, wished), precision)
    if _trials:
        _trials[-1].last_job = job
    if on_trial is None and (os.environ.get("SIZEGEN_SELF_CHECK") == "0" or chips.is_interpreted()):
        return job
    key = (job.identity, wished, on_trial is None)
    if (verdict := _verdicts.get(key)) is None:
        verdict = _verdicts[key] = _first_that_passes(job, [] if on_trial else wished.fallbacks())
    if isinstance(verdict, str):
        raise KernelFailure(verdict)
    return job if verdict == wished else job._replace(tilings=verdict)


def _why_wrong(job: Job) -> str | None:
    """`self_check.why_wrong`, unless this job has passed it before. Only passes are kept, so a failure is retried."""
    question = f"check of {job.identity} with {job.tilings}, launched by {store.digest(__file__)}"
    if store.read(job.chip, question) is True:
        return None
    if (cause := self_check.why_wrong(job)) is None:
        with contextlib.suppress(OSError):  # the next process will check again
            store.write(job.chip, question, True)
    return cause


def _first_that_passes(job: Job, fallbacks: list[Tilings]) -> Tilings | str:
    if (cause := _why_wrong(job)) is None:
        return job.tilings
    failure = f"the Triton kernels failed their check on {job.chip.name}: {cause}"
    for candidate in fallbacks:
        if _why_wrong(job._replace(tilings=candidate)) is None:
            warnings.warn(
                f"{failure}. sizegen uses smaller tiles, which pass it but may be slower", stacklevel=2
            )
            return candidate
    return f"{failure}. backend='reference' does without them"
