"""The paper's three tasks. How their inputs are drawn is this project's choice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from sizegen._checks import require_count, require_positive
from sizegen.theory.limit._model import LimitTransformer


class Task(ABC):
    @abstractmethod
    def sample(self, batch: int, length: int, generator: Generator) -> Tensor:
        """Tokens, `(batch, length)`."""

    @abstractmethod
    def targets(self, tokens: Tensor) -> Tensor:
        """The answer for every prefix, `(batch, length, outputs)`, with NaN where it is 0 / 0."""

    @abstractmethod
    def model(self) -> LimitTransformer:
        """A fresh model that can learn the task."""


@dataclass(frozen=True)
class SimpleTask(Task):
    """sin(omega (c_0 - c_1) / (c_0 + c_1)), where c_s counts token s. Token 2 is a distractor."""

    omega: float

    def __post_init__(self) -> None:
        require_positive("omega", self.omega)

    def sample(self, batch: int, length: int, generator: Generator) -> Tensor:
        """Independent tokens, with each word's frequencies uniform on the simplex."""
        cuts = _uniform(generator, batch, 2).sort().values
        return torch.searchsorted(cuts, _uniform(generator, batch, length))

    def targets(self, tokens: Tensor) -> Tensor:
        zeros, ones = (tokens == 0).cumsum(-1), (tokens == 1).cumsum(-1)
        return torch.sin(self.omega * (zeros - ones) / (zeros + ones))[..., None]

    def model(self) -> LimitTransformer:
        return LimitTransformer(3)


@dataclass(frozen=True)
class ModPTask(Task):
    """The share of ones among the positions equal to `residue` modulo `period`."""

    period: int
    residue: int = 1

    def __post_init__(self) -> None:
        require_count("period", self.period, maximum=256)
        require_count("residue", self.residue, minimum=0)

    def sample(self, batch: int, length: int, generator: Generator) -> Tensor:
        """Independent bits, with a uniform rate for each word and residue."""
        rates = _uniform(generator, batch, self.period)
        return (_uniform(generator, batch, length) < rates[:, torch.arange(length) % self.period]).long()

    def targets(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(1, tokens.shape[-1] + 1, device=tokens.device)
        counted = (positions - self.residue) % self.period == 0
        return ((tokens * counted).cumsum(-1) / counted.cumsum(-1))[..., None]

    def model(self) -> LimitTransformer:
        return LimitTransformer(2, period=self.period)


@dataclass(frozen=True)
class KGramTask(Task):
    """The distribution of the tokens that followed earlier occurrences of the last k."""

    k: int
    vocabulary: int = 2

    def __post_init__(self) -> None:
        require_count("k", self.k, maximum=8)
        require_count("vocabulary", self.vocabulary, minimum=2)
        require_count("vocabulary ** k", self.vocabulary**self.k, maximum=256)

    def sample(self, batch: int, length: int, generator: Generator) -> Tensor:
        """Each word has its own Markov chain of order k, with rows uniform on the simplex."""
        contexts = self.vocabulary**self.k
        cuts = _uniform(generator, batch, contexts, self.vocabulary - 1).sort().values
        context = (_uniform(generator, batch) * contexts).long()
        words, tokens = torch.arange(batch, device=context.device), []
        for draw in _uniform(generator, length, batch, 1):
            tokens.append((cuts[words, context] < draw).sum(1))
            context = (context * self.vocabulary + tokens[-1]) % contexts
        return torch.stack(tokens, 1)

    def targets(self, tokens: Tensor) -> Tensor:
        context = sum(tokens.roll(back, -1) * self.vocabulary**back for back in range(self.k))
        context = torch.as_tensor(context)
        context[..., : self.k - 1] = -1  # fewer than k tokens so far
        token = torch.nn.functional.one_hot(tokens, self.vocabulary)
        counts = torch.zeros_like(token)
        for value in range(self.vocabulary**self.k):
            here = (context == value)[..., None]
            counts[..., 1:, :] += here[..., 1:, :] * (here[..., :-1, :] * token[..., 1:, :]).cumsum(-2)
        return counts / counts.sum(-1, keepdim=True)

    def model(self) -> LimitTransformer:
        return LimitTransformer(self.vocabulary, self.vocabulary, layers=2, heads=self.k, window=self.k)


def _uniform(generator: Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)
