"""Defines the fused passes as torch ops, with their shape rules. `autograd` makes them differentiable."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sizegen._attention import backends, passes
from sizegen._attention.call import Call, Softmax
from sizegen._bias import KINDS, Term
from sizegen._modes import OP_TAGS, is_observed


class Arguments(NamedTuple):
    """A `Call` in the flat types that an op's schema allows."""

    tensors: list[Tensor]
    log_mass: Tensor | None
    row_weight: Tensor | None
    segments: Tensor | None
    row_segments: Tensor | None
    seed: Tensor | None
    trained: list[int]  # 0 or 1 for each of `tensors`; torch.jit.trace takes no list of bools
    kinds: str
    # The first row and the dropout rate, each followed by the terms' numbers of its type. A position must travel
    # as an integer, or torch.compile would compile once for each.
    integers: list[int]
    reals: list[float]
    scale: float
    causal: bool
    pool: bool
    lse: bool
    backend: str

    @classmethod
    def of(cls, call: Call, backend: str) -> Self:
        tensors, integers, reals = call.tensors(), [call.first_row], [call.dropout]
        for term in call.terms:
            for name, number_type in term.kind._number_types.items():
                number = term.numbers[name]
                if number_type is float:
                    reals.append(float(number))
                else:
                    integers.append(number if number_type is int else int(number))
        trained = [int(torch.is_grad_enabled() and tensor.requires_grad) for tensor in tensors]
        kinds = " ".join([term.kind._name for term in call.terms])
        optional = (call.log_mass, call.row_weight, call.segments, call.row_segments, call.seed)
        return cls(
            tensors,
            *optional,
            trained,
            kinds,
            integers,
            reals,
            call.scale,
            call.causal,
            call.pool,
            call.lse,
            backend,
        )

    def call(self, trained: Sequence[int]) -> Call:
        tensors, terms = iter(self.tensors[3:]), []
        integers = iter(self.integers[1:])
        numbers: dict[type, Iterator[Any]] = {
            int: integers,
            bool: map(bool, integers),
            float: iter(self.reals[1:]),
        }
        for kind in map(KINDS.__getitem__, self.kinds.split()):
            own = {name: next(numbers[number_type]) for name, number_type in kind._number_types.items()}
            terms.append(Term(kind, dict(zip(kind._roles, tensors, strict=False)), own))
        query, key, value = self.tensors[:3]
        options = (
            self.scale,
            self.causal,
            self.pool,
            self.reals[0],
            self.seed,
            self.log_mass,
            self.row_weight,
        )
        call = Call(
            query,
            key,
            value,
            tuple(terms),
            *options,
            self.segments,
            self.integers[0],
            self.row_segments,
            self.lse,
        )
        return call._replace(trained=tuple(itertools.compress(call.addresses(), trained)))


_SCHEMA = (
    "Tensor[] tensors, Tensor? log_mass, Tensor? row_weight, Tensor? segments, Tensor? row_segments, "
    "Tensor? seed, int[] trained, str kinds, SymInt[] integers, float[] reals, float scale, bool causal, "
    "bool pool, bool lse, str backend"
)
torch.library.define(
    "sizegen::attend", f"({_SCHEMA}) -> (Tensor output, Tensor statistics, Tensor result)", tags=OP_TAGS
)
torch.library.define(
    "sizegen::attend_backward",
    f"(Tensor upstream, Tensor output, Tensor statistics, bool[] wanted, {_SCHEMA}) -> Tensor[]",
    tags=OP_TAGS,
)
attend = torch.ops.sizegen.attend.default
attend_backward = torch.ops.sizegen.attend_backward.default


def forward(arguments: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """`attend`. Torch's dispatcher costs more than a small call's arithmetic, so it runs only if it has work."""
    return attend(*arguments) if is_observed(arguments.tensors) else _forward(*arguments)


def backward(
    upstream: Tensor, output: Tensor, statistics: Tensor, wanted: list[bool], arguments: Arguments
) -> list[Tensor]:
    run = attend_backward if is_observed([upstream, *arguments.tensors]) else _backward
    return run(upstream, output, statistics, wanted, *arguments)


@torch.library.register_fake("sizegen::attend")
def _forward_shapes(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments = Arguments(*flat)
    return _as_tensors(*passes.allocate(arguments.call(arguments.trained)))


def _forward(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments = Arguments(*flat)
    return _as_tensors(*passes.forward(backends.load(arguments.backend), arguments.call(arguments.trained)))


def _as_tensors(state: Softmax | None, result: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """An op returns no None, so what is absent has shape (0,)."""
    if state is None:
        assert result is not None
        return result.new_empty(0), result.new_empty(0), result
    return *state, state.statistics.new_empty(0) if result is None else result


@torch.library.register_fake("sizegen::attend_backward")
def _backward_shapes(
    upstream: Tensor, output: Tensor, statistics: Tensor, wanted: list[bool], *flat: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(Arguments(*flat).tensors, wanted)]


def _backward(
    upstream: Tensor, output: Tensor, statistics: Tensor, wanted: list[bool], *flat: Any
) -> list[Tensor]:
    arguments = Arguments(*flat)
    kernels, call = backends.load(arguments.backend), arguments.call(wanted)
    state: Softmax | None = Softmax(output, statistics)
    if output.ndim == 1 or (call.trains_terms() and output.dtype != torch.float32):
        state, _ = passes.forward(kernels, call)  # it was traced, or mapped, before these needed a gradient
    assert state is not None
    return passes.backward(kernels, call, state, upstream)


torch.library.impl("sizegen::attend", "default", _forward)
torch.library.impl("sizegen::attend_backward", "default", _backward)
