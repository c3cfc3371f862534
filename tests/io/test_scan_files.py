"""Point clouds from scanners, written by each format's own library where it has one."""

import importlib.util
import struct
from io import BytesIO

import h5py
import laspy
import numpy as np
import pypcd4
import pytest
import torch

import sizegen
from sizegen import domains, io, rpe

POINTS = np.array([[0.5, -1.25, 2.0], [1.5, 0.25, -3.0], [2.5, 4.0, 0.125]])
WITH_GAPS = np.insert(POINTS, [0, 2], [[np.nan] * 3, [1, 1, np.nan]], axis=0)
ORIGIN = np.array([412_000, 5_203_000, 300])
SURVEY = ORIGIN + np.random.default_rng(0).integers(1000, size=(40, 3)) / 1000


def rows(values, template="{} {} {}"):
    return "".join(template.format(*row) + "\n" for row in np.asarray(values).tolist())


def las(version="1.2", point_format=3, compressed=False):
    scan = laspy.create(point_format=point_format, file_version=version)
    scan.header.offsets, scan.header.scales = ORIGIN, [0.001] * 3
    scan.x, scan.y, scan.z = SURVEY.T
    scan.write(stream := BytesIO(), do_compress=compressed)
    return stream.getvalue()


def pcd(encoding, points=WITH_GAPS):
    columns = [np.arange(len(points)), *points.T[::-1]]
    cloud = pypcd4.PointCloud.from_points(columns, ("ring", "z", "y", "x"), (np.uint16, "f8", "f4", "f4"))
    cloud.save(stream := BytesIO(), pypcd4.Encoding(encoding))
    return stream.getvalue()


def ptx(points, shift=(0, 0, 0)):
    """A scan that is turned a quarter about z and then shifted, with one beam that met nothing."""
    pose = [[0, 1, 0], [-1, 0, 0], [0, 0, 1]]
    header = (
        f"{len(points) + 1}\n1\n{rows([shift, *pose])}{rows(pose, '{} {} {} 0')}{rows([shift], '{} {} {} 1')}"
    )
    return header + rows([(0, 0, 0), *points], "{} {} {} 0.5 1 2 3")


@pytest.mark.parametrize("scan", [("1.2", 3, False), ("1.4", 6, True)], ids=["las", "laz"])
def test_las_keeps_millimetres(save, scan):
    assert np.abs(io.read(save("scan.gz", las(*scan))).points - SURVEY).max() < 1e-8


def test_a_cut_las_is_refused(save, refusal):
    for content in (las()[:50], las()[:300], las()[:-34], las(compressed=True)[:-100]):
        assert "truncated" in refusal(save("scan.las", content))


@pytest.mark.parametrize(("compressed", "cause"), [(False, "4,000,000,000 points"), (True, "1,024 MiB")])
def test_las_claims(save, refusal, compressed, cause):
    content = bytearray(las(compressed=compressed))
    struct.pack_into("<I", content, 107, 4 * 10**9)
    assert cause in refusal(save("scan.las", bytes(content)))


