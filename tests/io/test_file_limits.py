import contextlib
import gzip
import pickle
import struct
import subprocess
import sys
import tracemalloc
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sizegen import io
from sizegen.io import _source

HUGE = 10**12
AXES = "property float x\nproperty float y\nproperty float z\n"
PLY = "ply\nformat {} 1.0\nelement vertex {}\n" + AXES + "end_header\n"
MTX = "%%MatrixMarket matrix {} real general\n{}\n1 2 1\n"


def npy_header(shape):
    stream = BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return stream.getvalue()


CLAIMS = {
    "vertices.off": f"OFF\n{HUGE} 1 0\n0 0 0\n",
    "faces.off": f"OFF\n1 {HUGE} 0\n0 0 0\n",
    "text.ply": PLY.format("ascii", HUGE) + "0 0 0\n",
    "binary.ply": PLY.format("binary_little_endian", HUGE) + "\0" * 12,
    "m.stl": bytes(80) + struct.pack("<I", 2**32 - 1) + bytes(50),
    "entries.mtx": MTX.format("coordinate", f"3 3 {HUGE}"),
    "nodes.mtx": MTX.format("coordinate", f"{HUGE} {HUGE} 1"),
    "dense.mtx": MTX.format("array", "1000000 1000000"),
    "p.npy": npy_header((HUGE // 2, 2)) + bytes(24),
    "g.gr": f"p sp {HUGE} 1\na 1 2 3\n",
    "edges.gr": f"p sp 2 {HUGE}\na 1 2 3\n",
    "g.graph": f"{HUGE} 1\n2\n1\n",
    "edges.graph": f"2 {HUGE}\n2\n1\n",
    "g.net": f"*Vertices {HUGE}\n*Edges\n1 2\n",
    "p.xyz": f"{HUGE}\n0.5 0 0\n",
}


@pytest.mark.parametrize("name", CLAIMS)
def test_a_huge_claim_is_refused_in_little_memory(save, refusal, name):
    path = save(name, CLAIMS[name])
    assert f"{2**32 - 1 if name == 'm.stl' else HUGE:,}" in refusal(path)
    tracemalloc.start()
    try:
        refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "mebibytes"), [("e.txt", 1024), ("m.obj", 256), ("g.graphml", 256)])
def test_size_limits(save, refusal, name, mebibytes):
    path = save(name, "# comment\n" * 500)
    with path.open("ab") as stream:
        stream.truncate((mebibytes << 20) + 1)
    assert f"more than {mebibytes:,} MiB" in refusal(path)


def test_the_size_limit_applies_after_unpacking(save, refusal, monkeypatch):
    monkeypatch.setattr(_source, "MAX_BYTES", 1 << 20)
    assert "unpacks to more than 1 MiB" in refusal(save("e.gz", "1 2\n" * 300_000))


def test_line_and_column_limits(save, refusal):
    assert "line 2 is over the limit" in refusal(save("e.txt", "1 2\n" + "3" * (2 << 20)))
    assert "5,000 columns" in refusal(save("p.txt", "0.5 " * 5000))


SUFFIXES = "off obj ply stl npy mtx npz gml graphml las laz pcd ptx h5 gltf glb vtk vtu msh gexf"


@pytest.mark.parametrize("suffix", [*SUFFIXES.split(), "xyz", "gz", "bin", "graph", "net", "gr"])
def test_empty_files(save, refusal, suffix):
    assert refusal(save(f"f.{suffix}", "")) == ": the file is empty"
    assert refusal(save(f"f.{suffix}", "\n\n"))


