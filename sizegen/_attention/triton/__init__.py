"""The Triton back end: prepares calls for the kernels in `sizegen.kernels` and launches them."""

import math

from torch import Tensor

from sizegen._attention.call import Call, Gradients, Softmax
from sizegen._attention.plan import Plan, Side
from sizegen._attention.triton import chips, gradients, outputs, trust
from sizegen._attention.triton.chips import why_unsuited
from sizegen._attention.triton.formulas import with_kernels
from sizegen._attention.triton.gradients import scratch_per_row
from sizegen._attention.triton.packing import logit_unit
from sizegen._attention.triton.tuning import tune
from sizegen.kernels import terms

READS_COMPRESSED_PANELS = False
SIDES: tuple[Side, ...] = ("queries", "keys")
PLANS_ON_HOST = False

__all__ = [
    "PLANS_ON_HOST",
    "READS_COMPRESSED_PANELS",
    "SIDES",
    "backward",
    "forward",
    "logit_unit",
    "most_columns",
    "scratch_per_row",
    "sifted",
    "tune",
    "why_unsuited",
]


def most_columns(name: str) -> float:
    return getattr(terms.module_of(name), "MOST_COLUMNS", math.inf) if name in terms.NAMES else 0


def sifted(call: Call) -> Plan:
    """As it is: a list of single keys would need a transposed one for the backward pass."""
    assert call.plans is not None
    return call.plans["queries"]


def forward(call: Call, state: Softmax | None, pooled: Tensor | None) -> None:
    with chips.selected(call.query.device):
        outputs.forward(trust.job_for(with_kernels(call)), state, pooled)


def backward(call: Call, state: Softmax, upstream: Tensor, into: Gradients) -> None:
    with chips.selected(call.query.device):
        gradients.backward(trust.job_for(with_kernels(call)), state, upstream, into)
