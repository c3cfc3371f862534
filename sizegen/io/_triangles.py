"""Splitting polygons into triangles, and finding the triangles that repeat."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_CONCAVE_CORNERS = 2000  # ear clipping takes time quadratic in the corners


def _row_ranks(rows: NDArray[Any]) -> NDArray[np.int64]:
    """Equal rows get equal numbers; several times faster than `np.unique(axis=0)`."""
    order = np.lexsort(rows.T)
    ordered = rows[order]
    ranks = np.zeros(len(rows), dtype=np.int64)
    ranks[order[1:]] = np.cumsum((ordered[1:] != ordered[:-1]).any(axis=1))
    return ranks


def first_of_each(vertices: NDArray[np.float64], faces: NDArray[np.int64]) -> NDArray[np.intp]:
    """The indices of the triangles that repeat no earlier one."""
    # By position, not index: ModelNet gives the back of a face vertices of its own.
    positions = np.sort(_row_ranks(vertices)[faces], axis=1)
    return np.sort(np.unique(_row_ranks(positions), return_index=True)[1])


def triangulate(vertices: NDArray[np.float64], polygons: NDArray[np.int64]) -> NDArray[np.int64]:
    """A fan from one corner where that stays inside the polygon, and ear clipping elsewhere."""
    size = polygons.shape[1]
    if size == 3:
        return polygons
    # Start at a corner chosen by position, so that a repeated polygon splits into repeated triangles.
    start = _row_ranks(vertices[polygons.ravel()]).reshape(polygons.shape).argmin(axis=1)
    polygons = np.take_along_axis(polygons, (start[:, None] + np.arange(size)) % size, axis=1)
    fans = np.stack(np.broadcast_arrays(polygons[:, :1], polygons[:, 1:-1], polygons[:, 2:]), axis=-1)
    spokes = vertices[polygons[:, 1:]] - vertices[polygons[:, :1]]
    normals = np.cross(spokes[:, :-1], spokes[:, 1:])
    normal = normals.sum(axis=1)
    facing = np.einsum("ptc,pc->pt", normals, normal)
    for index in np.flatnonzero(facing.min(axis=1) < -1e-12 * facing.sum(axis=1)):
        fans[index] = polygons[index][_clip_ears(vertices[polygons[index]], normal[index])]
    return fans.reshape(-1, 3)


def _clip_ears(corners: NDArray[np.float64], normal: NDArray[np.float64]) -> NDArray[np.int64]:
    if len(corners) > _MAX_CONCAVE_CORNERS:
        raise ValueError(
            f"a concave face has {len(corners):,} corners, over the limit of {_MAX_CONCAVE_CORNERS:,}; "
            "export the mesh as triangles"
        )
    # As complex numbers in the coordinate plane that the polygon faces, running anticlockwise.
    axis = int(np.abs(normal).argmax())
    plane = corners[:, (axis + 1) % 3] + 1j * np.sign(normal[axis]) * corners[:, (axis + 2) % 3]

    def left_of(start: complex, end: complex, points: Any) -> Any:
        return (end - start).real * (points - start).imag - (end - start).imag * (points - start).real

    ring = list(range(len(corners)))
    triangles = []
    misses = 0
    while len(ring) > 3 and misses < len(ring):
        a, b, c = plane[ring[:3]]
        others = plane[ring[3:]]
        others = others[(others != a) & (others != b) & (others != c)]
        covers = (left_of(a, b, others) >= 0) & (left_of(b, c, others) >= 0) & (left_of(c, a, others) >= 0)
        turn = left_of(a, b, c)
        if turn == 0 or (turn > 0 and not covers.any()):
            triangles.append(ring[:3])
            del ring[1]
            misses = 0
        else:
            misses += 1
        ring.append(ring.pop(0))
    # More than a triangle is left only if the outline crosses itself, and then no split is right.
    triangles += [[ring[0], ring[i], ring[i + 1]] for i in range(1, len(ring) - 1)]
    return np.array(triangles)
