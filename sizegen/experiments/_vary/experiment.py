"""The function `vary`: one experiment for each of a factor's values, in one folder."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from sizegen import domains
from sizegen._checks import require_count
from sizegen.domains import Cube, Domain
from sizegen.experiments._model import rpe_choices
from sizegen.experiments._model.ascent import Ascent
from sizegen.experiments._model.reference import Reference
from sizegen.experiments._runner import Cause, Cell, Context, Experiment, RunOptions, run, size_cells
from sizegen.experiments._vary.result import VaryResult
from sizegen.experiments._vary.sharpness import Sharpness
from sizegen.experiments._worst_case import ASCENT_STEPS, RESTARTS, RULE_SIZE, WorstCase

_LARGEST_MATCHING = 4096  # it needs all n^2 distances
_SHARPEST = 1e6  # about one over the rounding of a float32 point


def _whole(name: str, value: Any) -> int:
    return require_count(name, value, minimum=0)


def _sharpness(name: str, value: float) -> float:
    if not 0 < value <= _SHARPEST:
        raise ValueError(f"{name} must be positive and at most {_SHARPEST:,.0f}, not {value}")
    return float(value)


class _Factor(NamedTuple):
    values: tuple[float, ...]
    checked: Callable[[str, Any], float]
    cube: Callable[[Any], Cube] | None  # None where the model changes, and the domain does not
    sizes: tuple[int, ...] = (32, 128, 512)


_FACTORS = {
    "depth": _Factor((1, 2, 3, 4), _whole, None),
    "dimension": _Factor((1, 2, 4, 8), _whole, Cube),
    "measure": _Factor((0, 2, 8), _whole, lambda value: Cube(thinning=value)),
    "sampler": _Factor((0.0, 0.5, 0.9), lambda _, value: float(value), lambda value: Cube(correlation=value)),
    "sharpness": _Factor((1, 4, 16, 64), _sharpness, None, (32, 128, 512, 2048, 8192)),
}


def vary(
    factor: str,
    source: domains.Domain | str | os.PathLike[str] | None = None,
    *,
    values: Iterable[float] | None = None,
    sizes: Iterable[int] | None = None,
    runs: int = 12,
    rpe: str | None = None,
    steps: int | None = None,
    cap: float = 1.0,
    restarts: int = RESTARTS,
    ascent_steps: int = ASCENT_STEPS,
    residual: bool = False,
    growth: float = 0.0,
    **options: Unpack[RunOptions],
) -> VaryResult:
    """Finds the worst-case error at each of a factor's values, on samples that share their random numbers.

    Args:
        factor: "depth" is the number of layers of `worst_case`. Three run it on a `domains.Cube`: "dimension"
            is its dimension, "measure" its thinning, and "sampler" the correlation of its Markov chain.
            "sharpness" is the Lipschitz constant L of the logits of one row of attention to two anchors.
        source: For depth, a torus by default; for sharpness, any points, a square by default.
        values: By default 1, 2, 3, 4 for depth; 1, 2, 4, 8 for dimension; 0, 2, 8 for measure; 0, 0.5, 0.9
            for sampler; and 1, 4, 16, 64 for sharpness.
        sizes: Numbers of tokens, by default 32, 128 and 512; for sharpness also 2,048 and 8,192.
        residual: For depth: each layer adds to its input, so that tokens stay apart.
        growth: For sharpness: L is the value times n^growth, for a growth from 0 to 1.

    The other arguments are those of `worst_case`. The result's `summary["rows"]` has a curve for each value.
    """
    if factor not in _FACTORS:
        raise ValueError(f"factor must be one of {', '.join(_FACTORS)}, got {factor!r}")
    defaults, checked, cube, default_sizes = _FACTORS[factor]
    if cube and source is not None:
        raise ValueError(f"only depth takes a source, and sharpness; {factor} is varied on a cube")
    if residual and factor != "depth":
        raise ValueError(f"residual applies only to depth, not to {factor}")
    if growth and factor != "sharpness":
        raise ValueError(f"growth applies only to sharpness, not to {factor}")
    distinct = sorted({checked(factor, value) for value in (defaults if values is None else values)})
    if not distinct:
        raise ValueError("values is empty")
    ascent = Ascent(cap, restarts, ascent_steps)
    domain = domains.load(source if source is not None else "torus" if factor == "depth" else Cube())
    cases: dict[float, WorstCase | Sharpness] = {}
    if factor == "sharpness":
        if (rpe, steps, ascent) != (None, None, Ascent(1.0, RESTARTS, ASCENT_STEPS)):
            raise ValueError(
                "sharpness has its own model: rpe, steps, cap, restarts and ascent_steps do not apply"
            )
        cases |= _sharpness_cases(domain, distinct, growth)
    else:
        encoding = rpe_choices.choose(domain, rpe, steps)
        for value in distinct:
            reference = Reference.choose(cube(value) if cube else domain, encoding, rule_size=RULE_SIZE)
            cases[value] = WorstCase(
                reference, encoding, "auto", ascent, 1 if cube else int(value), bool(residual)
            )
    cells = size_cells(default_sizes if sizes is None else sizes, runs)
    return run(
        Vary(factor, cases), [{"value": value, **cell} for cell in cells for value in distinct], **options
    )


def _sharpness_cases(domain: Domain, values: list[float], growth: float) -> dict[float, Sharpness]:
    if "distance" not in domain.encodings:
        raise ValueError(f"sharpness needs a domain of points, and {domain.name} is not one")
    if not 0 <= growth <= 1:
        raise ValueError(f"growth must lie in [0, 1], got {growth}")
    reference = Reference.choose(domain, rpe_choices.Distance()).kept()
    return {value: Sharpness(reference, value, float(growth)) for value in values}


def wasserstein(points: np.ndarray, others: np.ndarray) -> float:
    """The Wasserstein-1 distance between two equally large sets: the mean length of their best matching."""
    lengths = cdist(points, others)
    return float(lengths[linear_sum_assignment(lengths)].mean())


@dataclass
class Vary(Experiment[VaryResult]):
    result = VaryResult

    factor: str
    cases: Mapping[float, WorstCase | Sharpness]

    def settings(self) -> dict[str, Any]:
        shared = next(iter(self.cases.values())).settings()
        shared.pop("depth", None)
        cube = {"domain": {"name": "cube"}} if _FACTORS[self.factor].cube else {}
        return shared | {"factor": self.factor} | cube

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        case = self.cases[cell["value"]]
        measured = case.measure(cell, context)
        if isinstance(case, Sharpness):
            return measured
        matched = self.factor != "depth" and cell["n"] <= _LARGEST_MATCHING
        return measured | {"wasserstein": self._wasserstein(case, cell, context) if matched else None}

    def _wasserstein(self, case: WorstCase, cell: Cell, context: Context) -> float:
        """From the cell's sample to an independent one of the same measure."""
        measure = Cube() if self.factor == "sampler" else case.domain
        generator = context.generator("second sample", cell["n"], cell["run"])
        first, second = case.sample(cell, context).points, measure.sample(cell["n"], generator).points
        assert first is not None and second is not None
        return wasserstein(first.cpu().numpy(), second.cpu().numpy())

    def check(self, device: torch.device) -> None:
        next(iter(self.cases.values())).check(device)

    def rehearse(self, cell: Cell, context: Context) -> float:
        return self.cases[cell["value"]].rehearse(cell, context)

    def memory(self, cell: Cell) -> float:
        return self.cases[cell["value"]].memory(cell)

    def memory_cause(self, cell: Cell) -> Cause:
        return self.cases[cell["value"]].memory_cause(cell)

    def work(self, cell: Cell) -> float:
        return self.cases[cell["value"]].work(cell)
