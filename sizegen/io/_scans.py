"""What scanners and depth cameras write: LAS and LAZ, PCD, PTX, tagged PTS and raw float32."""

import struct
from itertools import chain

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import PointCloud
from sizegen.io._errors import parsing, require_library
from sizegen.io._isolated import parse_isolated
from sizegen.io._points import finite_cloud
from sizegen.io._rows import read_rows, require_count, require_end, take_rows
from sizegen.io._source import MAX_BYTES, Source, require_within_limit


def read_las(source: Source) -> PointCloud:
    with parsing("LAS"):
        records, point_format, size, count = struct.unpack_from("<IBHI", source.start, 100)
        count = struct.unpack_from("<Q", source.start, 247)[0] if source.start[25] >= 4 else count
    is_compressed = point_format >= 128
    source.require_room(records, "records", bytes_each=54)
    source.require_room(count, "points", bytes_each=0 if is_compressed else size)
    require_within_limit(count * size)
    require_library("lazrs" if is_compressed else "laspy")
    points = parse_isolated("LAS", source.data(), MAX_BYTES)["points"] if count else np.empty((0, 3))
    require_count(count, len(points), "points")
    return finite_cloud(source, points)


def read_pcd(source: Source) -> PointCloud:
    header: dict[str, list[str]] = {}
    with source.binary() as stream, parsing("PCD"):
        while "data" not in header and (line := stream.readline(4096)) and stream.tell() < 2**16:
            keyword, *words = line.decode("utf-8-sig", "replace").lower().split() or [""]
            header[keyword] = words
        names, (encoding,), count = header["fields"], header["data"], int(np.uint64(header["points"][0]))
        repeats = np.array(header.get("count", [1] * len(names)), np.uint16).astype(int)
        types = [
            np.dtype(f"<{kind}{size}") for kind, size in zip(header["type"], header["size"], strict=True)
        ]
        sizes = np.array([t.itemsize * n for t, n in zip(types, repeats, strict=True)])
        axes, body = [names.index(axis) for axis in "xyz"], b"" if encoding == "ascii" else stream.read()
    if encoding == "ascii":
        lines = source.lines()
        next((text for _, text in lines if text.lower().startswith("data")), None)
        rows = take_rows(source, lines, count, "point", repeats.sum())
        require_end(source, lines)
        return finite_cloud(source, rows.values[rows.starts[:, None] + (repeats.cumsum() - repeats)[axes]])
    offsets, strides = sizes.cumsum() - sizes, np.full_like(sizes, size := int(sizes.sum()))
    if encoding == "binary_compressed":
        require_within_limit(count * size)
        source.require_room(
            count * size // 100, "hundreds of bytes", 1
        )  # LZF packs at most 88 bytes into one
        require_library("lzf")
        import lzf

        with parsing("compressed PCD"):
            body = lzf.decompress(body[8 : 8 + int.from_bytes(body[:4], "little")], count * size) or b""
        offsets, strides = offsets * count, sizes  # one field after another
    require_count(count, min(count, len(body) // max(size, 1)), "points")
    with parsing("PCD"):
        points = np.column_stack([np.ndarray(count, types[a], body, offsets[a], strides[a]) for a in axes])
        return finite_cloud(source, points)


def read_ptx(source: Source) -> PointCloud:
    """Each scan has its columns, its rows, the scanner's pose, a 4 x 4 transform, and a row for each beam."""
    lines, scans, missed = source.lines(), [np.empty((0, 3))], 0
    for line in lines:
        header = take_rows(source, chain([line], lines), 10, "header", 1)
        if (
            header.lengths.tolist() != [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]
            or not 0 <= header.values[:2].prod() < 1e18
        ):
            raise ValueError(
                f"line {line[0]}, {quoted(line[1])}, does not start the ten header rows of a scan"
            )
        points = take_rows(source, lines, int(header.values[:2].prod()), "point", 3).first(3)
        transform = header.values[-16:].reshape(4, 4)
        scans.append(points[points.any(axis=1)] @ transform[:3, :3] + transform[3, :3])
        missed += len(points) - len(scans[-1])
    source.notes.append(f"Placed {counted(len(scans) - 1, 'scan')} by the transform in the header.")
    if missed:
        source.notes.append(f"Dropped {counted(missed, 'row')} of 0 0 0, where a beam met nothing.")
    return finite_cloud(source, np.vstack(scans))


def read_tagged_points(source: Source) -> PointCloud:
    """Hoppe's format, where a letter says what each row is: p for a point; d, s and g for its colours."""
    rows = ((number, text[1:]) for number, text in source.lines() if text[0] in "pP")
    source.notes.append("Read the rows that start with 'p' as the points, and ignored the others.")
    return finite_cloud(source, read_rows(rows, "a point", 3).first(3))


def read_raw_floats(source: Source) -> PointCloud:
    given = source.options.columns
    if given and not (len(given) == 1 and given[0].isdecimal() and int(given[0]) >= 2):
        raise ValueError("for raw float32, --columns is one number: the length of a row, at least 2")
    width = int(given[0]) if given else 5 if source.name.endswith(".pcd.bin") else 4  # nuScenes, or KITTI
    doubt = f"not rows of {width} float32 values: it is truncated or mislabelled, or needs --columns LENGTH"
    if source.size % (4 * width):
        raise ValueError(doubt)
    rows = np.frombuffer(source.data(), "<f4").reshape(-1, width)
    # Other bytes give absurd magnitudes, and another row length puts coordinates among the intensities.
    if not given and ((rows[:, 3] < 0).any() or (np.abs(np.frexp(rows)[1]) > 60).any()):
        raise ValueError(doubt)
    source.notes.append(f"Read rows of {width} float32 values, coordinates first; --columns sets the length.")
    return finite_cloud(source, rows[:, :3])
