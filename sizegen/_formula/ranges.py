"""Interval arithmetic: the least and the greatest value of each step, on many tiles at once.

Ends are float64 tensors, and a bool is 0 or 1. Both ends are NaN where a float is unknown, or may be NaN itself.
Rounding is monotonic, so ends that are rounded as the step is enclose it with no slack.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sizegen._formula.values import COMPARISONS, TRANSCENDENTAL, Program, Step

Range = tuple[Tensor, Tensor]
# The range of a step that reads an operand, a number or the score. A look-up also gets that of its index.
Leaves = Callable[[Step, Sequence[Range]], Range]

_INT64 = 2.0**63
_APPROXIMATION = 2.0**-16  # far more than a kernel's error in a transcendental function, relative or absolute


def step_ranges(program: Program, leaves: Leaves, device: torch.device) -> list[Range]:
    results: list[Range] = []
    for step in program:
        operation, inputs = step.operation, [results[place] for place in step.inputs]
        if operation == "literal":
            own = exactly(step.detail, device)
        elif operation in ("score", "column", "number", "look_up"):
            own = leaves(step, inputs)
        elif operation == "mul" and step.inputs[0] == step.inputs[1]:
            own = _rising(torch.square)(_abs(inputs[0]))
        elif step.dtype == "bool" and operation in _OF_BOOLS:
            own = _OF_BOOLS[operation](*inputs)
        elif operation == "cast":
            own = inputs[0] if step.dtype[0] == "f" else _rising(torch.trunc)(inputs[0])
        elif operation == "wrap":
            least, count = step.detail
            own = _unless(
                (inputs[0][0] < least) | (inputs[0][1] >= least + count), inputs[0], least, least + count - 1
            )
        else:
            own = _RULES[operation](*inputs)
        results.append(own if operation in COMPARISONS else _in_dtype(own, step))
    return results


def exactly(number: float, device: torch.device) -> Range:
    end = torch.full((), float(number), dtype=torch.float64, device=device)
    return end, end


def _unless(condition: Tensor, own: Range, low: float | Tensor, high: float | Tensor) -> Range:
    return torch.where(condition, low, own[0]), torch.where(condition, high, own[1])


def _in_dtype(own: Range, step: Step) -> Range:
    low, high = own
    if step.dtype == "bool":
        return low.nan_to_num(0), high.nan_to_num(1)
    if step.dtype[0] == "i":  # float64 rounds the large ones, and those that overflow may be anything
        slack = (torch.maximum(-low, high) * 2.0**-51).floor()
        return _unless(~(slack < 2.0**12), (low - slack, high + slack), -_INT64, _INT64)
    if step.operation in TRANSCENDENTAL:
        absolute = _APPROXIMATION * (step.operation in ("sin", "cos", "atan2", "log", "log2", "log10"))
        low = low * (1 - _APPROXIMATION * low.sign()) - absolute
        high = high * (1 + _APPROXIMATION * high.sign()) + absolute
    if step.dtype == "float32":
        low, high = low.float().double(), high.float().double()
    return _unless((low + high).isnan(), (low, high), math.nan, math.nan)


def _rising(function: Callable[..., Tensor]) -> Callable[..., Range]:
    return lambda *inputs: (function(*[x[0] for x in inputs]), function(*[x[1] for x in inputs]))


def _corners(function: Callable[[Tensor, Tensor], Tensor], x: Range, y: Range) -> Range:
    corners = [function(ours, theirs) for ours in x for theirs in y]
    return functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners)


def _abs(x: Range) -> Range:
    return torch.maximum(x[0], -x[1]).clamp(min=0), torch.maximum(-x[0], x[1])


def _spans_zero(x: Range) -> Tensor:
    return (x[0] <= 0) & (x[1] >= 0)


def _mul(x: Range, y: Range) -> Range:
    undefined = (_spans_zero(x) & (y[1] - y[0]).isinf()) | (_spans_zero(y) & (x[1] - x[0]).isinf())
    return _unless(undefined, _corners(torch.mul, x, y), math.nan, math.nan)


def _div(x: Range, y: Range) -> Range:
    return _unless(_spans_zero(y), _corners(torch.div, x, y), math.nan, math.nan)


def _floor_divide(x: Range, y: Range) -> Range:
    return _unless(_spans_zero(y), _corners(torch.floor_divide, x, y), math.nan, math.nan)


def _remainder(x: Range, y: Range) -> Range:
    first, last = _floor_divide(x, y)
    one_period = (first == last) & (y[0] == y[1])
    anything = _unless(
        _spans_zero(y) | ~(x[1] - x[0]).isfinite(), (y[0].clamp(max=0), y[1].clamp(min=0)), math.nan, math.nan
    )
    return _unless(one_period, anything, x[0] % y[0], x[1] % y[0])


def _sin(x: Range, phase: float = 0) -> Range:
    def reaches(angle: float) -> Tensor:
        return ((x[1] + phase - angle) / math.tau).floor() > ((x[0] + phase - angle) / math.tau).floor()

    first, last = (x[0] + phase).sin(), (x[1] + phase).sin()
    low, high = torch.minimum(first, last), torch.maximum(first, last)
    return low.masked_fill(reaches(-math.pi / 2), -1) + 0 * low, high.masked_fill(reaches(math.pi / 2), 1)


def _atan2(y: Range, x: Range) -> Range:
    return _unless(_spans_zero(y) & (x[0] <= 0), _corners(torch.atan2, y, x), -math.pi, math.pi)


def _pow(x: Range, y: Range) -> Range:
    return _unless(~(x[0] >= 0) | y[0].isnan(), _corners(torch.pow, x, y), math.nan, math.nan)


def _truth(surely: Tensor, surely_not: Tensor) -> Range:
    return surely.double(), (~surely_not).double()


def _eq(x: Range, y: Range) -> Range:
    return _truth((x[0] == y[1]) & (x[1] == y[0]), (x[1] < y[0]) | (x[0] > y[1]))


def _not(x: Range) -> Range:
    return 1 - x[1], 1 - x[0]


def _where(condition: Range, x: Range, y: Range) -> Range:
    either = torch.minimum(x[0], y[0]), torch.maximum(x[1], y[1])
    return _unless(condition[1] == 0, _unless(condition[0] == 1, either, *x), *y)


def _bits(x: Range, y: Range) -> Range:
    """Combining bits needs no more of them."""
    size = (torch.maximum(_abs(x)[1], _abs(y)[1]) + 1).log2().ceil().exp2()
    return torch.where((x[0] >= 0) & (y[0] >= 0), 0, -size), size - 1


def _and(x: Range, y: Range) -> Range:
    return _unless(y[0] >= 0, _unless(x[0] >= 0, _bits(x, y), 0, x[1]), 0, y[1])


def _factors(shift: Range) -> Range:
    return _unless(shift[0] < 0, _rising(torch.exp2)(shift), math.nan, math.nan)


_OF_BOOLS: dict[str, Callable[..., Range]] = {
    "and": _rising(torch.minimum),
    "or": _rising(torch.maximum),
    "xor": lambda x, y: _not(_eq(x, y)),
}
_RULES: dict[str, Callable[..., Range]] = {
    **{name: _rising(getattr(torch, name)) for name in TRANSCENDENTAL},
    **{
        name: _rising(getattr(torch, name))
        for name in ("add", "minimum", "maximum", "floor", "round", "sqrt")
    },
    "detach": lambda x: x,
    "neg": lambda x: (-x[1], -x[0]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "abs": _abs,
    "mul": _mul,
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "sin": _sin,
    "cos": lambda x: _sin(x, math.pi / 2),
    "atan2": _atan2,
    "pow": _pow,
    "lt": lambda x, y: _truth(x[1] < y[0], x[0] >= y[1]),
    "le": lambda x, y: _truth(x[1] <= y[0], x[0] > y[1]),
    "eq": _eq,
    "ne": lambda x, y: _not(_eq(x, y)),
    "where": _where,
    "and": _and,
    "or": _bits,
    "xor": _bits,
    "shift_left": lambda x, y: _mul(x, _factors(y)),
    "shift_right": lambda x, y: _floor_divide(x, _factors(y)),
}
