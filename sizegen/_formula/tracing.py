"""Runs a function of one pair on stand-ins for its arguments, and records what it does.

Whatever depends on the query alone, or on the key alone, torch computes there and then for all tokens, with
autograd. What depends on both becomes `Symbols`, or else is `Unfused`. Either way, the record can be replayed in
plain torch on any block of pairs.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._formula import computed, indexing, symbols
from sizegen._formula.computed import NOTHING, OF_PAIRS, Computed, Segments, found, replaced
from sizegen._formula.indexing import Operand, Reading
from sizegen._formula.symbols import MOST_SYMBOLS, Symbols, constant, kernel_dtype
from sizegen._formula.values import Unfusable, Value, literal, where
from sizegen._modes import is_observed

_DIVISIONS = ("floor_divide", "floordiv", "remainder", "mod", "fmod")


class Unfused(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    reason: str


class HeadRow(NamedTuple):
    """An encoding's per-head operand, which may be too long to be an array of symbols."""

    name: str
    shape: tuple[int]
    dtype: torch.dtype


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: Sequence[Any]  # with a `Node` for each stand-in
    kwargs: dict[str, Any]
    part: int | None = None  # of a function with several results


class Node:
    def __init__(self, value: Any, call: Call | None = None, of_pairs: bool = False) -> None:
        self.value, self.call, self.of_pairs = value, call, of_pairs


class Fault(NamedTuple):
    """Raised if it happens on a visible pair."""

    happens: Any  # Computed or Symbols
    error: Exception

    def of_tokens(self) -> bool:
        return isinstance(self.happens, Computed)


