"""A folder of the first release resumes with its own recipe, and gains no key that its records lack."""

import json
import shutil
from pathlib import Path

import pytest

from sizegen import experiments

SAMPLES = Path(__file__).parent / "samples"
CALLS = {
    "plateau": lambda out: experiments.plateau(
        "modp", difficulties=[2], sizes=[4], test_length=16, runs=1, train_steps=2, out=out
    ),
    "rank": lambda out: experiments.rank(ranks=[1], sizes=[8], lengths=[2], runs=1, train_steps=2, out=out),
    "audit": lambda out: experiments.audit(
        lambda tokens: tokens.points.mean(0),
        "sphere",
        tolerance=0.01,
        sizes=[8],
        runs=1,
        reference_size=8192,
        out=out,
    ),
    "sweep": lambda out: experiments.sweep(sizes=[16], runs=1, out=out),
    "stability": lambda out: experiments.stability(sizes=[8], runs=1, out=out),
    "transfer": lambda out: experiments.transfer(
        sizes=[8], rpe=["walk"], runs=1, train_steps=5, test_samples=10, out=out
    ),
    "vary": lambda out: experiments.vary("measure", values=[0], sizes=[8], runs=1, ascent_steps=2, out=out),
    "worst-case": lambda out: experiments.worst_case(sizes=[8], runs=1, ascent_steps=2, out=out),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_missing_cell_is_measured_as_it_was(name, tmp_path, monkeypatch):
    monkeypatch.setattr(experiments.Result, "save_figure", lambda *arguments: None)
    folder = shutil.copytree(SAMPLES / f"{name}-format-1", tmp_path / name)
    first, *others = (folder / "results.jsonl").read_text().splitlines(keepends=True)
    (folder / "results.jsonl").write_text("".join(others))
    keys = json.loads((folder / "summary.json").read_text()).keys()
    result, stored = CALLS[name](folder), json.loads(first)
    assert result.summary.keys() == keys and result.settings == stored["settings"]
    numbers = {key: value for key, value in stored.items() if isinstance(value, float)}
    assert {key: result.records[0][key] for key in numbers} == pytest.approx(numbers, rel=1e-4, abs=1e-6)


def test_a_new_plateau_folder_has_the_new_rates():
    stored = experiments.load(SAMPLES / "plateau-format-1").records[0]
    [record] = CALLS["plateau"](None).records
    assert record["settings"]["query_key_learning_rate"] == stored["settings"]["learning_rate"] / 16
    assert record["positional_margin"] != pytest.approx(stored["positional_margin"], abs=1e-3)


def test_a_cell_that_two_releases_measured_counts_once(tmp_path):
    lines = (SAMPLES / "sweep-format-1" / "results.jsonl").read_text().splitlines()
    later = json.dumps(json.loads(lines[0]) | {"control_error": 0.1})
    (tmp_path / "results.jsonl").write_text("\n".join([*lines, later, ""]))
    assert experiments.load(tmp_path).records == experiments.load(SAMPLES / "sweep-format-1").records
