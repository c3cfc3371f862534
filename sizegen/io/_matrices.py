"""Matrix Market and SciPy NPZ adjacency matrices, and NPY arrays. Nothing is unpickled."""

import io
import itertools
import math
import re
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from scipy.sparse import coo_array, load_npz

from sizegen.io._contents import GraphFile, PointCloud
from sizegen.io._edges import build_graph, number_nodes
from sizegen.io._edges_or_points import edges_or_points
from sizegen.io._errors import parsing
from sizegen.io._messages import counted, quoted
from sizegen.io._options import Options
from sizegen.io._points import point_cloud
from sizegen.io._source import MAX_BYTES, MAX_DECLARED_NODES, MIB, Source

_BANNER = re.compile(r"%*\s*matrixmarket\s+matrix\s+(coordinate|array)\s+(\w+)\s+([\w-]+)", re.IGNORECASE)
_COMMENT = re.compile(r"[%#].*")
_VALUE = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?+\d++)?+"


def read_matrix_market(source: Source, options: Options) -> GraphFile:
    from scipy.io import mmread

    blocks = (block for _, block in source.blocks())
    first = next(blocks, "").lstrip()
    banner = _BANNER.match(first)
    if not banner:
        raise ValueError(
            "the first line is not like '%%MatrixMarket matrix coordinate pattern symmetric'; "
            "pass --kind graph if the file is a plain edge list"
        )
    layout, field, symmetry = (word.lower() for word in banner.groups())
    # SciPy allows comments only at the top.
    body = _COMMENT.sub("", first.partition("\n")[2]).strip()
    while not body and (block := next(blocks, None)) is not None:
        body = _COMMENT.sub("", block).strip()
    size_line, _, body = body.partition("\n")
    sizes = _read_sizes(source, size_line, is_dense=layout == "array")

    # Read as "general", the entries stay as listed, so that repeats can be counted.
    is_triangle = symmetry == "symmetric" and layout == "coordinate"
    tidy = io.BytesIO()
    tidy.write(f"%%MatrixMarket matrix {layout} {'real' if field == 'integer' else field} ".encode())
    tidy.write(f"{'general' if is_triangle else symmetry}\n{' '.join(map(str, sizes))}\n".encode())
    # SciPy stops at the first character that is not a number's, and would read 1,5 as 1.
    valid_lines = _valid_lines(layout, field)
    values = 0
    for block in itertools.chain([body], blocks):
        entries = (_COMMENT.sub("", block) if "%" in block or "#" in block else block) + "\n"
        if rest := valid_lines.sub("", entries, count=1):
            line = rest.partition("\n")[0]
            raise ValueError(f"the entry {quoted(line)} is truncated, or not numbers of the declared kind")
        tidy.write(entries.encode())
        if layout == "array":
            values += len(entries.split())
    # SciPy would fill the rest of a truncated triangle with zeros.
    if layout == "array" and symmetry == "symmetric" and values < sizes[0] * (sizes[0] + 1) // 2:
        raise ValueError(f"the file is truncated: {counted(values, 'value')} for {sizes[0]:,} rows")
    tidy.seek(0)
    with parsing("Matrix Market"):
        matrix = mmread(tidy, spmatrix=False)
    del tidy
    notes = []
    if field == "pattern" and len(body.lstrip().partition("\n")[0].split()) > 2:
        notes.append("Ignored the values, as the first line says 'pattern'.")
    return _from_adjacency(matrix, options, notes, first_id=1, is_triangle=is_triangle)


def _valid_lines(layout: str, field: str) -> re.Pattern[str]:
    position = r"\d++[ \t]++\d++" if layout == "coordinate" else ""
    repeats = {"pattern": "?+", "complex": "{2}"}.get(field, "")
    entry = rf"{position}(?:(?:[ \t]++|(?<!\S)){_VALUE}){repeats}"
    return re.compile(rf"(?:[ \t]*+(?:{entry})?+[ \t]*+\n)*+", re.ASCII)


def _read_sizes(source: Source, line: str, is_dense: bool) -> list[int]:
    expected = ["rows", "columns"] if is_dense else ["rows", "columns", "entries"]
    words = line.split()
    if len(words) != len(expected) or not all(word.isdecimal() for word in words):
        found = f"found {quoted(line)}" if line else "the file ends"
        raise ValueError(f"the size line is missing: expected '{' '.join(expected)}', but {found}")
    sizes = [int(word) for word in words]
    _require_square(sizes[:2], f"the size line, {quoted(line)}, is missing or gives")
    if is_dense:
        # A symmetric matrix lists only a triangle.
        source.require_room(sizes[0] ** 2, "entries", bytes_each=1)
    else:
        source.require_room(sizes[2], "entries")
    return sizes


