"""Reverse-mode differentiation of a program. Gradients are float32, whatever the values are.

An infinite slope times a gradient of 0 counts as 0. So a hidden pair, or the branch of a `where` that is not taken,
may hold NaN; and the square root has slope 0 at 0, as a norm has in torch.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence

from sizegen._formula.values import Value, in_order, operand_of, where

_Rule = Callable[..., Sequence[Value | None]]  # (gradient, result, *inputs): the gradients of the inputs
_SINGULAR = frozenset(
    ["div", "sqrt", "log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "pow", "atan2"]
)


def gradients(result: Value, upstream: Value, trained: Collection[str]) -> Iterator[tuple[Value, Value]]:
    """The score, and each column or look-up of a trained operand, with its gradient."""
    order = in_order([result])
    wanted: set[Value] = set()
    for value in order:
        passes = value.operation in _RULES and not wanted.isdisjoint(value.inputs)
        if value.is_float and (passes or value.operation == "score" or operand_of(value) in trained):
            wanted.add(value)
    operations = {value.operation for value in wanted}
    guards = not operations.isdisjoint(_SINGULAR) and not operations.isdisjoint(
        ["where", "minimum", "maximum"]
    )
    parts: dict[Value, list[Value]] = {result: [upstream]}
    for value in reversed(order):
        if value not in wanted or value not in parts:
            continue
        own = parts[value]
        if guards and len(own) > 1:  # the NaN of one branch must not take the other's gradient with it
            own = [where(part.eq(part), part, upstream * 0) for part in own]
        gradient = functools.reduce(operator.add, own)
        if value.operation not in _RULES:
            yield value, gradient
            continue
        for source, part in zip(
            value.inputs, _RULES[value.operation](gradient, value, *value.inputs), strict=False
        ):
            if part is not None:
                parts.setdefault(source, []).append(part)


def _single(value: Value) -> Value:
    return value.to("float32")


def _by_slope(slope: Callable[..., Value]) -> _Rule:
    return lambda gradient, result, x: [gradient * _single(slope(result, x))]


def _mul(gradient: Value, _: Value, x: Value, y: Value) -> list[Value]:
    return [(gradient + gradient) * _single(x)] if x is y else [gradient * _single(y), gradient * _single(x)]


def _div(gradient: Value, result: Value, _: Value, y: Value) -> list[Value]:
    share = gradient / _single(y)
    return [share, -(share * _single(result))]


def _extreme(gradient: Value, result: Value, x: Value, y: Value) -> list[Value]:
    first = x.eq(result)
    if result.detail == "first":
        return [where(first, gradient, 0), where(first, 0, gradient)]
    share = where(x.eq(y), 0.5 * gradient, gradient)
    return [where(first, share, 0), where(y.eq(result), share, 0)]


def _atan2(gradient: Value, _: Value, y: Value, x: Value) -> list[Value]:
    share = gradient / _single(x * x + y * y)
    return [share * _single(x), -(share * _single(y))]


def _pow(gradient: Value, result: Value, x: Value, y: Value) -> list[Value]:
    return [gradient * _single(y * x.apply("pow", y - 1)), gradient * _single(result * x.apply("log"))]


_RULES: dict[str, _Rule] = {
    "cast": lambda gradient, *_: [gradient],
    "add": lambda gradient, *_: [gradient, gradient],
    "sub": lambda gradient, *_: [gradient, -gradient],
    "neg": lambda gradient, *_: [-gradient],
    "mul": _mul,
    "div": _div,
    "abs": lambda gradient, _, x: [where(x > 0, gradient, where(x < 0, -gradient, 0))],
    "minimum": _extreme,
    "maximum": _extreme,
    "where": lambda gradient, _, choice, *__: [None, where(choice, gradient, 0), where(choice, 0, gradient)],
    "remainder": lambda gradient, _, x, y: [gradient, -(gradient * _single(x.apply("floor_divide", y)))],
    "sqrt": lambda gradient, root, _: [where(root.eq(0), 0, gradient / _single(root + root))],
    "exp": _by_slope(lambda result, x: result),
    "exp2": _by_slope(lambda result, x: result * math.log(2)),
    "expm1": _by_slope(lambda result, x: result + 1),
    "log": lambda gradient, _, x: [gradient / _single(x)],
    "log2": lambda gradient, _, x: [gradient / _single(x * math.log(2))],
    "log10": lambda gradient, _, x: [gradient / _single(x * math.log(10))],
    "log1p": lambda gradient, _, x: [gradient / _single(x + 1)],
    "sin": _by_slope(lambda result, x: x.apply("cos")),
    "cos": _by_slope(lambda result, x: -x.apply("sin")),
    "tanh": _by_slope(lambda result, x: 1 - result * result),
    "sigmoid": _by_slope(lambda result, x: result * (1 - result)),
    "erf": _by_slope(lambda result, x: 2 / math.sqrt(math.pi) * (-(x * x)).apply("exp")),
    "atan2": _atan2,
    "pow": _pow,
}
