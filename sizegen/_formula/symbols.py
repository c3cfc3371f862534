"""Small arrays of values that follow torch's rules for dtypes, shapes and reductions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from sizegen._formula.elementwise import ELEMENTWISE, Rule
from sizegen._formula.values import Unfusable, Value, literal, where

MOST_SYMBOLS = 256  # in one array: each costs a pass over the pairs
_LARGEST_NUMBER = 2**52  # a greater integer would not survive as a float64
_REARRANGEMENTS = frozenset(
    """stack cat concat concatenate hstack vstack flip roll permute transpose t T mT movedim unsqueeze squeeze reshape
    view view_as flatten unflatten expand expand_as broadcast_to repeat unbind split chunk narrow select getitem
    diagonal contiguous clone""".split()  # noqa: SIM905
)


class Symbols(NamedTuple):
    values: np.ndarray  # of Value
    dtype: torch.dtype  # as torch would have it

    @classmethod
    def of(cls, values: Any, dtype: torch.dtype) -> "Symbols":
        array = np.asarray(values, object)
        if not 0 < array.size <= MOST_SYMBOLS:
            raise Unfusable(f"an array of {array.size:,} numbers for each pair")
        return cls(array, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def to(self, dtype: torch.dtype) -> "Symbols":
        if dtype == self.dtype:
            return self
        return _mapped(lambda x: _wrapped(x.to(kernel_dtype(dtype)), dtype), [self.values], dtype)


def kernel_dtype(dtype: torch.dtype) -> str:
    """Half precision is computed in float32. Integers are wide, until their range is known."""
    if dtype.is_complex:
        raise Unfusable("complex numbers")
    if dtype.is_floating_point:
        return "float64" if dtype == torch.float64 else "float32"
    return "bool" if dtype == torch.bool else "int64"


def constant(number: float, dtype: torch.dtype) -> Value:
    """What says something of the formula's form is a literal. Other numbers may change with no new program."""
    fixed = literal(number, kernel_dtype(dtype))
    if dtype == torch.bool or not 0 < abs(number) < (math.inf if fixed.is_float else _LARGEST_NUMBER):
        return fixed
    return Value("number", fixed.dtype, (), fixed.detail)


