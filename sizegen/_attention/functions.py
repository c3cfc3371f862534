"""Adds `score_mod` and `mask_mod` to a call: as terms where they can be fused, and else as blocks of plain torch."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sizegen._attention.call import Call, working_dtype
from sizegen._attention.unfused import Unfused
from sizegen._bias import Term, term_of
from sizegen._formula import Pairs, Traced, Unfusable, Value, can_hold, parts_of, reads_score, trace_function
from sizegen._modes import without_autocast

_warned: set[str] = set()


class Replayed:
    """A function in plain torch. A `score_mod` then gives the whole score, and the call's own scale is 0."""

    def __init__(self, name: str, traced: Traced, call: Call, reason: str | None) -> None:
        self.name, self.traced, self.reason, self.scale = name, traced, reason, call.scale
        self.features = []
        if traced.reads_score():
            self.features = [tensor.to(working_dtype(call.query)) for tensor in (call.query, call.key)]
        self.firsts = (0, 0)  # the tokens at which the features begin
        self.errors: dict[str, Exception] = {}  # that some pair would raise, if it were visible

    def block(self, rows: slice, cols: slice) -> Tensor:
        result, faults = self.evaluated(rows, cols)
        self.errors |= {str(error): error for _, error in faults}
        return result

    def evaluated(self, rows: slice, cols: slice) -> tuple[Tensor, list[tuple[Tensor, Exception]]]:
        if not self.features:
            return self.traced.block(rows, cols, None)
        query, key = (
            tensor[:, :, run.start - first : run.stop - first]
            for tensor, run, first in zip(self.features, (rows, cols), self.firsts, strict=True)
        )
        with without_autocast(query.device):
            grouped = (self.scale * query).unflatten(1, (key.shape[1], -1)).flatten(2, 3) @ key.mT
        return self.traced.block(rows, cols, grouped.view(*query.shape[:3], -1))

    def tensors(self) -> list[Tensor]:
        return self.features + self.traced.trace.reads


class _Faulty(NamedTuple):
    """Hides all but the pairs on which a function would raise this message."""

    function: Replayed
    message: str

    def block(self, rows: slice, cols: slice) -> Tensor:
        flags = [flag for flag, error in self.function.evaluated(rows, cols)[1] if str(error) == self.message]
        never = torch.zeros((1, 1, 1, 1), dtype=torch.bool, device=self.function.traced.trace.device)
        return functools.reduce(operator.or_, flags, never)

    def tensors(self) -> list[Tensor]:
        return []


class Functions(NamedTuple):
    """What a call's functions have become, beside its terms."""

    replayed: list[Replayed]
    fused: list[str]  # their arguments' names
    suspects: list[tuple[Term, Exception]]  # each term hides all but the pairs that would raise the error

    def warn(self) -> None:
        for function in self.replayed:
            message = f"sizegen runs {function.name} in blocks of rows, which is much slower"
            message += f": it cannot fuse {function.reason}"
            if function.reason is not None and message not in _warned:
                _warned.add(message)
                warnings.warn(message, stacklevel=5)

    def require_no_fault(
        self, call: Call, unfused: list[Unfused], attend: Callable[[Call, list[Unfused]], Tensor]
    ) -> None:
        """After the call has run. A fault counts if its pair is visible, which attention to just such pairs tells."""
        probes: list[tuple[tuple[Term, ...], list[Unfused], Exception]] = [
            ((x,), [], error) for x, error in self.suspects
        ]
        for function in self.replayed:
            probes += [
                ((), [_Faulty(function, message)], error) for message, error in function.errors.items()
            ]
        for terms, summands, error in probes:
            ones = call.value.new_ones((*call.value.shape[:3], 1))
            probe = call._replace(
                value=ones, terms=call.terms + terms, pool=False, lse=False, dropout=0.0, seed=None
            )
            with torch.no_grad():
                if (attend(probe, unfused + summands) > 0).any():
                    raise error


def with_functions(
    call: Call, functions: dict[str, Any], real: tuple[Tensor | None, Tensor | None], fuses: bool
) -> tuple[Call, Functions]:
    """`functions` are by their arguments' names. `real` flags the queries and keys that have mass."""
    batch, heads, rows, _ = call.query.shape
    segments = None if call.segments is None else call.bounds()
    pairs = Pairs(
        batch, heads, rows, call.key.shape[2], call.query.device, working_dtype(call.query), segments, *real
    )
    results = Functions([], [], [])
    for name, function in functions.items():
        if not callable(function):
            hint = (
                "; pass its mask_mod, since no block mask is needed" if hasattr(function, "mask_mod") else ""
            )
            raise TypeError(f"{name} must be a function, not {type(function).__name__}{hint}")
        if 0 in pairs[:4]:
            continue
        traced, reason = trace_function(function, name, pairs), None
        try:
            if fuses:
                suspects = _suspects(traced)
                call = _with_terms(call, traced.value())
                results.fused.append(name)
                results.suspects.extend(suspects)
                continue
        except Unfusable as cause:
            reason = str(cause)
        results.replayed.append(Replayed(name, traced, call, reason))
        call = call._replace(scale=0.0) if name == "score_mod" else call
    return call, results


def _with_terms(call: Call, result: Value) -> Call:
    """What is added comes first and what hides comes last, so that it hides a NaN too."""
    score, bias, visible = (None, None, result) if result.dtype == "bool" else parts_of(result)
    first = (
        [term_of(score, changes_score=True)] if score is not None else [] if bias is None else [term_of(bias)]
    )
    return call._replace(terms=(*first, *call.terms, *([] if visible is None else [term_of(visible)])))


def _suspects(traced: Traced) -> list[tuple[Term, Exception]]:
    merged: dict[str, tuple[Value, Exception]] = {}
    for happens, error in traced.faults():
        if reads_score(happens):
            raise Unfusable("an index or an integer divisor that depends on the score")
        merged[str(error)] = (merged[str(error)][0] | happens if str(error) in merged else happens), error
    terms = [(term_of(happens), error) for happens, error in merged.values()]
    return [(term, error) for term, error in terms if can_hold(term.program(), term.operands | term.numbers)]
