"""What every domain offers: independent samples of any size and, where it can, a quadrature rule."""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from sizegen._graph import Graph


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens:
    """A sample of a domain, or a quadrature rule for it. Tensors are float32, and `len` gives n.

    Attributes:
        features: `(n, f)`, in the unit ball.
        points: `(n, c)`: coordinates, or a graphon's latent positions.
        graph: The edges among a sample's tokens.
        weights: `(n,)`: a rule's masses, which sum to 1.
    """

    features: Tensor
    points: Tensor | None = None
    graph: Graph | None = None
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.features)

    def to(self, device: torch.device | str) -> Self:
        """These tokens on `device`."""
        parts = {name: part.to(device) for name, part in vars(self).items() if part is not None}
        return dataclasses.replace(self, **parts)

    def _walk_limit(self, steps: int) -> Tensor | None:
        """The limit of n P^steps at these tokens, `(n, n)`, if they are the rule of a graphon."""
        return None


class Domain(ABC):
    """A probability space of tokens. A subclass sets `name` and `num_features`, and defines `sample`.

    Attributes:
        name: For titles and folder names.
        num_features: The f of its tokens.
        dimension: The intrinsic one, which is the D of the bound; None where it is unknown.
        encodings: The values of `rpe` that its tokens support, the default first.
        notes: What was dropped or assumed in reading its file.
    """

    name: str
    num_features: int
    dimension: int | None = None
    encodings: tuple[str, ...] = ("distance", "none")
    notes: tuple[str, ...] = ()

    @abstractmethod
    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        """`n` independent tokens, drawn with `generator` alone and placed on its device."""

    def quadrature(self, size: int) -> Tokens | None:
        """A weighted rule of about `size` tokens, on the CPU; None when the domain has none.

        A finite domain that is small enough returns all of itself, and the rule is then exact.
        """
        return None

    def _expected_edges(self, n: int) -> float:
        """Non-zeros in the adjacency matrix of a sample, on average."""
        return 0.0

    def settings(self) -> dict[str, Any]:
        """JSON values that differ whenever the samples would. Result folders are matched on them."""
        return {"name": self.name}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.settings().items())})"


def lift(points: Tensor) -> Tensor:
    """Features for points of the unit ball: their coordinates and squared norm, scaled back into the ball.

    With coordinates alone, the pooled output of a centrally symmetric shape is zero under any encoding.
    """
    return torch.cat([points, points.square().sum(-1, keepdim=True)], -1) / math.sqrt(2)


def uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """Uniform on [0, 1), in float64, so that rare edges and small triangles get their true probability."""
    return torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float64)


def draw_indices(masses: Tensor, n: int, generator: torch.Generator) -> Tensor:
    """`n` draws in proportion to `masses`. Unlike `torch.multinomial`, it takes over 2^24 categories."""
    # Summed on the CPU, since a floating-point cumsum on CUDA is not deterministic.
    bounds = masses.cpu().double().cumsum(0)
    bounds = (bounds / bounds[-1]).to(generator.device)
    return torch.searchsorted(bounds, uniform(generator, n), right=True)
