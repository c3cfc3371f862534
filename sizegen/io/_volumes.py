"""VTK, VTU and Gmsh through meshio. The surface of a volume mesh is its boundary."""

import re

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import Mesh, PointCloud
from sizegen.io._errors import parsing, require_library
from sizegen.io._isolated import parse_isolated
from sizegen.io._rows import require_count
from sizegen.io._source import MAX_BYTES, Source
from sizegen.io._surface import mesh_or_points, row_ranks, strip_triangles

# The corners of each face of a cell. A curved cell, such as a tetra10, lists its corners first.
_SURFACES = {"triangle": ["012"], "quad": ["0123"], "pixel": ["0132"]}
_VOLUMES = {
    "tetra": ["021", "013", "123", "032"],
    "pyramid": ["0321", "014", "124", "234", "304"],
    "wedge": ["021", "345", "0143", "1254", "2035"],
    "hexahedron": ["0321", "4567", "0154", "1265", "2376", "3047"],
}
_VTK_SECTION = rb"(?m)^(?=(?:VERTICES|LINES|POLYGONS|TRIANGLE_STRIPS|POINT_DATA|CELL_DATA) +\d)"


def read_gmsh(source: Source) -> Mesh | PointCloud:
    data = _without_mark(source)
    if re.match(rb"\$MeshFormat\s+\S+\s+0\s", data):  # text, where meshio allows no blank line
        data = re.sub(rb"[\r\n]\s+", b"\n", data)
    points, blocks = _parse("Gmsh", data)
    if b"$EndElements" not in data:
        raise ValueError("the file has no $EndElements: it is truncated")
    return _surface(source, points, blocks)


def read_vtu(source: Source) -> Mesh | PointCloud:
    data = _without_mark(source)
    if data.count(b"<Piece ") > 1:  # meshio would keep the cells of the last
        raise ValueError("the grid is in several pieces; merge them, as ParaView's Merge Blocks does")
    # Versions from 2 on differ in nothing that is read, but meshio refuses them.
    return _surface(source, *_parse("VTU", re.sub(rb'(<VTKFile[^>]* version=")2\.\d', rb"\g<1>1.0", data)))


def read_vtk(source: Source) -> Mesh | PointCloud:
    geometry, *sections = re.split(_VTK_SECTION, _without_mark(source))
    is_text = re.search(rb"(?im)^ASCII\s", geometry[:1000])
    if b"DATASET POLYDATA" not in geometry:
        if types := re.search(rb"(?s)\nCELL_TYPES +(\d+)[ \t\r]*\n?(.*)", geometry):  # meshio allows too few
            listed = len(types[2].split()) if is_text else len(types[2]) // 4
            require_count(int(types[1]), min(int(types[1]), listed), "cells")
        return _surface(source, *_parse("VTK", geometry))
    # meshio reads no POLYDATA, so each list of faces is handed to it as a grid of polygons.
    geometry, cells = geometry.replace(b"DATASET POLYDATA", b"DATASET UNSTRUCTURED_GRID"), []
    faces = [section for section in sections if section.startswith((b"POLYGONS", b"TRIANGLE_STRIPS"))]
    if not faces:  # an empty list, in the syntax before version 5.1
        geometry, faces = geometry.replace(b"Version 5.1", b"Version 4.2", 1), [b"POLYGONS 0 0\n"]
    has_offsets = b"Version 5.1" in geometry[:40]
    for section in faces:
        with parsing("VTK"):
            keyword, count, rest = section.split(maxsplit=2)
            polygons = int(count) - has_offsets
        source.require_room(polygons, "faces")
        ending = b"\nCELL_TYPES %d\n%s\n" % (polygons, (b"7\n" if is_text else b"\0\0\0\7") * polygons)
        points, blocks = _parse("VTK", b"%sCELLS %s %s%s" % (geometry, count, rest, ending))
        cells += blocks if keyword == b"POLYGONS" else [("polygon", strip_triangles(b)) for _, b in blocks]
    return _surface(source, points, cells)


def _without_mark(source: Source) -> bytes:
    return source.data().removeprefix(b"\xef\xbb\xbf").lstrip()


def _parse(format_name: str, data: bytes) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    require_library("meshio")
    arrays = parse_isolated(format_name, data, MAX_BYTES)
    if arrays["points"].shape[1:] not in ((2,), (3,)):
        raise ValueError("the file has no points: it is truncated")
    return arrays.pop("points"), [(name.split()[1], cells) for name, cells in arrays.items()]


def _surface(source: Source, points: np.ndarray, blocks: list[tuple[str, np.ndarray]]) -> Mesh | PointCloud:
    polygons, sides, volumes = [], [], 0
    for name, cells in blocks:
        if (kind := name.rstrip("0123456789")) == "polygon":
            polygons.append(cells)
        elif kind in _SURFACES:
            polygons += [cells[:, list(map(int, face))] for face in _SURFACES[kind]]
        elif kind in _VOLUMES:
            sides += [cells[:, list(map(int, face))] for face in _VOLUMES[kind]]
            volumes += len(cells)
        else:
            raise ValueError(f"cells of the type {quoted(name)} are not read; export the surface")
    if any(name[-1].isdigit() for name, _ in blocks):
        source.notes.append("Read curved cells as flat between their corners.")
    if volumes:
        source.notes.append(f"Took the boundary of {counted(volumes, 'volume cell')} as the surface.")
        polygons = []
        for size in sorted({side.shape[1] for side in sides}):
            faces = np.vstack([side for side in sides if side.shape[1] == size])
            ranks = row_ranks(np.sort(faces))
            polygons.append(faces[np.bincount(ranks)[ranks] == 1])
    return mesh_or_points(source, np.pad(points, ((0, 0), (0, 3 - points.shape[1]))), polygons)
