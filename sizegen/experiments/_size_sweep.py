"""`sweep`: how far a fixed model's output on n sampled tokens is from its output on the whole domain."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor

from sizegen import domains
from sizegen._ops import backends
from sizegen.experiments import _machine
from sizegen.experiments._convergence import ConvergenceResult
from sizegen.experiments._encodings import Encoding
from sizegen.experiments._experiment import Context, Experiment, size_cells
from sizegen.experiments._model import WIDTH, CappedTransformer, checked_cap
from sizegen.experiments._records import Cell
from sizegen.experiments._reference import Reference, distance
from sizegen.experiments._runner import RunOptions, run

_LARGEST_DEFAULT = {"cpu": 2**17, "cuda": 2**20}
_DEFAULT_MEMORY = 4e9
_TOKEN_BYTES = 8 * 4 * WIDTH  # query, key, value, output and the kernels' copies, in float32


class SweepResult(ConvergenceResult):
    """`sizes`, `mean_error`, `slope` and `slope_interval`, besides what every `Result` has."""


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
) -> SweepResult:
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
    encoding = Encoding.choose(domain, rpe, steps)
    reference = Reference.choose(domain, encoding, reference_size)
    if sizes is None:
        sizes = _default_sizes(encoding, reference, _machine.parse_device(options.get("device", "cpu")))
    return run(
        Sweep(domain, encoding, reference, checked_cap(cap), backend), size_cells(sizes, runs), **options
    )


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
class Sweep(Experiment[SweepResult]):
    name = "sweep"
    result = SweepResult
    to_save_memory = "use smaller sizes, a smaller reference, or sparser graphs"

    domain: domains.Domain
    encoding: Encoding
    reference: Reference
    cap: float
    backend: str
    _limit: tuple[Tensor, float] | None = None  # the reference's output and error, once computed

    def settings(self) -> dict[str, Any]:
        model = {"cap": self.cap, "width": WIDTH, "backend": self.backend}
        return {
            "domain": self.domain.settings(),
            **self.encoding.settings(),
            **self.reference.settings(),
            **model,
        }

    @torch.no_grad()
    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        model = self.model(context)
        if self._limit is None:
            self._limit = self.reference.evaluate(model, context)
        limit, reference_error = self._limit
        output = model(self.domain.sample(cell["n"], context.generator("tokens", cell)))
        return {
            "error": distance(output, limit),
            "reference_error": reference_error,
            "bound_exponent": self.encoding.bound_exponent(self.domain),
            "backend": backends.resolve(self.backend, context.device, torch.float32),
        }

    def model(self, context: Context) -> CappedTransformer:
        generator = context.generator("model", device="cpu")
        model = CappedTransformer(
            self.domain.num_features, self.encoding, generator, cap=self.cap, backend=self.backend
        )
        return model.to(context.device)

    def check(self, device: torch.device) -> None:
        backends.resolve(self.backend, device, torch.float32)

    def memory(self, cell: Cell) -> float:
        encoding = max(self.encoding.memory(self.domain, cell["n"]), self.reference.memory(self.encoding))
        return encoding + _TOKEN_BYTES * max(cell["n"], self.reference.size)

    def work(self, cell: Cell) -> float:
        return self.encoding.work(self.domain, cell["n"])

    def shared_work(self) -> float:
        return self.reference.work(self.encoding)

    @torch.no_grad()
    def rehearse(self, cell: Cell, context: Context) -> None:
        self.model(context)(self.domain.sample(cell["n"], context.generator("tokens", cell))).cpu()
