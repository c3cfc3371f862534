"""Proves that pairs of nodes are negligible, though visible.

A row may drop keys whose weights p, and whose products p |v_c| in each channel c, add up to less than 2^-26 of
those that it keeps. A pilot pass over a tile or two of near keys, with |v| for values, gives each row a lower bound
on both kept sums. No row has more than S keys, so one whose logit is below this floor is negligible:

    log(sum of exp(logit)) + log(min over c of (sum of p |v_c|) / (largest |v_c|)) - log(2^26 S)

A logit is at most |scale| |q| |k| plus each term's bound. Masses are at most 1, and are left out of it.
"""

import math

import torch
from torch import Tensor

from sizegen._attention.call import Call, Kernels, Softmax
from sizegen._attention.skipping.search import Found, Keeps, Search
from sizegen._bias import ROUNDING

_NEGLIGIBLE = 2.0**-26
_SMALLEST_SUM = 2.0**-124  # a negligible share of this rounds to zero in float32
_PRODUCT_ROUNDING = 2.0**-6  # covers TF32 products, and norms in half precision
_USUAL_SLACK = 10  # what the product and the values usually add to the margin


def usual_margin(call: Call) -> float:
    """About how far below its row's best a bias must be."""
    return math.log(call.key.shape[2] / _NEGLIGIBLE) + _USUAL_SLACK


def keeps(kernels: Kernels, search: Search, decaying: Tensor) -> Keeps:
    """`decaying` flags the heads that guide the pilot."""
    call = search.call
    floors = search.rows.boxes(_floors(kernels, search, decaying)[..., None])
    of_rows, of_keys = (
        tree.boxes(-_lengths(features))
        for tree, features in ((search.rows, call.query), (search.keys, call.key))
    )
    scale, group = abs(call.scale) * (1 + _PRODUCT_ROUNDING), call.query.shape[1] // call.key.shape[1]

    def may_matter(level: int, rows: Tensor, keys: Tensor) -> Tensor:
        kept, bounds = search.bounds(level, rows, keys)
        logits = scale * of_rows.low(level, rows) * of_keys.low(level, keys).repeat_interleave(group, 0)
        for bound in bounds:
            kept = kept & (bound != -torch.inf)
            logits += bound + ROUNDING * bound.abs()
        return kept & ~(logits < floors.low(level, rows))  # NaN keeps a pair

    return may_matter


def _lengths(features: Tensor) -> Tensor:
    """Upper bounds: a length that underflows must not hide a huge one on the other side."""
    return torch.linalg.vector_norm(features, dim=3, keepdim=True).float() + 2.0**-24


def _floors(kernels: Kernels, search: Search, decaying: Tensor) -> Tensor:
    """`(B, H, L)`"""
    call = search.call
    magnitudes = call.value.abs()
    plans = {"queries": search.plan(_nearest(search, decaying), "queries")}
    pilot = call._replace(value=magnitudes, pool=False, dropout=0.0, seed=None, trained=(), plans=plans)  # type: ignore[arg-type]
    shape = call.query.shape[:3]
    state = Softmax(
        magnitudes.new_empty((*shape, magnitudes.shape[3])),
        magnitudes.new_empty((2, *shape), dtype=torch.float32),
    )
    kernels.forward(pilot, state, None)
    sums = state.lse(kernels.logit_unit(pilot))
    largest = magnitudes.amax(2, keepdim=True).repeat_interleave(shape[1] // magnitudes.shape[1], 1)
    shares = (
        state.output.float().clamp_(min=_SMALLEST_SUM).log_().sub_(largest.float().log()).amin(3).clamp(max=0)
    )
    # Halving the share makes up for the rounding of all these sums.
    return sums - ROUNDING * sums.abs() + shares + math.log(_NEGLIGIBLE / 2 / call.key.shape[2])


def _nearest(search: Search, decaying: Tensor) -> Found:
    """For each leaf of rows, the leaf of keys that the greater bounds lead to; and its own, which causality needs."""
    trees = search.rows, search.keys
    rows = torch.arange(len(trees[0].levels[0].start), device=decaying.device)
    keys = rows
    for parents in trees[0].levels[1:]:  # up to each leaf's sequence
        keys = torch.searchsorted(parents.right, keys)
    for level in range(len(trees[1].levels) - 1, 0, -1):
        children = torch.stack([trees[1].levels[level].left[keys], trees[1].levels[level].right[keys]])
        possible, bounds = search.bounds(0, rows.repeat(2), children.view(-1), key_level=level - 1)
        total = sum(bounds, torch.zeros_like(possible, dtype=torch.float64))
        scores = (
            total.where(decaying[:, None], 0)
            .clamp(min=-1e300)
            .sum(0)
            .where(possible[0], -torch.inf)
            .view(2, -1)
        )
        keys = torch.where(scores[1] > scores[0], children[1], children[0])
    if torch.equal(trees[0].levels[0].start, trees[1].levels[0].start):
        others = (keys != rows).nonzero()[:, 0]
        rows, keys = torch.cat([rows, others]), torch.cat([keys, others])
    return Found(0, rows, keys, torch.ones_like(rows, dtype=torch.bool)[None])
