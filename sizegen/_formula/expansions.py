"""The operations that no kernel has, in terms of those that all have. Each is accurate to a few float32 roundings."""

import functools
import math
from collections.abc import Callable, Sequence

from sizegen._formula.values import Value, where


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    return functools.reduce(lambda rest, own: rest * x + own, coefficients[-2::-1], x.like(coefficients[-1]))


def _expm1(x: Value) -> Value:
    series = x * polynomial(x, [1 / math.factorial(power) for power in range(1, 8)])
    return where(abs(x) < 0.3, series, x.apply("exp") - 1)


def _tanh(x: Value) -> Value:
    square = x * x
    series = x * polynomial(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return where(square < 0.08, series, 1 - 2 / ((x + x).apply("exp") + 1))


def _log1p(x: Value) -> Value:
    """Kahan's correction for the rounding of 1 + x."""
    whole = 1 + x
    logarithm = whole.apply("log")
    return where(whole.eq(1), x, where(abs(x) < 1, logarithm * (x / (whole - 1)), logarithm))


def _atan2(y: Value, x: Value) -> Value:
    short, long = abs(y).at_most(abs(x)), abs(y).at_least(abs(x))
    slope = where(long.eq(0), 0, short / long)
    steep = slope > math.tan(math.pi / 8)
    slope = where(steep, (slope - 1) / (slope + 1), slope)
    angle = slope * polynomial(slope * slope, [(-1) ** k / (2 * k + 1) for k in range(9)])
    angle = where(steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return where(y < 0, -angle, angle)


def _pow(x: Value, y: Value) -> Value:
    magnitude = where(y.eq(0) | abs(x).eq(1), 1, (y * abs(x).apply("log")).apply("exp"))
    signed = where((0.5 * y).apply("floor").eq(0.5 * y), magnitude, -magnitude)
    return where(x < 0, where(y.apply("floor").eq(y), signed, math.nan), magnitude)


def _float_remainder(x: Value, y: Value) -> Value:
    """Exact for float32, whose products fit a float64."""
    wide, period = x.to("float64"), y.to("float64")
    return (wide - (wide / period).apply("floor") * period).to(x.dtype)


def _float_floor_divide(x: Value, y: Value) -> Value:
    return (x.to("float64") / y.to("float64")).apply("floor").to(x.dtype)


_OF_FLOATS: dict[str, Callable[..., Value]] = {
    "exp2": lambda x: (x * math.log(2)).apply("exp"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "sigmoid": lambda x: 1 / (1 + (-x).apply("exp")),
    "expm1": _expm1,
    "tanh": _tanh,
    "log1p": _log1p,
    "atan2": _atan2,
    "pow": _pow,
    "remainder": _float_remainder,
    "floor_divide": _float_floor_divide,
}


def expanded(value: Value) -> Value:
    operation, inputs = value.operation, value.inputs
    if operation == "detach":
        return inputs[0]
    if value.is_float:
        return _OF_FLOATS[operation](*inputs) if operation in _OF_FLOATS else value
    if operation == "wrap":
        least, count = value.detail
        return ((inputs[0] - least) & (count - 1)) + least
    if operation == "remainder":
        return inputs[0] - inputs[0].apply("floor_divide", inputs[1]) * inputs[1]
    return value
