import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
import torch
from typer.testing import CliRunner

from sizegen import doctor, domains, experiments
from sizegen._cli.app import app, main

QUICK = ["--sizes", "16,64", "--runs", "3"]
TETRAHEDRON = "OFF\n4 4 0\n0 0 0\n1 0 0\n0 2 0\n0 0 3\n3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"


def sizegen(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_sweep_prints_its_table_and_names_its_folder(tmp_path):
    shown = sizegen("sweep", "blocks", *QUICK)
    [folder] = (tmp_path / "results").iterdir()
    result = experiments.load(folder)
    assert shown.exit_code == 0
    assert {"results.jsonl", "summary.json", "figure.png"} <= set(os.listdir(folder))
    for text in (
        f"{result.mean_error[1]:.2e}",
        f"Slope: {result._curve.fit}",
        "its own error",
        "Warning",
        folder.name,
    ):
        assert text in shown.stdout
    assert ": 6; to run: 0" in sizegen("sweep", "blocks", *QUICK).stderr


def test_json_is_all_that_is_printed_and_equals_the_python_call():
    shown = sizegen(
        "sweep", "smooth", "--alpha", 0.8, "--steps", 4, "--seed", 3, "--cap", 2, *QUICK, "--json"
    )
    direct = experiments.sweep(
        domains.load("smooth", alpha=0.8), steps=4, seed=3, cap=2, sizes=[16, 64], runs=3
    )
    assert json.loads(shown.output) == direct.summary


def test_plot_redraws_from_the_records_alone(tmp_path):
    summary = json.loads(sizegen("sweep", "blocks", *QUICK, "--out", "a", "--json").stdout)
    original = (tmp_path / "a" / "figure.png").read_bytes()
    for name in ("figure.png", "summary.json"):
        (tmp_path / "a" / name).unlink()
    assert json.loads(sizegen("plot", "a", "--json").stdout) == summary
    assert (tmp_path / "a" / "figure.png").read_bytes() == original
    assert sizegen("plot", "a", "--out", "paper.pdf").exit_code == 0
    assert (tmp_path / "paper.pdf").read_bytes().startswith(b"%PDF")
    assert "must end in .png, .pdf or .svg" in sizegen("plot", "a", "--out", "paper.pgf").stderr


def test_a_file_name_stays_text(tmp_path):
    name = "[bold]$\\frac{$ 椅子 :smile: \x1b[2J.off"
    (tmp_path / name).write_text(TETRAHEDRON)
    shown = sizegen("sweep", name, *QUICK, "--reference-size", 64, "--out", "my [red] results")
    assert shown.exit_code == 0
    assert "[bold]$\\frac{$ 椅子 :smile: \\x1b[2J.off" in shown.stdout and "\x1b" not in shown.output
    assert shlex.split(shown.stdout.splitlines()[-1])[-1] == "my [red] results"


def test_a_folder_name_stays_text_on_resuming():
    command = ["sweep", "blocks", "--sizes", 8, "--runs", 1, "--out", "[red]\x1b[2J\n$a$"]
    sizegen(*command)
    assert sizegen(*command).stderr == "Cells already in [red]\\x1b[2J\\n$a$: 1; to run: 0\n"


def test_a_printed_result_spells_out_control_codes():
    result = experiments.sweep(domains.BlockModel([[0.5]], name="a\x1b[2J\nb"), sizes=[8], runs=1)
    assert str(result).startswith("a\\x1b[2J\\nb, alpha = 1")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    (home / "p.xyz").write_text("0 0 0\n1 0 0\n0 2 0\n")
    assert sizegen("sweep", "~/p.xyz", *QUICK, "--out=~/a").exit_code == 0
    assert sizegen("plot", "~/a", "--out=~/b.svg").exit_code == sizegen("info", "~/p.xyz").exit_code == 0
    assert os.listdir(tmp_path) == ["home"] and {"a", "b.svg"} <= set(os.listdir(home))


@pytest.mark.parametrize(("group", "command"), [([], "sweep"), (["length"], "plateau")])
def test_a_group_without_a_command_lists_its_commands(capsys, group, command):
    with pytest.raises(SystemExit) as stopped:
        main(group)
    assert stopped.value.code == 0 and command in capsys.readouterr().out


def test_a_long_title_stays_inside_the_figure():
    domain = domains.BlockModel(
        [[0.8, 0.1], [0.1, 0.4]], name="a_scan_of_the_reading_room_2024-03-01_cleaned_and_merged.graphml"
    )
    figure = experiments.sweep(domain, sizes=[8, 16], runs=1).figure()
    figure.draw_without_rendering()
    title = figure.axes[0].title
    assert "".join(title.get_text().split()) == f"{domain.name},alpha=1,3-stepwalkencoding"
    assert 0 <= title.get_window_extent().x0 < title.get_window_extent().x1 <= figure.bbox.x1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: record.pop("error"), "the record of n = 16, run = 0 has no 'error'"),
        (
            lambda record: record.update(error="small"),
            "the record of n = 16, run = 0 has an impossible value",
        ),
        (lambda record: record.update(n=0), "line 2: there is no cell n = 0, run = 0"),
        (lambda record: record.update(n=8), "line 2: n = 8, run = 0 has other results on line 1"),
    ],
)
def test_an_edited_record_is_refused_by_name(tmp_path, edit, message):
    command = ["sweep", "blocks", "--sizes", "8,16", "--runs", 1, "--out", "a"]
    sizegen(*command)
    assert "is a folder; name a file" in sizegen("plot", "a", "--out", ".").stderr
    path, summary = tmp_path / "a" / "results.jsonl", (tmp_path / "a" / "summary.json").read_text()
    found = list(map(json.loads, path.read_text().splitlines()))
    edit(found[1])
    path.write_text("".join(f"{json.dumps(record)}\n" for record in found))
    edited = path.read_text()
    for shown in (sizegen("plot", "a"), sizegen(*command, "--runs", 2)):
        assert shown.exit_code == 1 and message in shown.stderr
    assert (tmp_path / "a" / "summary.json").read_text() == summary and path.read_text() == edited


