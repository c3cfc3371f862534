"""The worst error of one attention row whose logits are L-Lipschitz in a token's position y.

The logit is log(exp(-L |y - a|) + exp(-L |y - b|)), and the value is y. Anchors a and b that are far apart,
one short of neighbours and one with too many, err by about min(1, sqrt(L^D / n)). Every pair is tried.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sizegen.domains import Domain, Tokens
from sizegen.experiments._model.reference import Reference
from sizegen.experiments._model.rpe_choices import Distance
from sizegen.experiments._runner import Cell, Context, Experiment

ANCHORS = 512
_ANCHORS_AT_ONCE = 32
_PAIR_WORK = 20.0  # a distance and an exponential, in float64


class Neighbourhoods(NamedTuple):
    """For each anchor alone: the log of its sum of weights, and its weighted mean of the points."""

    log_mass: Tensor
    mean: Tensor

    @classmethod
    def around(cls, anchors: Tensor, tokens: Tokens, sharpness: float) -> "Neighbourhoods":
        assert tokens.points is not None
        points, parts = tokens.points.double(), []
        for some in anchors.double().split(_ANCHORS_AT_ONCE):
            logits = -sharpness * torch.cdist(some, points)
            if tokens.weights is not None:
                logits += tokens.weights.double().log()
            parts.append((logits.logsumexp(1), logits.softmax(1) @ points))
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def outputs(self, first: int | slice, second: int | slice) -> Tensor:
        """Of attention to both anchors of a pair."""
        share = torch.sigmoid(self.log_mass[first] - self.log_mass[second])
        return self.mean[second].lerp(self.mean[first], share[..., None])


def worst_pair(sample: Neighbourhoods, limit: Neighbourhoods) -> tuple[int, int, float]:
    """The two anchors at which the outputs are farthest apart, and that distance."""
    every = slice(None)
    gaps = torch.stack(
        [(sample.outputs(a, every) - limit.outputs(a, every)).norm(dim=-1) for a in range(len(limit.mean))]
    )
    return *divmod(int(gaps.argmax()), len(gaps)), float(gaps.max())


@dataclass
class Sharpness(Experiment[Any]):
    """One row of `vary sharpness`, in which L = `factor` * n^`growth`."""

    reference: Reference
    factor: float
    growth: float
    _limits: dict[float, Neighbourhoods] = field(default_factory=dict)

    @property
    def domain(self) -> Domain:
        return self.reference.domain

    def settings(self) -> dict[str, Any]:
        own = {"anchors": ANCHORS, "growth": self.growth, "dimension": self.domain.dimension}
        return {"domain": self.domain.settings(), **self.reference.settings(), **own}

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        sharpness = self.factor * cell["n"] ** self.growth
        anchors = self.domain.sample(ANCHORS, context.generator("anchors")).points
        assert anchors is not None
        if sharpness not in self._limits:
            self._limits[sharpness] = Neighbourhoods.around(
                anchors, self.reference.tokens(context), sharpness
            )
        tokens = self.domain.sample(cell["n"], context.generator("tokens", cell["n"], cell["run"]))
        *pair, error = worst_pair(Neighbourhoods.around(anchors, tokens, sharpness), self._limits[sharpness])
        _, reference_error = self.reference.evaluate(
            lambda rule: Neighbourhoods.around(anchors[pair], rule, sharpness).outputs(0, 1), context
        )
        return {
            "error": error,
            "sharpness": sharpness,
            "reference_error": reference_error,
            # The bound's constant depends on L, so it gives no rate to a model that sharpens with n.
            "bound_exponent": None if self.growth else Distance().bound_exponent(self.domain),
        }

    def memory(self, cell: Cell) -> float:
        return 8 * (4 * _ANCHORS_AT_ONCE + 4 * self.domain.num_features) * max(cell["n"], self.reference.size)

    def work(self, cell: Cell) -> float:
        return _PAIR_WORK * ANCHORS * (cell["n"] + 4 * ANCHORS)
