"""The base class of the encodings of a distance between points, which take options such as `cell`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sizegen._bias.encoding import Encoding
from sizegen._bias.periodic import check_cell, periodic_operands, validate_cell
from sizegen._bias.points import POINT_ROLES, validate_points
from sizegen._bias.roles import Layout
from sizegen._bias.term import Term
from sizegen._checks import require_tensor


class Part(NamedTuple):
    """The tokens that a term is wanted for."""

    dtype: torch.dtype
    spans: tuple[slice, slice] | None = None  # of the queries, and of the keys; by default, all
    segments: tuple[Tensor | None, Tensor | None] = (None, None)

    def of(self, of_queries: Tensor, of_keys: Tensor) -> tuple[Tensor, Tensor]:
        if self.spans is None:
            return of_queries, of_keys
        return of_queries[..., self.spans[0], :], of_keys[..., self.spans[1], :]


class OfPoints(Encoding):
    """Without options it has kernels of its own. With any, it stands for the term that `_with_options` makes."""

    points: Tensor
    key_points: Tensor
    # Only those that the constructor got. Older pickles have none, and a subclass may have a `cell` of its own.
    _options: tuple[str, ...] = ()
    _is_of_distance = True

    def _keep(self, points: Tensor, key_points: Tensor | None, **options: Any) -> None:
        self.points = points
        self.key_points = points if key_points is None else key_points
        for name, value in options.items():
            if value is not None:
                setattr(self, name, value)
                self._options = (*self._options, name)

    def _option(self, name: str) -> Any:
        return getattr(self, name) if name in self._options else None

    def _with_options(self, part: Part) -> Term:
        """Its operands are shaped as a user's would be."""
        raise NotImplementedError

    def _geometry(self, part: Part, radius: float = 0.0) -> dict[str, Tensor]:
        """The operands of `POINT_ROLES`; or, with a cell, of `PERIODIC_ROLES`."""
        clouds, cell = part.of(self.points, self.key_points), self._option("cell")
        if cell is None:
            return {"points": clouds[0], "key_points": clouds[1]}
        return periodic_operands(clouds, part.segments, cell, part.dtype, radius)

    def _validate(self) -> None:
        super()._validate()
        self._validate_geometry()

    def _validate_points(self) -> None:
        for name, role in POINT_ROLES.items():
            require_tensor(name, getattr(self, name), role.shape, role.dims)
        self._validate_geometry()

    def _validate_geometry(self) -> None:
        validate_points(self.points, self.key_points)
        if self._option("cell") is not None:
            validate_cell(self._option("cell"), self.points)

    def _has_options(self) -> bool:
        return bool(self._options) and any(self._option(name) is not None for name in self._options)

    def _term(self, layout: Layout) -> Term:
        plain = super()._term(layout)
        if not self._has_options():
            return plain
        if self._option("cell") is not None:
            check_cell(self._kind.__name__, self._option("cell"), layout)
        key_segments = layout.segments if layout.key_segments is None else layout.key_segments
        term = self._with_options(Part(layout.dtype, None, (layout.segments, key_segments)))
        return _shaped(term, layout.batch)

    def _block(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        if not self._has_options():
            return super()._block(rows, cols, dtype)
        if self._option("cell") is not None:
            dtype = torch.promote_types(dtype, self._option("cell").dtype)
        return _shaped(self._with_options(Part(dtype, (rows, cols))), None).cast(dtype).formula(rows, cols)


def _shaped(term: Term, batch: tuple[int, ...] | None) -> Term:
    operands = {name: role.shaped(term.operands[name], batch) for name, role in term.kind._roles.items()}
    return Term(term.kind, operands, term.numbers)
