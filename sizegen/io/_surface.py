"""From vertices and polygons to a checked mesh of distinct triangles."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sizegen._messages import counted
from sizegen.io._contents import Mesh, PointCloud
from sizegen.io._triangles import first_of_each, triangulate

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

    # Tiny coordinates are scaled up by a power of two, which is exact, so that their products do not vanish.
    exponent = min(int(np.frexp(np.abs(vertices).max())[1]), 0)
    scaled = np.ldexp(vertices, -exponent)
    with np.errstate(over="ignore", invalid="ignore"):
        listed = np.concatenate([triangulate(scaled, group.astype(np.int64)) for group in polygons])
        faces = listed[first_of_each(vertices, listed)]
        a, b, c = (scaled[corner] for corner in faces.T)
        areas = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    area = math.ldexp(areas.sum(), 2 * exponent)
    if not np.isfinite(area):
        raise ValueError("the coordinates are so large that the area overflows; rescale them")
    if not areas.any():
        raise ValueError("every face has zero area; pass --kind points to read the vertices")
    if area == 0:
        raise ValueError("the coordinates are so small that the area underflows; rescale them")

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