class Trace:
    def __init__(self, device: torch.device, segments: Segments | None = None) -> None:
        self.device, self.segments = device, segments
        self.indices: list[Computed] = []  # b, h, i and j
        self.real: dict[
            str, Tensor
        ] = {}  # by "i" and "j", `(B|1, 1, L|1, S|1)`: the tokens that are no padding
        self.faults: list[Fault] = []
        self.reads: list[Tensor] = []  # the captured tensors that a replay would read
        self.records_gradients = torch.is_grad_enabled()
        self.blanks: dict[int, Tensor] = {}  # by id: what `zeros_like` and its kin gave the function
        self.on_block = False  # then torch computes the pairs, too
        self._known: dict[Any, tuple[Any, Any]] = {}  # by id: a value, and what it was turned into

    def record(self, call: Call) -> Any:
        """The node, or nodes, of its result."""
        nodes = found((call.args, call.kwargs), Node)
        args, kwargs = replaced((call.args, call.kwargs), Node, lambda node: node.value)
        reasons = [node.value.reason for node in nodes if isinstance(node.value, Unfused)]
        try:
            if reasons:
                raise Unfusable(reasons[0])
            result = self.apply(call.name, call.function, args, kwargs)
        except Unfusable as cause:
            if not self.indices:
                raise
            reason = str(cause)
            example = self.replay(call, slice(0, 1), slice(0, 1), None)[0]
            result = _each(example, lambda _, own: Unfused(tuple(own.shape), own.dtype, reason))

        def node(part: int | None, value: Any) -> Node:
            of_pairs = not isinstance(value, Computed)
            self.reads += found((args, kwargs), Tensor) if of_pairs else []
            return Node(value, call._replace(part=part), of_pairs)

        return _each(result, node)

    def replay(self, call: Call, rows: slice, cols: slice, score: Tensor | None) -> tuple[Any, list[Fault]]:
        """The call's result on these pairs, and the faults on the way."""
        block = Trace(self.device)
        block.on_block, block.real = True, {side: _cut(x, rows, cols) for side, x in self.real.items()}
        block.indices = [self.on_pairs(index, rows, cols) for index in self.indices]
        values: dict[Node, Any] = {}
        pending = found((call.args, call.kwargs), Node)

        def run(own: Call) -> Any:
            args, kwargs = replaced((own.args, own.kwargs), Node, values.__getitem__)
            result = block.apply(own.name, own.function, args, kwargs)
            return result if own.part is None else result[own.part]

        while pending:
            node = pending[-1]
            if not node.of_pairs:
                values[node] = self.on_pairs(node.value, rows, cols)
            elif node.call is None:
                zero = torch.zeros(1, 1, 1, 1, dtype=node.value.dtype, device=self.device)
                values[node] = Computed(zero if score is None else score, OF_PAIRS)
            elif missing := [x for x in found((node.call.args, node.call.kwargs), Node) if x not in values]:
                pending += missing
                continue
            elif node not in values:
                values[node] = run(node.call)
            pending.pop()
        return run(call), block.faults

    def on_pairs(self, value: Computed, rows: slice, cols: slice) -> Computed:
        value = self._aligned(value, frozenset("i"))
        return value._replace(tensor=_cut(value.tensor, rows, cols))

    def apply(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name == "getitem":
            return self._indexed_once(args[0], args[1] if type(args[1]) is tuple else (args[1],))
        args, kwargs = replaced((args, kwargs), Reading, self.read)
        if name == "to":
            own = args[0] if isinstance(args[0], Computed) else self.as_symbols(args[0])
            return (
                own.to(args[1]) if isinstance(own, Symbols) else Computed(own.tensor.to(args[1]), own.depends)
            )
        if name in _DIVISIONS or kwargs.get("rounding_mode") is not None:
            kwargs = dict(kwargs)
            named = [kwargs.pop(own) for own in ("input", "other") if own in kwargs]
            args = self._without_zero_divisor(*args, *named)
        values = found((args, kwargs), (Computed, Symbols, HeadRow))
        if self._are_computable(values):
            depends = NOTHING.union(*[value.depends for value in values])
            args, kwargs = replaced((args, kwargs), Computed, lambda x: self._aligned(x, depends))
            if self.on_block:
                args, kwargs = _safe_gradients((args, kwargs), values)
            return computed.call(name, function, args, kwargs)
        args, kwargs = replaced((args, kwargs), (Computed, HeadRow, Tensor), self.as_symbols)
        try:
            return symbols.call(name, function, args, kwargs)
        except (TypeError, ValueError) as cause:  # if torch refuses it too, the replay will say why
            raise Unfusable(f"{name} with these arguments") from cause

    def as_symbols(self, value: Any) -> Symbols:
        if isinstance(value, Reading):
            value = self.read(value)
        if isinstance(value, Symbols):
            return value
        if id(value) not in self._known:
            self._known[id(value)] = value, self._columns(value)
        return self._known[id(value)][1]

    def read(self, reading: Reading) -> Computed | Symbols:
        if id(reading) not in self._known:
            computable = self._are_computable(reading.indices)
            self._known[id(reading)] = reading, (self._gathered if computable else self._looked_up)(reading)
        return self._known[id(reading)][1]

    def _are_computable(self, values: Sequence[Any]) -> bool:
        if not all(isinstance(value, Computed) for value in values):
            return False
        return self.on_block or not NOTHING.union(*[value.depends for value in values]) >= OF_PAIRS

    def _aligned(self, value: Computed, depends: frozenset[str]) -> Computed:
        return value if self.segments is None else self.segments.aligned(value, depends)

    def _columns(self, value: Computed | HeadRow | Tensor) -> Symbols:
        count = math.prod(value.shape)
        if count > MOST_SYMBOLS:
            raise Unfusable(f"an array of {count:,} numbers for each pair")
        if isinstance(value, Tensor):
            value = computed.widened(value)
            is_plain = value.is_cpu and not value.requires_grad and not is_observed([value])
            if not self.indices or (is_plain and value.ndim == 0):
                numbers = [constant(number, value.dtype) for number in value.flatten().tolist()]
                return Symbols.of(np.array(numbers).reshape(value.shape), value.dtype)
            value = computed.lifted(value, self.device)
        operand: Any = value.name if isinstance(value, HeadRow) else self._operand(value, count)
        role, dtype = getattr(operand, "role", "head"), kernel_dtype(value.dtype)
        columns = [Value("column", dtype, (), (role, operand, column)) for column in range(count)]
        return Symbols.of(np.array(columns).reshape(value.shape), value.dtype)

    def _operand(self, value: Computed, count: int) -> Operand:
        tensor = self._aligned(value, frozenset("i")).tensor
        if value.depends <= {"h"}:
            return Operand("head", tensor.reshape(-1, count))
        role, tokens = (
            ("key", self.indices[3].below) if "j" in value.depends else ("query", self.indices[2].below)
        )
        return Operand(role, tensor.reshape(*tensor.shape[:2], -1, count).expand(-1, -1, tokens or 0, -1))

    def _without_zero_divisor(self, dividend: Any, divisor: Any) -> tuple[Any, Any]:
        dtypes = [getattr(x, "dtype", None) for x in (dividend, divisor)]
        if any(isinstance(x, float) for x in (dividend, divisor)) or any(
            x and x.is_floating_point for x in dtypes
        ):
            return dividend, divisor
        if isinstance(divisor, int):
            if divisor == 0:
                raise ZeroDivisionError("a function divides an integer by zero")
            return dividend, divisor
        divisor = (
            computed.lifted(divisor, self.device) if isinstance(divisor, Tensor) and self.indices else divisor
        )
        zero = self.apply("eq", torch.eq, (divisor, 0), {})
        self._suspect(zero, ZeroDivisionError("a function divides an integer by zero on a visible pair"))
        return dividend, self.apply("add", torch.add, (divisor, zero), {})

    def _suspect(self, happens: Any, error: Exception) -> None:
        if isinstance(happens, Symbols) or (happens is not None and happens.tensor.any()):
            self.faults.append(Fault(happens, error))

    def _indexed_once(self, source: Any, key: Sequence[Any]) -> Any:
        """`x[i]` is one operand however often it is written, so that bounds can tell a square from a product."""
        if not all(type(entry) in (int, Computed) for entry in key) or not isinstance(
            source, Tensor | Reading
        ):
            return self._indexed(source, key)
        name = (id(source), *[entry if type(entry) is int else (id(entry),) for entry in key])
        if name not in self._known:
            self._known[name] = (source, key), self._indexed(source, key)
        return self._known[name][1]

    def _indexed(self, source: Any, key: Sequence[Any]) -> Any:
        key = [self.read(entry) if isinstance(entry, Reading) else entry for entry in key]
        if isinstance(source, HeadRow) and len(key) == 1 and isinstance(key[0], Symbols):
            dtype, last = kernel_dtype(source.dtype), source.shape[0] - 1
            read = np.frompyfunc(
                lambda x: Value("look_up", dtype, (x.at_least(0).at_most(last),), source.name), 1, 1
            )
            return Symbols.of(read(key[0].to(torch.int64).values), source.dtype)
        if isinstance(source, Reading) and source.index_shape:
            source = self.read(source)
        if isinstance(source, Symbols | HeadRow):
            if found(key, (Computed, Symbols)):
                return self._chosen(self.as_symbols(source), key)
            return symbols.call("getitem", operator.getitem, (self.as_symbols(source), tuple(key)), {})
        if isinstance(source, Computed):
            if not found(key, (Computed, Symbols)):
                return computed.call("getitem", operator.getitem, (source, tuple(key)), {})
            source = self._as_reading(source)
        key = [torch.as_tensor(x, device=self.device) if isinstance(x, list | range) else x for x in key]
        key = [computed.lifted(x, self.device) if isinstance(x, Tensor) else x for x in key]
        reading = (Reading(source, ()) if isinstance(source, Tensor) else source).indexed(key)
        return reading if reading.shape and not reading.index_shape else self.read(reading)

    def _chosen(self, array: Symbols, key: Sequence[Any]) -> Any:
        """One entry for each pair, as in `network(x[i] - x[j])[h]`."""
        index = key[0]
        if isinstance(index, int):
            return self._indexed(self._indexed(array, key[:1]), key[1:])
        if not isinstance(index, Computed | Symbols) or index.shape or kernel_dtype(index.dtype) != "int64":
            raise Unfusable("this way of indexing an array that depends on both tokens")
        size = array.shape[0]
        valid, outside = indexing.value_in_range(self.as_symbols(index).values.item(), literal(size, "int64"))
        self._suspect(Symbols.of(outside, torch.bool), _out_of_range(array.shape))
        choose = np.frompyfunc(where, 3, 1)
        chosen = functools.reduce(
            lambda rest, own: choose(valid.eq(own), array.values[own], rest), range(1, size), array.values[0]
        )
        return self._indexed(Symbols.of(chosen, array.dtype), key[1:])

    def _as_reading(self, value: Computed) -> Reading:
        """Its own leading axes become ordinary ones, which b, h, i and j index."""
        tensor = value.tensor
        indices: list[Computed] = []
        for axis in reversed(range(computed.LEADING)):
            if tensor.shape[axis] == 1:
                tensor = tensor.squeeze(axis)
            else:
                index = self.indices[axis]
                first = index.tensor.flatten()[0] if self.on_block else 0
                indices.insert(0, Computed(index.tensor - first, index.depends) if self.on_block else index)
        return Reading(tensor, tuple(indices))

    def _gathered(self, reading: Reading) -> Computed:
        depends = NOTHING.union(*[index.depends for index in reading.indices])  # type: ignore[union-attr]
        indices = []
        for index, size in zip(reading.indices, reading.sizes(), strict=True):
            valid, fault = indexing.in_range(self._aligned(index, depends), size)  # type: ignore[arg-type]
            self._suspect(fault, _out_of_range(reading.source.shape))
            indices.append(valid)
        value = indexing.gathered(reading, indices)
        for side in (
            depends & self.real.keys() if value.dtype.is_floating_point else ()
        ):  # padding may hold NaN
            real = Computed(self.real[side], NOTHING).of_rank(len(value.shape))
            value = Computed(
                value.tensor.where(real, 0), value.depends | ({"b"} if len(real) > 1 else NOTHING)
            )
        return value

    def _looked_up(self, reading: Reading) -> Symbols:
        source, indices, sizes = reading.source, list(reading.indices), reading.sizes()
        head = self.indices[1]
        by_head = next(
            (
                axis
                for axis, index in enumerate(indices)
                if index is head and sizes[axis] >= (head.below or 0)
            ),
            None,
        )
        if by_head is not None:
            source = source.movedim(by_head, 0)
            del indices[by_head], sizes[by_head]
        table, strides = indexing.as_table(source, None if by_head is None else head.below)
        parts: dict[bool, Computed] = {}  # by whether they follow the key: these are added up once a token
        starts = []
        for index, size, stride in zip(indices, sizes, strides, strict=False):
            fault: Any
            if isinstance(index, Computed):
                valid, fault = indexing.in_range(index, size)
                part, of_key = Computed(valid.tensor * stride, valid.depends), "j" in valid.depends
                parts[of_key] = (
                    self.apply("add", torch.add, (parts[of_key], part), {}) if of_key in parts else part
                )
            else:
                ranged: Any = np.frompyfunc(indexing.value_in_range, 2, 2)
                valid, outside = ranged(index.to(torch.int64).values, constant(size, torch.int64))
                fault = Symbols.of(outside, torch.bool)
                starts.append(valid if stride == 1 else valid * constant(stride, torch.int64))
            self._suspect(fault, _out_of_range(reading.source.shape))
        starts += [self.as_symbols(part).values for part in parts.values()]
        start = np.asarray(functools.reduce(np.add, starts), object)
        return indexing.looked_up(reading, table, start, strides[len(indices) :])


def _out_of_range(shape: Sequence[int]) -> IndexError:
    return IndexError(f"on a visible pair, a function reads out of range of a tensor of shape {tuple(shape)}")


def _each(result: Any, convert: Callable[[int | None, Any], Any]) -> Any:
    if isinstance(result, Computed | Symbols | Reading | Unfused | Node):
        return convert(None, result)
    return type(result)([convert(part, value) for part, value in enumerate(result)])


def _cut(tensor: Tensor, rows: slice, cols: slice) -> Tensor:
    if tensor.shape[2] > 1:
        tensor = tensor[:, :, rows]
    return tensor[:, :, :, cols] if tensor.shape[3] > 1 else tensor


def _safe_gradients(arguments: Any, values: Sequence[Computed]) -> Any:
    """As in the kernels, 0 times an infinite slope is 0: on a hidden pair, or in the branch that is not taken."""
    leading = np.broadcast_shapes(*[value.tensor.shape[: computed.LEADING] for value in values])

    def guarded(value: Computed | Tensor) -> Computed | Tensor:
        if not (value.tensor if isinstance(value, Computed) else value).requires_grad:
            return value
        if isinstance(value, Tensor):
            if value.numel() > MOST_SYMBOLS:
                return value
            value = computed.lifted(value, values[0].tensor.device)
        tensor = value.tensor.expand(*leading, *value.shape)
        if tensor.requires_grad:
            tensor.register_hook(_without_nan)
        return Computed(tensor, value.depends)

    return replaced(arguments, (Computed, Tensor), guarded)


def _without_nan(gradient: Tensor | None) -> Tensor | None:
    """And likewise the gradient's own gradient."""
    if gradient is not None and (gradient := gradient.where(gradient == gradient, 0)).requires_grad:
        gradient.register_hook(_without_nan)
    return gradient
