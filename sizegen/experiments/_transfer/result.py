"""What the records of `transfer` say: mean scores, and whether each model trained and then transferred."""

import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from sizegen.experiments._model.rpe_choices import CHOICES
from sizegen.experiments._results import figures
from sizegen.experiments._results.folders import Record
from sizegen.experiments._results.result import Report, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCORES = {"accuracy": "balanced accuracy", "loss": "balanced cross-entropy", "auc": "AUC"}
_STANDARD_ERRORS = 2.33  # one-sided, at 1%
_NEGLIGIBLE_DROP = 0.05
_FEW_RUNS, _FEW_SAMPLES = 3, 20
_COLORS = {"none": "C2", "distance": "C4", "walk": "C0", "shortest-path": "C1"}
_NEVER_TRAINED = "never trained"


def verdict(small: Record, large: Record, classes: int) -> str:
    """One model's fate, from its held-out scores at the training size and at a larger one."""
    if not _beats_chance(small, classes):
        return _NEVER_TRAINED
    noise = math.hypot(*(_standard_error(r["class_recalls"], r["class_counts"]) for r in (small, large)))
    if small["accuracy"] - large["accuracy"] > max(_NEGLIGIBLE_DROP, _STANDARD_ERRORS * noise):
        return "did not transfer"
    return "transferred" if _beats_chance(large, classes) else "unclear"


def _beats_chance(record: Record, classes: int) -> bool:
    counts = record["class_counts"]
    return record["accuracy"] > 1 / classes + _STANDARD_ERRORS * _standard_error([1 / classes], counts)


def _standard_error(recalls: list[float], counts: list[int]) -> float:
    """Of a mean of binomial proportions."""
    rates = np.array(recalls)
    return math.sqrt((rates * (1 - rates) / counts).sum()) / len(counts)


