"""`sweep`: how far a fixed model's output on n sampled tokens is from its output on the whole domain."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor

from sizegen import domains
from sizegen._checks import require_positive
from sizegen.experiments._model import rpe_choices
from sizegen.experiments._model.comparison import Comparison
from sizegen.experiments._model.reference import Reference, distance
from sizegen.experiments._model.rpe_choices import Encoding
from sizegen.experiments._model.transformer import WIDTH, CappedTransformer, require_visible_output
from sizegen.experiments._results.convergence import ConvergenceResult, CurveResult
from sizegen.experiments._runner import Cell, Context, RunOptions, machine, run, size_cells

_LARGEST_DEFAULT = {"cpu": 2**17, "cuda": 2**20}
_DEFAULT_MEMORY = 4e9
_TOKEN_BYTES = 8 * 4 * WIDTH  # query, key, value, output and the kernels' copies, in float32


class SweepResult(ConvergenceResult, name="sweep"):
    pass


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
    **options: Unpack[RunOptions],
) -> CurveResult:
    """Measures the error of one random, norm-capped model at each size, and fits a power law to it.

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
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    domain = domains.load(source)
    encoding = rpe_choices.choose(domain, rpe, steps)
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


@dataclass
class Sweep(Comparison):
    result = SweepResult

    cap: float
    _limit: tuple[Tensor, float] | None = None  # the reference's output and error, once computed

    def __post_init__(self) -> None:
        require_visible_output(self.cap)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"cap": self.cap}

    @torch.no_grad()
    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        if self._limit is None:
            self._limit = self.reference.evaluate(self._model(context), context)
        limit, reference_error = self._limit
        return self.record(distance(self._output(cell, context), limit), reference_error, context)

    def _model(self, context: Context) -> CappedTransformer:
        return self.draw_model(context.generator("model", device="cpu"), context, cap=self.cap)

    def _output(self, cell: Cell, context: Context) -> Tensor:
        return self._model(context)(self.domain.sample(cell["n"], context.generator("tokens", cell)))

    def memory(self, cell: Cell) -> float:
        encoding = max(self.encoding.memory(self.domain, cell["n"]), self.reference.memory(self.encoding))
        return encoding + _TOKEN_BYTES * max(cell["n"], self.reference.size)

    def work(self, cell: Cell) -> float:
        return self.encoding.work(self.domain, cell["n"])

    def shared_work(self) -> float:
        return self.reference.work(self.encoding)

    @torch.no_grad()
    def rehearse(self, cell: Cell, context: Context) -> float:
        self._output(cell, context).cpu()
        return self.work(cell)
