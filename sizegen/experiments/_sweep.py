"""`sweep`: how far a fixed model's output on n sampled tokens is from its output on the whole domain."""

import functools
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor

from sizegen import domains
from sizegen._checks import require_positive
from sizegen.experiments._model import influence, rpe_choices
from sizegen.experiments._model.comparison import Comparison
from sizegen.experiments._model.reference import Reference, distance
from sizegen.experiments._model.rpe_choices import Encoding
from sizegen.experiments._model.transformer import WIDTH, CappedTransformer, require_visible_output
from sizegen.experiments._results import figures
from sizegen.experiments._results.convergence import ConvergenceResult
from sizegen.experiments._results.curves import Curve, listed
from sizegen.experiments._results.result import Report
from sizegen.experiments._runner import Cell, Context, RunOptions, machine, run, size_cells

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SIGMA_RULE_SIZE = 4096
_LARGEST_DEFAULT = {"cpu": 2**17, "cuda": 2**20}
_DEFAULT_MEMORY = 4e9
_TOKEN_BYTES = 8 * 4 * WIDTH  # query, key, value, output and the kernels' copies, in float32


class SweepResult(ConvergenceResult, name="sweep"):
    """What `sweep` returns: the curve of the error, beside that of the same model with uniform attention."""

    @property
    def sigma(self) -> float | None:
        """The RMS error tends to sigma / sqrt(n). None unless the tokens are independent points."""
        return self.records[0]["sigma"] if self.records and self._all_have("sigma") else None

    def tokens_for(self, error: float) -> int | None:
        """The n at which the RMS error is `error`, by that law; None without a `sigma`."""
        error = require_positive("error", error)
        return (
            None if self.sigma is None else max(1, math.ceil((Fraction(self.sigma) / Fraction(error)) ** 2))
        )

    @functools.cached_property
    def _control(self) -> Curve | None:
        return Curve(self._by("n", "control_error")) if self._all_have("control_error") else None

    def _summarise(self) -> dict[str, Any]:
        summary = super()._summarise()
        if self._control:
            summary["control_mean_error"] = self._control.means
            summary["control_slope"] = self._control.slope
            summary["control_slope_interval"] = listed(self._control.slope_interval)
        return summary if self.sigma is None else summary | {"sigma": self.sigma}

    def _report(self) -> Report:
        title, columns, rows, (slope, *rest) = super()._report()
        findings = [slope]
        if self._control:
            columns = [*columns, "uniform attention"]
            rows = [[*row, f"{mean:.2e}"] for row, mean in zip(rows, self._control.means, strict=True)]
            findings.append(f"Slope with uniform attention, on the same samples: {self._control}.")
        if self.sigma is not None:
            n = self.sizes[-1]
            measured = math.sqrt(n * np.square(self._curve.samples[n]).mean())
            findings.append(
                f"The RMS error tends to sigma / sqrt(n), with sigma = {self.sigma:.3g} (these runs give "
                f"{measured:.3g} at n = {n:,}). An error of e takes (sigma / e)^2 tokens."
            )
        return Report(title, columns, rows, findings + rest)

    def _draw(self, figure: "Figure") -> None:
        super()._draw(figure)
        if self._control and any(self._control.means):
            [axes] = figure.axes
            figures.draw_curve(axes, self._control.samples, self._control.fit, "uniform attention", "C5")
            axes.legend()


