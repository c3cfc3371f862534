"""From vertices and polygons to a checked mesh of distinct triangles."""

import math

import numpy as np

from sizegen._messages import counted
from sizegen.io._contents import Mesh, PointCloud
from sizegen.io._points import finite_cloud, require_finite
from sizegen.io._source import Source

_MAX_CONCAVE_CORNERS = 50_000  # ear clipping may take time quadratic in the corners


def mesh_or_points(
    source: Source, vertices: np.ndarray, polygons: list[np.ndarray], first_index: int = 0
) -> Mesh | PointCloud:
    """`polygons` are (faces, corners) arrays of indices from 0. The file calls that vertex `first_index`."""
    vertices, polygons = np.asarray(vertices, np.float64), [group for group in polygons if len(group)]
    if not vertices.size:
        raise ValueError("the file has no vertices")
    if not polygons and source.options.kind == "mesh":
        raise ValueError("the file has vertices but no faces, so it holds points and not a mesh")
    if not polygons or source.options.kind == "points":
        reason = (
            f"Ignored {counted(sum(map(len, polygons)), 'face')}" if polygons else "The file has no faces"
        )
        source.notes.append(f"{reason}: the vertices are the points.")
        return finite_cloud(source, vertices)
    is_used = np.zeros(len(vertices), bool)
    for group in polygons:
        if group.shape[1] < 3:
            raise ValueError(
                f"{counted(len(group), 'face')} with fewer than three corners: truncated or damaged"
            )
        if (bad := group[~((group >= 0) & (group < len(vertices)) & (group == np.floor(group)))]).size:
            numbering = f"the vertices are numbered {first_index} to {len(vertices) - 1 + first_index}"
            raise ValueError(f"face index {float(bad[0]) + first_index:.15g} is out of range: {numbering}")
        is_used[group.astype(np.int64)] = True
    # A depth camera keeps a vertex for each pixel, and joins only those that it measured.
    is_finite = np.isfinite(vertices).all(axis=1)
    require_finite(is_finite | ~is_used, "vertices")
    polygons = [(is_finite.cumsum() - 1)[group.astype(np.int64)] for group in polygons]
    return _build_mesh(source.notes, finite_cloud(source, vertices).points, polygons, int(is_used.sum()))


def _build_mesh(notes: list[str], vertices: np.ndarray, polygons: list[np.ndarray], used: int) -> Mesh:
    # Tiny coordinates are scaled up by a power of two, which is exact, so that their products do not vanish.
    exponent = min(int(np.frexp(np.abs(vertices).max())[1]), 0)
    scaled = np.ldexp(vertices, -exponent)
    # By position, not index: ModelNet gives the back of a face vertices of its own.
    positions = row_ranks(vertices)
    listed = np.concatenate([_triangulate(scaled, positions, group) for group in polygons])
    faces = listed[np.sort(np.unique(row_ranks(np.sort(positions[listed])), return_index=True)[1])]
    a, b, c = scaled[faces.T]
    areas = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    area = math.ldexp(areas.sum(), 2 * exponent)
    if not areas.any():
        raise ValueError("every face has zero area; pass --kind points to read the vertices")
    if not 0 < area < math.inf:
        raise ValueError(f"the area {'overflows' if area else 'underflows'} float64; rescale the coordinates")
    if split := sum(len(group) for group in polygons if group.shape[1] > 3):
        notes.append(f"Split {counted(split, 'polygon')} into triangles.")
    if repeats := len(listed) - len(faces):
        notes.append(f"Dropped {counted(repeats, 'repeated triangle')}.")
    if flat := int((areas == 0).sum()):
        notes.append(f"Kept {counted(flat, 'triangle')} of zero area.")
    if unused := len(vertices) - used:
        notes.append(f"Kept {counted(unused, 'vertex', 'vertices')} that no face uses.")
    return Mesh(vertices, faces, area, tuple(notes))


def row_ranks(rows: np.ndarray) -> np.ndarray:
    """Equal rows get equal numbers; several times faster than `np.unique(axis=0)`."""
    order = np.lexsort(rows.T)
    ordered, ranks = rows[order], np.zeros(len(rows), dtype=np.int64)
    ranks[order[1:]] = np.cumsum((ordered[1:] != ordered[:-1]).any(axis=1))
    return ranks


def _triangulate(vertices: np.ndarray, positions: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """A fan from one corner where that stays inside the polygon, and ear clipping elsewhere."""
    if (size := polygons.shape[1]) == 3:
        return polygons
    from mapbox_earcut import triangulate_float64

    # Start at a corner chosen by position, so that a repeated polygon splits into repeated triangles.
    start = positions[polygons].argmin(axis=1)
    polygons = np.take_along_axis(polygons, (start[:, None] + np.arange(size)) % size, axis=1)
    fans = np.stack(np.broadcast_arrays(polygons[:, :1], polygons[:, 1:-1], polygons[:, 2:]), axis=-1)
    spokes = vertices[polygons[:, 1:]] - vertices[polygons[:, :1]]
    normals = np.cross(spokes[:, :-1], spokes[:, 1:])
    normal = normals.sum(axis=1)
    facing = np.einsum("ptc,pc->pt", normals, normal)
    is_concave = facing.min(axis=1) < -1e-12 * facing.sum(axis=1)
    if is_concave.any() and size > _MAX_CONCAVE_CORNERS:
        raise ValueError(f"a concave face has {size:,} corners, over the limit of {_MAX_CONCAVE_CORNERS:,}")
    triangles = [fans[~is_concave].reshape(-1, 3)]
    for polygon, direction in zip(polygons[is_concave], normal[is_concave], strict=True):
        axis = np.abs(direction).argmax()
        outline = vertices[polygon[:, None], [(axis + 1) % 3, (axis + 2) % 3]] * [1, np.sign(direction[axis])]
        triangles.append(polygon[triangulate_float64(outline, np.array([size], np.uint32))].reshape(-1, 3))
    return np.concatenate(triangles)


def strip_triangles(strips: np.ndarray) -> np.ndarray:
    """Three indices in a row make a triangle, -1 starts a new strip, and every other triangle is flipped."""
    indices = np.pad(strips.astype(np.float64), ((0, 0), (1, 2)), constant_values=-1).ravel()
    places = np.arange(len(indices))
    is_flipped = (places - np.maximum.accumulate(np.where(indices == -1, places, 0)))[:-2] % 2 == 0
    (a, b), c = (
        np.where(is_flipped, (indices[1:-1], indices[:-2]), (indices[:-2], indices[1:-1])),
        indices[2:],
    )
    triangles = np.column_stack([a, b, c])
    # A repeated index only joins two strips.
    return triangles[(triangles != -1).all(axis=1) & (a != b) & (b != c) & (a != c)]
