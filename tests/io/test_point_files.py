import numpy as np
import pytest

from sizegen import io

POINTS = [[0.5, -1.25, 2.0], [1.5, 0.25, -3.0], [2.5, 4.0, 0.125]]


def table(template, header=""):
    return header + "".join(template.format(*point, i=i) + "\n" for i, point in enumerate(POINTS))


SAME_POINTS = {
    "spaces": table("{} {} {}"),
    "padded": table("  {:8.3f}\t{:8.3f} {:e} "),
    "commas": table("{}, {}, {},"),
    "decimal-commas": table("{};{};{}", "X;Y;Z\n").replace(".", ","),
    "decimal-commas-and-spaces": table("{} {} {}").replace(".", ","),
    "quoted-decimal-commas": table('"{}","{}","{}"').replace(".", ","),
    "minus-signs": table("{} {} {}").replace("-", "\u2212"),
    "title": table("{},{},{}", "Scan 3 of the kitten,,\n,,\nx (mm),y (mm),z (mm)\n"),
    "reordered": table("{2},p{i},{0},7,{1}", "z,name,x,intensity,y\n"),
    "pandas-index": table("{i},{},{},{}", ",a,b,c\n"),
    "row-numbers": table("{i} {} {} {}"),
    "r-row-names": table('"{i}" {} {} {}', '"V1" "V2" "V3"\n'),
    "labels": table("atom {} {} {}", "3\nwater\n"),
    "count": table("{} {} {}", "3\n"),
    "cloudcompare": table("{} {} {} 0.5", "//X Y Z Intensity\n"),
    "normals": table("{},{},{},0.6,0,0.8"),
    "colours": table("{} {} {} 255 12 0"),
    "units": table("{},{},{}", "x,y,z\nm,m,furlongs\n"),
    "units-under-other-names": table("{};{};{}", "A survey\neast;north;height\n[m];[m];[ft]\n"),
    "no-units": table("{},{},{}", "x,y,z\n-,-,-\n"),
    "named-intensity": table("{},{},{},0.5", "Easting,Northing,Height,Intensity\n"),
    "named-colours": table("{} {} {} 0.37 0.1 0.2 0.3", "east north up i r g b\n"),
    "intensity-and-colours": table("{} {} {} 0.37 255 12 {i}"),
    "intensity-and-deep-colours": table("{} {} {} -1042 65535 512 {i}"),
    "comments": table("{} {} {} # ok", "# made today\n"),
}


@pytest.mark.parametrize("name", ["p.xyz", "p.CSV", "p.txt.gz"])
@pytest.mark.parametrize("form", SAME_POINTS)
def test_tables_give_the_same_points(save, name, form):
    points = io.read(save(name, SAME_POINTS[form])).points
    assert points.tolist() == POINTS and points.dtype == np.float64


def test_further_columns_are_coordinates_except_in_xyz(save):
    text = table("{} {} {} 9.5")
    assert io.read(save("p.txt", text)).points.shape == (3, 4)
    cloud = io.read(save("p.xyz", text))
    assert cloud.points.tolist() == POINTS and cloud.notes == ("Ignored column 4.",)


@pytest.mark.parametrize(("name", "header"), [("p.xyz", ""), ("p.csv", "x y z\n")])
def test_whole_numbers_are_points_if_the_file_says_so(save, name, header):
    assert io.read(save(name, header + "1 2 3\n4 5 6\n")).points.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_colours_and_normals_may_both_follow_an_intensity(save):
    assert io.read(save("p.txt", table("{} {} {} 0.37 255 12 0 0.6 0 0.8") * 2)).points.tolist() == POINTS * 2


def test_seven_columns(tmp_path, refusal):
    unit = np.random.default_rng(0).random((50, 7))
    for cloud in (unit, 100 * unit - 50):
        np.savetxt(path := tmp_path / "p.txt", cloud)
        assert np.array_equal(io.read(path).points, cloud)
    np.savetxt(path, shaded := unit * [50, 50, 50, 1, 1, 1, 1])
    assert "--columns 1,2,3" in refusal(path)
    assert np.array_equal(io.read(path, columns="1,2,3").points, shaded[:, :3])
    assert np.array_equal(io.read(path, kind="points").points, shaded)


def test_colours_are_told_from_coordinates(tmp_path, refusal):
    random, path = np.random.default_rng(0), tmp_path / "p.txt"
    unit, colours = random.random((50, 4)), random.integers(256, size=(50, 3))
    np.savetxt(path, np.c_[unit, colours / 255], "%.4f")
    assert "--columns 1,2,3" in refusal(path)
    np.savetxt(path, np.c_[millimetres := (9000 * unit).round(), colours], "%d")
    assert np.array_equal(io.read(path, kind="points").points, millimetres[:, :3])
    for cloud in (
        np.c_[unit, colours % 3],
        np.c_[unit, colours % 5, unit[:, 0]],
        np.c_[unit, colours % 6 / 5],
    ):
        np.savetxt(path, cloud)
        assert np.array_equal(io.read(path).points, cloud)


