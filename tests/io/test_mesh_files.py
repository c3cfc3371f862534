import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sizegen import io

# A unit square and a triangle of area 1/2 that stands on one of its sides.
VERTICES = [(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 0, 1)]
FACES = [(0, 1, 2, 3), (0, 1, 4)]
TRIANGLES = [(0, 1, 2), (0, 2, 3), (0, 1, 4)]


def row(values):
    return " ".join(map(str, values)) + "\n"


def body(vertices, faces):
    return "".join(map(row, vertices)) + "".join(row((len(face), *face)) for face in faces)


def off(vertices=VERTICES, faces=FACES):
    return f"OFF\n{len(vertices)} {len(faces)} 0\n" + body(vertices, faces)


def obj(vertices=VERTICES, faces=FACES):
    return "".join([*(row(("v", *v)) for v in vertices), *(row(("f", *(i + 1 for i in f))) for f in faces)])


def ply_header(encoding, vertices, faces, element="face"):
    return (
        f"ply\nformat {encoding} 1.0\nelement vertex {len(vertices)}\n"
        "property float x\nproperty float y\nproperty float z\n"
        f"element {element} {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    )


def ply(vertices=VERTICES, faces=FACES, element="face"):
    return ply_header("ascii", vertices, faces, element) + body(vertices, faces)


def binary_ply(vertices=VERTICES, faces=FACES, order="<"):
    header = ply_header(f"binary_{'little' if order == '<' else 'big'}_endian", vertices, faces).encode()
    records = [struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces]
    return header + np.array(vertices, f"{order}f4").tobytes() + b"".join(records)


def stl(vertices=VERTICES, faces=TRIANGLES):
    loops = ("".join(row(("vertex", *vertices[i])) for i in face) for face in faces)
    facets = (f"facet normal 0 0 0\nouter loop\n{loop}endloop\nendfacet\n" for loop in loops)
    return f"solid a\n{''.join(facets)}endsolid a\n"


def binary_stl(vertices=VERTICES, faces=TRIANGLES):
    records = (struct.pack("<12x9f2x", *np.array(vertices)[list(face)].ravel()) for face in faces)
    return b"solid, but binary".ljust(80) + struct.pack("<I", len(faces)) + b"".join(records)


TEXT = [("m.off", off), ("m.obj", obj), ("m.ply", ply), ("m.stl", stl)]
INDEXED = [*TEXT[:3], ("m.ply", binary_ply)]
ALL = [*TEXT, ("m.ply", binary_ply), ("m.stl", binary_stl)]
RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "indented": lambda text: text.replace("\n", " \n  "),
    "blank-lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no-last-newline": str.rstrip,
    "upper": str.upper,
    "lower": str.lower,
}


@pytest.mark.parametrize("rename", [str, str.upper, "{}.gz".format, lambda name: "no-extension"])
@pytest.mark.parametrize(("name", "write"), ALL)
def test_every_format_gives_the_same_mesh(save, name, write, rename):
    mesh = io.read(save(rename(name), write()))
    assert (mesh.area, mesh.faces.shape) == (1.5, (3, 3))
    assert (mesh.vertices.dtype, mesh.faces.dtype) == (np.float64, np.int64)
    assert set(map(tuple, mesh.vertices)) == set(VERTICES)


@pytest.mark.parametrize("change", RESAVED)
@pytest.mark.parametrize(("name", "write"), TEXT)
def test_text_saved_another_way(save, name, write, change):
    assert io.read(save(name, RESAVED[change](write()))).area == 1.5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("glued.off", off().replace("OFF\n", "OFF")),
        ("comments.off", "# OFF by me\n" + off().replace("\n", " # note\n")),
        ("colours.off", "C" + off(vertices=[(*v, 255, 0, 0, 255) for v in VERTICES]).rstrip() + " 1 0 0"),
        ("latin.obj", b"# caf\xe9\n" + obj().encode()),
        ("textured.obj", "mtllib a.mtl\n" + obj().replace("f 1 2 5", "vt 0 0\nusemtl a\nf 1/1 2/1/1 5//1")),
        ("continued.obj", obj().replace("f 1 2 5", "f 1 2 \\\n5")),
        ("relative.obj", obj(VERTICES[:4], []) + "f -4 -3 -2 -1\nv 0 0 1\nf 1 2 -1\n"),
        ("some-colours.obj", obj([(0, 0, 0, 1), (1, 0, 0), (1, 1, 0, 1, 0, 0), (0, 1, 0), (0, 0, 1, 1)])),
        ("big.ply", binary_ply(order=">")),
        ("strips.ply", ply(faces=[(1, 2, 0, 3, -1, 0, 0, 1, 4)], element="tristrips")),
        ("two-strips.ply", ply(faces=[(1, 2, 0, 3), (0, 1, 4)], element="tristrips")),
        ("stray.ply", ply() + "3 \n"),
        ("two-solids.stl", stl(faces=TRIANGLES[:1]) + stl(faces=TRIANGLES[1:])),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_dialects(save, name, content):
    assert io.read(save(name, content)).area == 1.5


