"""NPY, NPZ and HDF5, whose arrays say by their names and shapes what they are. Nothing is unpickled."""

import math
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from scipy.sparse import coo_array, csr_array, load_npz

from sizegen._messages import quoted
from sizegen.io._cells import role
from sizegen.io._contents import Content, GraphFile
from sizegen.io._edges import build_graph, declared_nodes, node_indices, number_nodes
from sizegen.io._edges_or_points import edges_or_points
from sizegen.io._errors import parsing, require_library
from sizegen.io._matrices import from_adjacency, require_square
from sizegen.io._points import chosen_columns, cloud_of_unnamed_columns, finite_cloud
from sizegen.io._source import Source, require_within_limit
from sizegen.io._surface import mesh_or_points

Arrays = dict[str, Callable[[], np.ndarray]]  # an array is loaded only if it is needed

_EDGES = ("edge_index", "edges", "edge_list")
_ADJACENCY = ("adj", "adjacency", "adj_matrix")
_POINTS = ("points", "xyz", "pos", "positions", "coords", "coord", "vertices", "data")
_ENDS = (("src", "dst"), ("source", "target"), ("row", "col"))
_WEIGHTS = ("edge_weight", "edge_weights", "weights", "weight")
_NODE_COUNTS = ("num_nodes", "num_nodes_list")
_CSR_PARTS = ("data", "indices", "indptr", "shape")


def read_npy(source: Source) -> Content:
    if (array := _load_npy(source.binary, source.size)).ndim > 2:
        raise ValueError(f"the array has the shape {array.shape}, not (n, c); save one cloud")
    return _from_array(source, array)


def _load_npy(opener: Callable[[], IO[bytes]], size: int) -> np.ndarray:
    with parsing("NPY"), opener() as stream:
        is_first_version = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(
            stream
        )
        if dtype.hasobject:
            raise ValueError("the array holds Python objects, which are never unpickled")
        if math.prod(shape) * dtype.itemsize > size - stream.tell():
            raise ValueError(f"the header declares {math.prod(shape):,} values in {size:,} bytes")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def read_npz(source: Source) -> Content:
    with source.binary() as stream:
        with parsing("NPZ"):
            archive = zipfile.ZipFile(stream)
        if not (members := [member for member in archive.infolist() if member.filename.endswith(".npy")]):
            raise ValueError("a zip archive without arrays; unpack an archive, and save a spreadsheet as CSV")
        require_within_limit(sum(member.file_size for member in members))
        arrays: Arrays = {}
        for member in members:
            arrays[member.filename[:-4]] = partial(_load_npy, partial(archive.open, member), member.file_size)
        if source.options.key or not arrays.keys() >= {"format", "shape", "data"}:
            return _from_arrays(source, arrays)
        for load in arrays.values():  # SciPy would trust their headers
            load()
        stream.seek(0)
        return _from_sparse(source, arrays["shape"](), partial(load_npz, stream))


def read_hdf5(source: Source) -> Content:
    require_library("h5py")
    import h5py

    def load(array: Any) -> np.ndarray:
        with parsing("HDF5"):
            if array.external or array.is_virtual:
                raise ValueError("the array is stored in other files, which are not opened")
            require_within_limit(max(array.nbytes, math.prod(array.chunks or ()) * array.dtype.itemsize))
            if array.dtype.hasobject or array.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
                raise ValueError(f"the array declares {array.size:,} values, but does not hold those numbers")
            return np.asarray(array[()])

    with source.binary() as stream:
        names: list[str] = []
        with parsing("HDF5"):
            (file := h5py.File(stream)).visit(names.append)  # which follows no link
            arrays: Arrays = {n: partial(load, file[n]) for n in names if isinstance(file[n], h5py.Dataset)}
        with file:
            return _from_arrays(source, arrays)


def _from_arrays(source: Source, arrays: Arrays) -> Content:
    """A key names an array, one cloud of a stack, a group, or the common start of a sparse matrix's arrays."""
    key, wanted = (source.options.key or "").strip("/"), source.options.wanted
    for prefix in (f"{key}_", f"{key}.") if key else ("adj_", "adj_matrix.", ""):
        if all(prefix + part in arrays for part in _CSR_PARTS):
            *parts, shape = (arrays[prefix + part]() for part in _CSR_PARTS)
            return _from_sparse(source, shape, partial(csr_array, tuple(parts), shape=shape.tolist()))
    stack, _, cloud = key.rpartition("/")
    if key in arrays or stack in arrays:
        return _from_named_array(source, arrays, *((key, "") if key in arrays else (stack, cloud)))
    paths = [name for name in arrays if not key or name.startswith(f"{key}/")]
    names = [PurePosixPath(path).name for path in paths]
    by_name = {name.lower(): arrays[path] for name, path in zip(names, paths, strict=True)}
    for tails, heads in _ENDS if wanted in (None, "graph") and len(by_name) == len(paths) else ():
        if by_name.keys() >= {tails, heads} and by_name.keys().isdisjoint(
            {*_EDGES, *_POINTS, "y"} - {"data"}
        ):
            return _from_ends(source, by_name, tails, heads)
    usual = _POINTS if wanted in ("mesh", "points") or "faces" in names else _EDGES + _ADJACENCY + _POINTS
    matches = ([p for p, name in zip(paths, names, strict=True) if name.lower() == word] for word in usual)
    if len(found := next(filter(None, matches), paths)) == 1:
        source.notes.append(f"Read the array {quoted(found[0])}; --key picks another.")
        return _from_named_array(source, arrays, found[0], "")
    if len(set(names)) == len(names) > 0 and (fields := _coordinate_fields(source, names)):
        return _from_fields(source, {field: arrays[paths[names.index(field)]]() for field in fields})
    raise ValueError(f"--key must name one of its arrays: {', '.join(map(quoted, [*arrays][:12])) or 'none'}")


