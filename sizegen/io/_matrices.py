"""Adjacency matrices, and the NPZ and NPY files of SciPy and NumPy. Nothing is unpickled."""

import math
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from scipy.sparse import coo_array, load_npz

from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphFile, PointCloud
from sizegen.io._edges import build_graph, number_nodes
from sizegen.io._edges_or_points import edges_or_points
from sizegen.io._errors import parsing
from sizegen.io._options import Options
from sizegen.io._points import point_cloud
from sizegen.io._source import MAX_BYTES, MAX_DECLARED_NODES, MIB, Source


def require_square(shape: Any, subject: str) -> None:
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
    require_square(matrix.shape, "the file holds")
    if hasattr(matrix, "check_format"):
        # SciPy's compiled routines trust the indices.
        with parsing("NPZ"):
            matrix.check_format(full_check=True)
    return from_adjacency(matrix, options, [], first_id=0)


def from_adjacency(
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
