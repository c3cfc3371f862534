"""The derivative of the backward pass, on one group of tiles.

With P the attention weights, M the dropout factors, G the outputs' gradient and g that of `lse`, the backward pass
gives the logits S the gradient dS = P (A - sum_j P A + g), where A = M (G . v). Its results now have gradients of
their own. By the symmetry of second derivatives, these are a direction in which to move the inputs. A prime marks
a rate of change along it, and the rates of the backward pass's results are the gradients that we want:

    lse' = sum_j P S'        P' = P (S' - lse')        O' = (P' M) v + (P M) v'
    dS' = dS (S' - lse') + P (M (G . v') - G . O')        dv' = (P' M)^T G

O' and lse' are the gradients of G and g. Autograd takes the terms from S' to dS', and the products are written out.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._attention.call import Address
from sizegen._attention.second.sieve import Sieve

SCORES = "scores"


class Group(NamedTuple):
    """Everything has the axes `(N, H)` first, and is float32."""

    inputs: dict[Address, Tensor]  # the features, and the terms' operands
    directions: dict[Address, Tensor]  # for some of those
    upstream: Tensor  # G
    of_lse: Tensor | None  # g, as a column
    scale: float
    sieve: Sieve  # what follows has only the pairs that this lets through
    kept: Tensor | None  # M
    logits: Callable[[Tensor, Mapping[Address, Tensor]], Tensor]  # from the scores and the operands
    changes_score: bool  # or else the logits are the scores plus something that does not depend on them


class Rates(NamedTuple):
    of_inputs: dict[Address, Tensor]
    gradients: dict[Address, Tensor]  # those of the operands that have a direction, and not their rates
    output: Tensor
    lse: Tensor

    def are_finite(self) -> bool:
        return bool(torch.stack([x.sum() for x in (self.lse, *self.of_inputs.values())]).isfinite().all())


def differentiate(group: Group, wanted: Collection[Address]) -> Rates:
    query, key, value = group.scale * group.inputs["query"], group.inputs["key"], group.inputs["value"]
    along_query, along_key, along_value = map(group.directions.get, ("query", "key", "value"))
    along_query = None if along_query is None else group.scale * along_query
    kept = (lambda x: x) if group.kept is None else group.kept.mul
    packed, spread = group.sieve.packed, group.sieve.spread

    along_scores = _products((along_query, key.mT), (query, None if along_key is None else along_key.mT))
    terms = _Terms(
        group, packed(query @ key.mT), None if along_scores is None else packed(along_scores), wanted
    )
    weights, sees_keys = _softmax(terms.logits.detach())
    upstream = group.upstream.where(sees_keys, 0)  # a row that sees nothing gives no gradient, even from NaN

    of_logits = kept(packed(upstream @ value.mT)).mul_(weights)
    baseline = of_logits.sum(3, keepdim=True)
    baseline = baseline if group.of_lse is None else baseline - group.of_lse.where(sees_keys, 0)
    of_logits.addcmul_(weights, baseline, value=-1)

    of_scores, along_logits = terms.first(of_logits, weights)
    along_weights = weights * along_logits
    along_lse = along_weights.sum(3, keepdim=True)
    along_weights = spread(kept(along_weights.addcmul_(weights, along_lse, value=-1)))
    along_output = along_weights @ value
    if along_value is not None:
        along_output += spread(kept(weights)) @ along_value
    rate = (along_logits - along_lse).mul_(of_logits)
    rate.addcmul_(weights, (upstream * along_output).sum(3, keepdim=True), value=-1)
    if along_value is not None:
        rate.addcmul_(weights, kept(packed(upstream @ along_value.mT)))

    rates = terms.second(rate)
    rate, of_scores = spread(rates.pop(SCORES)), spread(of_scores)
    if "query" in wanted:
        rates["query"] = _products((rate, key), (of_scores, along_key)).mul_(group.scale)
    if "key" in wanted:
        rates["key"] = _products((rate.mT, query), (of_scores.mT, along_query))
    if "value" in wanted:
        rates["value"] = along_weights.mT @ upstream
    return Rates(
        rates, {address: x.detach() for address, x in terms.gradients.items()}, along_output, along_lse
    )


class _Terms:
    """Differentiates the logits twice, with respect to the operands, and to the scores if a term changes those."""

    def __init__(
        self, group: Group, scores: Tensor, along_scores: Tensor | None, wanted: Collection[Address]
    ) -> None:
        self.along_scores = along_scores
        self.wanted: list[Address] = [address for address in wanted if not isinstance(address, str)]
        self.directions: dict[Address, Tensor] = {
            address: x for address, x in group.directions.items() if not isinstance(address, str)
        }
        self.inputs = group.inputs | {SCORES: scores}
        if group.changes_score:
            self.wanted.append(SCORES)
            self.directions[SCORES] = torch.zeros_like(scores) if along_scores is None else along_scores
        for address in {*self.wanted, *self.directions}:
            self.inputs[address] = self.inputs[address].detach().requires_grad_()
        with torch.enable_grad():
            self.logits = group.logits(self.inputs[SCORES], self.inputs)
        self.gradients: dict[Address, Tensor] = {}

    def first(self, of_logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The scores' gradient, and S'. The gradients are linear in dS, so one more backward pass gives the latter."""
        source = of_logits.detach().requires_grad_()
        along = {address: self.inputs[address] for address in self.directions}
        self.gradients = _gradients([(self.logits, source)], along, create_graph=True)
        along_logits = _gradients(self._moved(), {SCORES: source}, retain_graph=True).get(SCORES)
        if along_logits is not None:
            along_logits = along_logits.where(weights != 0, 0)  # a formula may give NaN for a hidden pair
        if SCORES in self.directions:
            of_logits = self.gradients.get(SCORES, torch.zeros_like(of_logits)).detach()
        elif self.along_scores is not None:
            along_logits = self.along_scores if along_logits is None else along_logits.add_(self.along_scores)
        return of_logits, torch.zeros_like(weights) if along_logits is None else along_logits

    def second(self, rate: Tensor) -> dict[Address, Tensor]:
        """The rates of the gradients of the operands and of the scores, from dS'."""
        wanted = {address: self.inputs[address] for address in self.wanted}
        rates = _gradients([(self.logits, rate), *self._moved()], wanted)
        return {SCORES: torch.zeros_like(rate) if SCORES in wanted else rate} | rates

    def _moved(self) -> list[tuple[Tensor, Tensor]]:
        return [(gradient, self.directions[address]) for address, gradient in self.gradients.items()]


def _gradients(
    roots: list[tuple[Tensor, Tensor]], leaves: dict[Address, Tensor], **options: bool
) -> dict[Address, Tensor]:
    """Of those leaves that a root, with its upstream gradient, depends on."""
    roots = [(root, upstream) for root, upstream in roots if root.requires_grad]
    if not roots or not leaves:
        return {}
    outputs, upstreams = zip(*roots, strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), upstreams, allow_unused=True, **options)
    return {address: x for address, x in zip(leaves, found, strict=True) if x is not None}


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and whether each row sees any key."""
    sees_keys = logits.amax(3, keepdim=True) != -torch.inf
    weights = logits.softmax(3)
    return weights if sees_keys.all() else weights.masked_fill_(~sees_keys, 0), sees_keys


def _products(*pairs: tuple[Tensor | None, Tensor | None]) -> Tensor:
    """The sum of those matrix products that have both factors, or None if none has."""
    total = None
    for left, right in pairs:
        if left is not None and right is not None:
            if total is None:
                total = left @ right
            else:
                total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
    return total  # type: ignore[return-value]
