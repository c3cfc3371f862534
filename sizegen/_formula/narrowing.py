"""Integers act as int64, but vector units are for 32 bits. The ranges of a call's operands prove which fit."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sizegen._formula.ranges import Range, exactly, step_ranges
from sizegen._formula.values import (
    COMPARISONS,
    Program,
    Step,
    Value,
    in_order,
    literal,
    operand_of,
    rewritten,
    values_of,
    written,
)

Extents = tuple[tuple[str, float, float], ...]
_CPU = torch.device("cpu")


def narrowed(program: Program, inputs: Mapping[str, Any]) -> Program:
    """With int32 where that gives the same, and without the clamps and wraps that cannot act."""
    names = _feeding_integers(program)
    return program if names is None else _narrowed(program, _extents(names, inputs))


def can_hold(program: Program, inputs: Mapping[str, Any]) -> bool:
    """Whether a bool program might be true of any pair."""
    return _ends(program, _extents(_read_by(values_of(program)), inputs))[-1][1] > 0


def _read_by(values: Sequence[Value]) -> tuple[str, ...]:
    names = [value.detail if value.operation == "number" else operand_of(value) for value in values]
    return tuple(name for name in dict.fromkeys(names) if name is not None)


@functools.lru_cache(maxsize=256)
def _feeding_integers(program: Program) -> tuple[str, ...] | None:
    integers = [value for value in values_of(program) if value.dtype == "int64"]
    return _read_by(in_order(integers)) if integers else None


def _extents(names: Sequence[str], inputs: Mapping[str, Any]) -> Extents:
    tensors = {name: inputs[name].detach() for name in names if isinstance(inputs[name], Tensor)}
    ends = {name: (inputs[name],) * 2 for name in names if name not in tensors}
    if tensors and not any(x.is_cuda and torch.cuda.is_current_stream_capturing() for x in tensors.values()):
        found = torch.stack(
            [end.double() for x in tensors.values() for end in x.aminmax()]
        ).tolist()  # one wait
        for name, low, high in zip(tensors, found[::2], found[1::2], strict=True):
            ends[name] = (
                (-_ceiling(-low), _ceiling(high)) if tensors[name].is_floating_point() else (low, high)
            )
    return tuple((name, *own) for name, own in ends.items() if own[0] <= own[1])


def _ceiling(number: float) -> float:
    """A round bound, which recurs while a tensor is trained."""
    if not 0 < abs(number) < 1e300:
        return number
    return math.copysign(2.0 ** (math.frexp(number)[1] - (number < 0)), number)


@functools.lru_cache(maxsize=256)
def _ends(program: Program, extents: Extents) -> list[tuple[float, float]]:
    known = {name: (exactly(low, _CPU)[0], exactly(high, _CPU)[0]) for name, low, high in extents}

    def leaves(step: Step, _: Sequence[Range]) -> Range:
        return known.get(step.detail if step.operation == "number" else operand_of(step)) or exactly(
            math.nan, _CPU
        )

    return [(float(low), float(high)) for low, high in step_ranges(program, leaves, _CPU)]


@functools.lru_cache(maxsize=256)
def _narrowed(program: Program, extents: Extents) -> Program:
    values = values_of(program)
    ends = dict(zip(values, _ends(program, extents), strict=True))

    def rule(old: Value, new: Value) -> Value:
        if old.operation in COMPARISONS and old.inputs[0].dtype == "int64":
            new.inputs = _alike(new.inputs, "int32")
        if old.operation == "look_up":
            new.inputs = [new.inputs[0].to("int32")]
        if old.dtype != "int64":
            return new
        if (same := _same_as_input(old, ends)) is not None:
            return new.inputs[same]
        dtype = "int32" if ends[old][0] > -(2**31) and ends[old][1] < 2**31 else "int64"
        if old.operation in ("column", "number", "literal", "look_up", "cast"):
            new.dtype = dtype
            return new
        first = old.operation == "where"
        wide = old.operation in ("shift_left", "shift_right", "wrap")  # their meaning depends on the width
        inputs = _alike(new.inputs[first:], "int64" if wide else dtype)
        return Value(old.operation, inputs[0].dtype, [*new.inputs[:first], *inputs], old.detail).to(dtype)

    return written(rewritten(values[-1:], rule))


def _alike(values: Sequence[Value], least: str) -> list[Value]:
    dtype = max(least, *[value.dtype for value in values])
    return [literal(x.detail, dtype) if x.operation == "literal" else x.to(dtype) for x in values]


def _same_as_input(value: Value, ends: Mapping[Value, tuple[float, float]]) -> int | None:
    inputs = [ends[x] for x in value.inputs]
    if value.operation == "wrap" and value.detail[0] <= inputs[0][0] and inputs[0][1] < sum(value.detail):
        return 0
    if (
        value.operation == "where"
        and inputs[0][0] == inputs[0][1]
        and value.inputs[0].operation in COMPARISONS
    ):
        return (1 if inputs[0][0] else 2) if value.inputs[0].inputs[1].is_literal(0) else None
    if value.operation == "maximum" and inputs[0][0] >= inputs[1][1]:
        return 0
    return 0 if value.operation == "minimum" and inputs[0][1] <= inputs[1][0] else None
