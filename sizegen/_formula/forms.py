"""Finds in a function what lets tiles be skipped: the pairs that it hides, its bias, and its coordinates."""

import functools
import math
import operator
from collections import Counter
from typing import NamedTuple

from sizegen._formula.values import Program, Value, in_order, literal, rewritten, values_of, where, written


class Parts(NamedTuple):
    """Of a `score_mod`. At most one of the first two is there."""

    score: Value | None  # in place of the old one
    bias: Value | None
    visible: Value | None


class Axis(NamedTuple):
    """A column of the queries that is set against one of the keys."""

    query: tuple[str, int]
    key: tuple[str, int]
    is_label: bool  # only equality matters


def reads_score(value: Value) -> bool:
    return any(own.operation == "score" for own in in_order([value]))


def parts_of(result: Value) -> Parts:
    scored: set[Value] = set()
    for value in in_order([result]):
        if value.operation == "score" or not scored.isdisjoint(value.inputs):
            scored.add(value)
    conditions: list[Value] = []
    result = _unmasked(result, scored, conditions)
    bias = _less_score(result, scored)
    if bias is not None:
        bias = _unmasked(bias, scored, conditions)
    visible = functools.reduce(operator.and_, conditions) if conditions else None
    return Parts(
        result if bias is None else None, None if bias is None or bias.is_literal(0) else bias, visible
    )


def _unmasked(value: Value, scored: set[Value], conditions: list[Value]) -> Value:
    """Without the outer choices of -inf, whose conditions are added to the list."""
    while value.operation == "where" and value.inputs[0] not in scored:
        condition, chosen, other = value.inputs
        if not (other.is_literal(-math.inf) or chosen.is_literal(-math.inf)):
            break
        condition, value = (condition, chosen) if other.is_literal(-math.inf) else (~condition, other)
        conditions.append(condition)
    return value


def _less_score(value: Value, scored: set[Value], depth: int = 64) -> Value | None:
    """`value - score`, if that does not depend on the score."""
    operation, inputs = value.operation, value.inputs
    if operation == "score":
        return literal(0, value.dtype)
    if value not in scored or depth == 0:
        return value if value.is_literal(-math.inf) else None
    if operation == "cast" and value.is_float:
        rest = _less_score(inputs[0], scored, depth - 1)
        return None if rest is None else value.like(0) if rest.is_literal(0) else rest.to(value.dtype)
    if operation == "where" and inputs[0] not in scored:
        chosen, other = (_less_score(x, scored, depth // 2) for x in inputs[1:])
        return None if chosen is None or other is None else where(inputs[0], chosen, other)
    if operation in ("add", "sub"):
        first, second = inputs[::-1] if operation == "add" and inputs[1] in scored else inputs
        if second not in scored and (rest := _less_score(first, scored, depth - 1)) is not None:
            if rest.is_literal(0):
                return second if operation == "add" else -second
            return rest.apply(operation, second)
    return None


@functools.lru_cache(maxsize=256)
def axes_of(program: Program) -> tuple[Axis, ...]:
    """Columns that are subtracted, tested for equality, or bounded from both sides."""
    axes: dict[tuple[str, int], Axis] = {}
    bounded: Counter[tuple[str, int]] = Counter()
    for value in values_of(program):
        if value.operation not in ("sub", "eq", "lt", "le"):
            continue
        columns = {
            column.detail[0]: column.detail[1:] for column in map(_column, value.inputs) if column is not None
        }
        if columns.keys() == {"query", "key"}:
            bounded[columns["key"]] += 1
            if value.operation in ("sub", "eq") or bounded[columns["key"]] > 1:
                axes.setdefault(
                    columns["key"], Axis(columns["query"], columns["key"], value.operation == "eq")
                )
    return tuple(axes.values())


@functools.lru_cache(maxsize=256)
def from_its_root(program: Program) -> Program:
    """The rest of a program that takes one square root, with the score in that root's place."""
    values = values_of(program)
    (root,) = [value for value in values if value.operation == "sqrt"]
    return written(rewritten(values[-1:], lambda old, new: Value("score", old.dtype) if old is root else new))


def _column(value: Value) -> Value | None:
    while value.operation in ("cast", "detach"):
        value = value.inputs[0]
    return value if value.operation == "column" else None
