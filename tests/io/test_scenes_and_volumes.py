"""glTF scenes, and the meshes of simulations."""

import base64
import json
import struct
import zlib

import meshio
import numpy as np
import pytest
import trimesh

from sizegen import io
from sizegen.io import _volumes

TRIANGLE = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]], "<f4").tobytes()
EMBEDDED = "data:application/octet-stream;base64," + base64.b64encode(TRIANGLE).decode()


def gltf(uri=EMBEDDED, accessor=(), mode=4, **changes):
    """One triangle, placed as it is, and again doubled, turned a quarter about z and moved along x."""
    child = {"mesh": 0, "rotation": [0, 0, 0.5**0.5, 0.5**0.5], "scale": [2, 2, 2]}
    tree = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0, 1]}],
        "nodes": [{"mesh": 0}, {"translation": [412_000.125, 0, 0], "children": [2]}, child],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": mode}]}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3", **dict(accessor)}],
        "bufferViews": [{"buffer": 0, "byteLength": 36}],
        "buffers": [{"uri": uri, "byteLength": 36}],
        "images": [{"uri": "absent.png"}],
    }
    return json.dumps(tree | changes)


@pytest.mark.parametrize("uri", [EMBEDDED, "my%20data.bin"], ids=["embedded", "beside"])
def test_gltf_applies_each_transform(save, uri):
    save("my data.bin", TRIANGLE)
    mesh = io.read(save("scene", "\ufeff" + gltf(uri)))
    placed = {(412_000.125, 0, 0), (412_000.125, 2, 0), (411_998.125, 0, 0)}
    assert set(map(tuple, mesh.vertices.round(9).tolist())) == placed | {(0, 0, 0), (1, 0, 0), (0, 1, 0)}
    assert mesh.area == pytest.approx(2.5)


def test_glb(save, refusal):
    content = trimesh.Scene(trimesh.creation.box((1, 2, 3))).export(file_type="glb")
    assert io.read(save("box.gz", content)).area == 22
    for length in range(1, len(content), 41):
        assert refusal(save("box.glb", content[:length]))


def test_gltf_opens_buffers_only_in_its_own_folder(save, refusal, tmp_path):
    outside = save("outside.bin", TRIANGLE)
    save("inner/scene.gltf", "").with_name("link.bin").symlink_to(outside)
    for uri in ("../outside.bin", "%2e%2e/outside.bin", str(outside), outside.as_uri(), "link.bin", "absent"):
        assert "own folder" in refusal(save("inner/scene.gltf", gltf(uri)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "KHR_draco"),
        ({"accessor": {"sparse": {"count": 1}}}, "sparse"),
        ({"mode": 6}, "triangle fans"),
        ({"accessor": {"count": 10**12}}, "1,024 MiB"),
        ({"accessor": {"count": 6}}, "truncated"),
    ],
)
def test_gltf_that_would_be_misread(save, refusal, changes, cause):
    assert cause in refusal(save("scene.gltf", gltf(**changes)))


# Two unit cubes along x, a pyramid of height 1/2 on the first, a tetrahedron on that, and a wedge on the second.
CORNERS = [(x, y, z) for x in range(3) for y, z in ((0, 0), (1, 0), (1, 1), (0, 1))]
NODES = np.array([*CORNERS, (-0.5, 0.5, 0.5), (-0.5, 0.5, -0.5), (3, 0, 0), (3, 1, 0)])
CELLS = {
    "hexahedron": [range(8), range(4, 12)],
    "pyramid": [(0, 3, 2, 1, 12)],
    "tetra": [(0, 1, 12, 13)],
    "wedge": [(8, 11, 14, 9, 10, 15)],
    "quad": [(4, 5, 6, 7)],  # a tagged face within the volume
}
# The cubes' sides, the pyramid's, the tetrahedron's and the wedge's.
AREA = 8 + 3 * 2**0.5 / 4 + (2**0.5 / 4 + 2 * 2**0.5 / 4) + (2 + 2**0.5)


@pytest.mark.parametrize(
    ("file_format", "binary"), [("vtk42", True), ("vtk", False), ("vtu", True), ("gmsh22", False)]
)
def test_a_volume_gives_its_boundary(tmp_path, save, refusal, file_format, binary):
    cells = {kind: np.array(block) for kind, block in CELLS.items()}
    meshio.write(tmp_path / "volume", meshio.Mesh(NODES, cells), file_format, binary=binary)
    mesh = io.read(tmp_path / "volume")
    assert mesh.area == pytest.approx(AREA) and len(mesh.faces) == 16 + 3 + 3 + 6
    assert "Took the boundary of 5 volume cells as the surface." in mesh.notes
    assert "truncated" in refusal(save("cut", (tmp_path / "volume").read_bytes()[:-9]))


POLYDATA = (
    "# vtk DataFile Version 3.0\nA square and a strip\nASCII\nDATASET POLYDATA\nPOINTS 6 double\n"
    "0 0 0 1 0 0 1 1 0 0 1 0 0 0 2 1 0 2\nLINES 1 3\n2 0 1\nPOLYGONS 1 5\n4 0 1 2 3\n"
    "TRIANGLE_STRIPS 1 5\n4 0 1 4 5\nPOINT_DATA 6\nNORMALS n float\n" + "0 0 1\n" * 6
)


def test_vtk_polydata(save):
    assert io.read(save("m.vtk", POLYDATA.replace("\n", "\r\n"))).area == 3


def test_a_huge_claim_fails_under_the_cap(save, refusal):
    nodes = "$Nodes\n1\n1 0 0 0\n$EndNodes\n".replace("\n1\n", f"\n{10**9}\n")
    assert "declares more than it can hold" in refusal(
        save("m.msh", "$MeshFormat\n2.2 0 8\n$EndMeshFormat\n" + nodes)
    )


def test_vtu_is_unpacked_under_the_cap(save, refusal, monkeypatch):
    monkeypatch.setattr(_volumes, "MAX_BYTES", 128 << 20)
    packed = zlib.compress(bytes(130 << 20), 1)
    data = base64.b64encode(struct.pack("<4I", 1, 24, 24, len(packed))) + base64.b64encode(packed)
    text = (
        '<VTKFile type="UnstructuredGrid" version="2.2" compressor="vtkZLibDataCompressor"><UnstructuredGrid>'
        '<Piece NumberOfPoints="1" NumberOfCells="0"><Points><DataArray type="Float64" NumberOfComponents="3" '
        f'format="binary">{data.decode()}</DataArray></Points></Piece></UnstructuredGrid></VTKFile>'
    )
    assert "unpacks to over 128 MiB" in refusal(save("m.vtu", text))
    assert "several pieces" in refusal(save("m.vtu", text.replace("</Piece>", "</Piece><Piece ></Piece>")))
