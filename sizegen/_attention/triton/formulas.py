"""Writes a formula's kernel as Triton source, in the form that `sizegen.kernels.terms` describes."""

import functools
import hashlib
import linecache
import math
import sys
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sizegen._attention.call import Call
from sizegen._bias import Encoding, Term
from sizegen._formula import Listing, Program, Step, listing_of, narrowed
from sizegen.kernels import formulas, terms
from sizegen.kernels.structs import Packing, coded, view

_STEPS_PER_LOAD = 12  # about as many as a hand-written term has
_NAN = "propagate_nan=tl.PropagateNan.ALL"
_EXPRESSIONS = {
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "sqrt", "exp", "log", "sin", "cos", "erf")},
    **{name: f"tl.{name}({{0}}, {{1}}, {_NAN})" for name in ("minimum", "maximum")},
    **{
        name: f"{{0}} {sign} {{1}}"
        for name, sign in zip(
            ["add", "sub", "mul", "div", "lt", "le", "eq", "ne", "and", "or", "xor"],
            ["+", "-", "*", "/", "<", "<=", "==", "!=", "&", "|", "^"],
            strict=True,
        )
    },
    "score": "logits",
    "gradient": "gradient",
    "neg": "-{0}",
    "cast": "{0}.to({dtype})",
    "where": "tl.where({0}, {1}, {2})",
    "fma": "tl.fma({0}, {1}, {2})",
    "round": "nearest_integer({0})",
    "floor_divide": "floor_divide({0}, {1})",
    "shift_left": "tl.where(({1} >= 0) & ({1} < 64), {0} << ({1} & 63), 0)",
    "shift_right": "{0} >> tl.where(({1} >= 0) & ({1} < 64), {1}, 63)",
}
_IMPORTS = """from typing import NamedTuple

import triton
import triton.language as tl

from sizegen.kernels.formulas import add_shared, add_to_head, defined, entries, floor_divide, inside, nearest_integer
from sizegen.kernels.structs import INFINITY, decoded
from sizegen.kernels.tiles import add_vector, address, load_vector, of_keys, of_rows, zero_vector
"""


def with_kernels(call: Call) -> Call:
    """Each formula becomes a kind whose kernel has just been written, or was before."""
    if not any(term.kind._has_program() for term in call.terms):
        return call
    return call._replace(terms=tuple(map(_with_kernel, call.terms)))


def _with_kernel(term: Term) -> Term:
    if not term.kind._has_program():
        return term
    parent: Any = term.kind
    return term._replace(kind=_kind(parent, narrowed(term.program(), term.operands | term.numbers)))