@pytest.mark.parametrize("lengths", [(2, 2, 2, 2, 2), (1, 0, 3, 0, 1)])
def test_ply_vertices_with_a_list(save, lengths):
    def header(encoding):
        return ply_header(encoding, VERTICES, FACES).replace(
            "float x\n", "float x\nproperty list uchar short seen\n"
        )

    records = [(x, n, *range(n), y, z) for n, (x, y, z) in zip(lengths, VERTICES, strict=True)]
    binary = [struct.pack(f">fB{record[1]}h2f", *record) for record in records]
    binary += [struct.pack(f">B{len(face)}i", len(face), *face) for face in FACES]
    for content in (
        header("ascii") + body(records, FACES),
        header("binary_big_endian").encode() + b"".join(binary),
    ):
        mesh = io.read(save("m.ply", content))
        assert np.array_equal(mesh.vertices, VERTICES) and mesh.area == 1.5


def test_obj_lines_that_are_not_faces_are_noted(save):
    assert "Ignored 1 line such as 'l 1 2'." in io.read(save("m.obj", obj() + "s off\nl 1 2\n")).notes


def test_strips_keep_one_orientation(save):
    mesh = io.read(save("m.ply", ply(faces=[(1, 2, 0, 3)], element="tristrips")))
    a, b, c = mesh.vertices[mesh.faces.T]
    assert np.cross(b - a, c - a).tolist() == [[0, 0, 1], [0, 0, 1]]


def test_faces_repeated_by_position_count_once(save):
    backs = [(8, 7, 6, 5), (9, 5, 6)]
    mesh = io.read(save("m.off", off([*VERTICES, (-0.0, 0, 0), *VERTICES[1:]], FACES + backs)))
    assert mesh.area == 1.5
    assert "Dropped 3 repeated triangles." in mesh.notes


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=8), st.integers(0, 99), st.booleans())
def test_concave_faces_have_their_true_area(tmp_path_factory, heights, seed, reverse):
    """The outline of a histogram, turned in space and listed from any corner."""
    rng = np.random.default_rng(seed)
    outline = [(x + dx, height, 0) for x, height in enumerate(heights) for dx in (0, 1)]
    outline = np.array([(0, 0, 0), *outline, (len(heights), 0, 0)]) @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    face = np.roll(np.arange(len(outline)), seed)[:: -1 if reverse else 1]
    path = tmp_path_factory.getbasetemp() / "histogram.obj"
    path.write_text(obj(outline.tolist(), [face.tolist()]))
    assert io.read(path).area == pytest.approx(sum(heights), rel=1e-9)


@pytest.mark.parametrize(("name", "write"), [entry for entry in ALL if entry[1] is not obj])
def test_a_cut_anywhere_is_refused(save, refusal, name, write):
    content = write()
    for length in range(len(content) - (len(" a\n") if write is stl else 1)):
        assert refusal(save(name, content[:length]))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize(("name", "write"), ALL)
def test_coordinates_must_be_finite(save, refusal, name, write, value):
    assert "NaN or infinite" in refusal(save(name, write([*VERTICES[:4], (0, value, 1)])))


@pytest.mark.parametrize("index", [5, -1, -9, 2**31 - 1])
@pytest.mark.parametrize(("name", "write"), INDEXED)
def test_face_indices_must_be_in_range(save, refusal, name, write, index):
    assert "out of range" in refusal(save(name, write(faces=[(0, 1, 2), (0, 1, index)])))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.obj", obj() + "f 1 2", "fewer than three corners"),
        ("m.obj", obj() + "v 1 2", "fewer than 3 values"),
        ("m.obj", obj() + "f 1 2 -6", "face index -6 is out of range"),
        ("m.obj", obj().replace("v 1 1 0", "v 1,5 1 0"), "1,5"),
        ("m.ply", ply().replace("1 1 0", "1 one 0"), "one"),
        ("m.stl", stl().replace("1 1 0", "1 1", 1), "vertex"),
        ("m.off", off().replace("5 2 0", "5 1 0"), "header is wrong"),
        ("m.off", off(faces=[(0, 0, 1)]), "zero area"),
        ("m.off", off(np.multiply(VERTICES, 1e200).tolist()), "overflows"),
        ("m.off", off(np.multiply(VERTICES, 1e-200).tolist()), "underflows"),
        ("m.ply", ply().replace("float z", "float w"), "x, y and z"),
        ("m.ply", binary_ply() + b"more", "4 bytes more"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_damage_is_named(save, refusal, name, content, cause):
    assert cause in refusal(save(name, content))


@pytest.mark.parametrize(("name", "write"), INDEXED)
def test_vertices_as_points(save, refusal, name, write):
    assert np.array_equal(io.read(save(name, write()), kind="points").points, VERTICES)
    assert "--directed does not suit" in refusal(save(name, write()), directed=True)
    bare = save(name, write(faces=[]))
    assert np.array_equal(io.read(bare).points, VERTICES)
    assert "no faces" in refusal(bare, kind="mesh")


def test_a_tiny_mesh_has_its_true_area(save):
    mesh = io.read(save("m.off", off(np.multiply(VERTICES, 1e-100).tolist())))
    assert mesh.area / 1e-200 == pytest.approx(1.5)
