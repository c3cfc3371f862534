import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sizegen import experiments
from sizegen._cli import length
from sizegen._cli.app import app
from sizegen.theory.languages import Limits


def sizegen(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


@pytest.mark.parametrize(
    ("command", "facts", "words"),
    [
        ("compare regex:a* regex:a+", {"verdict": "different", "witness": ""}, "only A has ''"),
        (
            "compare regex:b* 'crasp:#a == 0' --alphabet ab",
            {"verdict": "equivalent", "witness": None},
            "Equivalent",
        ),
        ("compare 'crasp:#a > #b' 'crasp:#b < #a' --max-length 9", {"verdict": "unknown"}, "up to length 9"),
        (r"compare 'regex:\[b\]' crasp:false --alphabet [b]", {"witness": "[b]"}, "'[b]'"),
        ("identify regex:aaa --alphabet a", {"length": 8, "states": 5, "bound": 8}, "length 8"),
        ("learn 'regex:(ab)*' --length 4", {"verdict": "equivalent"}, "State 0 (accepting): a -> 1, b -> 2"),
        ("learn regex:b+ --length 1 --class one-layer --precision 2", {"verdict": "different"}, "*#b >"),
        ("learn regex:a --length 3 --class two-layer --precision 3", {"learned": None}, "No member"),
        ("complexity dfa --states 3 --alphabet ab", {"length": 4, "languages": 1054}, "2n - 2 = 4"),
        ("complexity one-layer --precision 3", {"length": 6, "languages": 40}, "scaling index"),
        ("complexity two-layer --precision 4 --heads 2 --max-states 600", {"exact": False}, "at least"),
        ("program '#a > 0' b ba --temporal --dfa", {"accepts": {"b": False, "ba": True}}, "once('a')"),
        ("program '#a == #b' ab abab --bits 1", {"positive": False}, "'abab': rejected by it, wrongly"),
        ("diophantine 'x^2 = 9'", {"solution": {"x": 3}, "depth": 2}, "x = 3"),
        ("diophantine '2*x = 3'", {"solution": None}, "no solution"),
    ],
)
def test_length_commands(command, facts, words):
    as_json, as_text = sizegen(f"length {command} --json"), sizegen(f"length {command}")
    assert as_json.exit_code == as_text.exit_code == 0
    assert facts.items() <= json.loads(as_json.output).items()
    assert words in as_text.output


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("length compare 'crasp:#a >' regex:a --json", "column 5: #a ><HERE>"),
        ("length compare a b", "regex:"),
        ("length complexity dfa", "needs --states"),
        ("length complexity dfa --states 9", "2n - 2 = 16"),
        ("length complexity one-layer --states 2", "does not apply"),
        ("length identify 'crasp:#a == #b' --max-states 100", "may not be regular"),
        ("length plateau copy", "simple, modp, kgram"),
        ("length plateau --sizes 4096", "test_length"),
        ("length plateau kgram --difficulties 30", "at most 8"),
        ("rank --ranks 9", "at most the width"),
        ("rank --width 2 --ranks 3", "at most the width, 2"),
        ("rank --norm nuclear", "norm must be one of"),
        ("rank --rpe walk", "'none' or 'distance'"),
    ],
)
def test_bad_input_gets_one_line(command, words):
    shown = sizegen(command)
    assert (shown.exit_code, shown.stdout) == (1, "")
    assert words in shown.stderr and shown.stderr.count("\n") == 1


def test_the_commands_default_limits_are_the_librarys():
    assert length.Search().limits() == Limits()


def test_rank(tmp_path):
    shown = sizegen("rank --ranks 1,8 --sizes 16,256 --lengths 3 --runs 1 --train-steps 15 --out r --json")
    rows = json.loads(shown.output)["rows"]
    assert [(row["rank"], row["samples"]) for row in rows] == [(1, 16), (1, 256), (8, 16), (8, 256)]
    for row in rows:
        assert 0 < row["rademacher"] < min(1, row["bound"])
        assert row["vacuous"] == (row["bound"] >= 1)
        assert row["trained_bounds"]["spectral"] <= row["bound"] * (1 + 1e-5)
    assert (tmp_path / "r" / "figure.png").exists()
    assert "(vacuous)" in str(experiments.load("r")._report().rows)


def test_the_estimate_stays_under_a_bound_that_is_not_vacuous():
    [row] = experiments.rank(ranks=[1], sizes=[2000], lengths=[1], runs=1, train_steps=20).summary["rows"]
    assert 0 < row["rademacher"] < row["bound"] < 1


@pytest.mark.parametrize("task", ["simple", "modp", "kgram"])
def test_a_plateau_cell_learns(task):
    result = experiments.plateau(task, difficulties=[1], sizes=[16], test_length=64, runs=1, train_steps=100)
    [row] = result.summary["rows"]
    assert result.settings["test_lengths"] == [8, 16, 32, 64]
    assert row["train_loss"] == row["test_loss"][1] and row["plateau"] == row["test_loss"][-1]
    assert row["plateau"] < row["baseline"]


def test_plateau_estimates_a_long_run(monkeypatch):
    monkeypatch.setattr("sizegen.experiments._plateau.Plateau.measure", lambda *arguments: 1 / 0)
    shown = sizegen("length plateau --difficulties 2 --sizes 4 --test-length 16 --train-steps 100000")
    assert shown.stderr.startswith("Estimate: about ")


def test_plateau_folder(tmp_path):
    command = "length plateau modp --difficulties 2 --sizes 4,8 --test-length 16 --runs 1 --train-steps 2"
    shown = sizegen(f"{command} --out p")
    assert shown.exit_code == 0 and "constant answer" in shown.stdout
    assert experiments.load("p").summary == json.loads((tmp_path / "p" / "summary.json").read_text())
    assert (tmp_path / "p" / "figure.png").exists()


def test_theory_is_off_the_import_path_of_attention_and_of_help():
    check = """
import sys, sizegen._cli
assert not any(name.startswith("sizegen.theory") for name in sys.modules)
import sizegen.experiments
assert not {"lark", "automata"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
