"""Modules that hold an encoding's parameters and return its `sizegen.rpe` object.

Parameters start at zero, so adding one to a trained model changes nothing at first. `inputs` names the
arguments of `forward` that `Transformer` supplies.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sizegen import rpe
from sizegen._bias import checked_steps, checked_types, require_integers, require_interpolation
from sizegen._checks import require_count, require_positive, require_tensor
from sizegen._graph import Graph
from sizegen._modes import without_autocast


class _Encoding(nn.Module):
    inputs: tuple[str, ...] = ()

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


def _read_also(module: "Distance | Radial | Within", **wanted: bool) -> None:
    """Adds to the module's `inputs`, which a subclass may have changed."""
    if any(wanted.values()):
        module.inputs = (*module.inputs, *[name for name in wanted if wanted[name]])


def _checked_cell(module: nn.Module, cell: Tensor | None) -> Tensor | None:
    if cell is None and "cell" in vars(module).get("inputs", ()):
        raise TypeError(f"a periodic {type(module).__name__} needs cell=")
    return cell


def _unless_default(**settings: object) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value not in (None, False, "linear")}


class Distance(_Encoding):
    """A learned multiple of the distance between points. `weight` is `(num_heads,)`.

    If it is `periodic`, it needs a `cell`, which `Transformer` then supplies.
    """

    inputs: tuple[str, ...] = ("points",)

    def __init__(self, num_heads: int, *, periodic: bool = False) -> None:
        super().__init__(num_heads, **_unless_default(periodic=periodic))
        self.weight = self._zeros()
        _read_also(self, cell=periodic)

    def forward(
        self, points: Tensor, key_points: Tensor | None = None, *, cell: Tensor | None = None
    ) -> rpe.Distance:
        """Takes `(n, c)` or `(*batch, n, c)` points, the keys' own for cross attention, and any periodic cell."""
        return rpe.Distance(points, self.weight, key_points=key_points, cell=_checked_cell(self, cell))


class Radial(_Encoding):
    """A learned function of distance, constant past `cutoff`, and interpolated as in `sizegen.rpe.Radial`.

    `table` is `(num_heads, knots)`; or, with `num_types` Z, `(num_heads, Z, Z, knots)`, and it then needs `types`.
    If it is `periodic`, it needs a `cell`. `Transformer` supplies both.
    """

    inputs: tuple[str, ...] = ("points",)
    _interpolation = "linear"  # for older pickles

    def __init__(
        self,
        num_heads: int,
        cutoff: float,
        knots: int = 16,
        *,
        num_types: int | None = None,
        interpolation: str = "linear",
        periodic: bool = False,
    ) -> None:
        options = _unless_default(num_types=num_types, interpolation=interpolation, periodic=periodic)
        super().__init__(num_heads, cutoff=cutoff, knots=knots, **options)
        self.cutoff = require_positive("cutoff", cutoff)
        self._interpolation = require_interpolation(interpolation)
        by_type = [] if num_types is None else 2 * [require_count("num_types", num_types)]
        self.table = self._zeros(*by_type, require_count("knots", knots, 2))
        _read_also(self, cell=periodic, types=num_types is not None)

    def forward(
        self,
        points: Tensor,
        key_points: Tensor | None = None,
        *,
        cell: Tensor | None = None,
        types: Tensor | None = None,
        key_types: Tensor | None = None,
    ) -> rpe.Radial:
        """Takes `(n, c)` or `(*batch, n, c)` points, and the other tensors of `sizegen.rpe.Radial`."""
        return rpe.Radial(
            points,
            self.table,
            self.cutoff,
            key_points=key_points,
            cell=_checked_cell(self, cell),
            types=types,
            key_types=key_types,
            interpolation=self._interpolation,
        )


class Grid(_Encoding):
    """A learned value for each offset on a grid of `axes` dimensions, up to `max_offset` R along each.

    `table` is `(num_heads, axes, 2R + 1)`, and the axes' values add up. If it is `joint`, each combination of
    offsets has its own: `table` is `(num_heads, 2R_1 + 1, ..., 2R_c + 1)`, and `max_offset` may list the R_a.
    """

    inputs = ("coords",)

    def __init__(
        self, num_heads: int, axes: int, max_offset: int | Sequence[int], *, joint: bool = False
    ) -> None:
        super().__init__(num_heads, axes=axes, max_offset=max_offset, joint=joint)
        require_count("axes", axes)
        reaches = list(max_offset) if isinstance(max_offset, Sequence) else [max_offset] * axes
        sides = [2 * require_count("max_offset", reach, 0) + 1 for reach in reaches]
        if len(sides) != axes:
            raise ValueError(
                f"max_offset must be one integer, or one for each of the {axes} axes, not {max_offset}"
            )
        if not joint and len(set(sides)) > 1:
            raise ValueError(f"max_offset must be the same on every axis unless joint=True, not {max_offset}")
        self.joint = joint
        self.table = self._zeros(*sides) if joint else self._zeros(axes, sides[0])

    def forward(self, coords: Tensor, key_coords: Tensor | None = None) -> rpe.Grid:
        """Takes `(n, axes)` or `(*batch, n, axes)` integers, and the keys' own for cross attention."""
        return rpe.Grid(coords, self.table, key_coords=key_coords, joint=self.joint)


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
    """Hides the points beyond `radius`, or fades them out if it is `smooth`. It has no parameters.

    If it is `periodic`, it needs a `cell`, which `Transformer` then supplies.
    """

    inputs: tuple[str, ...] = ("points",)

    def __init__(self, radius: float, *, smooth: bool = False, periodic: bool = False) -> None:
        super().__init__()
        rpe.Within(torch.empty(0, 1), radius)  # refuses a bad radius now
        self.radius, self.smooth = radius, smooth
        _read_also(self, cell=periodic)

    def forward(
        self, points: Tensor, key_points: Tensor | None = None, *, cell: Tensor | None = None
    ) -> rpe.Within:
        """Takes `(n, c)` or `(*batch, n, c)` points, the keys' own for cross attention, and any periodic cell."""
        return rpe.Within(
            points, self.radius, key_points=key_points, smooth=self.smooth, cell=_checked_cell(self, cell)
        )

    def extra_repr(self) -> str:
        return f"radius={self.radius}, smooth={self.smooth}" + ", periodic=True" * ("cell" in self.inputs)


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
