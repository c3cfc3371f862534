"""Turns a function of one pair into a program that the kernels run. docs/architecture.md follows one through."""

from sizegen._formula.evaluation import evaluate
from sizegen._formula.forms import axes_of, from_its_root, parts_of, reads_score
from sizegen._formula.functions import Bound, Pairs, Traced, bound, trace_function, trace_pair
from sizegen._formula.listing import Listing, listing_of
from sizegen._formula.narrowing import can_hold, narrowed
from sizegen._formula.ranges import Range, exactly, step_ranges
from sizegen._formula.values import TRANSCENDENTAL, Program, Step, Unfusable, Value

__all__ = [
    "TRANSCENDENTAL",
    "Bound",
    "Listing",
    "Pairs",
    "Program",
    "Range",
    "Step",
    "Traced",
    "Unfusable",
    "Value",
    "axes_of",
    "bound",
    "can_hold",
    "evaluate",
    "exactly",
    "from_its_root",
    "listing_of",
    "narrowed",
    "parts_of",
    "reads_score",
    "step_ranges",
    "trace_function",
    "trace_pair",
]
