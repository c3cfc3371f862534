import errno
import json
import resource
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_experiment import Toy, cells

from sizegen.experiments import FolderError, load
from sizegen.experiments._results import folders
from sizegen.experiments._runner import machine
from sizegen.experiments._runner.loop import NewFolderIn, run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(Toy(), cells(1, 2, 3), out=folder)
    return contents(folder)


def test_records_carry_their_cell_settings_and_provenance(unbroken):
    assert set(unbroken) == {"results.jsonl", "summary.json", "figure.png"}
    record = json.loads(unbroken["results.jsonl"].splitlines()[0])
    assert (record["format"], record["experiment"], record["seed"]) == (1, "toy", 0)
    assert folders.cell_of(record) == {"n": 1, "rpe": "walk"}
    assert record["settings"] == {"level": 1, "shape": [1, 2], "device": "cpu"}
    assert record["versions"]["torch"] == torch.__version__ and record["hardware"]["cores"] >= 1


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.permutations(cells(1, 2, 10)))
def test_order_changes_nothing_and_the_callers_generator_is_left_alone(shuffled):
    before = torch.get_rng_state()
    result = run(Toy(), shuffled)
    assert result.records == run(Toy(), cells(1, 2, 10)).records
    assert list(result._by("n", "own", rpe="walk")) == [1, 2, 10]
    assert len({record[name] for record in result.records for name in ("own", "global")}) == 12
    assert torch.equal(before, torch.get_rng_state())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_a_file_cut_at_any_byte_resumes_to_the_same_folder(tmp_path_factory, unbroken, data):
    whole = unbroken["results.jsonl"]
    line_end = whole.index(b"\n")
    cut = data.draw(st.integers(0, len(whole)) | st.sampled_from([1, line_end, line_end + 1, len(whole) - 1]))
    folder, toy = tmp_path_factory.mktemp("cut"), Toy()
    (folder / "results.jsonl").write_bytes(whole[:cut])
    run(toy, cells(1, 2, 3), out=folder)
    assert contents(folder) == unbroken
    assert len(toy.measured) == 6 - whole[: cut + 1].count(b"\n")


def test_an_interrupt_keeps_finished_cells_and_frees_the_lock(tmp_path, unbroken):
    with pytest.raises(KeyboardInterrupt):
        run(Toy(raises={3: KeyboardInterrupt()}), cells(1, 2, 3), out=tmp_path)
    assert len(folders.read(tmp_path)) == 4
    run(Toy(), cells(1, 2, 3), out=tmp_path)
    assert contents(tmp_path) == unbroken


