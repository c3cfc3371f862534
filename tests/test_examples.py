"""The examples run as they stand, and do what they say."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs an example, and returns the figures it printed as `label: number`."""

    def figures(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        lines = re.findall(r"^(.+): ([-+.\de]+)$", capsys.readouterr().out, re.MULTILINE)
        return {label: float(number) for label, number in lines}

    return figures


def test_graph_classification(run):
    pytest.importorskip("torch_geometric")
    assert run("graph_classification")["accuracy on new graphs"] >= 0.9


def test_point_cloud_classification(run):
    figures = run("point_cloud_classification")
    assert figures["accuracy on 128 points"] >= 0.8
    assert figures["accuracy on 2048 points"] >= 0.8


def test_point_cloud_segmentation(run):
    figures = run("point_cloud_segmentation", "2250")
    assert figures["accuracy with neighbours"] >= 0.8
    assert figures["accuracy without neighbours"] <= 0.45  # chance is a third


def test_lennard_jones(run):
    figures = run("lennard_jones", "80", "8")
    assert figures["relative error of the forces on 125 atoms"] <= 0.2
    assert figures["relative error of the forces on 512 atoms"] <= 0.2


def test_own_encoding(run):
    assert run("own_encoding") == pytest.approx({"strength": 2, "lag": 3}, abs=0.02)