def test_a_changed_source_file_is_refused(tmp_path):
    command = ["sweep", "shape.off", *QUICK, "--reference-size", 64, "--out", "a"]
    (tmp_path / "shape.off").write_text(TETRAHEDRON)
    assert sizegen(*command).exit_code == 0
    (tmp_path / "shape.off").write_text(TETRAHEDRON.replace("0 2 0", "0 5 0"))
    refused = sizegen(*command)
    assert refused.exit_code == 1 and "the content of shape.off has changed" in refused.stderr


@pytest.mark.parametrize(
    ("flags", "rpe", "tokens"),
    [
        (["--kind", "points", "--no-header"], "distance", 5),
        (["--kind", "points", "--header"], "distance", 4),
        (["--directed", "--no-header"], "walk", 4),
    ],
)
def test_reading_flags_are_passed_on(tmp_path, flags, rpe, tokens):
    (tmp_path / "pairs.txt").write_text("0 1\n1 2\n2 3\n3 0\n0 2\n")
    settings = json.loads(sizegen("sweep", "pairs.txt", *flags, *QUICK, "--json").stdout)["settings"]
    assert (settings["rpe"], settings["reference"], settings["reference_size"]) == (rpe, "whole", tokens)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "missing.off"], "missing.off: no such file"),
        (["sweep", "--sizes", "1e3"], "--sizes takes whole numbers"),
        (["sweep", "--sizes", "-4"], "at least 1"),
        (["sweep", "--rpe", "rope"], "rpe must be one of"),
        (["sweep", "--device", "cuda:99"], "not available"),
        (["sweep", "smooth", "--sizes", "10000000"], "needs about"),
        (["sweep", "--reference-size", str(10**12)], "a smaller reference"),
        (["worst-case", "--restarts", str(10**12)], "fewer restarts"),
        (["stability", "--rpe", "spectral", "--sizes", str(10**7)], "error: alpha = 1.0, n = 10000000 needs"),
        (["sweep", "--sizes", str(10**400)], "each of sizes must be at most"),
        (["worst-case", "--ascent-steps", str(10**400)], "ascent_steps must be at most"),
        (["transfer", "--test-samples", str(10**12)], "test_samples must be at most 10,000,000"),
        *(
            ([*command.split(), f"--{option}", str(10**12)], f"{option} must be at most {most},")
            for command in ("sweep smooth", "worst-case smooth", "vary depth smooth", "stability", "transfer")
            for option, most in (("runs", "100,000"), ("steps", "10,000"))
        ),
        (["sweep", "--out", ""], "out is empty"),
        *(([command, ""], "is empty; give a path") for command in ("sweep", "transfer", "info", "plot")),
        (["plot", "file"], "give the folder"),
        (["sweep", "--out", "file"], "is a file"),
        (["sweep", "--out", "file/below"], "file/below: Not a directory"),
        (["sweep", "--runs", "many"], "--runs"),
        (["sweep", "--size", "8"], "--size"),
        (["sweeep"], "sweeep"),
        (["plot", "nowhere"], "not a result folder"),
    ],
)
def test_errors_are_one_line(tmp_path, capsys, arguments, message):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert stopped.value.code != 0 and not printed.out
    assert line.startswith("error: ") and message in line
    assert os.listdir(tmp_path) == ["file"]