def test_a_write_that_runs_out_of_room_resumes(tmp_path, unbroken):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    room = len(unbroken["results.jsonl"]) * 3 // 5
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"results\.jsonl") as caught:
            run(Toy(), cells(1, 2, 3), out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    assert (tmp_path / "results.jsonl").stat().st_size == room
    run(Toy(), cells(1, 2, 3), out=tmp_path)
    assert contents(tmp_path) == unbroken


def test_more_cells_extend_a_folder(tmp_path, unbroken):
    run(Toy(), cells(1, 2), out=tmp_path)
    toy = Toy()
    assert run(toy, cells(2, 3), out=tmp_path).summary["count"] == 6
    assert toy.measured == cells(3)
    assert contents(tmp_path) == unbroken


def test_joined_folders_count_a_shared_cell_once(tmp_path, unbroken):
    elsewhere = unbroken["results.jsonl"].replace(b'"cores": ', b'"cores": 1')
    (tmp_path / "results.jsonl").write_bytes(unbroken["results.jsonl"] + elsewhere)
    assert load(tmp_path).summary == json.loads(unbroken["summary.json"])


def test_failed_cells_are_reported_and_tried_again(tmp_path):
    result = run(Toy(raises={2: MemoryError("out of\nmemory")}), cells(0, 2, 3), out=tmp_path)
    assert [record["n"] for record in result.records] == [3, 3]
    assert [failure.cell for failure in result.failures] == cells(0, 2)  # 1 / 0 is not finite
    assert "not finite" in result.failures[0].reason
    assert (
        json.loads((tmp_path / "summary.json").read_text())["failures"][2]["reason"]
        == "MemoryError: out of memory"
    )
    assert run(Toy(), cells(2, 3), out=tmp_path).summary["count"] == 4


def test_a_run_in_which_every_cell_fails_still_returns(tmp_path):
    result = run(Toy(), cells(0), out=tmp_path)
    assert not result.records and len(result.summary["failures"]) == 2
    with pytest.raises(ValueError, match="nothing to draw"):
        result.figure()
    with pytest.raises(FolderError, match="no finished cells"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("toy", "seed", "message"),
    [(Toy(2), 0, "level is 1 there and 2 here"), (Toy(), 7, "seed is 0 there and 7 here")],
)
def test_other_settings_are_refused_and_change_nothing(tmp_path, unbroken, toy, seed, message):
    (tmp_path / "results.jsonl").write_bytes(unbroken["results.jsonl"][:-20])
    before = contents(tmp_path)
    with pytest.raises(FolderError, match=message):
        run(toy, cells(1), out=tmp_path, seed=seed)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused(tmp_path):
    with folders.appending(tmp_path, {}), pytest.raises(FolderError, match="another process is writing"):
        run(Toy(), cells(1), out=tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("results.jsonl", lambda good: b"my own notes", "line 1: not a sizegen record"),
        ("results.jsonl", lambda good: b'{"accuracy": 0.9}\n', "line 1: not a sizegen record"),
        ("results.jsonl", lambda good: good.replace(b"\n{", b"\n\xff", 1), "line 2: not a sizegen record"),
        ("results.jsonl", lambda good: good.replace(b'"format": 1', b'"format": 2'), "needs a newer sizegen"),
        (
            "results.jsonl",
            lambda good: good.replace(b'"seed": 0', b'"seed": 1', 1),
            "line 2: .*another experiment",
        ),
        ("results.jsonl", lambda good: b'{"my": "own", ', "line 1: not a sizegen record"),
        (
            "results.jsonl",
            lambda good: good.replace(b'"inverse": 1.0', b'"inverse": NaN'),
            "line 1: not a sizegen record",
        ),
        ("results.jsonl", lambda good: good.replace(b'"inverse": 1.0', b'"inverse": 1e999'), "line 1: not a"),
        ("figure.png", lambda good: b"my own picture", "has a figure.png but no results.jsonl"),
    ],
)
def test_files_that_are_not_ours_are_left_alone(tmp_path, unbroken, name, damage, message):
    (tmp_path / name).write_bytes(damage(unbroken["results.jsonl"]))
    before = contents(tmp_path)
    with pytest.raises(FolderError, match=message):
        run(Toy(), cells(1), out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["summary.json", "figure.png"])
def test_an_empty_record_file_does_not_make_other_files_ours(tmp_path, name):
    (tmp_path / "results.jsonl").touch()
    (tmp_path / name).write_text('{"accuracy": 0.9}')
    before = contents(tmp_path)
    with pytest.raises(FolderError, match=f"{name} that sizegen did not write"):
        run(Toy(), cells(1), out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kept", [0, 4, 40])
def test_zeros_in_place_of_the_last_line_are_dropped(tmp_path, unbroken, kept):
    run(Toy(), cells(1), out=tmp_path)
    (tmp_path / "results.jsonl").write_bytes(unbroken["results.jsonl"][:kept] + bytes(100))
    run(Toy(), cells(1, 2, 3), out=tmp_path)
    assert contents(tmp_path) == unbroken


def test_no_more_workers_start_than_have_work_and_memory(monkeypatch):
    cluster, started = pytest.importorskip("sizegen.experiments._runner.cluster", exc_type=ImportError), []
    monkeypatch.setattr(cluster, "outcomes", lambda *arguments: started.append(arguments[3]) or ())
    monkeypatch.setattr(machine, "free_memory", lambda device: 1e9)
    run(Toy(), cells(1), workers=1000)
    with pytest.raises(MemoryError, match=r"6 workers need about 1\.8 GB"):
        run(Toy(), cells(1, 2, 3), workers=1000)
    with pytest.raises(ValueError, match="scheduler is empty"):
        run(Toy(), cells(1), scheduler="")
    assert started == [2]


def test_default_folders_are_named_after_the_arguments(tmp_path):
    arguments = [(Toy(), cells(1)), (Toy(), cells(1)), (Toy(2), cells(1)), (Toy(), cells(2))]
    first, again, *others = (run(*pair, out=NewFolderIn(tmp_path)).folder for pair in arguments)
    assert first == again and len({first, *others}) == 3 and first.parent == tmp_path


def test_a_long_run_is_estimated_first(capsys):
    class Long(Toy):
        def work(self, cell):
            return 1e9 * cell["n"]

        def memory(self, cell):
            return 5e6

    assert run(Long(), cells(600), progress=True).records == run(Toy(), cells(600)).records
    first, last = capsys.readouterr().err.splitlines()
    assert first.startswith("Estimate: about ") and "5 MB" in first
    assert last.startswith("2 of 2 cells")
