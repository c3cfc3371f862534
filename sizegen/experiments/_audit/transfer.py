"""Whether the output at the target size is that at the training size, and if not, where it departs."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from sizegen.experiments._audit.vectors import Estimate, Vectors, mean_shift, scatter_grows
from sizegen.experiments._results.folders import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TRANSFERS, FAILS, UNKNOWN = "transfers", "does not transfer", "inconclusive"
_ALLOWED_CHANGE = 0.05  # of the predictions, beyond those that a second sample of the training size changes


class OutputShift:
    """Two sizes' outputs. It holds if the mean moves within the tolerance, and the scatter does not grow."""

    def __init__(self, train: list[Record], target: list[Record], tolerance: float | None) -> None:
        small, large = (Vectors([record["output"] for record in records]) for records in (train, target))
        rounding = float(np.mean([record["rounding"] for record in train]))
        self.shift, self.scatters = mean_shift(small, large), (small.scatter, large.scatter)
        self.grows = scatter_grows(small, large, rounding)
        self.threshold = tolerance or max(small.scatter.value, rounding)
        low, high = (tolerance or max(end, rounding) for end in small.scatter.interval)
        self.moves = (
            True if self.shift.interval[0] > high else False if self.shift.interval[1] <= low else None
        )
        self.verdict = (
            FAILS if self.moves or self.grows else UNKNOWN if None in (self.moves, self.grows) else TRANSFERS
        )
        self._source = "the tolerance" if tolerance else "the scatter at the training size, or rounding"

    def summary(self) -> dict[str, Any]:
        return _keyed(shift=self.shift, train_scatter=self.scatters[0], target_scatter=self.scatters[1])

    def findings(self) -> list[str]:
        grows = {True: "grows", False: "does not grow", None: "may grow"}[self.grows]
        return [
            f"The mean output moves by {self.shift}; the threshold is {self.threshold:.3g} ({self._source}).",
            f"The scatter {grows}: from {self.scatters[0]} to {self.scatters[1]}.",
        ]

    def bars(self) -> dict[str, Estimate]:
        return {
            "move of\nthe mean": self.shift,
            "scatter,\ntraining": self.scatters[0],
            "scatter,\ntarget": self.scatters[1],
        }


class PredictionShift:
    """The share of a classifier's predictions that differ between a sample of one size and one of the other."""

    def __init__(self, train: list[Record], target: list[Record], tolerance: float | None) -> None:
        small, large = (
            np.array([record["predictions"] for record in records]) for records in (train, target)
        )
        # The share is a U-statistic, whose variance is that of each sample's own mean disagreement.
        sides = [_disagreement(small, large), _disagreement(large, small)]
        error = math.sqrt(sum(side.var(ddof=1) / len(side) for side in sides))
        share, reach = float(sides[0].mean()), float(stats.t.ppf(0.975, min(map(len, sides)) - 1)) * error
        self.shift = Estimate(share, (max(0, share - reach), min(1, share + reach)))
        self.baseline = float(_disagreement(small, small).sum()) / (len(small) - 1)
        self.threshold = tolerance or self.baseline + _ALLOWED_CHANGE
        low, high = self.shift.interval
        self.verdict = FAILS if low > self.threshold else TRANSFERS if high <= self.threshold else UNKNOWN
        self._count = large.size

    def summary(self) -> dict[str, Any]:
        return _keyed(shift=self.shift) | {"train_changed": self.baseline}

    def findings(self) -> list[str]:
        return [
            f"A share of {self.shift} of the predictions changes; the threshold is {self.threshold:.3g}.",
            f"Between two samples of the training size, {self.baseline:.3g} changes. "
            f"At the target size {self._count:,} predictions were made, so rarer changes go unseen.",
        ]

    def bars(self) -> dict[str, Estimate]:
        return {
            "training\nto target": self.shift,
            "training\nto training": Estimate(self.baseline, (self.baseline,) * 2),
        }


