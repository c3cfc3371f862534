"""Finds the part of a share of keys that some rows may see. The rest need not be sent."""

from typing import cast

import torch
from torch import Tensor

from sizegen._attention import backends
from sizegen._attention.call import Call, Kernels
from sizegen._attention.plan import LEAF
from sizegen._attention.shares import graphs, plain
from sizegen._attention.shares.whole import Whole, between, keys_of_segments
from sizegen._attention.skipping.search import Search
from sizegen._bias import Dense, Term

_NONE = slice(0, 0)


@torch.no_grad()
def visible_keys(whole: Whole, rows: slice, shares: list[slice]) -> list[slice]:
    """For each share, a run of its keys outside which masks, masses and cutoffs hide all from these rows."""
    call = whole.call
    if rows.start == rows.stop or call.query.numel() == 0:
        return [_NONE] * len(shares)
    seen = torch.ones(call.key.shape[2], dtype=torch.bool, device=call.key.device)
    if call.log_mass is not None:
        seen &= (call.log_mass > -torch.inf).any(0)
    for term in call.terms:
        if term.kind is Dense:
            seen &= _unmasked(term.take(rows).operands["entries"])
        elif term.kind._panels is not None:
            seen &= graphs.reached(term, rows)
    kernels = cast(Kernels, plain) if whole.backend == "reference" else backends.load(whole.backend)
    runs = [keys_of_segments(call, rows, _flagged(seen, share)) for share in shares]
    return [_NONE if keys.start == keys.stop else _within_cutoffs(kernels, call, rows, keys) for keys in runs]


def _unmasked(entries: Tensor) -> Tensor:
    greatest = entries.amax((0, 1, 2))
    return greatest if entries.dtype == torch.bool else greatest != -torch.inf


def _flagged(flags: Tensor, share: slice) -> slice:
    found = flags[share].nonzero()
    return slice(share.start + int(found[0]), share.start + int(found[-1]) + 1) if len(found) else _NONE


def _within_cutoffs(kernels: Kernels, whole: Call, rows: slice, keys: slice) -> slice:
    call = between(whole, rows, keys)
    cutoffs = [cutoff for term in call.terms if (cutoff := term.kind._cutoff(term)) is not None]
    if bands := [band for cutoff in cutoffs if (band := cutoff.kind._band(cutoff)) is not None]:
        call = call._replace(band=(max(band[0] for band in bands), min(band[1] for band in bands)))
    tiles = call.shape().plan("queries", LEAF, False, torch.int64, torch.device("cpu")).tiles[0, 0]
    firsts, stops = tiles[tiles[:, 2] < tiles[:, 3], 2:4].unbind(1)
    leads = [cutoff for cutoff in cutoffs if cutoff.kind._band(cutoff) is None]
    if leads and len(firsts):
        least, greatest = int(firsts.min()), int(stops.max())
        firsts, stops = (ends.clamp(least, greatest) for ends in _near(kernels, call, cutoffs, leads[0]))
    return slice(keys.start + int(firsts.min()), keys.start + int(stops.max())) if len(firsts) else _NONE


def _near(kernels: Kernels, call: Call, cutoffs: list[Term], lead: Term) -> tuple[Tensor, Tensor]:
    """The first key, and the end, of each node of the keys' tree that a node of the rows' tree may see."""
    search = Search(kernels, call, cutoffs, lead, len(call.query))
    found = search.walk(search.visible)
    firsts, lasts = search.keys.positions.at(found.level, found.keys)
    return firsts.flatten(), lasts.flatten() + 1
