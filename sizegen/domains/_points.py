"""A user's own geometry: a triangle mesh or a point cloud."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import cKDTree

from sizegen._digest import digest
from sizegen.domains._base import Domain, Tokens, draw_indices, lift, uniform

_PIECES_PER_TOKEN = 32  # of a mesh, before they are merged into a rule
_MAX_BLUR = 2**-18  # of a shape's width: float32 errs by this about a hundred widths from the origin


class MeshSurface(Domain):
    """The surface of a triangle mesh, sampled by area. `vertices` is (V, 3) and `faces` is (F, 3).

    It is centred and scaled to the unit ball. `normalise=False` keeps the given coordinates, for a model that
    was trained on those.
    """

    num_features = 4
    dimension = 2

    def __init__(
        self, vertices: ArrayLike, faces: ArrayLike, *, normalise: bool = True, name: str = "mesh"
    ) -> None:
        vertices, faces = _coordinates("vertices", vertices), np.asarray(faces)
        if vertices.shape[1] != 3:
            raise ValueError(f"vertices must have shape (V, 3), got {vertices.shape}")
        if faces.ndim != 2 or faces.shape[1] != 3 or not len(faces) or faces.dtype.kind not in "iu":
            raise ValueError(f"faces must be integers of shape (F, 3), got {faces.dtype} {faces.shape}")
        if faces.min() < 0 or faces.max() >= len(vertices):
            raise ValueError(f"faces must index the {len(vertices)} vertices")
        corners = _near_one(vertices[faces]) if normalise else _within_float32(name, vertices[faces])
        areas = _areas(corners)
        if not areas.any():
            raise ValueError(f"{name}: the surface has no area")
        corners, areas = corners[areas > 0], areas[areas > 0]
        if normalise:
            corners = _in_unit_ball(corners, np.average(corners.mean(1), axis=0, weights=areas))
        self.name, self._corners, self._areas, self._normalised = name, corners, areas, normalise
        self._digest = digest(vertices, faces.astype(np.int64))

    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        faces = draw_indices(torch.from_numpy(self._areas), n, generator)
        a, b, c = torch.from_numpy(self._corners)[faces.cpu()].to(generator.device).unbind(1)
        depth, across = uniform(generator, n, 1).sqrt(), uniform(generator, n, 1)
        points = a.lerp(b.lerp(c, across), depth).float()
        return Tokens(lift(points), points)

    def quadrature(self, size: int) -> Tokens:
        pieces = _bisect(self._corners, _PIECES_PER_TOKEN * size)
        return _merge(pieces.mean(1), _areas(pieces), size)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "kind": "mesh", "digest": self._digest} | _scaling(self._normalised)


class PointSet(Domain):
    """The uniform measure on the rows of `points`, (N, c). Samples are drawn with replacement.

    `dimension` is the intrinsic one. It defaults to c, for which the bound is valid but may be loose.
    `normalise` is as in `MeshSurface`.
    """

    def __init__(
        self, points: ArrayLike, *, dimension: int | None = None, normalise: bool = True, name: str = "points"
    ) -> None:
        points = _coordinates("points", points)
        if (points == points[0]).all():
            raise ValueError(f"{name}: all points coincide")
        self.name = name
        self.num_features = points.shape[1] + 1
        self.dimension = dimension or points.shape[1]
        if normalise:
            scaled = _near_one(points)
            if (scaled == scaled[0]).all():
                raise ValueError(
                    f"{name}: the points coincide beside their distance from the origin; centre them"
                )
            self._points = _in_unit_ball(scaled, scaled.mean(0))
        else:
            self._points = _within_float32(name, points).copy()
        self._normalised = normalise
        self._digest = digest(points)

    def __len__(self) -> int:
        return len(self._points)

    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        rows = torch.randint(len(self._points), (n,), generator=generator, device=generator.device)
        points = torch.from_numpy(self._points)[rows.cpu()].float().to(generator.device)
        return Tokens(lift(points), points)

    def quadrature(self, size: int) -> Tokens:
        return _merge(self._points, np.ones(len(self._points)), size)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "kind": "points", "digest": self._digest} | _scaling(self._normalised)


def _scaling(normalised: bool) -> dict[str, Any]:
    return {} if normalised else {"normalise": False}


def _coordinates(argument: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values, dtype=np.float64)
    if array.ndim != 2 or not array.size:
        raise ValueError(f"{argument} must be a non-empty matrix, got shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{argument} must be finite")
    return array


def _near_one(values: np.ndarray) -> np.ndarray:
    """Scaled by a power of two, which is exact, so that their squares neither overflow nor vanish."""
    return np.ldexp(values, -np.frexp(np.abs(values).max())[1])


def _in_unit_ball(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    rows = points.reshape(-1, len(centre))
    # The rounding of a large constant coordinate's mean could outweigh all the others.
    centred = _near_one(points - centre.clip(rows.min(0), rows.max(0)))
    return centred / np.linalg.norm(centred, axis=-1).max()


def _within_float32(name: str, points: np.ndarray) -> np.ndarray:
    """Tokens are float32, so coordinates that are kept as they are must survive that."""
    limits, rows = np.finfo(np.float32), points.reshape(-1, points.shape[-1])
    if np.abs(rows).max() > limits.max:
        raise ValueError(f"{name}: the coordinates overflow float32; rescale them")
    if np.ptp(rows.astype(np.float32).astype(np.float64), axis=0).max() < limits.tiny:
        raise ValueError(f"{name}: all points coincide in float32; centre and rescale them")
    if (blur := np.abs(rows.astype(np.float32) - rows).max()) > _MAX_BLUR * np.ptp(rows, axis=0).max():
        warnings.warn(
            f"{name}: float32 moves these coordinates by up to {blur:.2g}, as they are far from the origin; "
            "subtract a nearby point from them first",
            stacklevel=3,
        )
    return points


def _areas(corners: np.ndarray) -> np.ndarray:
    a, b, c = corners.swapaxes(0, 1)
    return np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2


def _bisect(corners: np.ndarray, count: int) -> np.ndarray:
    """Halves triangles across their longest edge until none has much over 1 / `count` of the error.

    A centroid rule errs by about area x length^2, so the long slivers of CAD meshes get more pieces than
    their area alone would earn.
    """
    while True:
        squared_edges = np.square(corners - np.roll(corners, -1, axis=1)).sum(-1)
        error = _areas(corners) * squared_edges.max(1)
        split = error > 3 * error.sum() / count
        if not split.any():
            return corners
        order = (squared_edges[split].argmax(1)[:, None] + np.arange(3)) % 3
        a, b, c = np.take_along_axis(corners[split], order[..., None], axis=1).swapaxes(0, 1)
        middle = (a + b) / 2
        corners = np.concatenate([corners[~split], np.stack([a, middle, c], 1), np.stack([middle, b, c], 1)])


def _merge(points: np.ndarray, masses: np.ndarray, size: int) -> Tokens:
    """One token for each leaf of a k-d tree, with the leaf's mass, mean position and mean features."""
    columns = np.column_stack([np.ones(len(points)), points, lift(torch.from_numpy(points)).numpy()])
    columns *= masses[:, None] / masses.sum()
    if len(points) > size:
        tree = cKDTree(points, leafsize=-(-len(points) // size))
        starts, nodes = [], [tree.tree]
        while nodes:
            node = nodes.pop()
            if node.lesser is None:
                starts.append(node.start_idx)
            else:
                nodes += [node.greater, node.lesser]
        columns = np.add.reduceat(columns[tree.indices], starts)
    weights, positions, features = torch.from_numpy(columns).tensor_split([1, 1 + points.shape[1]], dim=1)
    return Tokens((features / weights).float(), (positions / weights).float(), weights=weights[:, 0].float())
