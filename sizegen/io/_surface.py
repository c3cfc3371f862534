"""From vertices and polygons to a checked mesh of distinct triangles."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sizegen.io._contents import Mesh, PointCloud
from sizegen.io._messages import counted

# Ear clipping takes time quadratic in the corners.
MAX_CONCAVE_CORNERS = 2000

Polygons = list[NDArray[Any]]  # one (faces, corners) array of vertex indices for each number of corners


class Geometry(NamedTuple):
    """A mesh file as parsed, unchecked. `polygons` count from 0; the file calls that vertex `first_index`."""

    vertices: NDArray[Any]
    polygons: Polygons
    notes: tuple[str, ...] = ()
    first_index: int = 0


def by_corner_count(faces: Iterable[Sequence[Any]]) -> Polygons:
    groups = defaultdict(list)
    for face in faces:
        groups[len(face)].append(face)
    return [np.array(group, dtype=np.float64) for group in groups.values()]


def require_finite(points: NDArray[np.float64], noun: str) -> None:
    bad = np.flatnonzero(~np.isfinite(points).all(axis=1))
    if bad.size:
        raise ValueError(
            f"NaN or infinite coordinates in {bad.size:,} of {len(points):,} {noun}; "
            f"the first is number {bad[0] + 1:,}, counting from 1"
        )


def mesh_or_points(geometry: Geometry, kind: str | None) -> Mesh | PointCloud:
    vertices = np.array(geometry.vertices, dtype=np.float64)
    if not vertices.size:
        raise ValueError("the file has no vertices")
    require_finite(vertices, "vertices")
    polygons = [group for group in geometry.polygons if len(group)]
    if polygons and kind != "points":
        return _build_mesh(vertices, polygons, list(geometry.notes), geometry.first_index)
    if kind == "mesh":
        raise ValueError("the file has vertices but no faces, so it holds points and not a mesh")
    reason = f"Ignored {counted(sum(map(len, polygons)), 'face')}" if polygons else "The file has no faces"
    return PointCloud(vertices, (*geometry.notes, f"{reason}: the vertices are the points."))


def _build_mesh(
    vertices: NDArray[np.float64], polygons: Polygons, notes: list[str], first_index: int
) -> Mesh:
    for group in polygons:
        _check_indices(group, len(vertices), first_index)
    if short := sum(len(group) for group in polygons if group.shape[1] < 3):
        raise ValueError(f"{counted(short, 'face')} with fewer than three corners: truncated or damaged")
    if split := sum(len(group) for group in polygons if group.shape[1] > 3):
        notes.append(f"Split {counted(split, 'polygon')} into triangles.")

    with np.errstate(over="ignore", invalid="ignore"):
        listed = np.concatenate([_triangulate(vertices, group.astype(np.int64)) for group in polygons])
        faces = listed[_first_of_each(vertices, listed)]
        a, b, c = (vertices[corner] for corner in faces.T)
        areas = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    area = float(areas.sum())
    if not np.isfinite(area):
        raise ValueError("the coordinates are so large that the area overflows; rescale them")
    if area == 0:
        raise ValueError("every face has zero area; pass --kind points to read the vertices")

    if repeats := len(listed) - len(faces):
        notes.append(f"Dropped {counted(repeats, 'repeated triangle')}.")
    if flat := int((areas == 0).sum()):
        notes.append(f"Kept {counted(flat, 'triangle')} of zero area.")
    if unused := int((np.bincount(listed.ravel(), minlength=len(vertices)) == 0).sum()):
        notes.append(f"Kept {counted(unused, 'vertex', 'vertices')} that no face uses.")
    return Mesh(vertices, faces, area, tuple(notes))


def _check_indices(group: NDArray[Any], num_vertices: int, first_index: int) -> None:
    bad = ~((group >= 0) & (group < num_vertices) & (group == np.floor(group)))
    if bad.any():
        raise ValueError(
            f"face index {float(group[bad][0]) + first_index:.15g} is out of range: "
            f"the vertices are numbered {first_index} to {num_vertices - 1 + first_index}"
        )


def _row_ranks(rows: NDArray[Any]) -> NDArray[np.int64]:
    """Equal rows get equal numbers; several times faster than `np.unique(axis=0)`."""
    order = np.lexsort(rows.T)
    ordered = rows[order]
    ranks = np.zeros(len(rows), dtype=np.int64)
    ranks[order[1:]] = np.cumsum((ordered[1:] != ordered[:-1]).any(axis=1))
    return ranks


def _first_of_each(vertices: NDArray[np.float64], faces: NDArray[np.int64]) -> NDArray[np.intp]:
    # By position, not index: ModelNet gives the back of a face vertices of its own.
    positions = np.sort(_row_ranks(vertices)[faces], axis=1)
    return np.sort(np.unique(_row_ranks(positions), return_index=True)[1])


def _triangulate(vertices: NDArray[np.float64], polygons: NDArray[np.int64]) -> NDArray[np.int64]:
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
    if len(corners) > MAX_CONCAVE_CORNERS:
        raise ValueError(
            f"a concave face has {len(corners):,} corners, over the limit of {MAX_CONCAVE_CORNERS:,}; "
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
