"""Classification tasks whose inputs come in several sizes: classes that are domains, or a TU or OGB data set."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen import domains, io
from sizegen._checks import require_count
from sizegen._digest import digest
from sizegen._graph_matrices import disjoint_union, induced_subgraph, to_matrix
from sizegen._paths import user_path
from sizegen.domains import Domain, Tokens
from sizegen.experiments._runner import Context, sorted_counts

TRAINING_SAMPLES = 256
BATCH = 64  # samples
_DEFAULT_SIZES = (64, 128, 256, 512)
_DEFAULT_TEST_SAMPLES = 100
_TEST_PAIRS = 2**18  # in a batch: enough to hide the fixed cost of a call
_MOST_TEST_SAMPLES = 10**7
_MOST_NODE_LABELS = 1024  # each is a column of features
_HELD_OUT = 5  # one in so many of the small graphs
_EDGE_PROBABILITY = {"blocks-0.2": 0.2, "blocks-0.5": 0.5}
_CONTRASTS = (0.4, 0.8)

TaskSource = str | os.PathLike[str] | Sequence[Domain]


class Batch(NamedTuple):
    tokens: Tokens
    ptr: Tensor
    labels: Tensor


class Task(ABC):
    """`sizes` rise, and the first is the one to train at. Data depend on the run, never on the encoding."""

    num_features: int
    num_classes: int
    sizes: list[int]
    encodings: tuple[str, ...]
    notes: tuple[str, ...] = ()  # what the user should know of how it was read

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def training(self, context: Context, run: int) -> list[Batch]: ...

    @abstractmethod
    def testing(self, context: Context, run: int, n: int) -> Iterator[Batch]:
        """Samples that training has not seen, at the training size too."""

    @abstractmethod
    def test_count(self, n: int) -> int:
        """About how many samples `testing` gives."""

    def expected_edges(self, n: int) -> float:
        """Of one sample that is yet to be made."""
        return 0.0


def load(source: TaskSource, sizes: Iterable[int] | None, test_samples: int | None) -> Task:
    if not isinstance(source, str | os.PathLike):
        return SampledTask(source, sizes, test_samples)
    if isinstance(source, str) and source in _EDGE_PROBABILITY:
        same_block = 2 * np.eye(2) - 1
        classes = [domains.BlockModel(_EDGE_PROBABILITY[source] * (1 + c * same_block)) for c in _CONTRASTS]
        return SampledTask(classes, sizes, test_samples, name=source)
    folder = user_path("source", source)
    if not folder.is_dir():
        raise ValueError(
            f"{source}: not a TU data set folder, an OGB one or a built-in task ({', '.join(_EDGE_PROBABILITY)})"
        )
    if sizes is not None or test_samples is not None:
        raise ValueError(
            "a data set fixes the sizes and the test samples: its smallest half and largest tenth"
        )
    data = io.read(folder)
    assert isinstance(data, io.GraphCollection)
    return DataSetTask(data, folder.resolve().name)


class SampledTask(Task):
    """Which of the domains a sample comes from. Classes take turns, so they are balanced."""

    def __init__(
        self, classes: Sequence[Domain], sizes: Iterable[int] | None, test_samples: int | None, name: str = ""
    ) -> None:
        if not isinstance(classes, Sequence) or not all(isinstance(domain, Domain) for domain in classes):
            raise TypeError(
                "source must be a built-in task's name, a TU folder, or a list of domains, one a class"
            )
        if not 2 <= len(classes) <= BATCH or len({domain.num_features for domain in classes}) > 1:
            raise ValueError(f"a task needs 2 to {BATCH} domains, with the same number of features")
        self.classes, self.num_classes, self.num_features = classes, len(classes), classes[0].num_features
        self.name = name or " or ".join(domain.name for domain in classes)
        self.encodings = tuple(e for e in classes[0].encodings if all(e in d.encodings for d in classes))
        self.sizes = sorted_counts("sizes", _DEFAULT_SIZES if sizes is None else sizes)
        count = _DEFAULT_TEST_SAMPLES if test_samples is None else test_samples
        self.test_samples = require_count(
            "test_samples", count, minimum=len(classes), maximum=_MOST_TEST_SAMPLES
        )

    def settings(self) -> dict[str, Any]:
        return {
            "domain": {"name": self.name, "classes": [domain.settings() for domain in self.classes]},
            "training_samples": TRAINING_SAMPLES,
            "test_samples": self.test_samples,
        }

    def training(self, context: Context, run: int) -> list[Batch]:
        return list(self._draw(self.sizes[0], TRAINING_SAMPLES, BATCH, context.generator("training", run)))

    def testing(self, context: Context, run: int, n: int) -> Iterator[Batch]:
        at_once = max(1, _TEST_PAIRS // n**2)
        return self._draw(n, self.test_samples, at_once, context.generator("testing", run, n))

    def test_count(self, n: int) -> int:
        return self.test_samples

    def expected_edges(self, n: int) -> float:
        return max(domain._expected_edges(n) for domain in self.classes)

    def _draw(self, n: int, count: int, at_once: int, generator: torch.Generator) -> Iterator[Batch]:
        for labels in (torch.arange(count) % self.num_classes).split(at_once):
            tokens = join_samples([self.classes[label].sample(n, generator) for label in labels.tolist()])
            ptr = n * torch.arange(len(labels) + 1)
            yield Batch(tokens, ptr.to(generator.device), labels.to(generator.device))


def join_samples(samples: Sequence[Tokens]) -> Tokens:
    """The samples one after another, with no edges between them: the tokens of a ragged batch."""
    if len(samples) == 1:
        return samples[0]
    features = torch.cat([sample.features for sample in samples])
    points = [sample.points for sample in samples if sample.points is not None]
    graphs = [sample.graph for sample in samples if sample.graph is not None]
    graph = disjoint_union(graphs, features.device) if len(graphs) == len(samples) else None
    return Tokens(features, torch.cat(points) if len(points) == len(samples) else None, graph)


class DataSetTask(Task):
    """Trains on the smallest half of the graphs, less a fifth of each class, and tests on the largest tenth.

    Its two `sizes` are the median numbers of nodes of that half and that tenth.
    """

    encodings = ("walk", "shortest-path", "none")

    def __init__(self, data: io.GraphCollection, name: str) -> None:
        self.name, self.notes = name, data.notes
        self._ptr, self._labels, self._matrix = data.ptr, data.labels, to_matrix(data.graph)
        counts = data.ptr.diff()
        if len(counts) < 10:
            raise ValueError(f"{name}: a largest tenth needs at least 10 graphs, and there are {len(counts)}")
        # Ties are broken at random, since files list their graphs class by class.
        shuffled = torch.randperm(len(counts), generator=torch.Generator().manual_seed(0))
        order = shuffled[counts[shuffled].argsort(stable=True)]
        self._small, self._large = order[: len(order) // 2], order[-(len(order) // 10) :]
        self.sizes = [int(counts[part].median()) for part in (self._small, self._large)]
        if self.sizes[0] == self.sizes[1]:
            raise ValueError(
                f"{name}: the largest graphs are no larger than the smallest, at {self.sizes[0]} nodes"
            )
        if (data.labels[self._small].bincount() > 1).sum() < 2:
            raise ValueError(f"{name}: the smallest half needs two classes with at least two graphs each")
        parts = _node_features(data, self._nodes(self._small), name)
        if all((part == part[0]).all() for part in parts):
            # Attention averages values, so with equal features no encoding could change its output.
            parts.append(torch.from_numpy(np.diff(self._matrix.indptr)).float().log1p()[:, None])
            self.notes += ("The nodes are all alike, so their log degrees serve as features.",)
        self._features = torch.cat(parts, 1)
        self.num_features, self.num_classes = self._features.shape[1], len(data.label_values)

    def settings(self) -> dict[str, Any]:
        given = (self._ptr.numpy(), self._labels.numpy(), self._features.numpy().round(4))
        fingerprint = digest(self._matrix.indptr, self._matrix.indices, *given)
        counts = self._ptr.diff()
        parts = {
            name: {"graphs": len(part), "nodes": [int(counts[part].min()), int(counts[part].max())]}
            for name, part in (("smallest_half", self._small), ("largest_tenth", self._large))
        }
        return {"domain": {"name": self.name, "kind": "tu", "digest": fingerprint}, "split": parts}

    def training(self, context: Context, run: int) -> list[Batch]:
        return list(self._batches(self.split(context, run)[0], context.device))

    def testing(self, context: Context, run: int, n: int) -> Iterator[Batch]:
        return self._batches(
            self.split(context, run)[1] if n == self.sizes[0] else self._large, context.device
        )

    def test_count(self, n: int) -> int:
        return len(self._small) // _HELD_OUT if n == self.sizes[0] else len(self._large)

    def split(self, context: Context, run: int) -> tuple[Tensor, Tensor]:
        """The small graphs to train on, and those held out."""
        generator = context.generator("split", run, device="cpu")
        graphs = self._small[torch.randperm(len(self._small), generator=generator)]
        held_out = torch.zeros(len(graphs), dtype=torch.bool)
        for label in range(self.num_classes):
            held_out[(self._labels[graphs] == label).nonzero()[1::_HELD_OUT, 0]] = True
        return graphs[~held_out], graphs[held_out]

    def _nodes(self, graphs: Tensor) -> Tensor:
        bounds = zip(self._ptr[graphs].tolist(), self._ptr[graphs + 1].tolist(), strict=True)
        return torch.cat([torch.arange(start, stop) for start, stop in bounds])

    def _batches(self, graphs: Tensor, device: torch.device) -> Iterator[Batch]:
        for part in graphs.tensor_split(-(-len(graphs) // BATCH)):
            nodes = self._nodes(part)
            graph = induced_subgraph(self._matrix, nodes, False, device)
            ptr = torch.nn.functional.pad(self._ptr.diff()[part].cumsum(0), (1, 0))
            tokens = Tokens(self._features[nodes].to(device), graph=graph)
            yield Batch(tokens, ptr.to(device), self._labels[part].to(device))


def _node_features(data: io.GraphCollection, small_nodes: Tensor, name: str) -> list[Tensor]:
    """One-hot labels and standardised attributes. The large graphs have no say in either."""
    parts = []
    if data.node_labels is not None:
        for column in data.node_labels.reshape(data.graph.num_nodes, -1).T:
            if len(seen := column[small_nodes].unique()) > _MOST_NODE_LABELS:
                raise ValueError(
                    f"{name}: {len(seen):,} distinct node labels, but the limit is {_MOST_NODE_LABELS:,}"
                )
            parts.append((column[:, None] == seen).float())
    if data.node_attributes is not None:
        spread, mean = torch.std_mean(data.node_attributes[small_nodes].double(), dim=0)
        parts.append(((data.node_attributes - mean) / spread.where(spread > 0, 1)).float())
    return parts
