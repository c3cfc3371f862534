"""Decides what a call skips: nothing, all but a band, what a cutoff hides, or also what has decayed."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sizegen._attention import cache
from sizegen._attention.call import Call, Kernels
from sizegen._attention.plan import Plan, Side
from sizegen._attention.skipping import decay, limits
from sizegen._attention.skipping.sample import Sample, visited_pairs
from sizegen._attention.skipping.search import Found, Search
from sizegen._bias import Term

_MOST_SIFTED_KEYS = 4096  # of an average row: lists of single keys take 4 bytes for each key of each tile


class _Choice(NamedTuple):
    plans: dict[Side, Plan] | None
    pairs: float  # of an average batch and head

    def tensors(self) -> list[Tensor]:
        return [tensor for plan in (self.plans or {}).values() for tensor in plan.tensors()]

    def or_else(self, other: "_Choice") -> "_Choice":
        return self if self.pairs <= limits.MOST_KEPT * other.pairs else other


def planned(kernels: Kernels, call: Call, *, by_head: bool = True) -> Call:
    """The call, with a band or with plans where those save time. Unless `by_head`, all heads share one plan."""
    if not call.terms or call.plans is not None:
        return call
    call = _with_band(call, call.terms)
    rows = call.query.shape[2]
    if not limits.is_large(call, rows * call.key.shape[2]):
        return call
    terms = [_detached(term) for term in call.terms]
    cutoffs = [cutoff for term in terms if (cutoff := term.kind._cutoff(term)) is not None]
    call = _with_band(call, cutoffs)
    leads = [cutoff for cutoff in cutoffs if cutoff.kind._band(cutoff) is None]
    decays = any(term.kind._decays for term in terms) and not terms[0].kind._changes_score
    if not (leads or decays) or not all(term.kind._in_any_order for term in terms):
        return call
    choice = _Choice(None, visited_pairs(call.shape()))
    if leads and limits.is_large(call, choice.pairs):
        choice = _by_cutoffs(kernels, call, cutoffs, leads, choice)
    if (
        decays
        and choice.pairs > limits.FEW_KEYS * rows
        and limits.is_large(call, choice.pairs, limits.DECAY_FACTOR)
    ):
        choice = _by_decay(kernels, call, terms, cutoffs, choice, by_head)
    return call._replace(plans=choice.plans)


def _detached(term: Term) -> Term:
    return term._replace(operands={name: tensor.detach() for name, tensor in term.operands.items()})


def _with_band(call: Call, terms: Iterable[Term]) -> Call:
    for term in terms:
        if (band := term.kind._band(term)) is not None:
            known = call.band or band
            call = call._replace(band=(max(known[0], band[0]), min(known[1], band[1])))
    return call


def _by_cutoffs(
    kernels: Kernels, call: Call, cutoffs: list[Term], leads: list[Term], dense: _Choice
) -> _Choice:
    sample = Sample.of(call)
    bounds = [sample.bound(term) for term in leads]
    if sample.saving(_total(bounds)).mean() < limits.LEAST_SAVING:
        return dense
    operands = [(term.kind._roles[name].per, x) for term in cutoffs for name, x in term.operands.items()]
    by_token = [x for per, x in operands if per in ("query", "key")] + [call.log_mass, call.row_weight]
    samples = max(len(x) for x in by_token if x is not None)
    search = Search(kernels, call, cutoffs, _best(sample, leads, bounds, torch.inf), samples)

    def compute() -> _Choice:
        found = search.walk(search.visible)
        choice = _choice(kernels, search, found)
        if found.level == 0 and choice.pairs <= _MOST_SIFTED_KEYS * call.query.shape[2] and choice.plans:
            sizes = {"query": call.query[:samples, : len(found.kept)], "key": call.key[:samples, :1]}
            plan = kernels.sifted(call._replace(**sizes, terms=tuple(cutoffs), plans=choice.plans))  # type: ignore[arg-type]
            choice = _Choice(choice.plans | {"queries": plan}, float(plan.pairs()))
        return choice.or_else(dense)

    kinds = tuple((term.kind, *term.numbers.values()) for term in cutoffs)
    question: Any = (search.shape, kinds, kernels)
    others = [x for per, x in operands if x.numel() and not search.is_in_trees(per, x)]
    return cache.recall(question, others, call.query.device, compute, (search.rows, search.keys))


def _by_decay(
    kernels: Kernels, call: Call, terms: list[Term], cutoffs: list[Term], so_far: _Choice, by_head: bool
) -> _Choice:
    sample, margin = Sample.of(call), decay.usual_margin(call)
    leads = [term for term in terms if term.kind._decays]
    bounds = [sample.bound(term) for term in leads]
    visible = _total([sample.bound(term) for term in cutoffs]) != -torch.inf if cutoffs else None
    savings = sample.saving(_total(bounds), margin, visible)
    if savings.mean() < limits.LEAST_SAVING:
        return so_far
    search = Search(kernels, call, terms, _best(sample, leads, bounds, margin), len(call.query))
    found = search.walk(decay.keeps(kernels, search, savings >= limits.LEAST_SAVING))
    if not by_head:
        found = found._replace(kept=found.kept.any(0, keepdim=True))
    return _choice(kernels, search, found).or_else(so_far)


def _total(bounds: Sequence[Tensor]) -> Tensor:
    return sum(bounds[1:], bounds[0])


def _best(sample: Sample, terms: list[Term], bounds: list[Tensor], margin: float) -> Term:
    """The one that would save most by itself."""
    if len(terms) == 1:
        return terms[0]
    return terms[int(torch.stack([sample.saving(bound, margin).mean() for bound in bounds]).argmax())]


def _choice(kernels: Kernels, search: Search, found: Found) -> _Choice:
    plans = {side: search.plan(found, side) for side in kernels.SIDES}
    return _Choice(plans, float(plans["queries"].pairs()))
