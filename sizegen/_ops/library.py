"""Defines the fused passes as torch ops, with their shape rules. `autograd` makes them differentiable."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from sizegen._modes import OP_TAGS, without_autocast
from sizegen._ops import backends, driver
from sizegen._ops.call import Call, Gradients, Kind, Rows, Term

_Entry = TypeVar("_Entry")


class Arguments(NamedTuple):
    """A call in the flat types that an op's schema allows."""

    tensors: list[Tensor]  # query, key, value, then those of each term
    log_mass: Tensor | None
    row_weight: Tensor | None
    segments: Tensor | None
    seed: Tensor | None
    integers: list[
        int
    ]  # the first row; then each term's kind, count of tensors and `number`, if that is a position
    reals: list[float]  # the dropout rate; then each term's `number`, if it is not
    scale: float
    causal: bool
    pool: bool
    keep_rows: bool  # if not, a backward pass has to make them again
    backend: str

    @classmethod
    def of(cls, call: Call, pool: bool, backend: str) -> Self:
        tensors, integers, reals = [call.query, call.key, call.value], [call.first_row], [call.dropout]
        for kind, own, number in call.terms:
            tensors += own
            # A position must travel as an integer, or torch.compile would compile once for each.
            integer, real = (int(number), 0.0) if kind is Kind.OFFSET else (0, float(number))
            integers += [kind.value, len(own), integer]
            reals.append(real)
        keep_rows = not pool or records_gradients(tensors)
        optional = (call.log_mass, call.row_weight, call.segments, call.seed)
        return cls(tensors, *optional, integers, reals, call.scale, call.causal, pool, keep_rows, backend)

    def by_term(self, entries: Sequence[_Entry]) -> tuple[tuple[_Entry, ...], ...]:
        """Group what stands beside `tensors`, one for one, by term."""
        bounds = itertools.accumulate(self.integers[2::3], initial=3)
        return tuple([tuple(entries[start:stop]) for start, stop in itertools.pairwise(bounds)])

    def call(self) -> Call:
        query, key, value = self.tensors[:3]
        terms = zip(
            self.integers[1::3], self.by_term(self.tensors), self.integers[3::3], self.reals[1:], strict=True
        )
        return Call(
            query=query,
            key=key,
            value=value,
            terms=tuple([Term(Kind(kind), own, real or integer) for kind, own, integer, real in terms]),
            scale=self.scale,
            causal=self.causal,
            first_row=self.integers[0],
            log_mass=self.log_mass,
            row_weight=self.row_weight,
            segments=self.segments,
            dropout=self.reals[0],
            seed=self.seed,
        )


def records_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


_SCHEMA = (
    "Tensor[] tensors, Tensor? log_mass, Tensor? row_weight, Tensor? segments, Tensor? seed, SymInt[] integers, "
    "float[] reals, float scale, bool causal, bool pool, bool keep_rows, str backend"
)
torch.library.define(
    "sizegen::attend", f"({_SCHEMA}) -> (Tensor output, Tensor statistics, Tensor pooled)", tags=OP_TAGS
)
torch.library.define(
    "sizegen::attend_backward",
    f"(Tensor upstream, Tensor output, Tensor statistics, bool[] wanted, {_SCHEMA}) -> Tensor[]",
    tags=OP_TAGS,
)
attend = torch.ops.sizegen.attend.default
attend_backward = torch.ops.sizegen.attend_backward.default


def _allocate(arguments: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    query, value_size = arguments.tensors[0], arguments.tensors[2].shape[3]
    batch, heads, rows, _ = query.shape
    rows = rows if arguments.keep_rows else 0
    groups = batch if arguments.segments is None else arguments.segments.shape[0] - 1
    return (
        query.new_empty((batch, heads, rows, value_size), dtype=torch.float32 if arguments.pool else None),
        query.new_empty((2, batch, heads, rows), dtype=torch.float32),
        query.new_zeros((groups if arguments.pool else 0, heads, value_size), dtype=torch.float32),
    )


def _run_forward(arguments: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    output, statistics, pooled = _allocate(arguments)
    rows = Rows(output, statistics) if arguments.keep_rows else None
    # Autocast reaches inside an op, where it would round the matrix products of dense walks.
    with without_autocast(output.device):
        driver.forward(
            backends.load(arguments.backend), arguments.call(), rows, pooled if arguments.pool else None
        )
    return output, statistics, pooled


@torch.library.register_fake("sizegen::attend")
def _forward_shapes(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _allocate(Arguments(*flat))


@torch.library.impl("sizegen::attend", "default")
def _forward(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _run_forward(Arguments(*flat))


@torch.library.register_fake("sizegen::attend_backward")
def _backward_shapes(
    upstream: Tensor, output: Tensor, statistics: Tensor, wanted: list[bool], *flat: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(Arguments(*flat).tensors, wanted)]


@torch.library.impl("sizegen::attend_backward", "default")
def _backward(
    upstream: Tensor, output: Tensor, statistics: Tensor, wanted: list[bool], *flat: Any
) -> list[Tensor]:
    arguments = Arguments(*flat)
    if not arguments.keep_rows:  # traced, or mapped, before anything was known to need a gradient
        output, statistics, _ = _run_forward(arguments._replace(keep_rows=True))
    buffers = [
        tensor.new_zeros(tensor.shape, dtype=torch.float32) if needed else None
        for tensor, needed in zip(arguments.tensors, wanted, strict=True)
    ]
    into = Gradients(buffers[0], buffers[1], buffers[2], arguments.by_term(buffers))
    with without_autocast(output.device):
        driver.backward(
            backends.load(arguments.backend), arguments.call(), Rows(output, statistics), upstream, into
        )
    return [
        buffer if buffer.dtype == tensor.dtype else buffer.to(tensor.dtype)
        for buffer, tensor in zip(buffers, arguments.tensors, strict=True)
        if buffer is not None
    ]
