"""OFF, OBJ and STL through trimesh.

trimesh reads a truncated file as a smaller mesh, skips lines that are spaced unusually and covers concave
faces wrongly. So each reader checks the counts, hands it tidy text, and keeps polygons whole.
"""

import io
import re

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._errors import parsing
from sizegen.io._source import Source
from sizegen.io._surface import Geometry, by_corner_count

# ModelNet leaves no space after the keyword, and some files leave the keyword out.
_OFF_HEADER = re.compile(r"(?:(?:ST)?C?N?OFF)?\s*(\d+) (\d+)(?: \d+)?(?:\n|$)", re.IGNORECASE)
_OBJ_APPEARANCE = ("vt", "vn", "g", "o", "s", "usemtl", "mtllib")
_NOT_DIGITS = re.compile(r"[^-+\d.eE ]")
_WORD = re.compile(r"(?<!\S)(?![-+]?(nan|inf|infinity|[-+\d.e]+)(?!\S))\S+", re.IGNORECASE)


def tidy_lines(text: str) -> list[str]:
    """Without comments, blank lines and uneven spacing."""
    tidy = (" ".join(line.partition("#")[0].split()) for line in text.split("\n"))
    return [line for line in tidy if line]


def match_counts(lines: list[str], counts: dict[str, int]) -> tuple[str, ...]:
    """Check `lines` against the header, dropping a stray last line too short to be a vertex or face."""
    if len(lines) == sum(counts.values()) + 1 and lines[-1].count(" ") < 2:
        return (f"Ignored the stray last line {quoted(lines.pop())}.",)
    if len(lines) != sum(counts.values()):
        declared = " and ".join(f"{count:,} {name}" for name, count in counts.items())
        cause = "the file is truncated or " if len(lines) < sum(counts.values()) else ""
        raise ValueError(
            f"the header declares {declared}, but the data has {counted(len(lines), 'line')}: "
            f"{cause}the header is wrong"
        )
    return ()


def _require_whole_vertices(lines: list[str]) -> None:
    for line in lines:
        if line.count(" ") < 2:
            raise ValueError(f"the vertex {quoted(line)} has fewer than 3 values")
    require_numbers(lines)


def require_numbers(lines: list[str]) -> None:
    """trimesh does not say which line it cannot read."""
    if word := next(filter(None, map(_WORD.search, filter(_NOT_DIGITS.search, lines))), None):
        raise ValueError(f"{quoted(word[0])} in {quoted(word.string)} is not a number")


def _require_whole_faces(lines: list[str]) -> None:
    for line in lines:
        corners = line.partition(" ")[0]
        if not corners.isdecimal() or line.count(" ") < int(corners):
            raise ValueError(f"the face {quoted(line)} is truncated or does not start with its corner count")


def read_off(source: Source) -> Geometry:
    from trimesh.exchange.off import load_off

    _, start = next(source.blocks(), (0, ""))
    header = _OFF_HEADER.match("\n".join(tidy_lines(start)))
    if not header:
        raise ValueError("the file does not start with OFF and the numbers of vertices and faces")
    num_vertices, num_faces = map(int, header.groups())
    source.require_room(num_vertices, "vertices")
    source.require_room(num_faces, "faces")
    lines = tidy_lines(source.document("OFF"))
    del lines[: len(header[0].splitlines())]
    notes = match_counts(lines, {"vertices": num_vertices, "faces": num_faces})
    vertices, faces = lines[:num_vertices], lines[num_vertices:]
    _require_whole_vertices(vertices)
    _require_whole_faces(faces)
    with parsing("OFF"):
        loaded = load_off(io.StringIO("\n".join([f"OFF {num_vertices} 0", *vertices])))
        # A colour may follow the corners.
        polygons = by_corner_count(face[1 : int(face[0]) + 1] for face in map(str.split, faces))
    return Geometry(loaded["vertices"], polygons, notes)


def read_obj(source: Source) -> Geometry:
    from trimesh.exchange.obj import load_obj

    vertices, faces, vertices_so_far = [], [], []
    unread = []
    for line in tidy_lines(source.document("OBJ").replace("\\\n", " ")):
        keyword, _, values = line.partition(" ")
        if keyword in ("v", "V"):
            # trimesh misaligns vertices of which only some have a colour.
            vertices.append(" ".join(values.split(" ", 3)[:3]))
        elif keyword in ("f", "F"):
            faces.append(values)
            vertices_so_far.append(len(vertices))
        elif keyword.lower() not in _OBJ_APPEARANCE:
            unread.append(line)
    notes = (f"Ignored {counted(len(unread), 'line')} such as {quoted(unread[0])}.",) if unread else ()
    if not vertices:
        raise ValueError("the file has no vertices (lines such as 'v 0 0 1')")
    _require_whole_vertices(vertices)
    with parsing("OBJ"):
        loaded = load_obj(io.StringIO("v " + "\nv ".join(vertices)), skip_materials=True)
        polygons = by_corner_count(
            [_obj_index(corner, known) for corner in face.split()]
            for face, known in zip(faces, vertices_so_far, strict=True)
        )
    return Geometry(loaded["vertices"], polygons, notes, first_index=1)


def _obj_index(corner: str, vertices_so_far: int) -> int:
    """Counted from 0. A negative index in the file counts back from the last vertex before the face."""
    index = int(corner.partition("/")[0])
    return vertices_so_far + index if -vertices_so_far <= index < 0 else index - 1


def read_stl(source: Source) -> Geometry:
    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    # The first word settles nothing: many binary files also start with "solid".
    if b"\0" in source.start:
        declared = int.from_bytes(source.start[80:84], "little")
        if source.size != 84 + 50 * declared:
            raise ValueError(
                f"the header declares {counted(declared, 'triangle')}, which take {84 + 50 * declared:,} "
                f"bytes, but the file has {source.size:,}: it is truncated or not STL"
            )
        with source.binary() as stream, parsing("STL"):
            corners = load_stl_binary(stream).get("vertices", np.empty((0, 3)))
    else:
        lines = tidy_lines(source.document("text STL").lower())
        if not lines or not lines[-1].startswith(("endsolid", "end solid")):
            raise ValueError("the last line is not 'endsolid': the file is truncated or not STL")
        vertices = [line for line in lines if line.startswith("vertex")]
        _require_whole_vertices([line.removeprefix("vertex ") for line in vertices])
        with parsing("STL"):
            loaded = load_stl_ascii(io.StringIO("\n".join(["solid", *vertices, "endsolid"])))
        corners = loaded.get("vertices", np.empty((0, 3)))
        facets = sum(line.startswith("facet") for line in lines)
        if not len(corners) == len(vertices) == 3 * facets:
            raise ValueError(f"not every one of its {counted(facets, 'facet')} has three whole vertices")
    return Geometry(corners, [np.arange(len(corners)).reshape(-1, 3)])
