"""Torch's elementwise functions, by name, in terms of the operations on values."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from sizegen._formula.expansions import polynomial
from sizegen._formula.values import DTYPES, Unfusable, Value, where

_LARGEST_MULTIPLIED_POWER = 16
# A least-squares fit of erfc(x) exp(x^2) / t, as a polynomial in t = 2 / (2 + x). For x >= 1 it errs by 3e-9.
_ERFC_TAIL = (
    0.2820947925, 0.2820945532, 0.2468465826, 0.1760075739, 0.08712969404,
    -0.02613947365, 0.02756314986, -0.2508685611, 0.2535632671, -0.07849056525,
)  # fmt: skip


class Rule(NamedTuple):
    # "arithmetic" works in the arguments' common dtype, and "real" makes that a float first.
    # "bitwise" does not count a bool as an integer, and "logical" turns each argument into one.
    family: Literal["arithmetic", "real", "bitwise", "logical"]
    apply: Callable[..., Value]
    tests: bool = False  # its result is bool


def _same(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(name, *others)


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.is_float else x


def _ceil(x: Value) -> Value:
    return -(-x).apply("floor")


def _trunc(x: Value) -> Value:
    return where(x < 0, _ceil(x), x.apply("floor"))


def _sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _fmod(x: Value, other: Value) -> Value:
    magnitude = abs(x) % abs(other)
    return where(x < 0, -magnitude, magnitude)


def _div(x: Value, other: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x.apply("floor_divide", other)
    return _trunc(x / other) if x.is_float else (x - _fmod(x, other)).apply("floor_divide", other)


def _pow(x: Value, exponent: Value) -> Value:
    power: Any = exponent.detail if exponent.operation in ("number", "literal") else None
    if isinstance(power, int | float) and x.is_float and -_LARGEST_MULTIPLIED_POWER <= power < 0:
        return 1 / _pow(x, x.like(-power))
    if power == 0.5:
        return x.apply("sqrt")
    if power in range(_LARGEST_MULTIPLIED_POWER + 1):
        return _multiplied(x, int(power))
    if not x.is_float:
        raise Unfusable("pow of integers with an exponent that varies")
    return x.apply("pow", exponent)


def _multiplied(x: Value, power: int) -> Value:
    if power < 2:
        return x if power else x.like(1)
    half = _multiplied(x, power // 2)
    return half * half * x if power % 2 else half * half


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else x.at_least(min)
    return x if max is None else x.at_most(max)


def _relu(x: Value, inplace: bool = False) -> Value:
    return x.like(0).at_least(x)


def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return where(x * beta > threshold, x, (x * beta).at_most(threshold).apply("exp").apply("log1p") / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * _multiplied(x, 3))).apply("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


def _erfc(x: Value) -> Value:
    """In the tail, 1 - erf(x) would cancel to nothing."""
    start = 4 if x.dtype == "float64" else 1
    far = x.at_least(start)
    t = 2 / (2 + far)
    return where(x > start, t * polynomial(t, _ERFC_TAIL) * (-(far * far)).apply("exp"), 1 - x.apply("erf"))


def _logaddexp(x: Value, y: Value) -> Value:
    """At a tie x counts as the larger, so that the second derivative is right there too."""
    larger, smaller = x.at_least(y), y.at_most(x)
    gap = where(abs(larger).eq(math.inf), 0, smaller - larger).at_most(0)
    return larger + gap.apply("exp").apply("log1p")


def _other_leg(x: Value) -> Value:
    return ((1 - x) * (1 + x)).apply("sqrt")


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    largest = torch.finfo(DTYPES[x.dtype]).max
    finite = where(x.eq(-math.inf), -largest if neginf is None else neginf, x)
    finite = where(x.eq(math.inf), largest if posinf is None else posinf, finite)
    return where(x.ne(x), 0 if nan is None else nan, finite)


_ARITHMETIC: dict[str, Callable[..., Value]] = {
    "add": lambda x, other, alpha=None: x + (other if alpha is None else alpha * other),
    "sub subtract": lambda x, other, alpha=None: x - (other if alpha is None else alpha * other),
    "mul multiply": operator.mul,
    "div divide truediv true_divide": _div,
    "floor_divide floordiv": _same("floor_divide"),
    "remainder mod": operator.mod,
    "fmod": _fmod,
    "neg negative": operator.neg,
    "pos positive": lambda x: x,
    "abs absolute": abs,
    "sign sgn": _sign,
    "square": lambda x: x * x,
    "pow": _pow,
    "minimum": _same("minimum"),
    "maximum": _same("maximum"),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: x.at_least(min),
    "clamp_max": lambda x, max: x.at_most(max),
    "relu": _relu,
    "floor": _rounding(_same("floor")),
    "ceil": _rounding(_ceil),
    "round": _rounding(_same("round")),
    "trunc fix": _rounding(_trunc),
    "detach": _same("detach"),
    "addcmul": lambda x, first, second, value=1: x + value * first * second,
    "bitwise_left_shift lshift": _same("shift_left"),
    "bitwise_right_shift rshift": _same("shift_right"),
}
_REAL: dict[str, Callable[..., Value]] = {
    **{name: _same(name) for name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh")},
    **{f"{name} special_{name}": _same(name) for name in ("exp2", "expm1", "log1p", "erf")},
    "sigmoid special_expit": _same("sigmoid"),
    "atan2 arctan2": _same("atan2"),
    "atan arctan": lambda x: x.apply("atan2", 1),
    "asin arcsin": lambda x: x.apply("atan2", _other_leg(x)),
    "acos arccos": lambda x: _other_leg(x).apply("atan2", x),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: 0.5 * (x.apply("expm1") - (-x).apply("expm1")),
    "cosh": lambda x: 0.5 * (x.apply("exp") + (-x).apply("exp")),
    "atanh arctanh": lambda x: 0.5 * (x.apply("log1p") - (-x).apply("log1p")),
    "erfc special_erfc": _erfc,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "hypot": lambda x, other: (x * x + other * other).apply("sqrt"),
    "frac": lambda x: x - _trunc(x),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "logaddexp": _logaddexp,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "silu": lambda x, inplace=False: x * x.apply("sigmoid"),
    "gelu": _gelu,
    "elu": lambda x, alpha=1, inplace=False: where(x > 0, x, alpha * x.at_most(0).apply("expm1")),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "nan_to_num": _nan_to_num,
}
_COMPARING: dict[str, Callable[..., Value]] = {
    "lt less": operator.lt,
    "le less_equal": operator.le,
    "gt greater": operator.gt,
    "ge greater_equal": operator.ge,
    "eq": Value.eq,
    "ne not_equal": Value.ne,
}
_CLASSIFYING: dict[str, Callable[..., Value]] = {
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}
_BITS: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}

ELEMENTWISE: dict[str, Rule] = {
    name: rule
    for names, rule in [
        *[(names, Rule("arithmetic", apply)) for names, apply in _ARITHMETIC.items()],
        *[(names, Rule("real", apply)) for names, apply in _REAL.items()],
        *[(names, Rule("arithmetic", apply, tests=True)) for names, apply in _COMPARING.items()],
        *[(names, Rule("real", apply, tests=True)) for names, apply in _CLASSIFYING.items()],
        *[(f"{name} bitwise_{name}", Rule("bitwise", apply)) for name, apply in _BITS.items()],
        *[(f"logical_{name}", Rule("logical", apply, tests=True)) for name, apply in _BITS.items()],
        ("invert", Rule("bitwise", operator.invert)),
    ]
    for name in names.split()
}
