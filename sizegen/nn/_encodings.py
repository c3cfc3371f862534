"""Modules that hold an encoding's parameters and return its `sizegen.rpe` object.

Parameters start at zero, so adding one to a trained model changes nothing at first. `inputs` names the
arguments of `forward` that `Transformer` supplies.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from sizegen import rpe
from sizegen._bias import checked_steps, checked_types, require_integers
from sizegen._checks import require_count, require_positive, require_tensor
from sizegen._graph import Graph
from sizegen._modes import without_autocast


class _Encoding(nn.Module):
    inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, num_heads: int, **settings: object) -> None:
        super().__init__()
        self.num_heads = require_count("num_heads", num_heads)
        self._settings = {"num_heads": num_heads, **settings}

    def _zeros(self, *per_head: int) -> nn.Parameter:
        return nn.Parameter(torch.zeros(self.num_heads, *per_head))

    def reset_parameters(self) -> None:
        """Sets the parameters to zero, where the bias changes nothing."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._settings.items())


class Distance(_Encoding):
    """A learned multiple of the distance between points. `weight` is `(num_heads,)`."""

    inputs = ("points",)

    def __init__(self, num_heads: int) -> None:
        super().__init__(num_heads)
        self.weight = self._zeros()

    def forward(self, points: Tensor, key_points: Tensor | None = None) -> rpe.Distance:
        """Takes `(n, c)` or `(*batch, n, c)` points, and the keys' own for cross attention."""
        return rpe.Distance(points, self.weight, key_points=key_points)


class Radial(_Encoding):
    """A learned piecewise-linear function of distance, constant past `cutoff`. `table` is `(num_heads, knots)`."""

    inputs = ("points",)

    def __init__(self, num_heads: int, cutoff: float, knots: int = 16) -> None:
        super().__init__(num_heads, cutoff=cutoff, knots=knots)
        self.cutoff = require_positive("cutoff", cutoff)
        self.table = self._zeros(require_count("knots", knots, 2))

    def forward(self, points: Tensor, key_points: Tensor | None = None) -> rpe.Radial:
        """Takes `(n, c)` or `(*batch, n, c)` points, and the keys' own for cross attention."""
        return rpe.Radial(points, self.table, self.cutoff, key_points=key_points)


class LowRank(_Encoding):
    """A learned bilinear form `f_i . weight[h] f_j` of per-token factors, such as a graph's eigenvectors.

    `weight` is `(num_heads, rank, rank)`.
    """

    inputs = ("factors",)

    def __init__(self, num_heads: int, rank: int) -> None:
        super().__init__(num_heads, rank=rank)
        self.weight = self._zeros(require_count("rank", rank), rank)

    def forward(self, factors: Tensor, key_factors: Tensor | None = None) -> rpe.LowRank:
        """Takes `(n, rank)` or `(*batch, n, rank)` factors, and the keys' own for cross attention."""
        key_factors = factors if key_factors is None else key_factors
        rank = self.weight.shape[-1]
        for name, tensor in (("factors", factors), ("key_factors", key_factors)):
            require_tensor(name, tensor, "(n, rank) or (*batch, n, rank)", 2)
            if tensor.shape[-1] != rank:
                raise ValueError(f"{name} has {tensor.shape[-1]} columns, but the rank is {rank}")
        dtype = torch.promote_types(self.weight.dtype, torch.promote_types(factors.dtype, torch.float32))
        factors = factors.unsqueeze(-3).to(dtype)
        # NaN in padding goes around the product, which would pass it to the weight's gradient.
        finite = factors.isfinite()
        with without_autocast(factors.device):
            left = factors.where(finite, 0) @ self.weight.to(dtype)
        return rpe.LowRank(left.where(finite, factors), key_factors.unsqueeze(-3))