def test_columns(save, refusal):
    path = save("p.csv", table("{i},{2},{0},{1}", "id,Height,East,North\n-,m,m,m\n"))
    for columns in (["east", "north", "height"], "East, North, Height", (3, 4, 2), np.array([3, 4, 2])):
        assert io.read(path, columns=columns).points.tolist() == POINTS
    for columns in ("up", (0, 1), (5, 1), (2, "height")):
        assert "out of: 1 to 4, 'id', 'Height', 'East', 'North'" in refusal(path, columns=columns)
    assert "suits no graph" in refusal(path, columns=(1, 2), kind="graph")
    assert "--key does not suit a table" in refusal(path, key="East")
    assert "--columns does not suit OBJ" in refusal(save("p.obj", "v 1 2 3\n"), columns=(1, 2))


@pytest.mark.parametrize(
    ("separator", "marks"), [(",", ",."), ("\t", ",."), (";", ".,"), (";", " ,"), (";", "'.")]
)
def test_grouped_thousands(save, separator, marks):
    points = [[1250.5, 0.125], [-4_320_978.25, 1250], [2, 980.5]]
    spelling = str.maketrans(",.", marks)
    lines = (separator.join(f'"{value:,}"'.translate(spelling) for value in point) for point in points)
    assert io.read(save("p.csv", "\n".join(lines))).points.tolist() == points


def test_an_array_drops_whole_rows_of_nan(tmp_path):
    np.save(tmp_path / "p.npy", [[np.nan] * 3, *POINTS])
    assert io.read(tmp_path / "p.npy").points.tolist() == POINTS


def test_column_numbers_above_fractions_may_be_a_header(save, refusal):
    path = save("p.csv", table("{},{},{}", "0,1,2\n"))
    assert "--header or --no-header" in refusal(path)
    assert io.read(path, header=True).points.tolist() == POINTS
    assert io.read(path, header=False).points.tolist() == [[0, 1, 2], *POINTS]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table("{} {} {}") + "1.5 nan 2\n", "line 4, column 2: 'nan' is not a finite number"),
        ("nan nan nan\n" + table("{} {} {}"), "line 1, column 1: 'nan'"),
        (table("{} {} {}") + "1.5 1e999 2\n", "line 4, column 2"),
        (table("{},{},{}", "x,y,z\n") + "1.5,,2\n", "line 5, column 'y' is empty"),
        (table("{},{},NA"), "line 1, column 3"),
        (table("{} {} {}") + "1.5 2", "line 4, '1.5 2', has 2 columns"),
        ("1.5 2\n" + table("{} {} {}"), "line 1, '1.5 2', has 2 columns"),
        (table("{} {} {}", "4\n"), "truncated"),
        ("1,250;2,500\n3,125;4,750\n", "decimals or thousands"),
        ("0.5;1,25\n3.5;4.75\n", "decimals or thousands"),
        (table("{},{},{}") + "#DIV/0!,1,2\n", "line 4, column 1"),
        ("1.5\n2.5\n", "one column"),
        ("x,y,z\n", "no data"),
    ],
)
def test_damage_is_named(save, refusal, content, cause):
    assert cause in refusal(save("p.csv", content))


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.eye(5)[::-1] / 2, "adjacency matrix"), (np.arange(60).reshape(3, 20) / 8, "transpose it")],
)
@pytest.mark.parametrize(("name", "write"), [("p.npy", np.save), ("p.txt", np.savetxt)])
def test_a_table_that_is_unlike_points_is_asked(tmp_path, refusal, name, write, array, cause):
    write(tmp_path / name, array)
    assert cause in refusal(tmp_path / name) and "--kind points" in refusal(tmp_path / name)
    assert np.array_equal(io.read(tmp_path / name, kind="points").points, array)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "f8"])
def test_npy(tmp_path, dtype):
    np.save(tmp_path / "p.npy", np.asfortranarray(POINTS, dtype))
    points = io.read(tmp_path / "p.npy").points
    assert points.tolist() == POINTS and points.dtype == np.float64 and points.flags.c_contiguous


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[0, 1], [np.nan, 2]]), "NaN"),
        (np.zeros((2, 5, 3)), "shape (2, 5, 3)"),
        (np.zeros((0, 3)), "shape (0, 3)"),
        (np.zeros((2, 3), complex), "complex"),
        (np.array([{}, {}]), "never unpickled"),
        (np.array([[0, 1], [1, 2], [2, 3]]), "--kind graph or --kind points"),
    ],
)
def test_npy_that_is_not_points(tmp_path, refusal, array, cause):
    np.save(tmp_path / "p.npy", array)
    assert cause in refusal(tmp_path / "p.npy")
