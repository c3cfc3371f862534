"""PLY. trimesh and meshio refuse lists of unequal length or on vertices, and drop triangle strips."""

import re
from typing import Any, NamedTuple

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import Mesh, PointCloud
from sizegen.io._rows import Rows, require_end, take_rows
from sizegen.io._source import MAX_LINE_LENGTH, Source
from sizegen.io._surface import mesh_or_points, strip_triangles

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8", "int8": "i1", "uint8": "u1"}
_TYPES |= {f"{kind}{8 * size}": f"{kind[0]}{size}" for kind in ("int", "uint", "float") for size in (2, 4, 8)}


class _Element(NamedTuple):
    name: str
    records: int
    properties: list[tuple[str, str, str | None]]  # each one's name, type and, for a list, its length's type


def read_ply(source: Source) -> Mesh | PointCloud:
    encoding, elements, position = _read_header(source)
    lines, body = source.lines(), b"" if encoding == "ascii" else source.data()
    if encoding == "ascii":
        next((line for _, line in lines if line.lower() == "end_header"), None)
    vertices, polygons = np.empty(0), []
    for element in elements:
        if encoding == "ascii":
            rows = take_rows(source, lines, element.records, element.name, len(element.properties))
            fields, ends = _walk(element, dict.fromkeys(_TYPES, (rows.values, 1)), rows.starts)
            if (is_damaged := ends != rows.starts + rows.lengths).any():
                raise ValueError(f"{element.name} {is_damaged.argmax() + 1:,} is truncated or damaged")
        else:
            fields, position = _walk_binary(element, body, position, ">" if "big" in encoding else "<")
        lists = [name for name, field in fields.items() if isinstance(field, Rows)]
        if element.name == "vertex":
            if not fields.keys() - lists >= set("xyz"):
                raise ValueError("the vertices lack one of the properties x, y and z")
            vertices = np.column_stack([fields[axis] for axis in "xyz"])
            if extra := [quoted(name) for name, *_ in element.properties if name not in ("x", "y", "z")]:
                source.notes.append(f"Ignored the vertex properties {', '.join(extra[:12])}.")
        elif element.name not in ("face", "tristrips"):
            source.notes.append(f"Ignored the element {quoted(element.name)}.")
        elif not (names := [name for name in lists if name.startswith("vertex_ind") or len(lists) == 1]):
            raise ValueError(f"the element {quoted(element.name)} has no list 'vertex_indices'")
        elif element.name == "face":
            polygons += fields[names[0]].by_length()
        else:
            polygons += map(strip_triangles, fields[names[0]].by_length())
            source.notes.append("Unrolled the triangle strips into triangles.")
    if encoding == "ascii":
        require_end(source, lines)
    elif body[position:].strip():
        raise ValueError(
            f"the file has {counted(len(body) - position, 'byte')} more than its header declares"
        )
    return mesh_or_points(source, vertices, polygons)


def _read_header(source: Source) -> tuple[str, list[_Element], int]:
    with source.binary() as stream:
        start = stream.read(MAX_LINE_LENGTH)
    end = re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|$)", start)
    encoding, elements = "", list[_Element]()
    for line in start[: end.start() if end else 0].decode("utf-8-sig", "replace").lower().splitlines():
        match line.split():
            case ["format", "ascii" | "binary_little_endian" | "binary_big_endian" as encoding, *_]:
                pass
            case ["element", name, count] if count.isdecimal():
                source.require_room(int(count), f"{quoted(name)} records", bytes_each=1)
                elements.append(_Element(name, int(count), []))
            case ["property", value, name] if elements and value in _TYPES:
                elements[-1].properties.append((name, value, None))
            case ["property", "list", length, value, name] if elements and {length, value} <= _TYPES.keys():
                elements[-1].properties.append((name, value, length))
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"the header line {quoted(line)} is not valid PLY")
    if not end or not encoding:
        raise ValueError("the header lacks 'format' or 'end_header': the file is truncated or not PLY")
    return encoding, [element for element in elements if element.records and element.properties], end.end()


def _walk(element: _Element, views: dict[str, Any], at: Any) -> tuple[dict[str, Any], Any]:
    """The coordinates and lists of the records that start `at` these places, and where each record ends.

    `views[type]` is the value of that type at each place in the body, and the places that one value takes.
    """
    fields: dict[str, Any] = {}
    for name, value_type, length_type in element.properties:
        values, step = views[value_type]
        if length_type:
            counts, count_step = views[length_type]
            lengths = np.abs(counts[np.minimum(at, len(counts) - 1)].astype(np.int32).astype(np.int64))
            fields[name] = Rows(values, at + count_step, lengths, step)
            at = at + count_step + lengths * step
        else:
            if name in ("x", "y", "z"):
                fields[name] = values[np.minimum(at, len(values) - 1)]
            at = at + step
    return fields, at


def _walk_binary(element: _Element, body: bytes, start: int, order: str) -> tuple[dict[str, Any], int]:
    dtypes = {name: np.dtype(order + code) for name, code in _TYPES.items()}
    views = {
        n: (np.ndarray(len(body) - t.itemsize + 1, t, body, 0, 1), t.itemsize) for n, t in dtypes.items()
    }
    # Records are most often equally long. If not, each one must be found from the one before.
    starts = start + (_walk(element, views, start)[1] - start) * np.arange(element.records)
    fields, ends = _walk(element, views, starts)
    if (ends[:-1] != starts[1:]).any():
        for record in range(1, element.records):
            starts[record] = min(_walk(element, views, starts[record - 1])[1], len(body))
        fields, ends = _walk(element, views, starts)
    if ends[-1] > len(body):
        raise ValueError(
            f"the file is truncated: it ends within its {element.records:,} {element.name} records"
        )
    return fields, int(ends[-1])