def test_a_failed_cell_is_shown_and_sets_the_exit_status(monkeypatch):
    sample = domains.BlockModel.sample

    def short_of_memory(self, n, generator):
        if n == 64:
            raise MemoryError
        return sample(self, n, generator)

    monkeypatch.setattr(domains.BlockModel, "sample", short_of_memory)
    shown = sizegen("sweep", "blocks", *QUICK)
    assert shown.exit_code == 1
    assert "n = 64, run = 2: MemoryError" in shown.stderr and "3 of the cells failed" in shown.stderr
    as_json = sizegen("sweep", "blocks", *QUICK, "--json")
    assert as_json.exit_code == 1 and json.loads(as_json.stdout)["sizes"] == [16]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_process_resumes_to_the_same_records(tmp_path, stop, status):
    command = ["sweep", "blocks", "--sizes", "8,16", "--runs", "50", "--out"]
    records = tmp_path / "stopped" / "results.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "sizegen", *command, "stopped"],
        stderr=subprocess.PIPE,
        text=True,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (records.exists() and records.stat().st_size):
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        second_writer = sizegen(*command, "stopped")
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        printed = process.communicate()[1]
    assert "another process is writing" in second_writer.stderr
    assert process.returncode == status and "Traceback" not in printed
    assert records.read_text().count("\n") < 100
    assert sizegen(*command, "stopped").exit_code == sizegen(*command, "unbroken").exit_code == 0
    assert records.read_text() == (tmp_path / "unbroken" / "results.jsonl").read_text()


def test_doctor_checks_each_back_end():
    shown = sizegen("doctor", "--json")
    found = json.loads(shown.output)
    assert shown.exit_code == 0
    assert found["backends"]["cpu"] is found["backends"]["reference"] is found["graph_kernels"]["cpu"] is True
    assert found["backends"]["triton"] and isinstance(found["cuda_extension"], bool)
    assert 0 < found["errors"]["cpu"] < 1e-5
    assert found["instruction_set"] and found["threads"] == torch.get_num_threads()


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_doctor_notices_wrong_results(monkeypatch, factor):
    attention = doctor.attention

    def skewed(*tensors, backend, **options):
        return attention(*tensors, backend=backend, **options) * (factor if backend == "cpu" else 1)

    monkeypatch.setattr(doctor, "attention", skewed)
    shown = sizegen("doctor")
    assert shown.exit_code == 1
    assert "cpu        no: its results are wrong" in shown.stdout and "reference  works" in shown.stdout


@pytest.mark.gpu
def test_doctor_and_sweep_on_a_gpu():
    found = json.loads(sizegen("doctor", "--json").stdout)
    assert found["backends"]["triton"] is found["graph_kernels"]["cuda"] is True
    shown = sizegen("sweep", "smooth", "--device", "cuda", *QUICK, "--json")
    assert shown.exit_code == 0 and json.loads(shown.stdout)["backend"] == "triton"
