"""PLY through trimesh, which needs the lists of one element to be equally long and trusts the header.

So the records are counted and sorted by the lengths of their lists, and each group becomes an element.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sizegen._messages import counted, quoted
from sizegen.io._errors import parsing
from sizegen.io._meshes import match_counts, require_numbers, tidy_lines
from sizegen.io._source import MAX_LINE_LENGTH, Source
from sizegen.io._surface import Geometry, Polygons

_TYPE_BYTES = {
    **dict.fromkeys(("char", "uchar", "int8", "uint8"), 1),
    **dict.fromkeys(("short", "ushort", "int16", "uint16", "float16"), 2),
    **dict.fromkeys(("int", "uint", "int32", "uint32", "float", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "double", "float64"), 8),
}
_TYPES = set(_TYPE_BYTES)
_INDEX_NAMES = ("vertex_indices", "vertex_index")


class _Property(NamedTuple):
    name: str
    value_type: str
    length_type: str | None  # for a list


class _Element(NamedTuple):
    name: str
    records: int
    properties: list[_Property]


_Groups = Iterator[tuple[_Element, bytes]]


def read_ply(source: Source) -> Geometry:
    from trimesh.exchange.ply import load_ply

    encoding, elements, body_start = _read_header(source)
    notes: list[str] = []
    if encoding == "ascii":
        lines = tidy_lines(source.document("text PLY").lower())
        del lines[: lines.index("end_header") + 1]
        notes += match_counts(lines, {f"{quoted(e.name)} records": e.records for e in elements})
        require_numbers(lines)
        groups = list(_text_groups(lines, elements))
    else:
        with source.binary() as stream:
            stream.seek(body_start)
            groups = list(_binary_groups(stream.read(), elements, "big" in encoding))

    header = ["ply", f"format {encoding} 1.0"]
    for number, (element, _) in enumerate(groups):
        header.append(f"element group{number} {element.records}")
        for name, value_type, length_type in element.properties:
            # As doubles, written numbers keep their digits and a bad index cannot wrap into range.
            value_type = "double" if encoding == "ascii" else value_type
            header.append(f"property {f'list {length_type} ' if length_type else ''}{value_type} {name}")
    regrouped = b"".join(["\n".join([*header, "end_header\n"]).encode(), *(body for _, body in groups)])
    with parsing("PLY"):
        loaded = load_ply(io.BytesIO(regrouped), skip_materials=True)["metadata"]["_ply_raw"]

    vertices: list[NDArray[Any]] = []
    polygons: Polygons = []
    for number, (element, _) in enumerate(groups):
        data = loaded[f"group{number}"]["data"]
        if element.name == "vertex":
            if not {prop.name for prop in element.properties if not prop.length_type} >= set("xyz"):
                raise ValueError("the vertices lack one of the properties x, y and z")
            vertices.append(np.column_stack([data[axis] for axis in "xyz"]))
            if extra := [quoted(p.name) for p in element.properties if p.name not in ("x", "y", "z")]:
                notes.append(f"Ignored the vertex properties {', '.join(extra[:12])}.")
        elif element.name == "face":
            polygons.append(_index_lists(element, data))
        elif element.name == "tristrips":
            polygons.append(_strip_triangles(_index_lists(element, data)))
            notes.append("Unrolled the triangle strips into triangles.")
        else:
            notes.append(f"Ignored the element {quoted(element.name)}.")
    if len(vertices) != 1:
        raise ValueError(
            "the vertices have lists of unequal length" if vertices else "the file has no vertices"
        )
    return Geometry(vertices[0], polygons, tuple(dict.fromkeys(notes)))


def _read_header(source: Source) -> tuple[str, list[_Element], int]:
    with source.binary() as stream:
        start = stream.read(MAX_LINE_LENGTH)
    end = re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|$)", start)
    if not end:
        raise ValueError("the header has no 'end_header' line: the file is truncated or not PLY")
    encoding = ""
    elements: list[_Element] = []
    for line in start[: end.start()].decode("utf-8-sig", "backslashreplace").lower().splitlines():
        match line.split():
            case ["format", "ascii" | "binary_little_endian" | "binary_big_endian" as encoding, *_]:
                pass
            case ["element", name, count] if count.isdecimal():
                source.require_room(int(count), f"{quoted(name)} records", bytes_each=1)
                elements.append(_Element(name, int(count), []))
            case ["property", value, name] if elements and value in _TYPES:
                elements[-1].properties.append(_Property(name, value, None))
            case ["property", "list", length, value, name] if elements and {length, value} <= _TYPES:
                elements[-1].properties.append(_Property(name, value, length))
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"the header line {quoted(line)} is not valid PLY")
    if not encoding:
        raise ValueError("the header has no 'format' line")
    return encoding, [element for element in elements if element.records and element.properties], end.end()


def _text_groups(lines: list[str], elements: list[_Element]) -> _Groups:
    for element in elements:
        groups = defaultdict(list)
        for line in lines[: element.records]:
            values, lengths, position = line.split(), [], 0
            for prop in element.properties:
                if prop.length_type and position < len(values) and values[position].isdecimal():
                    lengths.append(int(values[position]))
                    position += lengths[-1]
                position += 1
            if position != len(values):
                raise ValueError(f"the {quoted(element.name)} record {quoted(line)} is truncated or damaged")
            groups[tuple(lengths)].append(line)
        del lines[: element.records]
        for group in groups.values():
            yield element._replace(records=len(group)), "\n".join([*group, ""]).encode()


def _binary_groups(body: bytes, elements: list[_Element], big_endian: bool) -> _Groups:
    position = 0
    for element in elements:
        sizes = [
            (_TYPE_BYTES.get(p.length_type or "", 0), _TYPE_BYTES[p.value_type]) for p in element.properties
        ]
        truncated = ValueError(
            f"the file is truncated: it ends within the {element.records:,} {quoted(element.name)} records"
        )
        if not any(length_bytes for length_bytes, _ in sizes):
            start, position = position, position + element.records * sum(size for _, size in sizes)
            if position > len(body):
                raise truncated
            yield element, body[start:position]
            continue
        groups: defaultdict[tuple[int, ...], bytearray] = defaultdict(bytearray)
        record_bytes = {}
        for _ in range(element.records):
            start, lengths = position, []
            for length_bytes, value_bytes in sizes:
                if length_bytes:
                    field = body[position : position + length_bytes]
                    lengths.append(int.from_bytes(field, "big" if big_endian else "little"))
                    position += length_bytes + lengths[-1] * value_bytes
                else:
                    position += value_bytes
            if position > len(body):
                raise truncated
            key = tuple(lengths)
            groups[key] += body[start:position]
            record_bytes[key] = position - start
        for key, group in groups.items():
            yield element._replace(records=len(group) // record_bytes[key]), bytes(group)
    if body[position:].strip():
        raise ValueError(
            f"the file has {counted(len(body) - position, 'byte')} more than its header declares"
        )


def _index_lists(element: _Element, data: Any) -> NDArray[Any]:
    lists = [prop.name for prop in element.properties if prop.length_type]
    name = next((name for name in lists if name in _INDEX_NAMES or len(lists) == 1), None)
    if name is None:
        raise ValueError(f"the element {quoted(element.name)} has no list 'vertex_indices'")
    # A binary list comes as a record of its length and its values.
    indices = data[name]["f1"] if data[name].dtype.names else data[name]
    return np.asarray(indices, dtype=np.float64).reshape(element.records, -1)


def _strip_triangles(strips: NDArray[Any]) -> NDArray[Any]:
    """Three indices in a row make a triangle, -1 starts a new strip, and every other triangle is flipped."""
    indices = np.pad(strips, ((0, 0), (1, 2)), constant_values=-1).ravel()
    positions = np.arange(len(indices))
    along_strip = positions - np.maximum.accumulate(np.where(indices == -1, positions, 0))
    triangles = np.column_stack([indices[:-2], indices[1:-1], indices[2:]])
    flipped = along_strip[:-2] % 2 == 0
    triangles[flipped] = triangles[flipped][:, [1, 0, 2]]
    a, b, c = triangles.T
    # A repeated index only joins two strips.
    return triangles[(triangles != -1).all(axis=1) & (a != b) & (b != c) & (a != c)]