@functools.cache
def _kind(parent: Any, program: Program) -> type[Encoding]:
    listing = listing_of(program, parent._changes_score, frozenset(parent._roles))
    source = _Source(listing, parent).text()
    name = "formula_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    module = ModuleType(f"{terms.__name__}.{name}")
    module.__file__, file = formulas.__file__, f"<{name}>"
    linecache.cache[file] = (
        len(source),
        None,
        source.splitlines(keepends=True),
        file,
    )  # Triton reads its source
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    vars(module).update(
        pack=functools.partial(_pack, module, listing),
        LOAD=-(-len(listing.steps) // _STEPS_PER_LOAD),
    )
    return type(parent.__name__, (parent,), {"_name": name, "_program": program})


def _pack(
    module: ModuleType,
    listing: Listing,
    operands: dict[str, Tensor],
    numbers: dict[str, Any],
    packing: Packing,
) -> tuple[Any, int]:
    fields: dict[str, Any] = {}
    for step in listing.steps[: listing.forward]:
        if step.operation == "number" and step.dtype[0] == "i":
            fields[f"n_{step.detail}"] = coded(numbers[step.detail])
        elif step.operation == "number":  # Triton passes a float as float32
            with np.errstate(over="ignore"):
                rounded = float(np.float32(numbers[step.detail]))
            rest = numbers[step.detail] - rounded if math.isfinite(rounded) else 0.0
            fields |= {f"n_{step.detail}": rounded, f"rest_{step.detail}": rest}
    for name, tensor in operands.items():
        tensor = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
        fields |= {f"t_{name}": view(tensor.contiguous() if tensor.ndim == 2 else tensor)}
        fields |= {f"last_{name}": coded(tensor.shape[-1] - 1)}
    return module.Operands(**{name: fields[name] for name in module.Operands._fields[:-1]}), 0


class _Source:
    """Only identifiers of this package and numbers go into the text."""

    def __init__(self, listing: Listing, kind: type[Encoding]) -> None:
        self.steps, self.forward, self.kind = listing.steps, listing.forward, kind
        self.fields: dict[str, None] = {}
        later = self.steps[self.forward :]
        self.kept = sorted({place for step in later for place in step.inputs if place < self.forward})
        self.sums = [step for step in later if step.operation == "to_column"]

    def text(self) -> str:
        functions = [self._add()]
        if any(step.operation in ("to_column", "to_table") for step in self.steps):
            functions.append(self._differentiate())
        if self.sums:
            functions += self._sum_functions()
        if self.kind._changes_score:
            functions.append(self._through_score())
        structs = [
            ["class Operands(NamedTuple):", *[f"{field}: object" for field in self.fields], "end: int = 1"],
            [
                "class Gradients(NamedTuple):",
                *[f"{name}: object = None" for name in self.kind._roles],
                "end: int = 1",
            ],
        ]
        return "\n\n".join([_IMPORTS, *["\n    ".join(lines) for lines in structs + functions]]) + "\n"

    def _add(self) -> list[str]:
        effect = self.steps[self.forward - 1]
        inputs = [f"x{place}" for place in effect.inputs]
        if effect.operation == "hide":
            new = f"tl.where({inputs[0]}, logits, -INFINITY)"
        else:  # rows past the end are not hidden later, and must not be NaN
            new = inputs[0] if effect.operation == "set_logits" else f"tl.fma({', '.join(inputs)}, logits)"
            new = f"tl.where(of_rows(tile.rows.valid, TRANSPOSED), {new}, logits)"
        return [
            _header("add", "logits, term, prepared, tile", "SIZE", "V", "TRANSPOSED"),
            *self._assignments(range(self.forward - 1)),
            f"return {new}, ({''.join(f'x{place}, ' for place in self.kept)}0,)",
        ]

    def _backward(self, name: str, arguments: str) -> list[str]:
        return [
            _header(name, arguments, "SIZE", "V", "TRANSPOSED"),
            *[f"x{place} = reused[{rank}]" for rank, place in enumerate(self.kept)],
            *self._assignments(range(self.forward, len(self.steps))),
        ]

    def _through_score(self) -> list[str]:
        part = f"defined(x{self.steps[-1].inputs[0]}, gradient)"
        return [
            *self._backward("through_score", "term, tile, gradient, reused"),
            f"return tl.where(gradient == 0, 0.0, {part})",
        ]

    def _differentiate(self) -> list[str]:
        lines = self._backward("differentiate", "sums, into, term, prepared, tile, gradient, reused")
        for step in self.steps:
            if step.operation == "to_table":
                index, part = self._index(step), f"defined(x{step.inputs[1]}, gradient)"
                lines.append(f"if into.{step.detail} is not None:")
                lines.append(
                    f"    add_shared(into.{step.detail}, tile.place, tile.outer.index[:, None], {index}, {part})"
                )
        for rank, step in enumerate(self.sums):
            part = f"defined(x{step.inputs[0]} * x{step.inputs[1]}, gradient)"
            lines += [f"s{rank} = sums[{rank}]", f"if into.{step.detail[1]} is not None:"]
            lines.append(f"    s{rank} {'+' if step.detail[3] > 0 else '-'}= tl.sum({part}, 1)")
        return [
            *lines,
            f"return ({''.join(f's{rank}, ' for rank in range(len(self.sums)))})"
            if self.sums
            else "return sums",
        ]

    def _sum_functions(self) -> list[list[str]]:
        store = [_header("store_sums", "sums, into, term, prepared, place, outer", "TRANSPOSED")]
        for rank, step in enumerate(self.sums):
            role, name, column, _ = step.detail
            add = "add_to_head" if role == "head" else "add_vector"
            store += [
                f"if into.{name} is not None:",
                f"    {add}(into.{name}, place, outer, {column}, sums[{rank}])",
            ]
        zeros = f"return ({'zero_vector(V.outer), ' * len(self.sums)})"
        return [[_header("zero_sums", "", "SIZE", "V"), zeros], store]

    def _assignments(self, places: range) -> list[str]:
        computed = [place for place in places if not self.steps[place].operation.startswith("to_")]
        return [f"x{place} = {self._expression(self.steps[place])}" for place in computed]

    def _field(self, name: str) -> str:
        self.fields[name] = None
        return f"term.{name}"

    def _index(self, step: Step) -> str:
        return f"inside(x{step.inputs[0]}, {self._field(f'last_{step.detail}')})"

    def _expression(self, step: Step) -> str:
        operation, dtype, detail = step.operation, "tl." + step.dtype.replace("bool", "int1"), step.detail
        inputs = [f"x{place}" for place in step.inputs]
        if operation == "literal":
            number = repr(detail) if math.isfinite(detail) else f"float('{detail}')"
            return f"tl.full([1, 1], {number}, {dtype})"
        if operation == "number":
            number = self._field(f"n_{detail}")
            number = f"decoded({number})" if step.dtype[0] == "i" else number
            rest = f" + tl.cast({self._field(f'rest_{detail}')}, {dtype})" if step.dtype == "float64" else ""
            return f"tl.full([1, 1], tl.cast({number}, {dtype}){rest}, {dtype})"
        if operation == "look_up":
            return f"entries({self._field(f't_{detail}')}, tile.place, {self._index(step)}).to({dtype})"
        if operation == "column":
            role, operand, column = detail[0], self._field(f"t_{detail[1]}"), detail[2]
            if role == "head":
                number = f"tl.load(address({operand}, 0, tile.place.head, 0, {column}))"
                return f"tl.full([1, 1], {number}.to({dtype}), {dtype})"
            side = "rows" if role == "query" else "keys"
            vector = f"load_vector({operand}, tile.place.batch, tile.place.head, tile.{side}, {column}, 0)"
            return f"of_{side}({vector}.to({dtype}), TRANSPOSED)"
        if step.dtype == "float32" and detail == "exact" and operation in ("div", "sqrt"):
            return f"tl.{operation}_rn({', '.join(inputs)})"
        if operation == "mul" and step.dtype[0] == "f":  # which the compiler may not fuse with a sum
            return f"tl.fma({', '.join(inputs)}, tl.zeros([1, 1], {dtype}))"
        return _EXPRESSIONS[operation].format(*inputs, dtype=dtype)


def _header(name: str, arguments: str, *constants: str) -> str:
    parameters = filter(None, [arguments, *[f"{constant}: tl.constexpr" for constant in constants]])
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):"
