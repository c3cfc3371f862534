"""The encoding of the offset between two cells of a grid, such as pixels or voxels."""

import math
from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    ROUNDING,
    Encoding,
    Layout,
    Term,
    grid_coords,
    per_head,
    per_key,
    per_query,
    require_integers,
    visible_columns,
)
from sizegen._checks import require_tensor
from sizegen.rpe._within import hard_radius

_EXACT_IN_FLOAT32 = 2**24
_COORD_ROLES = {
    "coords": per_query("(n, c) or (*batch, n, c)", integer=True),
    "key_coords": per_key("(S, c) or (*batch, S, c)", integer=True),
}
_TABLE = per_head("(H, entries)")  # flattened


class _JointGrid(Encoding, name="joint_grid"):
    _roles: ClassVar = {**_COORD_ROLES, "table": _TABLE, "reaches": per_head("(1, c)", integer=True)}

    @staticmethod
    def _pair(coords: Tensor, key_coords: Tensor, table: Tensor, reaches: Tensor) -> Tensor:
        offsets = (key_coords - coords).clamp(-reaches, reaches)
        entry = offsets[0]
        for axis in range(1, len(coords)):
            entry = entry * (2 * reaches[axis] + 1) + offsets[axis]
        return table[entry + len(table) // 2]

    @classmethod
    def _cpu_kernel(cls, term: Term) -> str:
        return "joint_grid"

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        sides = (2 * term.operands["reaches"][0] + 1).tolist()
        table = term.operands["table"].unflatten(1, sides)
        along = (table.movedim(axis, -1).reshape(-1, side) for axis, side in enumerate(sides, 1))
        return _ball_around_the_visible(term, along)


class Grid(Encoding, name="grid"):
    """`sum_a table[h, a, clamp(c_ja - c_ia, -R, R) + R]`, as in Point Transformer V3.

    Offsets are the key's minus the query's. A model that subtracts the other way, as Swin does, flips its table.

    Args:
        coords: `(n, c)` or `(*batch, n, c)` integers.
        table: `(H, c, 2R + 1)`. An entry of -inf hides its pairs.
        key_coords: The keys' coordinates, for cross attention; by default `coords`.
        joint: Reads one entry for all axes, `table[h, d_1 + R_1, ..., d_c + R_c]`, with d the clamped offsets.
            The table is then `(H, 2R_1 + 1, ..., 2R_c + 1)`, as in Swin and BEiT.
    """

    _roles: ClassVar = {**_COORD_ROLES, "table": _TABLE}

    def __init__(
        self, coords: Tensor, table: Tensor, *, key_coords: Tensor | None = None, joint: bool = False
    ) -> None:
        self.coords = coords
        self.key_coords = coords if key_coords is None else key_coords
        self.table = table
        self.joint = joint
        Grid._validate(self)

    def _validate(self) -> None:
        for name, role in _COORD_ROLES.items():
            require_tensor(name, getattr(self, name), role.shape, role.dims)
            require_integers(name, getattr(self, name))
        axes = self.coords.shape[-1]
        if axes == 0 or axes != self.key_coords.shape[-1]:
            raise ValueError(
                "coords and key_coords must have the same number of axes, at least 1, "
                f"not {axes} and {self.key_coords.shape[-1]}"
            )
        shape = "(H, 2R_1 + 1, ..., 2R_c + 1)" if self.joint else "(H, c, 2R + 1)"
        require_tensor("table", self.table, shape, 2)
        fits = (
            self.table.ndim == axes + 1
            if self.joint
            else self.table.ndim == 3 and self.table.shape[1] == axes
        )
        if not fits or any(side % 2 == 0 for side in self.table.shape[1 if self.joint else 2 :]):
            raise ValueError(
                f"table must have shape {shape}, with c = {axes} axes, not {tuple(self.table.shape)}"
            )

    def _term(self, layout: Layout) -> Term:
        Grid._validate(self)
        for name, role in _COORD_ROLES.items():
            role.check("Grid", name, getattr(self, name), layout)
        _TABLE.check("Grid", "table", self.table.flatten(1), layout)
        return self._between(self.coords, self.key_coords, layout.batch)

    def block(self, rows: slice, cols: slice) -> Tensor:
        """The bias between queries `rows` and keys `cols`, `(..., H, rows, cols)`."""
        term = self._between(self.coords[..., rows, :], self.key_coords[..., cols, :], None)
        return term.cast(torch.promote_types(self.table.dtype, torch.float32)).formula(rows, cols)

    def _between(self, coords: Tensor, key_coords: Tensor, batch: tuple[int, ...] | None) -> Term:
        reaches = [side // 2 for side in self.table.shape[1 if self.joint else 2 :]]
        coords, key_coords = grid_coords(coords, key_coords, max(reaches))
        operands = {
            "coords": _COORD_ROLES["coords"].shaped(coords, batch),
            "key_coords": _COORD_ROLES["key_coords"].shaped(key_coords, batch),
            "table": self.table.flatten(1),
        }
        if not self.joint:
            return Term(Grid, operands, {})
        operands["reaches"] = torch.tensor([reaches], dtype=torch.int32, device=coords.device)
        return Term(_JointGrid, operands, {})

    @staticmethod
    def _pair(coords: Tensor, key_coords: Tensor, table: Tensor) -> Tensor:
        side = len(table) // len(coords)
        offsets = (key_coords - coords).clamp(-(side // 2), side // 2)
        entries = [table[offsets[axis] + (axis * side + side // 2)] for axis in range(len(coords))]
        return sum(entries[1:], entries[0])

    @classmethod
    def _cpu_kernel(cls, term: Term) -> str:
        return "grid"

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        axes = term.operands["coords"].shape[-1]
        return _ball_around_the_visible(term, term.operands["table"].chunk(axes, 1))


def _ball_around_the_visible(term: Term, along: Iterable[Tensor]) -> Term | None:
    """If the table ends in -inf on every side. `along` has a matrix for each axis, with a column for each offset."""
    farthest = []
    for table in along:
        (first, last), reach = visible_columns(table), table.shape[1] // 2
        if first == 0 or last == 2 * reach:
            return None
        farthest.append(max(reach - first, last - reach))
    clouds = [term.operands[name] for name in _COORD_ROLES]
    exact = all(cloud.abs().max() <= _EXACT_IN_FLOAT32 for cloud in clouds)
    points, key_points = (cloud.float() if exact else cloud.double() for cloud in clouds)
    return hard_radius({"points": points, "key_points": key_points}, math.hypot(*farthest) * (1 + ROUNDING))