def _disagreement(these: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.array([np.mean(predictions != others) for predictions in these])


def _may_be_probabilities(record: Record) -> bool:
    """Whether it has one score a row, in [0, 1]. A record's output is divided by the root of its rows."""
    scores = np.array(record["output"])
    return len(scores) == len(record["predictions"]) and all(
        (scores >= 0) & (scores <= 1 / math.sqrt(len(scores)))
    )


def _keyed(**estimates: Estimate) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, (value, interval) in estimates.items():
        keys |= {name: value, f"{name}_interval": list(interval)}
    return keys


class Transfer:
    """Reads the records of the training size and the target size. Any of them may be missing."""

    def __init__(self, records: list[Record], settings: dict[str, Any]) -> None:
        self._settings = settings
        self._train, self._target = ([r for r in records if r["at"] == at] for at in ("train", "target"))
        self._breaks = sum(record["output"] is None for record in self._target)
        self._comparison: OutputShift | PredictionShift | None = None
        if not self._breaks and min(len(self._train), len(self._target)) > 1:
            kind = PredictionShift if settings.get("metric") == "predictions" else OutputShift
            self._comparison = kind(self._train, self._target, settings["tolerance"])
        self.verdict = FAILS if self._breaks else self._comparison.verdict if self._comparison else UNKNOWN

    @functools.cached_property
    def first_shift(self) -> str | None:
        """The first submodule to finish whose own output fails the test, against its own scatter."""
        if self.verdict != FAILS or min(len(self._train), len(self._target)) < 2:
            return None
        for name in self._train[0]["submodules"]:
            if all(r["submodules"].get(name) for r in self._train) and all(
                name in r["submodules"] for r in self._target
            ):
                small, large = (
                    [r["submodules"][name] for r in records] for records in (self._train, self._target)
                )
                if None in large or OutputShift(small, large, None).verdict == FAILS:
                    return name
        return None

    def summary(self) -> dict[str, Any]:
        found = self._comparison
        keys = found.summary() | {"threshold": found.threshold} if found else {}
        return {"transfer": self.verdict, **keys, "first_shift": self.first_shift}

    def findings(self) -> list[str]:
        sizes = "From {train_size:,} to {target_size:,} tokens".format_map(self._settings)
        if self.verdict == UNKNOWN and not (self._train and self._target):
            missing = "target" if self._train else "training"
            findings = [f"{sizes}, nothing is known: no sample of the {missing} size has finished."]
        elif self.verdict == UNKNOWN:
            findings = [f"{sizes}, these runs do not show whether the model transfers; try more runs."]
        else:
            findings = [f"{sizes}, the model {self.verdict}."]
        if self._breaks:
            findings.append(
                f"Its output is not finite on {self._breaks} of {len(self._target)} samples of the target size."
            )
        findings += self._comparison.findings() if self._comparison else []
        if self.first_shift is not None:
            findings.append(
                f"The first submodule whose output shifts with size is {self.first_shift}: look in it, and at the "
                "code that makes its input."
            )
        elif self.verdict == FAILS and self._train and self._train[0]["submodules"]:
            findings.append(
                "No submodule's output clearly shifts by more than its scatter: look at the model's forward."
            )
        return findings

    def warnings(self) -> list[str]:
        records, warnings = self._train + self._target, []
        if repeating := [record for record in records if "domain_size" in record]:
            warnings.append(
                "samples of {n:,} tokens repeat the domain's {domain_size:,}, so they show nothing denser than "
                "that; pass a larger domain, or a mesh".format_map(repeating[-1])
            )
        if isinstance(self._comparison, PredictionShift) and all(map(_may_be_probabilities, records)):
            warnings.append(
                "a single score predicts by its sign, and all of these lie in [0, 1]; if they are probabilities, "
                "no prediction can change, so audit the logit"
            )
        return warnings

    def draw(self, axes: "Axes") -> None:
        axes.set_title("{train_size:,} to {target_size:,} tokens".format_map(self._settings))
        if self._comparison is None:
            axes.set_axis_off()
            return
        bars = self._comparison.bars()
        axes.bar(
            list(bars), [bar.value for bar in bars.values()], color=["C1", "C4", "C4"][: len(bars)], width=0.6
        )
        axes.vlines(list(bars), *zip(*(bar.interval for bar in bars.values()), strict=True), color="0.2")
        axes.axhline(
            self._comparison.threshold, color="0.35", linewidth=0.8, linestyle=":", label="threshold"
        )
        by_share = isinstance(self._comparison, PredictionShift)
        axes.set(
            ylabel="share of predictions that change" if by_share else "distance between outputs",
            ylim=(0, None),
        )
        axes.legend()