@pytest.mark.parametrize("suffix", SUFFIXES.split())
def test_mislabelled_files(save, refusal, suffix):
    assert refusal(save(f"f.{suffix}", "Dear reader,\nthese are words.\n"))
    assert refusal(save(f"f.{suffix}", np.random.default_rng(0).bytes(999)))
    assert io.read(save(f"f.{suffix}", SAMPLES["m.off"])).area == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"1 2\n" * 99)[:-9], "truncated"),
        (pickle.dumps([(1, 2)]), "pickle"),
        (b'{"nodes": [1, 2],\n"edges": [3, 4]}', "JSON"),
        (b"<!DOCTYPE html>\n<title>Not found</title>", "HTML"),
        (b"{\\rtf1\\ansi\n1 2\\\n2 3}", "rich text"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1\0", "a binary format that is not read"),
        (b"digraph g {\na -> b\n}", "DOT"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named(save, refusal, content, cause):
    assert cause in refusal(save("data", content), kind="graph")


def test_paths_and_flags(tmp_path, save, refusal):
    assert "No such file" in refusal(tmp_path / "absent.off")
    path = save("e.txt", "1 2\n")
    assert "graph, mesh or points" in refusal(path, kind="cloud")
    assert "--kind says points" in refusal(path, kind="points", directed=True)
    assert "OFF, OBJ, PLY or STL" in refusal(path, kind="mesh")


def test_control_codes_in_messages_are_spelled_out(save):
    with pytest.raises(io.FileError, match=r"a\\nb\\x1b\[2J: line 3, column 2: '\\x1b\[31m'"):
        io.read(save("a\nb\x1b[2J", "1 2\n2 3\n3 \x1b[31m\n"))


SAMPLES = {
    "m.off": "OFF\n4 1 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n4 0 1 2 3\n",
    "m.obj": "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1/1 2 -1\n",
    "m.ply": PLY.format("ascii", 3).replace(
        "end_", "element face 1\nproperty list int int vertex_index\nend_"
    )
    + "0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n",
    "g.mtx": MTX.format("coordinate", "2 2 1"),
    "g.gml": "graph [ node [ id 1 ] node [ id 2 ] edge [ source 1 target 2 weight 2 ] ]",
    "g.graphml": '<graphml><graph><node id="a"/><edge source="a" target="b" weight="2"/></graph></graphml>',
    "g.net": '*Vertices 2\n1 "a b"\n2 c\n*Arcs\n1 2 3\n*Edgeslist\n1 1\n*Matrix\n0 3\n0 0\n',
    "g.graph": "3 2 11\n9 2 5\n9 1 5 3 6\n9 2 6\n",
    "g.gr": "c note\np sp 3 2\na 1 2 5\na 2 3 6\n",
    "p.pcd": "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nPOINTS 2\nDATA ascii\n1 2 3\n4 5 6\n",
    "binary.pcd": "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nPOINTS 1\nDATA binary\n" + "@" * 12,
    "p.ptx": "1\n2\n" + "0 0 1\n" * 4 + "1 0 0 0\n" * 4 + "1 2 3 .5\n" * 2,
    "p.pts": "d 1 1 1\np 1 2 3\np 4 5 6\n",
    "binary.ply": PLY.format("binary_big_endian", 3).replace(
        "end_", "element face 2\nproperty list char char i\nend_"
    )
    + "".join(corner.ljust(12, "\0") for corner in ("", "@", "\0\0\0\0@"))
    + "\3\0\1\2\4\0\1\2\2",
    "names.csv": "Title\nsource,target,weight\na,b,1\nb,c,2\n",
    "ids.txt": "% sym posweighted\n1 2 3\n2 3 4\n",
    "p.csv": "x;y;z\n0,5;1;2\n1;2;3\n",
}
PIECES = ["", "\n", " ", ",", ";", "\t", '"', "#", "-", ".", "0", "9" * 25, "e", "nan", "\0", "é", "²", "["]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_are_sound(save, name):
    assert io.describe(io.read(save(name, SAMPLES[name])))["kind"] in ("graph", "mesh", "points")


@settings(max_examples=500, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(list(SAMPLES)),
    edits=st.lists(st.tuples(st.integers(0, 250), st.integers(0, 6), st.sampled_from(PIECES)), max_size=4),
    header=st.sampled_from([None, True, False]),
)
def test_damaged_files_are_read_or_refused(tmp_path_factory, name, edits, header):
    text = SAMPLES[name]
    for position, length, piece in edits:
        position %= len(text) + 1
        text = text[:position] + piece + text[position + length :]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(text.encode())
    with contextlib.suppress(io.FileError):
        assert all(note.isprintable() for note in io.read(path, header=header).notes)


def test_parsers_are_imported_only_when_needed():
    code = "import sys, sizegen.io; print({'trimesh', 'networkx', 'h5py', 'scipy.io'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