class Offset(_Encoding):
    """A learned value for each offset j - i up to `max_offset`. `table` is `(num_heads, 2 * max_offset + 1)`."""

    def __init__(self, num_heads: int, max_offset: int = 128) -> None:
        super().__init__(num_heads, max_offset=max_offset)
        self.table = self._zeros(2 * require_count("max_offset", max_offset, 0) + 1)

    def forward(self, query_start: int = 0) -> rpe.Offset:
        """Takes the position of the first query, for decoding against cached keys."""
        return rpe.Offset(self.table, query_start=query_start)


class RandomWalk(_Encoding):
    """A learned sum of `n * P ** k` over the k in `steps`. `weight` is `(num_heads, len(steps))`."""

    inputs = ("graph",)

    def __init__(self, num_heads: int, steps: Sequence[int] = (3,)) -> None:
        super().__init__(num_heads, steps=steps)
        self.steps = checked_steps(steps)
        self.weight = self._zeros(len(self.steps))

    def forward(self, graph: Graph) -> rpe.RandomWalk:
        """Takes one graph over all tokens."""
        return rpe.RandomWalk(graph, self.weight, self.steps)


class ShortestPath(_Encoding):
    """A learned value for each hop distance up to `max_distance`, and one more for unreachable pairs.

    `table` is `(num_heads, max_distance + 2)`.
    """

    inputs = ("graph",)

    def __init__(self, num_heads: int, max_distance: int = 20) -> None:
        super().__init__(num_heads, max_distance=max_distance)
        self.table = self._zeros(require_count("max_distance", max_distance, 0) + 2)

    def forward(self, graph: Graph) -> rpe.ShortestPath:
        """Takes one graph over all tokens."""
        return rpe.ShortestPath(graph, self.table)


class Edges(_Encoding):
    """A learned value for each type of edge, such as a bond's. `table` is `(num_heads, num_types)`."""

    inputs = ("edge_index", "edge_type")

    def __init__(self, num_heads: int, num_types: int) -> None:
        super().__init__(num_heads, num_types=num_types)
        self.table = self._zeros(require_count("num_types", num_types))

    def forward(self, edge_index: Tensor, edge_type: Tensor) -> rpe.Edges:
        """Takes `(2, E)` edges, and their `(E,)` integer types."""
        require_tensor("edge_type", edge_type, "(E,)", 1, 1)
        require_integers("edge_type", edge_type)
        types = checked_types(edge_type, self.table.shape[1], "edge_type")
        # Half precision would lose the gradient, which is a sum over very many edges.
        table = self.table.to(torch.promote_types(self.table.dtype, torch.float32))
        return rpe.Edges(edge_index, table.T.index_select(0, types))


class Within(nn.Module):
    """Hides the points beyond `radius`, or fades them out if it is `smooth`. It has no parameters."""

    inputs = ("points",)

    def __init__(self, radius: float, *, smooth: bool = False) -> None:
        super().__init__()
        rpe.Within(torch.empty(0, 1), radius)  # refuses a bad radius now
        self.radius, self.smooth = radius, smooth

    def forward(self, points: Tensor, key_points: Tensor | None = None) -> rpe.Within:
        """Takes `(n, c)` or `(*batch, n, c)` points, and the keys' own for cross attention."""
        return rpe.Within(points, self.radius, key_points=key_points, smooth=self.smooth)

    def extra_repr(self) -> str:
        return f"radius={self.radius}, smooth={self.smooth}"


class Window(nn.Module):
    """Hides all but `left` earlier and `right` later tokens; None is no bound. It has no parameters."""

    def __init__(self, left: int | None, right: int | None) -> None:
        super().__init__()
        rpe.Window(left, right)  # refuses bad sides now
        self.left, self.right = left, right

    def forward(self, query_start: int = 0) -> rpe.Window:
        """Takes the position of the first query, for decoding against cached keys."""
        return rpe.Window(self.left, self.right, query_start=query_start)

    def extra_repr(self) -> str:
        return f"left={self.left}, right={self.right}"
