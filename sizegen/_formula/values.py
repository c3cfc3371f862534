"""The scalars of one pair, as a graph of operations; and a `Program`, which is such a graph written down in order.

A value's dtype is "bool", "int32", "int64", "float32" or "float64". The inputs of an operation share one dtype,
except for a condition and an index. The operations are:

    score                   the logit so far
    column                  of an operand; its detail is (role, operand, column)
    number, literal         a constant that may change from call to call, and one that is part of the program
    look_up                 the column of a per-head operand that its input names; its detail is the operand
    cast, detach, where
    add, sub, mul, div, neg, abs, remainder, floor_divide, floor, round
    minimum, maximum        a tie shares the gradient, unless the detail is "first"
    lt, le, eq, ne, and, or, xor, shift_left, shift_right
    wrap                    into an integer type that is narrower than 64 bits; its detail is (least, count)
    those in TRANSCENDENTAL, and sqrt
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

TRANSCENDENTAL = frozenset(
    [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tanh",
        "sigmoid",
        "erf",
        "atan2",
        "pow",
    ]
)
COMPARISONS = frozenset(["lt", "le", "eq", "ne"])
DTYPES = {name: getattr(torch, name) for name in ("bool", "int32", "int64", "float32", "float64")}


class Unfusable(Exception):
    """Its message names what the kernels cannot do."""


def _binary(operation: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        inputs = (self.like(other), self) if reflected else (self, self.like(other))
        return Value(operation, "bool" if operation in COMPARISONS else self.dtype, inputs)

    return method


class Value:
    """A Python number beside a value becomes a literal of its dtype."""

    __slots__ = ("detail", "dtype", "inputs", "operation")

    def __init__(
        self, operation: str, dtype: str, inputs: Sequence["Value"] = (), detail: Any = None
    ) -> None:
        self.operation, self.dtype, self.inputs, self.detail = operation, dtype, inputs, detail

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _binary(name, True) for name in ("add", "sub", "mul", "div")
    )
    __and__, __or__, __xor__, __mod__ = map(_binary, ("and", "or", "xor", "remainder"))
    __lt__, __le__, eq, ne = map(_binary, ("lt", "le", "eq", "ne"))
    __gt__, __ge__ = _binary("lt", True), _binary("le", True)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __abs__(self) -> "Value":
        return self.apply("abs")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth; use `where`")

    @property
    def is_float(self) -> bool:
        return self.dtype[0] == "f"

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else literal(other, self.dtype)

    def apply(self, operation: str, *others: Any, detail: Any = None) -> "Value":
        return Value(operation, self.dtype, (self, *map(self.like, others)), detail)

    def at_least(self, bound: Any) -> "Value":
        return self.apply("maximum", bound, detail="first")

    def at_most(self, bound: Any) -> "Value":
        return self.apply("minimum", bound, detail="first")

    def to(self, dtype: str) -> "Value":
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == "bool" else Value("cast", dtype, (self,))

    def is_literal(self, number: float) -> bool:
        return self.operation == "literal" and self.detail == number


def literal(number: Any, dtype: str) -> Value:
    if dtype[0] == "f":
        return Value(
            "literal", dtype, (), float(number) if number == number else math.nan
        )  # one NaN, to hash
    return Value("literal", dtype, (), bool(number) if dtype == "bool" else int(number))


def where(condition: Value, chosen: Any, other: Any) -> Value:
    model = chosen if isinstance(chosen, Value) else other
    return Value("where", model.dtype, (condition, model.like(chosen), model.like(other)))


class Step(NamedTuple):
    operation: str
    dtype: str
    inputs: tuple[int, ...]  # earlier steps
    detail: Any


Program = tuple[Step, ...]  # the last step is its result


def in_order(roots: Iterable[Value]) -> list[Value]:
    """All that the roots depend on, each after its inputs."""
    found: dict[Value, None] = {}
    for root in roots:
        pending = [root]
        while pending:
            missing = [value for value in pending[-1].inputs if value not in found]
            if missing:
                pending += reversed(missing)
            else:
                found[pending.pop()] = None
    return list(found)


def written(
    roots: Iterable[Value], detail_of: Callable[[Value], Any] = lambda value: value.detail
) -> Program:
    """Equal steps are written once."""
    steps: dict[Step, int] = {}
    places: dict[Value, int] = {}
    for value in in_order(roots):
        step = Step(value.operation, value.dtype, tuple([places[x] for x in value.inputs]), detail_of(value))
        places[value] = steps.setdefault(step, len(steps))
    return tuple(steps)


def values_of(program: Program) -> list[Value]:
    values: list[Value] = []
    for step in program:
        values.append(Value(step.operation, step.dtype, [values[x] for x in step.inputs], step.detail))
    return values


def rewritten(roots: Sequence[Value], rule: Callable[[Value, Value], Value]) -> list[Value]:
    """`rule(old, new)` replaces each value. `new` is the same operation on the inputs' replacements."""
    new: dict[Value, Value] = {}
    for old in in_order(roots):
        new[old] = rule(old, Value(old.operation, old.dtype, [new[x] for x in old.inputs], old.detail))
    return [new[root] for root in roots]


def operand_of(step: Step | Value) -> Any:
    """The one that it reads, or None."""
    return (
        step.detail[1] if step.operation == "column" else step.detail if step.operation == "look_up" else None
    )
