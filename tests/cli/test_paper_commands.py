import json
import os
import shutil

import pytest
from typer.testing import CliRunner

from sizegen import domains, experiments
from sizegen._cli.app import app, main

SIZES = ["--sizes", "8,16", "--runs", "1"]
GIVEN = {"sizes": [8, 16], "runs": 1}
CASES = {
    "worst-case": (
        "worst-case smooth --alpha 0.8 --steps 4 --cap 0.5 --depth 2 --restarts 2 --ascent-steps 2",
        lambda: experiments.worst_case(
            domains.load("smooth", alpha=0.8), steps=4, cap=0.5, depth=2, restarts=2, ascent_steps=2, **GIVEN
        ),
    ),
    "depth": (
        "vary depth blocks --values 1,2 --rpe none --ascent-steps 2",
        lambda: experiments.vary("depth", "blocks", values=[1, 2], rpe="none", ascent_steps=2, **GIVEN),
    ),
    "sampler": (
        "vary sampler --values 0,0.5 --ascent-steps 2",
        lambda: experiments.vary("sampler", values=[0, 0.5], ascent_steps=2, **GIVEN),
    ),
    "stability": (
        "stability blocks --alpha 1,0.7 --steps 2",
        lambda: experiments.stability("blocks", alpha=[1, 0.7], steps=2, **GIVEN),
    ),
    "transfer": (
        "transfer blocks-0.5 --rpe walk,none --steps 2 --train-steps 2 --test-samples 4",
        lambda: experiments.transfer(
            "blocks-0.5", rpe=["walk", "none"], steps=2, train_steps=2, test_samples=4, **GIVEN
        ),
    ),
}


def sizegen(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", CASES)
def test_a_command_is_its_python_call_and_plot_redraws_it(name, tmp_path):
    command, call = CASES[name]
    shown = sizegen(*command.split(), *SIZES, "--out", "a", "--json")
    result = call()
    assert shown.exit_code == 0 and json.loads(shown.output) == result.summary
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a" / "results.jsonl", tmp_path / "b")
    redrawn = sizegen("plot", "b")
    assert redrawn.exit_code == 0 and result._report().title in redrawn.stdout
    assert (tmp_path / "a" / "figure.png").read_bytes() == (tmp_path / "b" / "figure.png").read_bytes()

    # A folder that was interrupted after any one cell still has a report and a figure.
    for record in (result.records[0], result.records[-1]):
        partial = type(result)([record])
        assert json.loads(partial._to_json())["warnings"] and str(partial) and partial.figure().axes


@pytest.mark.parametrize(
    "command",
    ["sweep", "worst-case", "vary depth", "stability", "probe", "gap", "transfer", "rank", "length plateau"],
)
def test_a_command_has_the_defaults_of_its_function(command, monkeypatch):
    name = command.removeprefix("length ").split()[0].replace("-", "_")
    function, passed = getattr(experiments, name), {}

    def record_arguments(*arguments, **keywords):
        passed.update(keywords)
        raise KeyboardInterrupt

    monkeypatch.setattr(experiments, function.__name__, record_arguments)
    sizegen(*command.split())
    shared = function.__kwdefaults__.keys() & passed.keys()
    assert "runs" in shared and all(passed[name] == function.__kwdefaults__[name] for name in shared)


def test_a_sweep_gives_the_tokens_for_an_error():
    summary = json.loads(sizegen("sweep", *SIZES, "--reference-size", 64, "--error", 1e-3, "--json").output)
    assert summary["tokens_for_error"] == pytest.approx(1e6 * summary["sigma"] ** 2, abs=1)


def test_the_keys_that_other_programs_read():
    slope = json.loads(sizegen("stability", "--steps", 3, "--alpha", 0.75, *SIZES, "--json").output)["slope"]
    assert slope == experiments.stability(alpha=0.75, **GIVEN).summary["rows"][0]["slope"] is not None
    shown = sizegen("transfer", *SIZES, "--train-steps", 1, "--test-samples", 2, "--json")
    accuracy = json.loads(shown.output)["accuracy"]
    assert {name: list(means) for name, means in accuracy.items()} == {
        name: ["8", "16"] for name in ("none", "walk", "shortest-path")
    }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("worst-case missing.off", "no such file"),
        ("worst-case smooth --sizes 10000000", "needs about"),
        ("sweep --radius -1", "radius must be positive"),
        ("sweep --error 0", "--error must be positive"),
        ("vary sharpness --residual", "only to depth"),
        ("vary depth --growth 0.5", "only to sharpness"),
        ("vary width", "factor must be one of"),
        ("vary measure torus", "only depth takes a source"),
        ("vary sampler --values x", "--values takes numbers"),
        ("stability --alpha nan", "alpha must lie in"),
        ("stability --steps 2.5", "--steps takes whole numbers"),
        ("stability --sizes 10000000", "needs about"),
        ("transfer nowhere", "not a TU data set folder"),
        ("transfer .", "no NAME_graph_indicator.txt"),
        ("transfer --device cuda:99", "not available"),
    ],
)
def test_errors_are_one_line_and_leave_nothing(tmp_path, capsys, command, message):
    with pytest.raises(SystemExit) as stopped:
        main(command.split())
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 1 and message in line
    assert not os.listdir(tmp_path)