def sweep(
    source: domains.Domain | str | os.PathLike[str] = "torus",
    *,
    sizes: Iterable[int] | None = None,
    runs: int = 12,
    rpe: str | None = None,
    steps: int | None = None,
    cap: float = 1.0,
    reference_size: int | None = None,
    backend: str = "auto",
    radius: float | None = None,
    **options: Unpack[RunOptions],
) -> SweepResult:
    """Measures the error of one random, norm-capped model at each size, and fits a power law to it.

    The same model with uniform attention runs on the same samples, as a control.

    Args:
        source: A domain, a built-in domain's name, or a file. `sizegen.domains.load` has more options.
        sizes: Numbers of tokens. By default they double from 256 to 131,072 (1,048,576 on a GPU),
            stopping sooner on graphs that would cost more than that.
        runs: Independent samples of each size.
        rpe: "distance" (the default for points), "walk" (the default for graphs), "shortest-path" or "none".
        steps: The length of the walk, 3 by default.
        cap: The spectral norm of every matrix, and the size of the encoding's weight.
        reference_size: Compares with a sample of this many tokens, instead of the continuous model.
        backend: As in `sizegen.attention`.
        radius: Measures a local model, in which a point sees only those this near. Shapes lie in the unit ball.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    domain = domains.load(source)
    encoding = rpe_choices.choose(domain, rpe, steps, radius)
    reference = Reference.choose(domain, encoding, reference_size)
    if sizes is None:
        sizes = _default_sizes(encoding, reference, machine.parse_device(options.get("device", "cpu")))
    experiment = Sweep(reference, encoding, backend, require_positive("cap", cap))
    return run(experiment, size_cells(sizes, runs), **options)


def _default_sizes(encoding: Encoding, reference: Reference, device: torch.device) -> list[int]:
    """Doubles while a run costs no more than one of the largest point cloud. Hardware plays no part."""
    largest = _LARGEST_DEFAULT[device.type]
    sizes = [256, 512]
    while (
        encoding.work(reference.domain, n := 2 * sizes[-1]) <= largest**2
        and encoding.memory(reference.domain, n) <= _DEFAULT_MEMORY
        and (reference.kind != "sample" or 4 * n <= reference.size)
    ):
        sizes.append(n)
    return sizes


class _Limit(NamedTuple):
    """What the model makes of the reference."""

    output: Tensor
    error: float
    control: Tensor
    sigma: float | None


@dataclass
class Sweep(Comparison[SweepResult]):
    result = SweepResult

    cap: float
    _limit: _Limit | None = None  # once computed

    def __post_init__(self) -> None:
        require_visible_output(self.cap)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"cap": self.cap}

    @torch.no_grad()
    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        model = self._model(context)
        limit = self._limit = self._limit or self._evaluate_reference(model, context)
        tokens = self._sample(cell, context)
        record = self.record(distance(model(tokens), limit.output), limit.error, context)
        record["control_error"] = distance(model.control(tokens), limit.control)
        return record if limit.sigma is None else record | {"sigma": limit.sigma}

    def _evaluate_reference(self, model: CappedTransformer, context: Context) -> _Limit:
        reference, sigma = self.reference.kept(), None
        correlated = isinstance(self.domain, domains.Cube) and self.domain._correlation
        if "distance" in self.domain.encodings and not self.encoding.is_random and not correlated:
            # A cutoff needs the finest rule, and makes it cheap.
            size = reference.size if isinstance(self.encoding, rpe_choices.Local) else _SIGMA_RULE_SIZE
            sigma = influence.sigma(model, reference.coarse_tokens(context, size))
        return _Limit(*reference.evaluate(model, context), model.control(reference.tokens(context)), sigma)

    def _model(self, context: Context) -> CappedTransformer:
        return self.draw_model(context.generator("model", device="cpu"), context, cap=self.cap)

    def _sample(self, cell: Cell, context: Context) -> domains.Tokens:
        return self.domain.sample(cell["n"], context.generator("tokens", cell))

    def memory(self, cell: Cell) -> float:
        encoding = max(self.encoding.memory(self.domain, cell["n"]), self.reference.memory(self.encoding))
        return encoding + _TOKEN_BYTES * max(cell["n"], self.reference.size)

    def work(self, cell: Cell) -> float:
        return self.encoding.work(self.domain, cell["n"])

    def shared_work(self) -> float:
        return self.reference.work(self.encoding)

    @torch.no_grad()
    def rehearse(self, cell: Cell, context: Context) -> float:
        self._model(context)(self._sample(cell, context)).cpu()
        return self.work(cell)
