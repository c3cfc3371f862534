"""The table of formats, and which of them a file is in: by its first bytes, or failing that by its name."""

import re
from collections.abc import Callable
from typing import NamedTuple

from sizegen.io import _arrays, _gltf, _graph_texts, _markup, _matrices, _meshes, _ply, _scans, _volumes
from sizegen.io._contents import Content
from sizegen.io._edges_or_points import read_table
from sizegen.io._source import Source


class Format(NamedTuple):
    name: str
    read: Callable[[Source], Content]
    takes: str  # the values of --kind that suit it, and the further flags that it takes
    suffixes: str = ""
    signature: str = "(?!)"  # matched at the start, in any letter case, after `_SHORTHAND` is spelled out
    always_signed: bool = False


_MESH = "mesh points"
_NAMED_ARRAYS = "graph mesh points columns key"
_TABLE = Format("a table", read_table, "graph mesh points columns")
_RAW = Format("raw float32", _scans.read_raw_floats, "points columns")
_STL = Format("STL", _meshes.read_stl, _MESH, ".stl", r"\s*solid[^\r\n]*[\r\n]\s*facet\s+normal\s")
_FORMATS = (
    Format("NPY", _arrays.read_npy, "graph points columns", ".npy", r"\x93NUMPY"),
    Format("NPZ", _arrays.read_npz, _NAMED_ARRAYS, ".npz", r"PK(\x03\x04|\x05\x06)"),
    Format("HDF5", _arrays.read_hdf5, _NAMED_ARRAYS, ".h5 .hdf5", r"(.{512})?\x89HDF\r\n", True),
    Format("LAS", _scans.read_las, "points", ".las .laz", r"LASF.{20}\x01", True),
    Format("PCD", _scans.read_pcd, "points", ".pcd", r"<c>(VERSION<n>\s+<c>FIELDS|FIELDS\s.*\sSIZE)\s", True),
    Format("PTX", _scans.read_ptx, "points", ".ptx", r"<c>\d+<e>\d+<e>(\S+<n><n><e>){4}\S+<n>{3}<e>", True),
    Format("PTS", _scans.read_tagged_points, "points", "", r"<c>([dsg]<n>{3}<e><c>)+(p<n>{3}<e>){2}"),
    Format("PLY", _ply.read_ply, _MESH, ".ply", r"\s*ply\s+(format|comment)\s"),
    Format("OFF", _meshes.read_off, _MESH, ".off", r"<c>(ST)?C?N?OFF\s*\d+[ \t]+\d+[ \t]+\d+\s"),
    _STL,
    Format("OBJ", _meshes.read_obj, _MESH, ".obj", r"(?=.*[\r\n]v([ \t]+\S+){3}\s)<c>(mtllib|v<n>{3})\s"),
    Format("glTF", _gltf.read_gltf, _MESH, ".gltf .glb", r'glTF.\0|\s*\{.*"(asset|accessors)"\s*:'),
    Format("VTK", _volumes.read_vtk, _MESH, ".vtk", r"\s*# vtk DataFile", True),
    Format("VTU", _volumes.read_vtu, _MESH, ".vtu", r"\s*(<[?!].*)?<VTKFile\s", True),
    Format("Gmsh", _volumes.read_gmsh, _MESH, ".msh", r"\s*\$(MeshFormat|Comments)\s", True),
    Format("Matrix Market", _matrices.read_matrix_market, "graph", ".mtx", r"\s*%+\s*MatrixMarket\s"),
    Format("GraphML", _markup.read_xml_graph, "graph", ".graphml", r"\s*(<[?!].*)?<(\w+:)?graphml[\s>]"),
    Format("GEXF", _markup.read_xml_graph, "graph", ".gexf", r"\s*(<[?!].*)?<(\w+:)?gexf[\s>]"),
    Format("GML", _markup.read_gml, "graph", ".gml", r"(<c>(creator|version)[^\r\n]*+)*<c>graph\s*\["),
    Format("Pajek", _graph_texts.read_pajek, "graph", "", r"<c>\*(vertices|network)\s"),
    Format("DIMACS", _graph_texts.read_dimacs, "graph", "", r"(<c>c\b[^\r\n]*+)*+<c>p\s+[a-z]{2,}<n>{2}<e>"),
    Format("METIS", _graph_texts.read_metis, "graph points columns", ".graph .metis"),
)
# Formats that could otherwise pass for a table of names, or get a puzzling error.
_UNREAD = {
    r"\x80[\x02-\x05]": "a pickle, which is never loaded; save an NPY, NPZ or text file",
    r"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b|.{257}ustar *\x00": "an archive; unpack it first",
    r"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    r"\s*<(\?xml|!doctype|html)": "HTML or XML, and not GraphML, GEXF or VTU",
    r'\s*(\{\s*"|\[\s*[\[{\r\n])': "JSON, and not glTF; save one edge or point to a row",
    r"\s*(strict\s+)?(di)?graph[^\r\n{]*\{": "DOT; save it as GraphML",
    r"\{\\rtf": "rich text; save it as plain text",
    r"version https://git-lfs": "a Git LFS pointer; fetch the data with 'git lfs pull'",
}
# Blank space and comments; a number after spaces; the end of a line.
_SHORTHAND = {"<c>": r"(?:\s|[#%][^\r\n]*+)*+", "<n>": r"(?:[ \t]+[-+.\de]+)", "<e>": r"[ \t]*[\r\n]\s*"}


def find_format(source: Source) -> Format:
    def starts_with(signature: str) -> bool:
        pattern = re.sub("<[cne]>", lambda short: _SHORTHAND[short[0]], signature).encode()
        return bool(re.match(pattern, source.start.removeprefix(b"\xef\xbb\xbf"), re.IGNORECASE | re.DOTALL))

    # The first 80 bytes of a binary STL file are free text.
    if source.size == 84 + 50 * int.from_bytes(source.start[80:84], "little"):
        return _STL
    if signed := next((row for row in _FORMATS if starts_with(row.signature)), None):
        return signed
    is_text, wanted = not starts_with(r".*[\0-\x08]"), source.options.wanted
    if len(source.options.columns) == 1 and (source.suffix == ".bin" or not is_text):
        return _RAW
    for signature, description in _UNREAD.items():
        if starts_with(signature) and source.suffix not in (".graphml", ".gexf", ".gltf"):
            raise ValueError(f"the file is {description}")
    named = next((row for row in _FORMATS if source.suffix in row.suffixes.split()), _TABLE)
    # A table may have any name, if the user says what it is.
    is_edge_list = wanted == "graph" and source.suffix in (".mtx", ".off", ".ply", ".stl")
    if is_text and (is_edge_list or (wanted and named.always_signed)):
        return _TABLE
    if named.always_signed:
        raise ValueError(f"it does not start as {named.name}: truncated or mislabelled; a table needs --kind")
    return _RAW if source.suffix == ".bin" and not is_text else named
