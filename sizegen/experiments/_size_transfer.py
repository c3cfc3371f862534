"""`transfer`: a classifier trained on small inputs and tested on larger ones, as in the paper's Figure 4."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import torch

from sizegen._ops import backends
from sizegen.experiments import _classifier, _tasks
from sizegen.experiments._encodings import EDGE_BYTES, NAMES, Encoding, checked_steps
from sizegen.experiments._execute import repeatable_gradients
from sizegen.experiments._experiment import MOST_RUNS, Context, Experiment, whole_number
from sizegen.experiments._records import Cell
from sizegen.experiments._runner import RunOptions, run
from sizegen.experiments._transfer_result import TransferResult

_TOKEN_BYTES = 1024  # activations and their gradients
_TOKEN_WORK = 400.0  # the layers around attention, in pairs


def transfer(
    source: _tasks.TaskSource = "blocks-0.2",
    *,
    sizes: Iterable[int] | None = None,
    runs: int = 5,
    rpe: str | Iterable[str] | None = None,
    steps: int | None = None,
    training_steps: int = 600,
    test_samples: int | None = None,
    **options: Unpack[RunOptions],
) -> TransferResult:
    """Trains a classifier at the smallest size, once for each encoding and run, and tests it at every size.

    Args:
        source: "blocks-0.2" or "blocks-0.5", which tell two block models of that mean edge probability apart;
            a list of domains, one a class; or a TU data set's folder, split into its smallest half and its
            largest tenth.
        sizes: Numbers of tokens, by default 64, 128, 256 and 512. Not for a data set.
        runs: Independent trainings, each with its own data and initial weights.
        rpe: An encoding's name, or several. By default "none", "walk" and "shortest-path" for graphs.
        steps: The length of the walk, 3 by default.
        training_steps: Adam steps, on batches of 64.
        test_samples: At each size, 100 by default. Not for a data set.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    task = _tasks.load(source, sizes, test_samples)
    offered = [name for name in NAMES if name in task.encodings]
    names = offered if rpe is None else [rpe] if isinstance(rpe, str) else list(rpe)
    if not names or not set(names) <= set(offered):
        raise ValueError(f"rpe must be among {', '.join(offered)} for this task, got {rpe!r}")
    if steps is not None and "walk" not in names:
        raise ValueError("steps applies only to the walk encoding")
    steps = Encoding.steps if steps is None else checked_steps(steps)
    runs = whole_number("runs", runs, most=MOST_RUNS)
    cells = [{"rpe": name, "n": n, "run": i} for i in range(runs) for name in names for n in task.sizes]
    return run(Transfer(task, steps, whole_number("training_steps", training_steps)), cells, **options)


@dataclass
class Transfer(Experiment[TransferResult]):
    name = "transfer"
    result = TransferResult

    task: _tasks.Task
    steps: int
    training_steps: int
    _latest: tuple[tuple[str, int], _classifier.Classifier, float] | None = (
        None  # its sizes follow one another
    )

    def settings(self) -> dict[str, Any]:
        return {
            **self.task.settings(),
            "classes": self.task.num_classes,
            "training_size": self.task.sizes[0],
            "training_steps": self.training_steps,
            "steps": self.steps,
        }

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        key = cell["rpe"], cell["run"]
        if self._latest is None or self._latest[0] != key:
            self._latest = key, *self._train(*key, context)
        _, model, training_accuracy = self._latest
        return {
            **_classifier.evaluate(model, self.task.testing(context, cell["run"], cell["n"])),
            "training_accuracy": training_accuracy,
            **({"notes": list(self.task.notes)} if self.task.notes else {}),
            "backend": backends.resolve("auto", context.device, torch.float32),
        }

    def _train(self, rpe: str, run: int, context: Context) -> tuple[_classifier.Classifier, float]:
        # Seeded by the run alone: every size must get the same model, whichever cell trains it.
        torch.default_generator.manual_seed(context.seed_for("model", run))
        model = _classifier.Classifier(
            self.task.num_features, self.task.num_classes, Encoding(rpe, self.steps)
        )
        batches = self.task.training(context, run)
        with torch.enable_grad(), repeatable_gradients(context.device):
            _classifier.train(model.to(context.device), batches, self.training_steps)
        return model, _classifier.evaluate(model, batches)["accuracy"]

    def memory(self, cell: Cell) -> float:
        small, large = self.task.sizes[0], cell["n"]
        edges = _tasks.TRAINING_SAMPLES * self.task.expected_edges(small) + self.task.expected_edges(large)
        return EDGE_BYTES * edges + _TOKEN_BYTES * (_tasks.BATCH * small + large)

    def work(self, cell: Cell) -> float:
        n = cell["n"]
        samples = self.training_steps * _tasks.BATCH if n == self.task.sizes[0] else _tasks.TRAINING_SAMPLES
        return samples * n * (n + _TOKEN_WORK)

    def stand_in(self) -> None:
        """Training and testing run at different speeds, so no one small cell can stand for the rest."""
