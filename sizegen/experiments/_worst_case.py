"""`worst-case`: the error of the worst norm-capped model for each sample, as in the paper's Figure 3."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import torch

from sizegen import domains
from sizegen._checks import require_count
from sizegen.experiments._model import rpe_choices
from sizegen.experiments._model.ascent import Ascent
from sizegen.experiments._model.comparison import Comparison
from sizegen.experiments._model.reference import Reference, distance
from sizegen.experiments._model.transformer import WIDTH, CappedTransformer, require_visible_output
from sizegen.experiments._results.convergence import ConvergenceResult, CurveResult
from sizegen.experiments._results.folders import Record
from sizegen.experiments._runner import Cause, Cell, Context, RunOptions, run, size_cells
from sizegen.experiments._runner.execute import repeatable_gradients

RESTARTS, ASCENT_STEPS = 3, 30
RULE_SIZE = 4096
_DEFAULT_SIZES = (16, 32, 64, 128, 256, 512, 1024)
_SMALLEST_RULE = 256  # to climb against
_DEEPEST = 32
_AGREEMENT = 0.9  # between the best two restarts, below which the ascent is in doubt
_TOKEN_BYTES = 16 * 4 * WIDTH  # for one layer of one model: the forward pass's arrays and their gradients
_PASS_WORK = 3.5  # a forward and a backward pass, in forward passes
_STEP_WORK = 1e6  # the fixed cost of one layer's step, in pairs


class WorstCaseResult(ConvergenceResult, name="worst-case"):
    _quantity = "worst error"

    def _title(self) -> str:
        depth = self.settings["depth"]
        layers = f", {depth} layers" if depth > 1 else ""
        return f"{super()._title()}{layers}: worst case at cap {self.settings['cap']:g}"

    def _warnings(self, summary: dict[str, Any]) -> list[str]:
        return super()._warnings(summary) + ascent_warnings(self.records)


def ascent_warnings(records: Sequence[Record]) -> list[str]:
    shares = [record["runner_up"] for record in records if record["runner_up"] is not None]
    if shares and np.median(shares) < _AGREEMENT:
        return [
            "restarts disagree, so the true worst case may be well above this; raise --restarts or --ascent-steps"
        ]
    return []


def worst_case(
    source: domains.Domain | str | os.PathLike[str] = "torus",
    *,
    sizes: Iterable[int] | None = None,
    runs: int = 16,
    rpe: str | None = None,
    steps: int | None = None,
    cap: float = 1.0,
    depth: int = 1,
    restarts: int = RESTARTS,
    ascent_steps: int = ASCENT_STEPS,
    reference_size: int | None = None,
    backend: str = "auto",
    **options: Unpack[RunOptions],
) -> CurveResult:
    """For each sample, finds by gradient ascent the weights under which it is farthest from the reference.

    Each error is that of a model within the cap, so it is a lower bound on the true worst case.

    Args:
        source: A domain, a built-in domain's name, or a file. `sizegen.domains.load` has more options.
        sizes: Numbers of tokens. By default they double from 16 to 1,024.
        runs: Independent samples of each size, each with an ascent of its own. The paper has 100.
        rpe: "distance" (the default for points), "walk" (the default for graphs), "shortest-path" or "none".
        steps: The length of the walk, 3 by default.
        cap: The largest spectral norm of a matrix, and the largest size of an encoding's parameter.
        depth: Attention layers.
        restarts: Random models that each ascent starts from.
        ascent_steps: Gradient steps at each cap; a cap above 1 is reached through 1, 4, 16 and so on.
        reference_size: Compares with a sample of this many tokens, as the paper does with 10,000, instead of
            the continuous model.
        backend: As in `sizegen.attention`.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    domain = domains.load(source)
    encoding = rpe_choices.choose(domain, rpe, steps)
    reference = Reference.choose(domain, encoding, reference_size, RULE_SIZE)
    if sizes is None:
        sizes = [n for n in _DEFAULT_SIZES if reference.kind != "sample" or 4 * n <= max(reference.size, 128)]
    experiment = WorstCase(reference, encoding, backend, Ascent(cap, restarts, ascent_steps), depth)
    return run(experiment, size_cells(sizes, runs), **options)


@dataclass
class WorstCase(Comparison[WorstCaseResult]):
    result = WorstCaseResult

    ascent: Ascent
    depth: int
    residual: bool = False

    def __post_init__(self) -> None:
        self.depth, self.reference = (
            require_count("depth", self.depth, maximum=_DEEPEST),
            self.reference.kept(),
        )
        require_visible_output(self.ascent.cap, self.depth)

    def settings(self) -> dict[str, Any]:
        residual = {"residual": True} if self.residual else {}
        return super().settings() | self.ascent.settings() | {"depth": self.depth} | residual

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        sample = self.sample(cell, context)
        model, runner_up = self.worst_model(sample, cell, context)
        with torch.no_grad():
            limit, reference_error = self.reference.evaluate(model, context)
            error = distance(model(sample), limit)
            spread = float(model.last_input(sample)[0].double().var(0, correction=0).sum().sqrt())
        return self.record(error, reference_error, context) | {"runner_up": runner_up, "token_spread": spread}

    def sample(self, cell: Cell, context: Context) -> domains.Tokens:
        return self.domain.sample(cell["n"], context.generator("tokens", cell["n"], cell["run"]))

    def worst_model(
        self, sample: domains.Tokens, cell: Cell, context: Context
    ) -> tuple[CappedTransformer, float | None]:
        """It climbs against a rule about as large as the sample, and is then judged on the full one."""
        generator = context.generator("models", cell["n"], cell["run"], device="cpu")

        def draw(cap: float, copies: int) -> CappedTransformer:
            shape = {"depth": self.depth, "residual": self.residual, "copies": copies}
            return self.draw_model(generator, context, cap=cap, **shape)

        rule = self.reference.coarse_tokens(context, _rule_size(cell))
        with repeatable_gradients(context.device):
            return self.ascent.maximise(draw, sample, rule)

    def rehearse(self, cell: Cell, context: Context) -> float:
        short = replace(self, ascent=Ascent(1.0, self.ascent.restarts, min(self.ascent.steps, 4)))
        short.measure(cell, context)
        return short.work(cell)

    def memory(self, cell: Cell) -> float:
        encodings = self.encoding.memory(self.domain, cell["n"]) + self.reference.memory(self.encoding)
        layers = self.depth * (self.ascent.restarts + 2)
        return encodings + _TOKEN_BYTES * layers * (cell["n"] + self.reference.size)

    def memory_cause(self, cell: Cell) -> Cause:
        if self.ascent.restarts / RESTARTS > max(cell["n"], self.reference.size, RULE_SIZE) / RULE_SIZE:
            return Cause(f"restarts = {self.ascent.restarts}", "use fewer restarts")
        return super().memory_cause(cell)

    def work(self, cell: Cell) -> float:
        reference = self.reference
        rule = min(_rule_size(cell), reference.size) if reference.kind == "quadrature" else reference.size
        step = _PASS_WORK * (cell["n"] ** 2 + rule**2) + _STEP_WORK
        once = self.encoding.work(self.domain, cell["n"]) + self.depth * reference.size**2
        return once + self.depth * self.ascent.passes * step


def _rule_size(cell: Cell) -> int:
    return max(_SMALLEST_RULE, cell["n"])
