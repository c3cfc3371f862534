"""The function `transfer`. Its cells of one encoding and run share a trained model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import torch

from sizegen._attention import resolve_backend
from sizegen._checks import require_count
from sizegen.experiments._model.rpe_choices import CHOICES, EDGE_BYTES, EDGE_WORK, Walk, named
from sizegen.experiments._runner import Cell, Context, Experiment, RunOptions, run, run_numbers
from sizegen.experiments._runner.experiment import timed
from sizegen.experiments._transfer import classifier, tasks
from sizegen.experiments._transfer.result import TransferResult

_TOKEN_BYTES = 1024  # activations and their gradients
_TOKEN_WORK = 400.0  # the layers around attention, in pairs
_REHEARSED_STEPS = 8


def transfer(
    source: tasks.TaskSource = "blocks-0.2",
    *,
    sizes: Iterable[int] | None = None,
    runs: int = 5,
    rpe: str | Iterable[str] | None = None,
    steps: int | None = None,
    train_steps: int = 600,
    test_samples: int | None = None,
    **options: Unpack[RunOptions],
) -> TransferResult:
    """Trains a classifier at the smallest size, once for each encoding and run, and tests it at every size.

    Args:
        source: "blocks-0.2" or "blocks-0.5", which tell two block models of that mean edge probability apart;
            a list of domains, one a class; or a TU or OGB data set's folder, split into its smallest half and its
            largest tenth.
        sizes: Numbers of tokens, by default 64, 128, 256 and 512. Not for a data set.
        runs: Independent trainings, each with its own data and initial weights.
        rpe: An encoding's name, or several. By default "none", "walk" and "shortest-path" for graphs.
        steps: The length of the walk, 3 by default.
        train_steps: Adam steps, on batches of 64.
        test_samples: At each size, 100 by default. Not for a data set.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    task = tasks.load(source, sizes, test_samples)
    offered = [name for name in CHOICES if name in task.encodings]
    names = offered if rpe is None else [rpe] if isinstance(rpe, str) else list(rpe)
    if not names or not set(names) <= set(offered):
        raise ValueError(f"rpe must be among {', '.join(offered)} for this task, got {rpe!r}")
    if steps is not None and Walk.name not in names:
        raise ValueError("steps applies only to the walk encoding")
    steps = Walk(steps).steps
    cells = [{"rpe": name, "n": n, "run": i} for i in run_numbers(runs) for name in names for n in task.sizes]
    return run(Transfer(task, steps, require_count("train_steps", train_steps)), cells, **options)


@dataclass
class Transfer(Experiment[TransferResult]):
    result = TransferResult

    task: tasks.Task
    steps: int
    train_steps: int
    # The cells of one model follow one another, so only the latest is kept.
    _latest: tuple[tuple[str, int], classifier.Classifier, float] | None = None

    def settings(self) -> dict[str, Any]:
        return {
            **self.task.settings(),
            "classes": self.task.num_classes,
            "training_size": self.task.sizes[0],
            "training_steps": self.train_steps,
            "steps": self.steps,
        }

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        key = cell["rpe"], cell["run"]
        if self._latest is None or self._latest[0] != key:
            self._latest = key, *self._train(*key, context)
        _, model, training_accuracy = self._latest
        return {
            **classifier.evaluate(model, self.task.testing(context, cell["run"], cell["n"])),
            "training_accuracy": training_accuracy,
            **({"notes": list(self.task.notes)} if self.task.notes else {}),
            "backend": resolve_backend("auto", context.device, torch.float32),
        }

    def _train(self, rpe: str, run: int, context: Context) -> tuple[classifier.Classifier, float]:
        # Seeded by the run alone: every size must get the same model, whichever cell trains it.
        torch.default_generator.manual_seed(context.seed_for("model", run))
        model = self._new_model(rpe, context)
        batches = self.task.training(context, run)
        classifier.train(model, batches, self.train_steps)
        return model, classifier.evaluate(model, batches)["accuracy"]

    def _new_model(self, rpe: str, context: Context) -> classifier.Classifier:
        task = self.task
        return classifier.Classifier(task.num_features, task.num_classes, named(rpe, self.steps)).to(
            context.device
        )

    def memory(self, cell: Cell) -> float:
        small, large = self.task.sizes[0], cell["n"]
        edges = tasks.TRAINING_SAMPLES * self.task.expected_edges(small) + self.task.expected_edges(large)
        return EDGE_BYTES * edges + _TOKEN_BYTES * (tasks.BATCH * small + large)

    def work(self, cell: Cell) -> float:
        n, task = cell["n"], self.task
        trained = self.train_steps * tasks.BATCH if n == task.sizes[0] else 0
        drawing = task.test_count(n) * EDGE_WORK * task.expected_edges(n)
        return (trained + task.test_count(n)) * n * (n + _TOKEN_WORK) + drawing

    def seconds(self, cells: Sequence[Cell], context: Context) -> float:
        """Training and testing run at different speeds, so a little of each is timed for each encoding."""
        batches, drawing = timed(self.task.training, context, 0)

        def train_briefly(model: classifier.Classifier) -> None:
            classifier.train(model, batches[:1], _REHEARSED_STEPS)
            model.output.bias.cpu()  # waits for a GPU

        def test_one_batch(model: classifier.Classifier, n: int) -> int:
            batch = next(self.task.testing(context, 0, n))
            classifier.evaluate(model, [batch])
            return len(batch.labels)

        total = 0.0
        for rpe in {cell["rpe"] for cell in cells}:
            own, model = [cell for cell in cells if cell["rpe"] == rpe], self._new_model(rpe, context)
            train_briefly(model)  # the first steps make the encoding, and may compile a kernel
            training = timed(train_briefly, model)[1] * self.train_steps / _REHEARSED_STEPS
            total += (drawing + training) * len({cell["run"] for cell in own})
            for n, runs in Counter(cell["n"] for cell in own).items():
                tested, seconds = timed(test_one_batch, model, n)
                total += runs * seconds * self.task.test_count(n) / tested
        return total
