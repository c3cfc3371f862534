"""A call over all tokens whose features are elsewhere."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._attention.call import Call, working_dtype
from sizegen._attention.functions import Functions, Replayed
from sizegen._attention.shares.fingerprints import fingerprint
from sizegen._attention.shares.reads import Reads
from sizegen._attention.unfused import Unfused
from sizegen.rpe import Window


class Whole(NamedTuple):
    call: Call  # its features only stand in: they have the right batch, heads and lengths
    unfused: list[Unfused]
    backend: str
    functions: Functions | None

    def inputs(self) -> tuple[list[Tensor], str]:
        """Every tensor that the logits depend on besides the features, and a fingerprint of the biases.

        One pair of each unfused summand shows what it reads. Every rank asks for the same pair.
        """
        reads, pair = Reads(), self._first_pair()
        if pair is not None:
            with torch.enable_grad(), reads:
                for summand in self.unfused:
                    summand.block(*pair)
        tensors = [*self.call.tensors()[3:], *reads.tensors]
        kinds = [(term.kind._name, term.numbers) for term in self.call.terms]
        unique = list({id(tensor): tensor for tensor in tensors}.values())
        return unique, fingerprint([*tensors, *kinds, *reads.steps, len(self.unfused)])

    @contextlib.contextmanager
    def lending(
        self, features: Sequence[Tensor], firsts: tuple[int, int], wanted: Sequence[bool] = (False, False)
    ) -> Iterator[None]:
        """A `score_mod` that is not fused makes its own scores. Meanwhile it gets these queries and keys."""
        with contextlib.ExitStack() as stack:
            for function in self._scorers():
                stack.callback(vars(function).update, features=function.features, firsts=function.firsts)
                function.firsts = firsts
                function.features = [
                    x.detach().to(working_dtype(x)).requires_grad_(flag)
                    for x, flag in zip(features[:2], wanted, strict=False)
                ]
            yield

    def lent(self) -> list[Tensor]:
        """The leaves that take the gradients of those queries and keys."""
        return [tensor for function in self._scorers() for tensor in function.features]

    def _scorers(self) -> list[Replayed]:
        return [] if self.functions is None else [x for x in self.functions.replayed if x.features]

    def _first_pair(self) -> tuple[slice, slice] | None:
        row_bounds, key_bounds = bounds_of(self.call)
        filled = (row_bounds.diff() * key_bounds.diff()).nonzero()
        if len(filled) == 0:
            return None
        row, key = int(row_bounds[filled[0]]), int(key_bounds[filled[0]])
        return slice(row, row + 1), slice(key, key + 1)


def bounds_of(call: Call) -> tuple[Tensor, Tensor]:
    """`Call.bounds`, where a call that is not ragged is one segment."""
    if call.segments is not None:
        return call.bounds()
    rows, keys = torch.tensor([[0, call.query.shape[2]], [0, call.key.shape[2]]], device="cpu")
    return rows, keys


def between(call: Call, rows: slice, keys: slice) -> Call:
    """The call of these rows, at least one, against these keys, with each pair's logit as it was.

    It leaves out the graphs, and the segments that have none of the rows.
    """
    terms = [term.kind._restricted(term, rows, keys) for term in call.terms if term.kind._panels is None]
    segments = row_segments = None
    if call.segments is not None:
        row_bounds, key_bounds = call.bounds()
        first, last = row_bounds.numpy().searchsorted([rows.start, rows.stop - 1], "right")
        row_segments = row_bounds[first - 1 : last + 1].clamp(rows.start, rows.stop) - rows.start
        segments = key_bounds[first - 1 : last + 1].clamp(keys.start, keys.stop) - keys.start
        row_segments = None if torch.equal(row_segments, segments) else row_segments
    causal = call.causal and rows.start == keys.start and row_segments is None
    if call.causal and not causal and keys.stop - 1 > rows.start:
        terms.append(Window(None, rows.start - keys.start)._on(call.query.device))
    return call._replace(
        query=call.query[:, :, rows],
        key=call.key[:, :, keys],
        value=call.value[:, :, keys],
        terms=tuple(terms),
        causal=causal,
        # Ranks may share a random state, and must not share their dropout masks.
        seed=None if call.seed is None else call.seed + hash((rows.start, keys.start)) % 2**61,
        log_mass=None if call.log_mass is None else call.log_mass[:, keys],
        row_weight=None if call.row_weight is None else call.row_weight[:, rows],
        segments=segments,
        row_segments=row_segments,
    )


def keys_of_segments(call: Call, rows: slice, keys: slice) -> slice:
    """Those of `keys` that share a segment with one of the rows. `between` needs that all do."""
    row_bounds, key_bounds = bounds_of(call)
    first, last = row_bounds.numpy().searchsorted([rows.start, rows.stop - 1], "right")
    return slice(*key_bounds[[first - 1, last]].clamp(keys.start, keys.stop).tolist())
