"""The Triton back end: prepares calls for the kernels in `sizegen.kernels` and launches them."""

import math

from torch import Tensor

from sizegen._attention.call import Call, Gradients, Softmax
from sizegen._attention.triton import chips, gradients, outputs, trust
from sizegen._attention.triton.chips import why_unsuited
from sizegen._attention.triton.gradients import scratch_per_row
from sizegen._attention.triton.tuning import tune
from sizegen.kernels import terms

READS_COMPRESSED_PANELS = False

__all__ = [
    "READS_COMPRESSED_PANELS",
    "backward",
    "forward",
    "most_columns",
    "scratch_per_row",
    "tune",
    "why_unsuited",
]


def most_columns(name: str) -> float:
    return getattr(terms.module_of(name), "MOST_COLUMNS", math.inf) if name in terms.NAMES else 0


def forward(call: Call, state: Softmax | None, pooled: Tensor | None) -> None:
    with chips.selected(call.query.device):
        outputs.forward(trust.job_for(call), state, pooled)


def backward(call: Call, state: Softmax, upstream: Tensor, into: Gradients) -> None:
    with chips.selected(call.query.device):
        gradients.backward(trust.job_for(call), state, upstream, into)
