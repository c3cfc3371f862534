"""Runs a call in blocks of rows wherever plain torch computes its pairs: in a user's bias, or in the reference.

Autograd then finds every tensor that the biases read, and no L x S array is kept.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sizegen._attention import autograd, blocks, recompute, reference
from sizegen._attention.call import Call, working_dtype
from sizegen._attention.segment_slices import SegmentSlices
from sizegen._attention.unfused import Unfused, UsersBias
from sizegen._bias import Dense
from sizegen._modes import uncompiled

_Attend = Callable[[Call], Tensor]


def attend(call: Call, unfused: Sequence[Unfused], backend: str) -> Tensor:
    """The call's result, with `unfused` added to its logits."""
    if backend != "reference" and not unfused:
        return autograd.attend(call, backend)
    attend_block = (
        reference.attend if backend == "reference" else functools.partial(autograd.attend, backend=backend)
    )
    if call.segments is not None:  # traced, the loops would be unrolled, and again for each length
        return uncompiled(_attend_by_runs)(call, unfused, attend_block)
    if call.query.numel() == 0 or call.key.numel() == 0:
        return attend_block(call)
    rows, keys = call.query.shape[2], call.key.shape[2]
    if rows * keys <= blocks.pair_budget(call):
        return _attend_rows(call, unfused, attend_block, None, 0, 0, rows, None)
    of_user = backend != "reference" and any(isinstance(summand, UsersBias) for summand in unfused)
    return (uncompiled(_attend_by_rows) if of_user else _attend_by_rows)(call, unfused, attend_block)


def _attend_by_runs(call: Call, unfused: Sequence[Unfused], attend_block: _Attend) -> Tensor:
    """Each run of segments is a call of its own, so that no block pays for the tokens of the others."""
    row_bounds, key_bounds = (bounds.tolist() for bounds in call.bounds())
    cuts = blocks.runs_of_segments(call, blocks.pair_budget(call))
    slices = SegmentSlices(row_bounds, key_bounds)
    results = [
        _attend_by_rows(run, unfused, attend_block, slices, cut, alone=len(cuts) == 2)
        for run, cut in zip(call.split(cuts), cuts, strict=False)
    ]
    return results[0] if len(results) == 1 else torch.cat(results, 0 if call.pool else 2)


def _attend_by_rows(
    call: Call,
    unfused: Sequence[Unfused],
    attend_block: _Attend,
    slices: SegmentSlices | None = None,
    first: int = 0,
    alone: bool = True,
) -> Tensor:
    if call.query.numel() == 0 or call.key.numel() == 0:
        return attend_block(call)
    spans = blocks.row_blocks(call, blocks.pair_budget(call), per_pair=1)
    if alone and len(spans) == 1:
        return _attend_rows(call, unfused, attend_block, slices, first, *spans[0], None)
    reads = call.tensors() + [tensor for summand in unfused for tensor in summand.tensors()]
    # Autograd sums the blocks' gradients in the inputs' dtype, and half precision would lose them.
    if len(spans) > 1:
        dtype = working_dtype(call.query)
        call = call._replace(query=call.query.to(dtype), key=call.key.to(dtype), value=call.value.to(dtype))

    def attend_rows(own: Call, summands: Sequence[Unfused], *rest: Any) -> Tensor:
        return _attend_rows(own, summands, attend_block, slices, first, *rest)

    sources = [summand.source for summand in unfused if isinstance(summand, UsersBias)]
    results = [
        recompute.run(attend_rows, call, unfused, *span, reads=reads, sources=sources) for span in spans
    ]
    return torch.stack(results).sum(0) if call.pool else torch.cat(results, 2)


def _attend_rows(
    call: Call,
    unfused: Sequence[Unfused],
    attend_block: _Attend,
    slices: SegmentSlices | None,
    first: int,
    start: int,
    stop: int,
    witness: recompute.Witness | None,
) -> Tensor:
    """`first` is the call's first segment among all those that `unfused` covers."""
    values: list[Tensor] = []
    flags: list[Tensor] = []
    for summand in unfused:
        if slices is None:
            panel = summand.block(slice(start, stop), slice(0, call.key.shape[2]))
        else:
            panel = ragged_panel(summand, call, slices, first, start, stop)
        if panel.dtype == torch.bool:
            flags.append(panel)
        else:
            values.append(panel.to(working_dtype(call.query)))
    if witness is not None:
        witness(values)
    block = call.rows(start, stop)
    ahead = 1 if block.terms and block.terms[0].kind._changes_score else 0
    terms = (*block.terms[:ahead], *map(Dense.term, values), *block.terms[ahead:], *map(Dense.term, flags))
    return attend_block(block._replace(terms=terms))


def ragged_panel(
    summand: Unfused, call: Call, slices: SegmentSlices, first: int, start: int, stop: int
) -> Tensor:
    """Each row against its own segment, padded on the right."""
    assert call.segments is not None
    pieces, top = [], slices.row_bounds[first]
    for segment in range(first, first + len(call.segments) - 1):
        begin, end = slices.row_bounds[segment : segment + 2]
        rows, cols = (
            slice(max(top + start, begin), min(top + stop, end)),
            slice(*slices.key_bounds[segment : segment + 2]),
        )
        if rows.start >= rows.stop:
            continue
        if cols.start == cols.stop:  # never read; a bool takes the other pieces' dtype
            pieces.append(call.query.new_zeros((1, 1, rows.stop - rows.start, 1), dtype=torch.bool))
            continue
        with slices.within(segment):
            piece = summand.block(rows, cols)
        pieces.append(piece.expand(-1, -1, rows.stop - rows.start, cols.stop - cols.start))
    heads, width = max(piece.shape[1] for piece in pieces), max(piece.shape[3] for piece in pieces)
    padded = [torch.nn.functional.pad(piece, (0, width - piece.shape[3])) for piece in pieces]
    return torch.cat([piece.expand(-1, heads, -1, -1) for piece in padded], 2)
