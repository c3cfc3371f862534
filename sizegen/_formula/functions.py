"""Traces a user's `score_mod` or `mask_mod`, or an encoding's `_pair`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._formula import computed
from sizegen._formula.computed import Computed, Segments
from sizegen._formula.stand_in import StandIn
from sizegen._formula.symbols import Symbols, kernel_dtype
from sizegen._formula.tracing import Call, Fault, HeadRow, Node, Trace, Unfused
from sizegen._formula.values import Program, Unfusable, Value, in_order, literal, rewritten, written
from sizegen._modes import without_autocast

_MOST_STEPS = 2048  # beyond this, plain torch is as fast, and Triton compiles for minutes


class Pairs(NamedTuple):
    """Those of a call."""

    batch: int
    heads: int
    queries: int
    keys: int
    device: torch.device
    dtype: torch.dtype  # of the scores
    segments: tuple[Tensor, Tensor] | None  # the bounds of the queries' and of the keys'
    real_queries: Tensor | None  # (B|1, 1, n, 1): the tokens that are no padding
    real_keys: Tensor | None


class Bound(NamedTuple):
    """A program, and what it reads."""

    program: Program
    roles: dict[str, str]
    operands: dict[str, Tensor]
    numbers: dict[str, Any]


class Traced(NamedTuple):
    trace: Trace
    result: Node

    def value(self) -> Value:
        """Raises `Unfusable` if there is none."""
        if isinstance(self.result.value, Unfused):
            raise Unfusable(self.result.value.reason)
        value = self.trace.as_symbols(self.result.value).values.item()
        if len(in_order([value])) > _MOST_STEPS:
            raise Unfusable(f"more than {_MOST_STEPS:,} operations for each pair")
        return value

    def faults(self) -> list[tuple[Value, Exception]]:
        return [
            (functools.reduce(operator.or_, self.trace.as_symbols(happens).values.flat), error)
            for happens, error in self.trace.faults
        ]

    def reads_score(self) -> bool:
        seen, pending = set(), [self.result]
        while pending:
            if (node := pending.pop()).of_pairs and node not in seen:
                if node.call is None:
                    return True
                seen.add(node)
                pending += computed.found((node.call.args, node.call.kwargs), Node)
        return False

    def block(
        self, rows: slice, cols: slice, score: Tensor | None
    ) -> tuple[Tensor, list[tuple[Tensor, Exception]]]:
        """The result in plain torch, broadcastable to `(B, H, rows, cols)`; and where each error would be due."""
        same = Call("to", Tensor.to, (self.result, self.result.value.dtype), {})
        with without_autocast(self.trace.device):
            result, faults = self.trace.replay(same, rows, cols, score)
        of_tokens = [fault for fault in self.trace.faults if fault.of_tokens()]
        faults += [Fault(self.trace.on_pairs(happens, rows, cols), error) for happens, error in of_tokens]
        return _scalar(result), [(_scalar(happens), error) for happens, error in faults]


def _scalar(value: Computed) -> Tensor:
    tensor = value.tensor.reshape(*value.tensor.shape[: computed.LEADING], -1)
    return tensor.any(-1) if tensor.dtype == torch.bool else tensor.squeeze(-1)


def trace_function(function: Callable[..., Any], name: str, pairs: Pairs) -> Traced:
    """`name` is "score_mod" or "mask_mod"."""
    trace = _trace_of(pairs)
    arguments = [StandIn(trace, Node(index)) for index in trace.indices]
    if name == "score_mod":
        score = Symbols.of(Value("score", kernel_dtype(pairs.dtype)), pairs.dtype)
        arguments.insert(0, StandIn(trace, Node(score, of_pairs=True)))
    with without_autocast(pairs.device):
        result = function(*arguments)
    if isinstance(result, bool | int | float):
        result = torch.tensor(result, device=pairs.device)
    if not isinstance(result, Tensor):
        raise TypeError(f"{name} must return a tensor, not {type(result).__name__}")
    if np.prod(result.shape) != 1:
        raise ValueError(f"{name} must return one number for a pair, not shape {tuple(result.shape)}")
    if (result.dtype == torch.bool) != (name == "mask_mod") or result.dtype.is_complex:
        raise TypeError(
            f"{name} must return {'a bool' if name == 'mask_mod' else 'a real number'}, not {result.dtype}"
        )
    return Traced(
        trace, result.node if isinstance(result, StandIn) else Node(computed.lifted(result, pairs.device))
    )


def _trace_of(pairs: Pairs) -> Trace:
    segments, batch = None, pairs.batch
    if pairs.segments is not None:
        segments = Segments(
            *[torch.repeat_interleave(bounds.diff()).to(pairs.device) for bounds in pairs.segments]
        )
        batch = len(pairs.segments[0]) - 1
    trace = Trace(pairs.device, segments)
    for axis, (name, count) in enumerate(zip("bhij", (batch, *pairs[1:4]), strict=True)):
        shape = [count if own == axis else 1 for own in range(computed.LEADING)]
        trace.indices.append(
            Computed(torch.arange(count, device=pairs.device).view(shape), frozenset(name), count)
        )
    if pairs.real_queries is not None:
        trace.real["i"] = pairs.real_queries
    if pairs.real_keys is not None:
        trace.real["j"] = pairs.real_keys.mT
    return trace


def bound(value: Value) -> Bound:
    """Names the operands and the numbers in the order of their use, so that equal functions give equal programs."""
    names: dict[Any, str] = {}
    numbers: dict[str, Any] = {}

    def detail_of(own: Value) -> Any:
        if own.operation == "number":
            numbers[name := f"number{len(numbers)}"] = own.detail
            return name
        if own.operation == "look_up":
            return names.setdefault(own.detail, f"operand{len(names)}")
        if own.operation == "column":
            role, operand, column = own.detail
            return role, names.setdefault(operand, f"operand{len(names)}"), column
        return own.detail

    program = written([value], detail_of)
    roles = {name: operand.role for operand, name in names.items()}
    return Bound(program, roles, {name: operand.tensor for operand, name in names.items()}, numbers)


def trace_pair(
    function: Callable[..., Any],
    operands: Sequence[tuple[str, str, int, torch.dtype]],
    numbers: Sequence[tuple[str, bool | torch.dtype]],
) -> Program:
    """Each operand has a name, a role, columns and a dtype. A number is a flag, or else has a dtype."""
    trace = Trace(torch.device("cpu"))
    arguments: dict[str, Any] = {}
    for name, role, columns, dtype in operands:
        value: HeadRow | Symbols = HeadRow(name, (columns,), dtype)
        if role != "head":
            value = Symbols.of(
                [Value("column", kernel_dtype(dtype), (), (role, name, c)) for c in range(columns)], dtype
            )
        arguments[name] = StandIn(trace, Node(value, of_pairs=True))
    for name, form in numbers:
        arguments[name] = form
        if isinstance(form, torch.dtype):
            number = Symbols.of(Value("number", kernel_dtype(form), (), name), form)
            arguments[name] = StandIn(trace, Node(number, of_pairs=True))
    with torch.enable_grad(), torch.inference_mode(False):
        result = Traced(trace, function(**arguments).node).value()

    def fixed(old: Value, new: Value) -> Value:
        return (
            literal(old.detail, old.dtype)
            if old.operation == "number" and not isinstance(old.detail, str)
            else new
        )

    return written(rewritten([result], fixed))
