"""The base class of the built-in encodings. docs/architecture.md gives the steps to add one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from sizegen._bias.base import Bias
from sizegen._bias.programs import program_coordinates
from sizegen._bias.roles import Layout, Role
from sizegen._bias.term import Term
from sizegen._checks import require_tensor
from sizegen._formula import Program

if TYPE_CHECKING:
    from sizegen._bias.graphs import Panels

KINDS: dict[str, type["Encoding"]] = {}


class Encoding(Bias):
    """A bias that is a formula of named operands. Its `name` also finds its kernels, if it has any.

    A subclass without a name runs as its base, unless it changes the formula.
    """

    _name: ClassVar[str]
    _kind: ClassVar[type["Encoding"]]  # the class that was given that name
    _roles: ClassVar[dict[str, Role]]
    _number_types: ClassVar[dict[str, type]] = {}  # int, float or bool
    _typical_numbers: ClassVar[dict[str, Any]] = {}  # that suit a small call with points in the unit ball

    # (**operands, **numbers): the bias of one pair and head, or a bool that is False to hide it. Each operand is the
    # vector of its columns, and a per-head one takes computed indices. All that follows is derived from this.
    _pair: ClassVar[Callable[..., Tensor] | None] = None
    _program: ClassVar[Program | None] = None  # in its place, for a function that has been traced already
    _changes_score: ClassVar[bool] = False  # the program's result replaces the score; such a term comes first

    # An encoding with hand-written kernels defines this in place of `_pair`.
    # (rows, cols, **operands, **numbers): the bias `(..., H, rows, cols)`, from operands cut to those tokens.
    # For a second derivative, N tiles take the place of the batch, and `rows` and `cols` are `(N, tokens)` positions.
    _formula: ClassVar[Callable[..., Tensor]]
    # Whether it reads its points and any cell only through their distance. A second derivative then supplies that:
    # to the one square root of a `_pair`, or else as `_at_distance(lengths, **other operands, **numbers)`.
    _is_of_distance: ClassVar[bool] = False
    _at_distance: ClassVar[Callable[..., Tensor]]
    # (offsets, **operands, **numbers): no bias on a tile is above this, `(H|1, tiles|1)`.
    # `offsets` bounds j - i, `(1, tiles)`, and each per-token operand is an Interval of `(H|1, tiles, columns)`.
    _bound: ClassVar[Callable[..., Tensor] | None] = None
    _decays: ClassVar[bool] = False  # whether that bound can fall far enough to be worth a search
    _in_any_order: ClassVar[bool] = True  # or else its kernel needs whole tiles of consecutive tokens
    # Set where kernels read panels of precomputed pairs in place of the term itself.
    _panels: ClassVar["type[Panels] | None"] = None

    def __init_subclass__(cls, name: str | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if name is not None:
            cls._name, cls._kind = name, cls
            KINDS[name] = cls

    def block(self, rows: slice, cols: slice) -> Tensor:
        """The bias between queries `rows` and keys `cols`, broadcastable to `(..., H, rows, cols)`."""
        dtype = torch.float32
        for name, tensor in self._operands().items():
            if self._roles[name].per != "whole":
                dtype = torch.promote_types(dtype, tensor.dtype)
        return self._block(rows, cols, dtype)

    def _operands(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._roles}

    def _numbers(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._number_types}

    def _validate(self) -> None:
        """Raises unless the attributes fit together. Each call asks again, since users may reassign them."""
        for name, role in self._roles.items():
            if role.per != "whole":
                most = role.dims if role.per == "head" else None
                require_tensor(name, getattr(self, name), role.shape, role.dims, most)

    def _check(self, layout: Layout) -> None:
        """Raises unless it fits this call, in any way that the roles do not cover."""

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        """A term that hides only pairs which this one hides, and seldom changes; None if it hides none.

        It may read the operands' values, and so wait for a GPU.
        """
        return term if cls._has_program() and term.program()[-1].dtype == "bool" else None

    @classmethod
    def _has_program(cls) -> bool:
        return cls._pair is not None or cls._program is not None

    @classmethod
    def _cpu_kernel(cls, term: Term) -> str | None:
        """The hand-written C++ term that runs it, or None if its program is interpreted."""
        return None if cls._has_program() else cls._name

    @classmethod
    def _coordinates(cls, term: Term) -> tuple[Tensor, Tensor] | None:
        """Of the queries and the keys. Tokens that are close in these see the same others."""
        found = {role.per: term.operands[name] for name, role in cls._roles.items() if role.coordinates}
        if found:
            return found["query"], found["key"]
        return program_coordinates(term) if cls._has_program() else None

    @classmethod
    def _band(cls, term: Term) -> tuple[int, int] | None:
        """The least and greatest j - i of a visible pair, if those are all that the term says."""
        return None

    @classmethod
    def _split(cls, term: Term, rows: list[int], keys: list[int]) -> Sequence[Term]:
        """One term for each run of this many rows and keys, which no segment crosses."""
        parts = {name: cls._roles[name].split(tensor, rows, keys) for name, tensor in term.operands.items()}
        return [
            term._replace(operands={name: own[run] for name, own in parts.items()})
            for run in range(len(rows))
        ]

    @classmethod
    def _restricted(cls, term: Term, rows: slice, keys: slice) -> Term:
        """The term of a call that has only these runs of rows and keys. Unlike in `Term.take`, positions follow."""
        totals: dict[str, Any] = {
            role.per: term.operands[name].shape[-2:-1] for name, role in cls._roles.items()
        }
        lengths = [
            [run.start, run.stop - run.start, totals.get(per, [run.stop])[0] - run.stop]
            for per, run in (("query", rows), ("key", keys))
        ]
        return cls._split(term, *lengths)[1]

    @classmethod
    def _samples(cls, term: Term, bounds: list[int], generator: torch.Generator) -> dict[str, Tensor]:
        """Operands that random numbers cannot stand for, on the CPU, for a check on segments with these bounds."""
        return {}

    def _block(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        operands = self._operands()
        for name, role in self._roles.items():  # cut first, so that a small block costs little
            operands[name] = role.shaped(role.take(operands[name], rows, cols), None)
        return Term(type(self), operands, self._numbers()).cast(dtype).formula(rows, cols)

    def _keeps_formula(self) -> bool:
        own, kind = type(self), self._kind
        if "block" in self.__dict__:
            return False
        hooks = ("block", "_block", "_formula", "_pair")
        return own is kind or all(getattr(own, hook, None) is getattr(kind, hook, None) for hook in hooks)

    def _term(self, layout: Layout) -> Term:
        kind = self._kind
        kind._validate(self)
        kind._check(self, layout)
        operands = kind._operands(self)
        of_queries = None  # the keys often have the same tensor, and a view costs as much as many pairs
        for name, role in kind._roles.items():
            tensor = operands[name]
            role.check(kind.__name__, name, tensor, layout)
            if role.per == "key" and of_queries and of_queries[0] is tensor and of_queries[1] == role.heads:
                operands[name] = of_queries[2]
                continue
            operands[name] = role.shaped(tensor, layout.batch)
            of_queries = (tensor, role.heads, operands[name]) if role.per == "query" else of_queries
        return Term(kind, operands, kind._numbers(self))
