import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from sizegen import domains, io
from sizegen._cli.app import app


def info(*arguments):
    return CliRunner().invoke(app, ["info", *map(str, arguments)])


def facts(*arguments):
    result = info(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.output)


def test_a_graph(save):
    path = save("e.txt", "9 8 7\n1 2 5\n2 1 5\n3 2 1\n3 3 1\n")
    assert facts(path, "--directed", "--header", "--unweighted") == {
        "kind": "graph",
        "nodes": 3,
        "edges": 4,
        "self_loops": 1,
        "directed": True,
        "weighted": False,
        "components": 1,
        "largest_component": 3,
        "notes": [
            "Read line 1, '9 8 7', as the header.",
            "Read edges from columns 1, 2, and ignored column 3.",
        ],
    }
    assert facts(path, "--kind", "graph").items() >= {"edges": 4, "components": 2, "weighted": True}.items()
    assert facts(path, "--kind", "points") == {"kind": "points", "points": 5, "dimensions": 3, "notes": []}


def test_columns_and_key(tmp_path):
    np.savez(path := tmp_path / "p.npz", a=np.ones((4, 3)), b=np.eye(9, 5))
    assert facts(path, "--key", "b", "--columns", "1,5").items() >= {"points": 9, "dimensions": 2}.items()
    assert domains.load(path, key="b", columns=(1, 5)).num_features == 3


def test_users_text_stays_text(save):
    result = info(save("[bold]m\x1b[2J.csv", "[red]title :smile: \x1b[0m\n0.5,1\n"))
    assert r"[bold]m\x1b[2J.csv" in result.output and r"[red]title :smile: \x1b[0m" in result.output
    assert "\x1b" not in result.output


def test_an_error_is_one_line(save):
    path = save("m.off", "OFF\n3 1 0\n0 0 0\n")
    result = info(path, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.count("\n") == 1 and str(path) in result.stderr and "truncated" in result.stderr


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("chair_0890.off", "area", 1004.196),
        ("airplane_0003.off", "area", 1169514),
        ("bathtub_0002.off", "area", 8510.174),
        ("bathtub_0107.ply", "points", 16384),
        ("spot.obj", "area", 5.709519),
        ("stanford-bunny.obj", "area", 0.05712879),
        ("bun_zipper_res3.ply", "area", 0.05515669),
        ("cow.ply", "area", 108.8454),
        ("avion_fixed.stl", "area", 3631.763),
        ("kitten.xyz", "points", 5210),
    ],
)
def test_public_meshes(data_dir, name, key, value):
    assert f"{facts(data_dir / 'meshes' / name)[key]:.7g}" == str(value)


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("CA-GrQc.txt", [], (5242, 14496, 355)),
        ("wiki-Vote.txt", [], (7115, 100762, 24)),
        ("wiki-Vote.txt", ["--directed"], (7115, 103689, 24)),
        ("lastfm_asia_edges.csv", [], (7624, 27806, 1)),
        ("cora.cites", [], (2708, 5278, 78)),
        ("out.opsahl-powergrid", [], (4941, 6594, 1)),
        ("chesapeake.mtx", [], (39, 170, 1)),
        ("airlines.graphml", [], (235, 1297, 1)),
        ("wave.mtx.gz", [], (156317, 1059331, 1)),
    ],
)
def test_public_graphs(data_dir, name, flags, expected):
    found = facts(data_dir / "graphs" / name, *flags)
    assert (found["nodes"], found["edges"], found["components"]) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ogbg_molbace", {"graphs": 1513, "nodes": 51577, "edges": 55768}),
        ("cactus.3337.pts", {"points": 3337}),
        ("utm17_1.txt", {"points": 10}),
        ("autzen.las", {"points": 106}),
        ("autzen.h5", {"points": 1065, "dimensions": 3}),
        ("000008.bin", {"points": 17238, "dimensions": 3}),
        ("lamppost.pcd", {"points": 1771}),
        ("annulus.msh", {"faces": 98}),
        ("Duck.glb", {"faces": 4212}),
        ("LesMiserables.gexf", {"nodes": 77, "edges": 254}),
        ("lesmis.graph", {"nodes": 77, "edges": 254, "weighted": True}),
        ("karate.graph", {"nodes": 34, "edges": 78}),
        ("rome99.gr", {"nodes": 3353, "edges": 4444}),
        ("texas.npz", {"nodes": 183, "edges": 279}),
        ("citeseer_old.cites", {"nodes": 3327, "edges": 4676}),
    ],
)
def test_public_formats(data_dir, name, expected):
    assert facts(data_dir / "formats" / name).items() >= expected.items()


def test_public_matrix_keeps_its_node_order(data_dir):
    hops = io.read(data_dir / "graphs/wave.mtx.gz").graph.shortest_paths(torch.tensor([0]))[0]
    assert hops.bincount()[:5].tolist() == [1, 3, 8, 18, 30] and hops.max() == 56


def test_public_matrix_without_a_size_line(data_dir, refusal):
    assert "the size line is missing" in refusal(data_dir / "graphs/inf-power_nosizeline.mtx")


def test_public_tu_folder(data_dir):
    found = facts(data_dir / "graphs/PROTEINS_full")
    assert [found[key] for key in ("graphs", "nodes", "smallest_graph", "largest_graph")] == [
        1113,
        43471,
        4,
        620,
    ]