def test_a_missing_library_gives_the_command(save, refusal, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for content in (las(), b"\x89HDF\r\n\x1a\n", "$MeshFormat\n", pcd("binary_compressed", np.ones((99, 3)))):
        assert "pip install '" in (message := refusal(save("scan", content))) and "[formats]'" in message
    assert io.read(save("scan", pcd("binary"))).points.tolist() == POINTS.tolist()


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_drops_the_pixels_without_depth(save, refusal, encoding):
    content = pcd(encoding, np.tile(WITH_GAPS, (20, 1)))
    assert f"DATA {encoding}\n".encode() in content
    cloud = io.read(save("scan", content))
    assert cloud.points.tolist() == POINTS.tolist() * 20
    assert cloud.notes == ("Dropped 40 points with NaN or infinite coordinates.",)
    for length in range(1, len(content) - 20, 37):
        assert refusal(save("scan.pcd", content[:length]))
    huge = refusal(save("scan.pcd", content.replace(b"POINTS 100", b"POINTS 1000000000000")))
    assert "1,000,000,000,000" in huge or "1,024 MiB" in huge


def test_pcd_fields_of_several_values(save):
    header = "FIELDS n x y z\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 2 1 1 1\nPOINTS 3\nDATA {}\n"
    binary = header.format("binary").encode() + np.c_[np.ones((3, 2)), POINTS].astype("<f4").tobytes()
    for content in (binary, header.format("ascii") + rows(POINTS, "7\t7  {} {} {}")):
        assert io.read(save("scan.pcd", content)).points.tolist() == POINTS.tolist()


def test_ply_drops_the_pixels_without_depth(save, refusal):
    header = "ply\nformat ascii 1.0\nelement vertex 5\nproperty float x\nproperty float y\nproperty float z\n"
    cloud = io.read(save("scan.ply", header + "end_header\n" + rows(WITH_GAPS)))
    assert cloud.points.tolist() == POINTS.tolist() and "Dropped 2 points" in cloud.notes[-1]
    faces = "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    mesh = io.read(save("scan.ply", header + faces + rows(WITH_GAPS) + "3 1 2 4\n"))
    assert mesh.vertices[mesh.faces[0]].tolist() == POINTS.tolist()
    assert "every point is NaN" in refusal(save("scan.ply", header + "end_header\n" + "nan nan nan\n" * 5))


@pytest.mark.parametrize("name", ["scan.ptx", "scan.txt"])
def test_ptx_scans_are_placed_and_their_headers_are_no_points(save, refusal, name):
    text = ptx([(1, 0, 0.5)]) + ptx([(0, 2, 0), (3, 0, 0)], shift=(10, 20, 30))
    assert io.read(save(name, text)).points.tolist() == [[0, 1, 0.5], [8, 20, 30], [10, 23, 30]]
    assert "truncated" in refusal(save(name, text[: text.rindex("3 0 0")]))
    assert "1,000,000,000,000" in refusal(save(name, text.replace("2\n1\n", "1000000\n1000000\n", 1)))


@pytest.mark.parametrize(
    "text",
    [
        "# made today\nd 1 1 1\ns 1 1 1\ng 1 0 0\n" + rows(POINTS, "p {} {} {}"),
        "3\n" + rows(POINTS, "{} {} {} -1042 9 8 7"),
        "2\n" + rows(POINTS[:2], "{} {} {} -1042") + "1\n" + rows(POINTS[2:], "{} {} {} -1042"),
    ],
    ids=["tagged", "counted", "two-scans"],
)
def test_pts_headers_are_no_points(save, text):
    assert io.read(save("scan.pts", text)).points.tolist() == POINTS.tolist()


def test_raw_floats(save, refusal):
    def raw(*extra):
        return np.c_[np.tile(POINTS, (4, 1)), np.tile(extra, (12, 1))].astype("<f4").tobytes()

    for name, content, columns in [
        ("a.bin", raw(0.5), None),
        ("a.pcd.bin", raw(9, 3), None),
        ("a", raw(), 3),
    ]:
        assert io.read(save(name, content), columns=columns).points.tolist() == POINTS.tolist() * 4
    for content in (raw(9, 3), raw(0.5)[:-2], np.random.default_rng(0).bytes(1600)):
        assert "--columns LENGTH" in refusal(save("a.bin", content))
    assert "one number" in refusal(save("a.bin", raw(0.5)), columns="x,y")


def hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(("name", "write"), [("p.h5", hdf5), ("p.npz", np.savez_compressed)])
def test_named_arrays(tmp_path, refusal, name, write):
    def points(arrays, **flags):
        write(tmp_path / name, **arrays)
        return io.read(tmp_path / name, **flags).points.tolist()

    x, y, z = POINTS.T
    stack = {"data": np.stack([POINTS, 2 * POINTS]).astype("f4"), "label": np.zeros((2, 1), "u1")}
    assert points(stack) == points({"cloud": POINTS}) == POINTS.tolist()
    assert points(stack, key="data/1") == (2 * POINTS).tolist()
    assert "no cloud '2'" in refusal(tmp_path / name, key="data/2")
    assert points({"scan/Z": z, "scan/X": x, "scan/Y": y, "scan/Intensity": x}) == POINTS.tolist()
    assert points({"scan": np.rec.fromarrays([z, y, x, x], names="z,y,x,i")}) == POINTS.tolist()
    assert points({"e": x, "n": y, "h": z}, columns=["E", "n", "h"]) == POINTS.tolist()
    assert points({"points": POINTS, "normals": -POINTS}, columns=(3, 1)) == POINTS[:, [2, 0]].tolist()
    assert points({"a/points": -POINTS, "b/points": POINTS}, key="/b") == POINTS.tolist()
    for key in (None, "c"):
        assert "--key must name one of its arrays: 'a/points', 'b/points'" in refusal(
            tmp_path / name, key=key
        )
    whole = (tmp_path / name).read_bytes()
    for length in range(8, len(whole), len(whole) // 9):
        (tmp_path / name).write_bytes(whole[:length])
        assert "truncated" in refusal(tmp_path / name)


def test_hdf5_opens_no_other_file_and_checks_claims(tmp_path, refusal):
    hdf5(tmp_path / "other.h5", points=POINTS)
    (tmp_path / "other.bin").write_bytes(POINTS.tobytes())
    layout = h5py.VirtualLayout((3, 3), "f8")
    layout[:] = h5py.VirtualSource(tmp_path / "other.h5", "points", (3, 3))
    with h5py.File(path := tmp_path / "p.h5", "w") as file:
        file["link"] = h5py.ExternalLink(tmp_path / "other.h5", "points")
        file.create_dataset("external", (3, 3), "f8", external=tmp_path / "other.bin")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("unwritten", (10**6, 3), "f8", chunks=True)
        file.create_dataset("huge", (10**12, 3), "f8", chunks=True)
    causes = {"link": "--key", "external": "other files", "virtual": "other files"}
    for key, cause in (causes | {"unwritten": "3,000,000 values", "huge": "1,024 MiB"}).items():
        assert cause in refusal(path, key=key)


def test_survey_coordinates_reach_attention(save):
    path = save("survey.csv", "X,Y,Z\n" + rows(SURVEY, "{},{},{}"))
    q, k, v = torch.randn(3, 1, 40, 8, generator=torch.Generator().manual_seed(0)).unbind()
    local = torch.from_numpy(SURVEY - ORIGIN)
    logits = (q @ k.mT).double() / 8**0.5 - 8 * (local[:, None] - local).norm(dim=-1)
    bias = rpe.Distance(torch.from_numpy(io.read(path).points), torch.tensor([-8.0]))
    assert (sizegen.attention(q, k, v, bias=bias) - logits.softmax(-1) @ v.double()).abs().max() < 1e-5
    centred = local - local.mean(0)
    expected = centred / centred.norm(dim=1).max()
    assert (domains.load(path).quadrature(40).points - expected).abs().max() < 1e-6


@pytest.mark.filterwarnings("error")
def test_a_domain_that_would_round_survey_coordinates_says_so():
    with pytest.warns(UserWarning, match="by up to 0.25"):
        domains.PointSet(SURVEY, normalise=False)
    with pytest.warns(UserWarning, match="subtract a nearby point"):
        domains.MeshSurface(SURVEY, [[0, 1, 2]], normalise=False)
    for harmless in (SURVEY - ORIGIN, SURVEY.astype(np.float32)):
        tokens = domains.PointSet(harmless, normalise=False).quadrature(40)
        assert np.abs(tokens.points.numpy() - harmless).max() < 1e-7
