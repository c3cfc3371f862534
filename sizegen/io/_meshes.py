"""OFF, OBJ and STL. trimesh would read a truncated file as a smaller mesh, and cover concave faces wrongly."""

import re

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import Mesh, PointCloud
from sizegen.io._rows import Line, Rows, read_rows, require_count, require_end, take_rows
from sizegen.io._source import Source
from sizegen.io._surface import mesh_or_points

_OBJ_APPEARANCE = ("vt", "vn", "g", "o", "s", "usemtl", "mtllib")


def read_off(source: Source) -> Mesh | PointCloud:
    lines = source.lines()
    # ModelNet leaves no space after the keyword, and some files leave the keyword out.
    counts = re.sub(r"(?i)^(ST)?C?N?OFF\s*", "", next(lines, (0, ""))[1]) or next(lines, (0, ""))[1]
    if not (header := re.fullmatch(r"(\d+)\s+(\d+)(\s+\d+)?", counts)):
        raise ValueError("the file does not start with OFF and the numbers of vertices and faces")
    vertices = take_rows(source, lines, int(header[1]), "vertex", 3).first(3)
    values, starts, lengths, _ = take_rows(source, lines, int(header[2]), "face", 1)
    require_end(source, lines)
    corners = values[starts]  # a colour may follow them
    if not (is_whole := (corners < lengths) & (corners == np.abs(corners.round()))).all():
        raise ValueError(
            f"face {is_whole.argmin() + 1:,} is truncated or does not start with its corner count"
        )
    return mesh_or_points(source, vertices, Rows(values, starts + 1, corners.astype(np.int64)).by_length())


def read_obj(source: Source) -> Mesh | PointCloud:
    vertices: list[Line] = []
    faces, vertices_so_far, unread = [], [], []
    for number, line in enumerate(source.document("OBJ").replace("\\\n", " ").split("\n"), 1):
        keyword, _, values = " ".join(line.partition("#")[0].lower().split()).partition(" ")
        if keyword == "v":
            vertices.append((number, values))
        elif keyword == "f":
            faces.append((number, re.sub(r"/\S*", "", values)))
            vertices_so_far.append(len(vertices))
        elif keyword and keyword not in _OBJ_APPEARANCE:
            unread.append(line.strip())
    if unread:
        source.notes.append(f"Ignored {counted(len(unread), 'line')} such as {quoted(unread[0])}.")
    indices, starts, lengths, _ = read_rows(faces, "a face", whole=True)
    # A negative index counts back from the last vertex before the face.
    relative = indices + np.repeat(vertices_so_far, lengths)
    polygons = Rows(np.where((indices < 0) & (relative >= 0), relative, indices - 1), starts, lengths)
    return mesh_or_points(source, read_rows(vertices, "a vertex", 3).first(3), polygons.by_length(), 1)


def read_stl(source: Source) -> Mesh | PointCloud:
    # The first word settles nothing: many binary files also start with "solid".
    if b"\0" in source.start[:84]:
        declared = int.from_bytes(source.start[80:84], "little")
        require_count(84 + 50 * declared, source.size, f"bytes, for {counted(declared, 'triangle')}")
        corners = np.frombuffer(source.data(), "(3,)<f4, (3,3)<f4, <u2", offset=84)["f1"].reshape(-1, 3)
    else:
        lines = list(enumerate(map(str.strip, source.document("text STL").lower().split("\n")), 1))
        if not re.match(r"end\s*solid", next((t for _, t in reversed(lines) if t and t[0] != "#"), "")):
            raise ValueError("the last line is not 'endsolid': the file is truncated or not STL")
        vertices = ((n, text[6:].partition("#")[0]) for n, text in lines if text[:7].strip() == "vertex")
        corners = read_rows(vertices, "a vertex", 3).first(3)
        if len(corners) != 3 * (facets := sum(text.startswith("facet") for _, text in lines)):
            raise ValueError(f"not every one of its {counted(facets, 'facet')} has three vertices")
    return mesh_or_points(source, corners, [np.arange(len(corners)).reshape(-1, 3)])