def _from_named_array(source: Source, arrays: Arrays, path: str, cloud: str) -> Content:
    array, name, place = arrays[path](), PurePosixPath(path).name.lower(), PurePosixPath(path).parent
    beside = {PurePosixPath(p).name.lower(): arrays[p] for p in arrays if PurePosixPath(p).parent == place}
    if array.ndim == 3 or cloud:
        if array.ndim != 3 or (cloud := cloud or "0") not in map(str, range(len(array))):
            raise ValueError(
                f"the array of shape {array.shape} has no cloud {quoted(cloud)}, counting from 0"
            )
        source.notes.append(
            f"Read cloud {cloud} of {len(array):,}; --key {quoted(path + '/N')} picks another."
        )
        array = array[int(cloud)]
    if name in _ADJACENCY and source.options.kind != "points":
        return _from_sparse(source, np.array(array.shape), lambda: array)
    if name in _EDGES and source.options.kind != "points":
        return _from_edges(
            source, array.T if (name, array.shape) == ("edge_index", (2, 2)) else array, beside
        )
    if "faces" in beside and name in _POINTS and array.shape[1:] == (3,) and not source.options.columns:
        return mesh_or_points(source, _real(array), [_real(beside["faces"]())])
    return _from_array(source, array)


def _real(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"the array is {array.dtype} of shape {array.shape}, not rows of real numbers")
    return array.astype(np.float64, copy=False).reshape(len(array), -1)


def _coordinate_fields(source: Source, names: list[str]) -> list[str]:
    if source.options.columns:
        return [names[column] for column in chosen_columns(source, names, len(names))]
    axes = {role(name): name for name in names}
    return [axes[axis] for axis in "xyz" if axis in axes] if axes.keys() >= {"x", "y"} else []


def _from_fields(source: Source, fields: dict[str, np.ndarray]) -> Content:
    shapes = {array.shape for array in fields.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        raise ValueError("the file has no columns x and y of one length; pass --columns or --key")
    source.notes.append(f"Read {', '.join(map(quoted, fields))} as the coordinates.")
    return finite_cloud(source, np.hstack(list(map(_real, fields.values()))))


def _from_array(source: Source, array: np.ndarray) -> Content:
    if source.options.wanted == "graph":
        return _from_edges(source, array, {})
    if names := array.dtype.names:
        return _from_fields(source, {name: array[name] for name in _coordinate_fields(source, list(names))})
    points = _real(array)
    if source.options.columns:
        return finite_cloud(source, points[:, chosen_columns(source, [], points.shape[1])])
    if array.dtype.kind in "iu" and array.ndim == 2 and 2 in array.shape and source.options.kind is None:
        raise edges_or_points(f"the array is integers of shape {array.shape}")
    return cloud_of_unnamed_columns(source, points)


def _from_ends(source: Source, arrays: Arrays, tails: str, heads: str) -> GraphFile:
    ends = arrays[tails](), arrays[heads]()
    if ends[0].ndim != 1 or ends[0].shape != ends[1].shape:
        raise ValueError(f"'{tails}' and '{heads}' are not two lists of one length; pass --key")
    if tails == "row" and arrays.keys() >= {"data", "shape"}:
        shape = arrays["shape"]()
        return _from_sparse(source, shape, partial(coo_array, (arrays["data"](), ends), shape.tolist()))
    source.notes.append(f"Read '{tails}' and '{heads}' as the ends of the edges.")
    return _from_edges(source, np.column_stack(ends), arrays)


def _from_edges(source: Source, pairs: np.ndarray, beside: Arrays) -> GraphFile:
    is_pairs = pairs.dtype.kind in "iu" and pairs.ndim == 2 and 2 in pairs.shape and pairs.size
    if not is_pairs or pairs.max() >= 2**63:
        raise ValueError("an array of edges must be of integers within int64, shaped (m, 2) or (2, m)")
    ends, weights = np.array(pairs.T if pairs.shape[1] == 2 else pairs, np.int64, order="C"), None
    weight = next((name for name in _WEIGHTS if name in beside), None)
    if weight and source.options.weighted:
        if len(weights := _real(beside[weight]()).ravel()) != ends.shape[1]:
            raise ValueError(f"{quoted(weight)} does not have one value for each edge; pass --unweighted")
        source.notes.append(f"Read {quoted(weight)} as edge weights; --unweighted ignores it.")
    # Only the arrays of the nodes tell of those without an edge.
    nodes = next(
        (name for name in (*_NODE_COUNTS, "node_features", "x", "node_labels") if name in beside), None
    )
    if not nodes:
        return build_graph(source, ends, weights, number_nodes(ends))
    values = np.atleast_1d(beside[nodes]())
    if nodes in _NODE_COUNTS and len(values) > 1:
        raise ValueError(f"it holds {len(values):,} graphs, whose ids may restart; save them as a TU folder")
    count = int(np.nan_to_num(_real(values).sum())) if nodes in _NODE_COUNTS else len(values)
    return build_graph(source, node_indices(ends, count, 0), weights, declared_nodes(count, 0))


def _from_sparse(source: Source, shape: np.ndarray, load: Callable[[], Any]) -> GraphFile:
    require_square(_real(shape).ravel().astype(np.int64).tolist(), "the file holds")
    with parsing("NPZ"):
        matrix = load()
        if hasattr(matrix, "check_format"):  # SciPy's compiled routines trust the indices
            matrix.check_format(full_check=True)
    return from_adjacency(source, matrix, first_id=0)
