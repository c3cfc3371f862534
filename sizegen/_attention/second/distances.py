"""The distances between points, with their two derivatives written out. Autograd takes four times the operations.

A pair's difference d has the length r and the direction u. A prime marks a rate of change, as in softmax.py, and
g is the gradient of r. Then r' = u . d', the gradient of d is g u, and its rate is g' u + g (d' - r' u) / r.
Where r is 0, so are u and every derivative. The coordinates' axis comes before those of the rows and the keys.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._attention.second.tiles import Tiles
from sizegen._bias import PERIODIC_ROLES, Term, distances

LENGTHS = "lengths"  # stands in place of the operands that only make distances
MOVING = ("points", "key_points", "cell")


class Geometry:
    """The points and any cell of a term that is a function of distance."""

    def __init__(self, term: Term) -> None:
        names = [name for name in (*MOVING, "fractions", "key_fractions") if name in term.operands]
        self.operands = {name: term.operands[name].detach().contiguous() for name in names}
        for name in names[len(MOVING) :]:  # a point that is NaN stays so, but must not spoil the cell's rate
            self.operands[name] = self.operands[name].nan_to_num(0, 0, 0)
        # The kernels square a periodic difference as it is.
        self.squares_fit = "cell" in names or all(map(_squares_fit, self.operands.values()))

    def equals(self, other: "Geometry") -> bool:
        return self.operands.keys() == other.operands.keys() and all(
            x.equal(other.operands[name]) for name, x in self.operands.items()
        )

    def on(self, tiles: Tiles) -> "Separations":
        own = _shares(self.operands, tiles)
        shifts = _between(-own["fractions"], -own["key_fractions"]).round_() if "cell" in own else None
        vectors = _vectors(own, shifts)
        if not self.squares_fit:
            return Separations(vectors, distances(own["points"], own["key_points"], vectors.dtype), shifts)
        return Separations(vectors, _dot(vectors, vectors).sqrt_(), shifts)


def geometry_of(term: Term, known: Sequence[Geometry] = ()) -> Geometry | None:
    """Terms often share their points, and then their distances are made once."""
    if not term.kind._is_of_distance:
        return None
    own = Geometry(term)
    return next(filter(own.equals, known), own)


class Separations(NamedTuple):
    vectors: Tensor  # d, `(N, 1, c, rows, keys)`
    lengths: Tensor
    shifts: Tensor | None  # how many of each lattice vector d holds


class Motion:
    """Of separations, as some of the operands in `MOVING` follow their directions."""

    def __init__(self, separations: Separations, directions: Mapping[str, Tensor], tiles: Tiles) -> None:
        self.shifts, self.inverse = separations.shifts, separations.lengths.reciprocal().nan_to_num_(0, 0)
        self.units = (separations.vectors * self.inverse.unsqueeze(-3)).nan_to_num_(0)
        self.vectors = self.lengths = None  # d' and r'
        if directions:
            own, (count, _, axes, rows, keys) = _shares(directions, tiles), self.units.shape
            for name, tokens in (("points", rows), ("key_points", keys)):
                own.setdefault(name, self.units.new_zeros(()).expand(count, 1, tokens, axes))
            self.vectors = _vectors(own, self.shifts)
            self.lengths = _dot(self.units, self.vectors)

    def rates(self, gradient: Tensor | None, rate: Tensor, of_cell: bool) -> dict[str, Tensor]:
        """Those of the operands' gradients, from g and g'."""
        if gradient is None or self.vectors is None or self.lengths is None:
            pulls = self.units * rate.unsqueeze(-3)
        else:
            bend = gradient * self.inverse
            pulls = self.units * rate.addcmul(bend, self.lengths, value=-1).unsqueeze(-3)
            pulls.addcmul_(self.vectors, bend.unsqueeze(-3))
        rates = {"points": pulls.sum(-1).mT, "key_points": pulls.sum(-2).neg_().mT}
        if of_cell and self.shifts is not None:
            rates["cell"] = (self.shifts.transpose(2, 3) @ pulls.movedim(2, -1)).flatten(-2)
        return rates


def _shares(operands: Mapping[str, Tensor], tiles: Tiles) -> dict[str, Tensor]:
    return {name: tiles.take(PERIODIC_ROLES[name], x) for name, x in operands.items()}


def _between(of_rows: Tensor, of_keys: Tensor) -> Tensor:
    return of_rows.mT.contiguous()[..., None] - of_keys.mT.contiguous()[..., None, :]


def _vectors(operands: Mapping[str, Tensor], shifts: Tensor | None) -> Tensor:
    """Linear in the operands, so it gives d' too."""
    vectors = _between(operands["points"], operands["key_points"])
    if shifts is not None and "cell" in operands:
        lattice = operands["cell"].mT.contiguous()[..., None].split(vectors.shape[2], 2)
        for shift, vector in zip(shifts.split(1, 2), lattice, strict=True):
            vectors.addcmul_(shift, vector)
    return vectors


def _dot(left: Tensor, right: Tensor) -> Tensor:
    (x, y), *others = zip(left.unbind(2), right.unbind(2), strict=True)
    total = x * y
    for x, y in others:
        total.addcmul_(x, y)
    return total


def _squares_fit(points: Tensor) -> bool:
    """Whether the square of every difference between such points is 0 or a normal number, with room to add."""
    limits, sizes = torch.finfo(points.dtype), points.abs()
    return bool(
        ((sizes == 0) | ((sizes > 2 * limits.tiny**0.5 / limits.eps) & (sizes < limits.max**0.4))).all()
    )
