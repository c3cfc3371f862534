"""The small graph classifier that `transfer` trains, and its class-balanced scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional

from sizegen._attention import attention
from sizegen.experiments._model.rpe_choices import Encoding
from sizegen.experiments._runner.execute import repeatable_gradients
from sizegen.experiments._transfer.tasks import Batch

_HEAD_SIZE, _HIDDEN = 8, 32
_LEARNING_RATE = 0.01


class Classifier(nn.Module):
    """One attention head, a GELU layer on each [token, attention], mean pooling and a linear layer.

    The layer before the pooling lets it compare a token with what that token attends to.
    """

    def __init__(self, num_features: int, num_classes: int, encoding: Encoding) -> None:
        super().__init__()
        self.encoding = encoding
        self.project = nn.Linear(num_features, 3 * _HEAD_SIZE)
        self.hidden = nn.Linear(num_features + _HEAD_SIZE, _HIDDEN)
        self.output = nn.Linear(_HIDDEN, num_classes)
        self.bias = nn.Parameter(torch.randn(encoding.num_parameters))

    def forward(self, batch: Batch) -> Tensor:
        features = batch.tokens.features
        query, key, value = self.project(features)[None].chunk(3, -1)
        attended = attention(
            query, key, value, bias=self.encoding.bias(batch.tokens, self.bias[None]), ptr=batch.ptr
        )
        hidden = functional.gelu(self.hidden(torch.cat([features, attended[0]], -1)))
        return self.output(torch.segment_reduce(hidden, "mean", offsets=batch.ptr))


@torch.enable_grad()
def train(model: Classifier, batches: Sequence[Batch], steps: int) -> None:
    """Adam on the batches in turn, with each class weighing the same. The rate falls linearly to zero."""
    counts = torch.cat([batch.labels for batch in batches]).bincount(minlength=model.output.out_features)
    class_weights = 1 / counts.clamp(min=1)
    optimiser = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
    with repeatable_gradients(counts.device):
        for step in range(steps):
            batch = batches[step % len(batches)]
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            optimiser.zero_grad()
            functional.cross_entropy(model(batch), batch.labels, class_weights).backward()
            optimiser.step()


@torch.no_grad()
def evaluate(model: Classifier, batches: Iterable[Batch]) -> dict[str, Any]:
    logits, labels = zip(*((model(batch).cpu(), batch.labels.cpu()) for batch in batches), strict=True)
    return scores(torch.cat(logits).double(), torch.cat(labels))


def scores(logits: Tensor, labels: Tensor) -> dict[str, Any]:
    """Accuracy, cross-entropy and one-against-the-rest AUC, each a mean over the classes that occur."""
    if not logits.isfinite().all():
        raise FloatingPointError("the model's output is not finite")
    right, losses = logits.argmax(1) == labels, functional.cross_entropy(logits, labels, reduction="none")
    recalls, class_losses, areas = [], [], []
    for label in labels.unique().tolist():
        members = labels == label
        recalls.append(float(right[members].double().mean()))
        class_losses.append(float(losses[members].mean()))
        if not members.all():
            # Log odds keep apart the confident predictions whose probabilities all round to 1.
            odds = logits[:, label] - logits[:, torch.arange(logits.shape[1]) != label].logsumexp(1)
            wins = stats.mannwhitneyu(odds[members], odds[~members], method="asymptotic").statistic
            areas.append(float(wins) / int(members.sum() * (~members).sum()))
    return {
        "accuracy": sum(recalls) / len(recalls),
        "loss": sum(class_losses) / len(recalls),
        "auc": sum(areas) / len(areas) if areas else None,
        "class_recalls": recalls,
        "class_counts": labels.unique(return_counts=True)[1].tolist(),
    }
