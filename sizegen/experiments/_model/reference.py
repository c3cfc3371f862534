"""What stands for the continuous model, and how far that stand-in is itself from the truth."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from sizegen._checks import require_count
from sizegen.domains import Domain, LargeGraph, PointSet, Tokens
from sizegen.experiments._model.rpe_choices import Encoding
from sizegen.experiments._runner.experiment import Context

RULE_SIZE = 16_384
_SAMPLE_SIZES = [2**power for power in range(10, 16)]
_SAMPLE_WORK = 2**31  # a second or two


@dataclass(frozen=True)
class Reference:
    """One of three kinds: a "quadrature" rule, the "whole" of a finite domain, or an independent "sample"."""

    domain: Domain
    kind: str
    size: int
    _kept: dict[Any, Tokens] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def choose(
        cls, domain: Domain, encoding: Encoding, sample_size: int | None = None, rule_size: int = RULE_SIZE
    ) -> "Reference":
        """The most accurate kind that the domain and encoding allow, or a sample of `sample_size`."""
        if sample_size is not None:
            return cls(domain, "sample", require_count("reference_size", sample_size))
        if isinstance(domain, LargeGraph) or (isinstance(domain, PointSet) and len(domain) <= rule_size):
            return cls(domain, "whole", len(domain))
        if encoding.has_limit and type(domain).quadrature is not Domain.quadrature:
            return cls(domain, "quadrature", rule_size)
        affordable = [n for n in _SAMPLE_SIZES if encoding.work(domain, n) <= _SAMPLE_WORK]
        return cls(domain, "sample", max(affordable, default=_SAMPLE_SIZES[0]))

    def kept(self) -> "Reference":
        """A copy that makes its tokens once, for an experiment with many models."""
        return self if self._kept is not None else replace(self, _kept={})

    def settings(self) -> dict[str, Any]:
        return {"reference": self.kind, "reference_size": self.size}

    def tokens(self, context: Context) -> Tokens:
        return self._tokens(context, self.size, "reference")

    def coarse_tokens(self, context: Context, size: int) -> Tokens:
        """A cheaper rule of about `size` tokens, where the reference is a rule; otherwise the reference."""
        coarse = min(size, self.size) if self.kind == "quadrature" else self.size
        return self._tokens(context, coarse, "reference")

    def evaluate(self, model: Callable[[Tokens], Tensor], context: Context) -> tuple[Tensor, float]:
        """The model's output on the reference, and an estimate of that output's own Euclidean error.

        A rule is compared with one a quarter its size, which overstates its error. A sample is compared
        with a second one, which shows their noise but not a bias that they share.
        """
        output = model(self.tokens(context))
        if self.kind == "whole":
            return output, 0.0
        sampled = self.kind == "sample"
        other = model(self._tokens(context, self.size if sampled else self.size // 4, "second reference"))
        return output, distance(output, other) / (math.sqrt(2) if sampled else 1)

    def work(self, encoding: Encoding) -> float:
        """The cost of `evaluate` for one layer."""
        if self.kind == "quadrature":
            return float(self.size**2)
        return encoding.work(self.domain, self.size) * (2 if self.kind == "sample" else 1)

    def memory(self, encoding: Encoding) -> float:
        return 0.0 if self.kind == "quadrature" else encoding.memory(self.domain, self.size)

    def _tokens(self, context: Context, size: int, label: str) -> Tokens:
        sampled, made = self.kind == "sample", {} if self._kept is None else self._kept
        key = context, size, label if sampled else None
        if key not in made:
            tokens = (
                self.domain.sample(size, context.generator(label))
                if sampled
                else self.domain.quadrature(size)
            )
            assert tokens is not None
            made[key] = tokens.to(context.device)
        return made[key]


def distance(output: Tensor, other: Tensor) -> float:
    return float((output.detach().double() - other.detach().double()).norm())