def _require_square(shape: Any, subject: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        size = " x ".join(f"{length:,}" for length in shape)
        raise ValueError(f"{subject} a {size} matrix, but an adjacency matrix is square")
    if shape[0] > MAX_DECLARED_NODES:
        raise ValueError(f"the header declares {shape[0]:,} nodes, over the limit of {MAX_DECLARED_NODES:,}")


def read_npz(source: Source, options: Options) -> GraphFile:
    with source.binary() as stream:
        with parsing("NPZ, or truncated"):
            archive = zipfile.ZipFile(stream)
        if not {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
            raise ValueError(
                f"a zip archive of {quoted(', '.join(archive.namelist()))}, not a matrix saved by "
                "scipy.sparse.save_npz; unpack an archive, save an array as NPY, and save a spreadsheet as CSV"
            )
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise ValueError(
                f"the file unpacks to more than {MAX_BYTES // MIB:,} MiB, the limit for any file"
            )
        for member in archive.infolist():
            with parsing("NPZ"), archive.open(member) as array:
                _check_array_header(array, member.file_size)
        stream.seek(0)
        with parsing("NPZ"):
            matrix = load_npz(stream)
    _require_square(matrix.shape, "the file holds")
    if hasattr(matrix, "check_format"):
        # SciPy's compiled routines trust the indices.
        with parsing("NPZ"):
            matrix.check_format(full_check=True)
    return _from_adjacency(matrix, options, [], first_id=0)


def _from_adjacency(
    matrix: Any, options: Options, notes: list[str], first_id: int, is_triangle: bool = False
) -> GraphFile:
    with parsing("as a matrix"):
        entries = coo_array(matrix)
    if options.weighted and entries.dtype.kind not in "biuf":
        raise ValueError("the entries are not real numbers; pass --unweighted to use only their positions")
    if zeros := int((entries.data == 0).sum()):
        notes.append(f"Dropped {counted(zeros, 'entry', 'entries')} of value 0.")
        entries.eliminate_zeros()
    ends = np.stack(entries.coords).astype(np.int64)
    weights = entries.data.astype(np.float64) if options.weighted else np.ones(entries.nnz)
    if (weights != 1).any():
        notes.append("Read the values as edge weights; --unweighted ignores them.")
    directed = options.directed
    if is_triangle and directed:
        off_diagonal = ends[0] != ends[1]
        ends = np.hstack([ends, ends[::-1, off_diagonal]])
        weights = np.concatenate([weights, weights[off_diagonal]])
    elif not is_triangle and not directed:
        directed = not _is_symmetric(ends, weights, entries.shape[0])
        if directed:
            notes.append("The matrix is not symmetric, so the graph is directed, from row to column.")
        else:
            upper = ends[0] <= ends[1]
            ends, weights = ends[:, upper], weights[upper]
    node_ids = np.arange(first_id, first_id + entries.shape[0])
    return build_graph(ends, weights, node_ids, directed, notes)


def _is_symmetric(ends: np.ndarray, weights: np.ndarray, num_nodes: int) -> bool:
    matrix = coo_array((weights, tuple(ends)), shape=(num_nodes, num_nodes)).tocsr()
    return bool((matrix != matrix.T).nnz == 0)


def _check_array_header(stream: IO[bytes], size: int) -> None:
    is_first_version = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise ValueError("the array holds Python objects, which are never unpickled")
    if math.prod(shape) * dtype.itemsize > size - stream.tell():
        raise ValueError(f"truncated: the header declares {math.prod(shape):,} values in {size:,} bytes")


def read_npy(source: Source, options: Options) -> GraphFile | PointCloud:
    with source.binary() as stream, parsing("NPY"):
        _check_array_header(stream, source.size)
        stream.seek(0)
        array = np.load(stream, allow_pickle=False)
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"the array is {array.dtype} of shape {array.shape}, not real numbers of shape (n, c)"
        )
    is_pairs = array.dtype.kind in "iu" and array.ndim == 2 and 2 in array.shape
    if options.wants_graph:
        if not is_pairs or array.max() >= 2**63:
            raise ValueError("an array of edges must be of integers within int64, shaped (m, 2) or (2, m)")
        ends = np.array(array.T if array.shape[1] == 2 else array, dtype=np.int64, order="C")
        return build_graph(ends, None, number_nodes(ends), options.directed, [])
    if is_pairs and options.kind is None:
        raise edges_or_points(f"the array is integers of shape {array.shape}")
    return point_cloud(array.astype(np.float64).reshape(len(array), -1), [], options)
