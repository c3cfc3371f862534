"""Tell a file's format, by its first bytes where they say and else by its name, and call its reader."""

import os
import re

from sizegen._messages import quoted
from sizegen._paths import user_path
from sizegen.io._contents import GraphCollection, GraphFile, Mesh, PointCloud
from sizegen.io._edges_or_points import read_table
from sizegen.io._errors import naming
from sizegen.io._markup import read_gml, read_graphml
from sizegen.io._matrices import read_npy, read_npz
from sizegen.io._matrix_market import read_matrix_market
from sizegen.io._meshes import read_obj, read_off, read_stl
from sizegen.io._options import KINDS, Options
from sizegen.io._ply import read_ply
from sizegen.io._source import Source
from sizegen.io._surface import mesh_or_points
from sizegen.io._tu import read_tu

_MESH_READERS = {"off": read_off, "obj": read_obj, "ply": read_ply, "stl": read_stl}
_GRAPH_READERS = {"mtx": read_matrix_market, "npz": read_npz, "gml": read_gml, "graphml": read_graphml}

_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK(\x03\x04|\x05\x06)",
    "ply": rb"\s*ply\s+(format|comment)\s",
    "off": rb"(\s|#[^\r\n]*[\r\n])*(ST)?C?N?OFF\s*\d+[ \t]+\d+[ \t]+\d+\s",
    "stl": rb"\s*solid[^\r\n]*[\r\n]\s*facet\s+normal\s",
    "obj": rb"(?=.*[\r\n]v([ \t]+\S+){3}\s)(\s|#[^\r\n]*[\r\n])*(mtllib\s|v([ \t]+[-+.\de]+){3}\s)",
    "mtx": rb"\s*%+\s*MatrixMarket\s",
    "graphml": rb"\s*(<[?!].*)?<graphml[\s>]",
    "gml": rb"(\s|(#|creator|version)[^\r\n]*[\r\n])*graph\s*\[",
}
# Formats that could otherwise pass for a table of names, or get a puzzling error.
_UNREAD = {
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded; save an NPY, NPZ or text file",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b|.{257}ustar *\x00": "an archive; unpack it first",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    rb"\s*<(\?xml|!doctype|html)": "HTML or XML, and not GraphML",
    rb"""\s*(\{\s*"|\[\s*[\[{\r\n])""": "JSON, which is not read; save one edge or point to a row",
    rb"\s*(\*(vertices|network)\s|(strict\s+)?(di)?graph[^\r\n{]*\{)": "Pajek or DOT; save it as GraphML",
    rb"\{\\rtf": "rich text; save it as plain text",
    rb"# vtk DataFile|(# \.PCD|VERSION [0.]+7\s+FIELDS)|glTF[\x01\x02]": "VTK, PCD or glTF; save it as PLY",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with 'git lfs pull'",
}


def read(
    path: str | os.PathLike[str],
    *,
    kind: str | None = None,
    directed: bool = False,
    header: bool | None = None,
    weighted: bool = True,
) -> Mesh | PointCloud | GraphFile | GraphCollection:
    """Read a mesh, point cloud or graph file, gzipped or not, or a TU folder.

    Args:
        path: The file or folder.
        kind: "graph", "mesh" or "points", for a file that could be more than one.
        directed: Keep the direction of edges. This also says that the file is a graph.
        header: Whether a table starts with a header, where the file does not show it.
        weighted: False ignores edge weights, such as a third column that is really a time.

    Returns:
        The contents, whose `notes` say what was dropped or assumed.

    Raises:
        FileError: in one line that names the file, the cause and any flag that settles it.
    """
    path = user_path("the file name", path)
    options = Options(kind, directed, header, weighted)
    with naming(path):
        if kind is not None and kind not in KINDS:
            raise ValueError(f"--kind must be graph, mesh or points, not {quoted(kind)}")
        if directed and kind not in (None, "graph"):
            raise ValueError(f"--directed says that the file is a graph, but --kind says {kind}")
        if path.is_dir():
            _require_kind(options, "a TU folder", "graph")
            if directed:
                raise ValueError("the graphs of a TU folder are undirected; leave out --directed")
            return read_tu(path)

        source = Source(path)
        format_name = _find_format(source, options)
        if format_name in _MESH_READERS:
            _require_kind(options, format_name.upper(), "mesh", "points")
            return mesh_or_points(_MESH_READERS[format_name](source), kind)
        if format_name in _GRAPH_READERS:
            _require_kind(options, format_name.upper(), "graph")
            return _GRAPH_READERS[format_name](source, options)
        if format_name == "npy":
            _require_kind(options, "NPY", "points", "graph")
            return read_npy(source, options)
        return read_table(source, options)


def _find_format(source: Source, options: Options) -> str:
    start = source.start.removeprefix(b"\xef\xbb\xbf")
    named = source.suffix.removeprefix(".")
    # The first 80 bytes of a binary STL file are free text.
    if source.size == 84 + 50 * int.from_bytes(source.start[80:84], "little"):
        return "stl"
    for format_name, signature in _SIGNATURES.items():
        if re.match(signature, start, re.IGNORECASE | re.DOTALL):
            return format_name
    for signature, description in _UNREAD.items():
        if named != "graphml" and re.match(signature, start, re.IGNORECASE | re.DOTALL):
            raise ValueError(f"the file is {description}")
    # An edge list may have any name, if the user says what it is.
    is_edge_list = options.wants_graph and named in ("mtx", "off", "ply", "stl") and b"\0" not in start
    return named if named in _SIGNATURES and not is_edge_list else "table"


def _require_kind(options: Options, format_name: str, *kinds: str) -> None:
    wanted = "graph" if options.directed else options.kind
    if wanted not in (None, *kinds):
        flag = "--directed" if options.directed else f"--kind {wanted}"
        raise ValueError(f"{flag} does not suit {format_name}, which is read as {' or '.join(kinds)}")
