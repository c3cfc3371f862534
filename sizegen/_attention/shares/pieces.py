"""Cuts the pairs between a rank's rows and a share of keys into calls that a back end can take as they are."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._attention import backends, blocks
from sizegen._attention.call import Call, working_dtype
from sizegen._attention.functions import with_functions
from sizegen._attention.plan import Side
from sizegen._attention.segment_slices import SegmentSlices
from sizegen._attention.shares import graphs
from sizegen._attention.shares.whole import Whole, between, bounds_of, keys_of_segments
from sizegen._attention.streaming import ragged_panel
from sizegen._attention.unfused import Unfused
from sizegen._bias import Dense, Term


class Piece(NamedTuple):
    """Its tokens count over the whole call. Its features are still the stand-ins."""

    rows: slice
    keys: slice
    call: Call


def pieces(whole: Whole, own: slice, share: slice, sides: Sequence[Side]) -> Iterator[Piece]:
    """Together they cover each pair once for each of `sides`. Each is made when it is asked for."""
    call, unfused = whole.call, whole.unfused
    of_graphs = [term for term in call.terms if term.kind._panels is not None]
    if whole.backend == "reference":
        unfused, of_graphs = unfused + [graphs.Formula.of(term, call) for term in of_graphs], []
    elif len(of_graphs) == 1 and not unfused and graphs.source_of(of_graphs[0], None).reach() is not None:
        yield from _listed(whole, of_graphs[0], own, share, sides)
        return
    for rows in _spans(whole, own, share, of_graphs):
        keys = keys_of_segments(call, rows, share)
        if keys.start == keys.stop:
            continue
        piece = _between(whole, rows, keys)
        terms = [Dense.term(_panel(summand, whole, piece, rows, keys)) for summand in unfused]
        terms += [graphs.panel(term, call, own, rows, keys) for term in of_graphs]
        yield Piece(rows, keys, _with_terms(piece, terms))
        del terms  # before the next are made


def _between(whole: Whole, rows: slice, keys: slice) -> Call:
    piece, lead = between(whole.call, rows, keys), rows.start - keys.start
    if whole.functions and whole.call.causal and not piece.causal and keys.stop - 1 > rows.start:
        # A `Window` stands for causality here, and its -inf would not hide a function's NaN.
        piece, _ = with_functions(piece, {"mask_mod": lambda b, h, i, j: j <= i + lead}, (None, None), True)
    return piece


def _with_terms(piece: Call, terms: Sequence[Term]) -> Call:
    def is_bool(term: Term) -> bool:
        if term.kind._has_program():
            return term.program()[-1].dtype == "bool"
        return term.kind is Dense and term.operands["entries"].dtype == torch.bool

    return piece._replace(terms=tuple(sorted((*piece.terms, *terms), key=is_bool)))


def _spans(whole: Whole, own: slice, share: slice, of_graphs: list[Term]) -> list[slice]:
    call, cuts = whole.call, {own.start, own.stop}
    if whole.unfused or whole.backend == "reference":
        spans = blocks.row_blocks(between(call, own, share), blocks.pair_budget(call), per_pair=1)
        cuts |= {own.start + start for start, _ in spans}
    if of_graphs:
        size = sum(graphs.source_of(term, None).bytes_per_pair for term in of_graphs)
        spans = blocks.row_blocks(call, blocks.byte_budget(call), range(own.start, own.stop), per_pair=size)
        cuts |= {start for start, _ in spans}
        # A panel's columns count from its row's segment, and the share may start inside one.
        bounds = bounds_of(call)[1].numpy()
        after = bounds.searchsorted(share.start, "right")
        cuts |= set(bounds[after - 1 : after + 1].clip(own.start, own.stop).tolist())
    return [slice(*span) for span in itertools.pairwise(sorted(cuts))]


def _listed(whole: Whole, term: Term, own: slice, share: slice, sides: Sequence[Side]) -> Iterator[Piece]:
    on_host = backends.load(whole.backend).PLANS_ON_HOST
    for side in sides:
        all_rows = between(whole.call, own, share)
        for plan, panel in graphs.neighbourhoods(term, whole.call, all_rows, own, share, side, on_host):
            # A forward pass must fill every row of its call.
            start, stop = 0, own.stop - own.start
            if side == "queries":
                start, stop = int(plan.tiles[0, 0, 0, 0]), int(plan.tiles[0, 0, -1, 1])
                plan.tiles[..., :2] -= start
            if all_rows.segments is not None:  # a token's column in the lists counts from the tile's origin
                plan.tiles[..., 4] = plan.tiles[..., 0]
            call = _between(whole, own, share).rows(start, stop)._replace(plans={side: plan})
            yield Piece(slice(own.start + start, own.start + stop), share, _with_terms(call, [panel]))


def _panel(summand: Unfused, whole: Whole, piece: Call, rows: slice, keys: slice) -> Tensor:
    if piece.segments is None:
        panel = summand.block(rows, keys)
    else:  # the piece's segments lie between two more, which hold the other tokens
        sides = zip(piece.bounds(), (rows, keys), whole.call.bounds(), strict=True)
        bounds = [[0, *(own + run.start).tolist(), int(of_all[-1])] for own, run, of_all in sides]
        panel = ragged_panel(summand, piece, SegmentSlices(*bounds), 1, 0, rows.stop - rows.start)
    return panel if panel.dtype == torch.bool else panel.to(working_dtype(piece.query))