def call(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The torch function of this name, where `Symbols` stand in place of tensors."""
    if name in ELEMENTWISE:
        return _elementwise(ELEMENTWISE[name], *args, **kwargs)
    if name in _REARRANGEMENTS:
        return _rearranged(function, args, kwargs)
    if name not in _OTHERS:
        raise Unfusable(name)
    return _OTHERS[name](*args, **kwargs)


def _mapped(function: Callable[..., Value], arrays: Sequence[Any], dtype: torch.dtype) -> Symbols:
    return Symbols.of(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype)


def _wrapped(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype != "int64" or dtype == torch.int64:
        return value
    return value.apply("wrap", detail=(torch.iinfo(dtype).min, 1 << 8 * dtype.itemsize))


def _common_dtype(arguments: Sequence[Any]) -> torch.dtype:
    dtype = functools.reduce(
        torch.promote_types, [x.dtype for x in arguments if isinstance(x, Symbols)], torch.bool
    )
    if not dtype.is_floating_point and any(isinstance(x, float) for x in arguments):
        return _default_float()
    return torch.int64 if dtype == torch.bool and any(type(x) is int for x in arguments) else dtype


def _default_float() -> torch.dtype:
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def _values_in(argument: Any, dtype: torch.dtype) -> Any:
    if isinstance(argument, Symbols):
        return argument.to(dtype).values
    return constant(argument, dtype) if isinstance(argument, int | float) else argument


def _elementwise(rule: Rule, *args: Any, **kwargs: Any) -> Symbols:
    kwargs.pop("inplace", None)
    arguments = [*args, *kwargs.values()]
    dtype = torch.bool if rule.family == "logical" else _common_dtype(arguments)
    divides = rule is ELEMENTWISE["div"] and kwargs.get("rounding_mode") is None
    if (rule.family == "real" or divides) and not dtype.is_floating_point:
        dtype = _default_float()
    working = torch.int64 if dtype == torch.bool and rule.family == "arithmetic" else dtype

    def apply(*values: Any) -> Value:
        result = rule.apply(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        return result if rule.tests else _wrapped(result.to(kernel_dtype(dtype)), dtype)

    return _mapped(apply, [_values_in(x, working) for x in arguments], torch.bool if rule.tests else dtype)


def _of(name: str, *args: Any) -> Symbols:
    return _elementwise(ELEMENTWISE[name], *args)


def _where(condition: Symbols, input: Any, other: Any) -> Symbols:
    dtype = _common_dtype([input, other])
    return _mapped(
        where, [condition.to(torch.bool).values, _values_in(input, dtype), _values_in(other, dtype)], dtype
    )


def _rearranged(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Torch itself moves the values' numbers about."""
    arrays = [
        x for arg in args for x in (arg if type(arg) in (list, tuple) else [arg]) if isinstance(x, Symbols)
    ]
    dtype = _common_dtype(arrays)
    values: list[Value] = []

    def numbered(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(numbered, argument))
        if not isinstance(argument, Symbols):
            return argument
        first = len(values)
        values.extend(argument.to(dtype).values.flat)
        return torch.arange(first, len(values), device="cpu").view(argument.shape)

    result = function(*map(numbered, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda x: Symbols.of(np.array(values)[x.numpy()], dtype), result)


def _reduction(combine: Callable[[Value, Value], Value], widens: bool = False) -> Callable[..., Symbols]:
    def reduce(
        x: Symbols, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, axis: Any = None
    ) -> Symbols:
        x = x.to(dtype or (torch.int64 if widens and not x.dtype.is_floating_point else x.dtype))
        dim = axis if dim is None else dim
        if not x.shape:
            return x
        axes = tuple(range(len(x.shape))) if dim is None else tuple(np.atleast_1d(dim))
        ufunc = np.frompyfunc(combine, 2, 1, identity=None)
        return Symbols.of(ufunc.reduce(x.values, axes, keepdims=keepdim), x.dtype)

    return reduce


_sum, _prod = _reduction(operator.add, True), _reduction(operator.mul, True)
_amax, _amin = (_reduction(ELEMENTWISE[name].apply) for name in ("maximum", "minimum"))


def _mean(x: Symbols, *args: Any, **kwargs: Any) -> Symbols:
    total = _sum(x, *args, **kwargs)
    return _of("div", total, x.values.size // total.values.size)


def _extreme(name: str, reduce: Callable[..., Symbols]) -> Callable[..., Any]:
    def extreme(x: Symbols, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Symbols):
            return _of(f"{name}imum", x, dim if other is None else other)
        if x.dtype == torch.bool:
            raise Unfusable(f"{name} of bools")
        if dim is None:
            return reduce(x)
        best = reduce(x, dim, True)
        index = Symbols.of(literal(0, "int64"), torch.int64)
        for place in reversed(range(x.shape[dim])):
            index = _where(_of("eq", Symbols(x.values.take([place], dim), x.dtype), best), place, index)
        both = [own if keepdim else Symbols(own.values.squeeze(dim), own.dtype) for own in (best, index)]
        return getattr(torch.return_types, name)(both)

    return extreme


def _norm(x: Symbols, ord: Any = None, dim: Any = None, keepdim: bool = False, **named: Any) -> Symbols:
    ord, x = named.get("p", ord), x.to(named.get("dtype") or x.dtype)
    if ord in (None, 2, "fro"):
        return _of("sqrt", _sum(_of("square", x), dim, keepdim))
    if ord == 0 or isinstance(ord, str):
        raise Unfusable(f"a norm of order {ord}")
    if math.isinf(ord):
        return (_amax if ord > 0 else _amin)(_of("abs", x), dim, keepdim)
    return _of("pow", _sum(_of("pow", _of("abs", x), ord), dim, keepdim), 1 / ord)


def _vector_or_matrix_norm(x: Symbols, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Symbols:
    if ord is not None and (len(x.shape) if dim is None else np.size(dim)) > 1:
        raise Unfusable("a matrix norm")
    return _norm(x, ord, dim, keepdim)


def _matmul(x: Symbols, other: Symbols) -> Symbols:
    dtype = _common_dtype([x, other])
    product = np.matmul(x.to(dtype).values, other.to(dtype).values)
    return _mapped(lambda value: _wrapped(value, dtype), [product], dtype)


def _linear(x: Symbols, weight: Symbols, bias: Symbols | None = None) -> Symbols:
    product = _matmul(x, Symbols(weight.values.T, weight.dtype))
    return product if bias is None else _of("add", product, bias)


def _logsumexp(x: Symbols, dim: Any, keepdim: bool = False) -> Symbols:
    return _reduction(ELEMENTWISE["logaddexp"].apply)(x, dim, keepdim)


_OTHERS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x).to(x.dtype),
    "sum": _sum,
    "prod": _prod,
    "mean": _mean,
    "amax": _amax,
    "amin": _amin,
    "max": _extreme("max", _amax),
    "min": _extreme("min", _amin),
    "all": lambda x, *args, **kwargs: _reduction(operator.and_)(x.to(torch.bool), *args, **kwargs),
    "any": lambda x, *args, **kwargs: _reduction(operator.or_)(x.to(torch.bool), *args, **kwargs),
    "logsumexp": _logsumexp,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "linalg_norm": _vector_or_matrix_norm,
    "dist": lambda x, other, p=2: _norm(_of("sub", x, other), p),
    "linalg_vecdot": lambda x, y, dim=-1: _sum(_of("mul", x, y), dim),
    "matmul": _matmul,
    "dot": _matmul,
    "mv": _matmul,
    "mm": _matmul,
    "linear": _linear,
}