class TransferResult(Result, name="transfer"):
    """What `transfer` returns. Scores are `{rpe: {n: mean over runs}}`, and weigh classes equally."""

    @property
    def accuracy(self) -> dict[str, dict[int, float]]:
        """The share of unseen samples that get the right class."""
        return self._means("accuracy")

    @property
    def loss(self) -> dict[str, dict[int, float]]:
        """Their cross-entropy."""
        return self._means("loss")

    @property
    def auc(self) -> dict[str, dict[int, float]]:
        """The area under the ROC curve. It leaves out a size whose test samples are all of one class."""
        return self._means("auc")

    @property
    def verdicts(self) -> dict[str, dict[int, str]]:
        """By encoding and run: "never trained", "did not transfer", "transferred" or "unclear".

        They compare the training size with the largest, and leave out a run that lacks either.
        """
        ends = self.settings["training_size"], max(record["n"] for record in self.records)
        found: dict[str, dict[int, str]] = {name: {} for name in self._encodings}
        for (name, run), by_size in self._models().items():
            if ends[0] < ends[1] and all(n in by_size for n in ends):
                found[name][run] = verdict(by_size[ends[0]], by_size[ends[1]], self.settings["classes"])
        return found

    @property
    def _encodings(self) -> list[str]:
        return [name for name in CHOICES if any(record["rpe"] == name for record in self.records)]

    def _models(self) -> dict[tuple[str, int], dict[int, Record]]:
        models: dict[tuple[str, int], dict[int, Record]] = {}
        for record in self.records:
            models.setdefault((record["rpe"], record["run"]), {})[record["n"]] = record
        return models

    def _trained(self) -> set[tuple[str, int]]:
        size, classes = self.settings["training_size"], self.settings["classes"]
        return {(r["rpe"], r["run"]) for r in self.records if r["n"] == size and _beats_chance(r, classes)}

    def _means(self, score: str, trained_only: bool = False) -> dict[str, dict[int, float]]:
        values: dict[str, dict[int, list[float]]] = {name: {} for name in self._encodings}
        trained = self._trained()
        for record in self.records:
            if record[score] is not None and (not trained_only or (record["rpe"], record["run"]) in trained):
                values[record["rpe"]].setdefault(record["n"], []).append(record[score])
        return {name: {n: float(np.mean(v)) for n, v in by_size.items()} for name, by_size in values.items()}

    def _summarise(self) -> dict[str, Any]:
        means = {score: self._means(score) for score in _SCORES}
        means["accuracy_when_trained"] = self._means("accuracy", trained_only=True)
        return {
            "backend": self._backends,
            "sizes": list(self._by("n", "run")),
            **{
                score: {
                    name: {str(n): mean for n, mean in by_size.items()} for name, by_size in table.items()
                }
                for score, table in means.items()
            },
            "verdicts": {name: dict(Counter(runs.values())) for name, runs in self.verdicts.items()},
            "notes": self.records[0].get("notes", []),
            "warnings": self._warnings(),
        }

    def _warnings(self) -> list[str]:
        warnings = []
        if len(self._by("n", "run")) < 2:
            warnings.append("transfer needs at least two sizes")
        if min(Counter((r["rpe"], r["n"]) for r in self.records).values()) < _FEW_RUNS:
            warnings.append(f"with fewer than {_FEW_RUNS} runs, the initial weights may decide the outcome")
        rarest = min(self.records, key=lambda record: min(record["class_counts"]))
        if (count := min(rarest["class_counts"])) < _FEW_SAMPLES:
            warnings.append(f"scores at n = {rarest['n']:,} are noisy: a class has only {count} test samples")
        if any(len(record["class_counts"]) < self.settings["classes"] for record in self.records):
            warnings.append("some test samples lack a class, so their scores cover only the other classes")
        return warnings

    def _report(self) -> Report:
        loss, auc, rows = self.loss, self.auc, []
        for name, by_size in self.accuracy.items():
            for n, values in self._by("n", "accuracy", rpe=name).items():
                spread = f"{min(values):.2f} to {max(values):.2f}"
                area = f"{auc[name][n]:.2f}" if n in auc[name] else "-"
                scores = [f"{by_size[n]:.2f}", spread, f"{loss[name][n]:.3f}", area]
                rows.append([name, f"{n:,}", str(len(values)), *scores])
        findings = [
            f"{name}: "
            + ", ".join(f"{text} in {count} of {sum(counts.values())}" for text, count in counts.items())
            + " runs."
            for name, counts in self.summary["verdicts"].items()
            if counts
        ]
        findings += self.summary["notes"]
        for name, part in self.settings.get("split", {}).items():
            low, high = part["nodes"]
            findings.append(
                f"The {name.replace('_', ' ')}: {part['graphs']:,} graphs of {low:,} to {high:,} nodes."
            )
        findings.append(
            f"Scores are on unseen samples, and weigh classes equally; chance is {self._chance:.2f}."
        )
        return Report(
            self._title(), ["encoding", "n", "runs", "accuracy", "range", "loss", "AUC"], rows, findings
        )

    @property
    def _chance(self) -> float:
        return 1 / self.settings["classes"]

    def _title(self) -> str:
        size = "median n" if "split" in self.settings else "n"
        return f"{self.settings['domain']['name']}, trained at {size} = {self.settings['training_size']:,}"

    def _draw(self, figure: "Figure") -> None:
        figure.set_size_inches(9.6, 3.6)
        panels, trained, models = figure.subplots(1, len(_SCORES)), self._trained(), self._models()
        chance = {"accuracy": self._chance, "loss": -math.log(self._chance), "auc": 0.5}
        for axes, (score, label) in zip(panels, _SCORES.items(), strict=True):
            axes.axhline(chance[score], color="0.35", linewidth=0.8, linestyle="--", label="chance")
            for model, by_size in models.items():
                values = [math.nan if r[score] is None else r[score] for r in by_size.values()]
                style = "-" if model in trained else ":"
                axes.plot(list(by_size), values, style, color=_COLORS[model[0]], linewidth=0.8, alpha=0.45)
            for name, means in self._means(score).items():
                axes.plot(
                    list(means), list(means.values()), "o-", color=_COLORS[name], markersize=4, label=name
                )
            axes.set(xscale="log", xlabel="tokens $n$", ylabel=label)
            figures.mark_sizes(axes, self.summary["sizes"])
        panels[0].plot([], [], "-", color="0.5", linewidth=0.8, label="one run")
        panels[0].plot([], [], ":", color="0.5", linewidth=0.8, label=f"one that {_NEVER_TRAINED}")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
        figure.suptitle(figures.plain(self._title()), fontsize="medium")
