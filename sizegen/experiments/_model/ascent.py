"""Projected gradient ascent on the gap between a model's outputs on a sample and on its reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sizegen._checks import require_count, require_positive
from sizegen.domains import Tokens
from sizegen.experiments._model.transformer import CappedTransformer

_FIRST_STEP = 1.5  # times the cap; later ones shrink linearly
_CAP_RATIO = 4  # from one stage to the next


@dataclass(frozen=True)
class Ascent:
    """`restarts` models climb side by side for `steps` steps.

    Each matrix moves a set length along its own gradient. Adam's entrywise scaling turns the gradient, which
    the projection does not undo, and it stops about a tenth lower.

    A large cap saturates the softmax and traps a cold start. So caps rise from 1 in stages, and at each the
    best model so far, as it is and scaled up to the new cap, climbs on beside fresh restarts.
    """

    cap: float
    restarts: int
    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "cap", require_positive("cap", self.cap))
        object.__setattr__(self, "restarts", require_count("restarts", self.restarts))
        object.__setattr__(self, "steps", require_count("ascent_steps", self.steps))

    def settings(self) -> dict[str, Any]:
        return {"cap": self.cap, "restarts": self.restarts, "ascent_steps": self.steps}

    @property
    def caps(self) -> list[float]:
        stages = max(0, math.ceil(math.log(self.cap, _CAP_RATIO) - 1e-9))
        return [float(_CAP_RATIO**stage) for stage in range(stages)] + [self.cap]

    @property
    def passes(self) -> int:
        """Forward and backward passes of one model, over all stages."""
        return self.steps * (len(self.caps) * (self.restarts + 2) - 2)

    @torch.enable_grad()
    def maximise(
        self, draw: Callable[[float, int], CappedTransformer], sample: Tokens, reference: Tokens
    ) -> tuple[CappedTransformer, float | None]:
        """The best model met, as a single copy, and the share of its gap that a runner-up reached.

        `draw(cap, copies)` makes random models.
        """
        best: list[Tensor] = []
        previous_cap = self.caps[0]
        for cap in self.caps:
            models = draw(cap, self.restarts + (2 if best else 0))
            if best:
                for parameter, warm in zip(models.parameters(), best, strict=True):
                    parameter.data[0], parameter.data[1] = warm, warm * (cap / previous_cap)
            best, gaps = self._climb(models, sample, reference)
            previous_cap = cap
        winner = draw(self.cap, 1)
        for parameter, value in zip(winner.parameters(), best, strict=True):
            parameter.data[0] = value
        first, *others = gaps.sort(descending=True).values.tolist()
        return winner, others[0] / first if others and first else None

    def _climb(
        self, models: CappedTransformer, sample: Tokens, reference: Tokens
    ) -> tuple[list[Tensor], Tensor]:
        """The best parameters met, and each copy's largest gap."""
        parameters = [parameter for parameter in models.parameters() if parameter.numel()]
        best, records = [], torch.full((len(models.output),), -1.0, device=models.output.device)
        for step in range(self.steps + 1):
            gaps = (models(sample) - models(reference)).norm(dim=-1)
            if not gaps.isfinite().all():
                raise FloatingPointError(f"the model's output is not finite at cap {models.cap:g}")
            if gaps.max() > records.max():
                best = [parameter.detach()[gaps.argmax()].clone() for parameter in models.parameters()]
            records = records.maximum(gaps.detach())
            if step < self.steps:
                length = _FIRST_STEP * models.cap * (1 - step / self.steps)
                gradients = torch.autograd.grad(gaps.sum(), parameters)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    # In float64, since the squares of a deep random model's gradients underflow.
                    direction = functional.normalize(gradient.flatten(1).double(), eps=1e-300)
                    parameter.data += length * direction.view_as(parameter)
                models.project()
        return best, records
