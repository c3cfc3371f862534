"""The check of each kernel variant on first use, the way back to the reference, and `sizegen tune`."""

import json
import warnings

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import features
from torch.utils.checkpoint import checkpoint

import sizegen
from sizegen._attention import backends
from sizegen._cli import main

gpu_sim = pytest.importorskip("gpu_sim")

from sizegen._attention.triton import chips, launch, self_check, store, tilings, trust, tuning  # noqa: E402


def new_process():
    trust._verdicts.clear()
    tilings.tuned_or_listed.cache_clear()
    backends._warned.clear()


@pytest.fixture
def checks(simulate, monkeypatch, tmp_path):
    """Turns the check on, with an empty store. Holds the tilings of each check that runs."""
    simulate(80)
    monkeypatch.delenv("SIZEGEN_SELF_CHECK")
    monkeypatch.setenv("SIZEGEN_CACHE_DIR", str(tmp_path / "store"))
    done, why_wrong = [], self_check.why_wrong
    monkeypatch.setattr(self_check, "why_wrong", lambda job: done.append(job.tilings) or why_wrong(job))
    new_process()
    yield done
    new_process()


@pytest.fixture
def plant(monkeypatch):
    """`plant(name, where)` makes that kernel scale its products wrongly by 1%, under tilings that `where` picks."""

    def plant(name, where=lambda tiling: True):
        run = launch.Launch.run

        def faulty(self, kernel, inputs, **arguments):
            if kernel.__name__ == name and where(self.tiling):
                inputs = inputs._replace(scale=1.01 * inputs.scale)
            run(self, kernel, inputs=inputs, **arguments)

        monkeypatch.setattr(launch.Launch, "run", faulty)

    return plant


@pytest.fixture
def auto_takes_triton(monkeypatch):
    """As it does for a GPU's tensors."""
    choose = backends.choose
    monkeypatch.setattr(backends, "choose", lambda name, *x: choose("triton" if name == "auto" else name, *x))


def train(backend="triton", tokens=20, attend=sizegen.attention):
    generator = torch.Generator().manual_seed(1)
    leaves = [x.requires_grad_() for x in torch.randn(3, 2, tokens, 16, generator=generator)]
    output = attend(*leaves, pool="mean", backend=backend)
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


def test_a_pass_is_remembered_by_chip_and_versions(checks, monkeypatch):
    train()
    train(tokens=33)
    new_process()
    train()
    assert len(checks) == 1
    chip = chips.current()
    for other in (chip._replace(name="another"), chip._replace(compiler="Triton 9")):
        monkeypatch.setattr(chips, "current", lambda other=other: other)
        train()
    new_process()
    digest = store.digest
    monkeypatch.setattr(store, "digest", lambda *files: digest(*files) if files[1:] else "changed")
    train()
    assert len(checks) == 4


def test_it_can_be_turned_off(checks, monkeypatch):
    monkeypatch.setenv("SIZEGEN_SELF_CHECK", "0")
    train()
    assert checks == []


@pytest.mark.parametrize("kernel", ["attend", "query_gradients", "key_gradients"])
def test_a_faulty_kernel_raises_if_named_and_else_yields_to_the_reference(
    checks, plant, auto_takes_triton, kernel
):
    plant(kernel)
    what = {
        "attend": "the output",
        "query_gradients": "the gradient of query",
        "key_gradients": "the gradient of key",
    }
    with pytest.raises(RuntimeError, match=f"failed their check on simulated sm_80: {what[kernel]} errs by"):
        train()
    with pytest.warns(UserWarning, match=f"reference back end.*{what[kernel]}") as caught:
        results = [train("auto") for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results, [train("reference")] * 2, rtol=0, atol=0)
    assert not store.folder().exists()


def test_running_out_of_memory_is_no_verdict(checks, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(launch.Launch, "run", exhausted)
        train()
    torch.testing.assert_close(train(), train("reference"))


def test_a_fault_of_one_tiling_yields_to_another(checks, plant):
    plant("key_gradients", lambda tiling: tiling.outer == 64)
    with pytest.warns(UserWarning, match="the gradient of key errs.*smaller tiles") as caught:
        results = [train() for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results, [train("reference")] * 2)


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"true", b"[]", b'{"another question": true}'])
def test_a_damaged_entry_vouches_for_nothing(checks, damage):
    train()
    (entry,) = store.folder().iterdir()
    entry.write_bytes(damage)
    for _ in range(2):
        new_process()
        train()
    assert len(checks) == 2


@pytest.mark.parametrize("obstacle", ["a file", "no permission"])
def test_a_folder_that_cannot_be_written(checks, monkeypatch, obstacle):
    def refuse(*_, **__):  # a folder's mode would not stop root
        raise PermissionError(13, "Permission denied")

    if obstacle == "a file":
        store.folder().touch()
    else:
        monkeypatch.setattr(store.tempfile, "NamedTemporaryFile", refuse)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(train(), train("reference"))
    assert len(checks) == 1


def test_random_state_and_autograd_are_left_alone(checks):
    state, saved = torch.get_rng_state(), []
    for _ in range(2):
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved[-1].append(x.shape) or x, lambda x: x):
            train()
    assert saved[0] == saved[1]
    with torch.inference_mode():
        sizegen.attention(*torch.ones(3, 2, 20, 16), pool="mean", backend="triton")
    assert len(checks) == 2
    assert torch.equal(torch.get_rng_state(), state)


def test_first_use_inside_a_checkpoint(checks):
    def checkpointed(*leaves, **options):
        return checkpoint(sizegen.attention, *leaves, **options, use_reentrant=False)

    torch.testing.assert_close(train(attend=checkpointed), train("reference"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("tokens", "dtype"), [(70, torch.float32), (128, torch.bfloat16)])
@pytest.mark.parametrize(
    "encoding", ["distance", "radial", "offset", "low_rank", "shortest_path", "random_walk", "custom"]
)
def test_the_check_runs_the_machine_code_of_the_call(checks, monkeypatch, encoding, tokens, dtype):
    bias = getattr(oracle, encoding)(4, tokens, tokens)
    leaves = [x.requires_grad_() for x in features((), 4, tokens, tokens, 24, key_heads=2, dtype=dtype)]
    tensors = {name: x.requires_grad_() for name, x in bias.tensors.items()}
    options = {"enable_gqa": True, "backend": "triton"}
    if tokens == 70:
        options |= {
            "pool": "mean",
            "weights": torch.rand(tokens),
            "ptr": torch.tensor([0, tokens]),
            "dropout_p": 0.1,
        }
    launched = []
    for check in ("0", "1"):
        monkeypatch.setenv("SIZEGEN_SELF_CHECK", check)
        sizegen.attention(*leaves, bias=bias.make(**tensors), **options).sum().backward()
        launched.append({kernel.hash for kernel in gpu_sim.compiled if kernel.name != "merge_splits"})
    assert len(checks) == 1
    assert launched[0] == launched[1]


@pytest.mark.parametrize(
    ("chip", "size", "dtype", "cause"),
    [
        (chips.Chip("Tesla T4", 75, 40, ""), 16, torch.float16, "8.0 or later, not Tesla T4"),
        (chips.Chip("a hip device", 0, 0, ""), 16, torch.float16, "NVIDIA GPU.*not a hip device"),
        (chips.Chip("A100", 80, 108, ""), 257, torch.float16, "head sizes up to 256"),
        (chips.Chip("A100", 80, 108, ""), 16, torch.float64, "not torch.float64"),
    ],
)
def test_auto_warns_once_when_it_takes_the_reference_on_a_gpu(checks, monkeypatch, chip, size, dtype, cause):
    monkeypatch.setattr(chips, "current", lambda: chip)
    monkeypatch.setattr(chips, "_device_type", lambda driver: "cuda")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    on_gpu = type("OnGpu", (), {"device": torch.device("cuda", 0), "dtype": dtype, "shape": (5, size)})
    with pytest.warns(UserWarning, match=f"reference back end.*{cause}") as caught:
        assert [backends.choose("auto", on_gpu, on_gpu) for _ in range(2)] == ["reference"] * 2
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        backends.choose("triton", on_gpu, on_gpu)


def run_command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    return stopped.value.code or 0


def test_tune_stores_the_fastest_tiling_that_is_right(checks, plant, monkeypatch, capsys):
    """The clock is made up: it favours narrow tiles, and the narrowest are faulty."""
    narrow, faulty = tilings.Tiling(64, 32, 4, 2), tilings.Tiling(64, 16, 4, 2)
    monkeypatch.setattr(
        tilings.Tiling, "neighbours", lambda self: [narrow, faulty] if self.inner == 64 else []
    )
    monkeypatch.setattr(tuning, "_SINGLE_PASS_START", narrow)

    def clock(run, device):
        run()
        tried = trust._trials[-1].tilings
        return tried.forward.inner + (tried.both is not None)

    monkeypatch.setattr(tuning, "_time", clock)
    monkeypatch.setenv("SIZEGEN_SELF_CHECK", "0")
    plant("attend", lambda tiling: tiling == faulty)
    shape = ["--tokens=20", "--heads=2", "--head-size=16", "--dtype=float32", "--pool"]
    assert run_command("tune", "--encodings=None", *shape, "--json") == 0
    found = json.loads(capsys.readouterr().out)["none"]
    assert (found["tilings"]["forward"], found["tilings"]["both"]) == (narrow._asdict(), None)
    assert (found["before"][0], found["after"][0]) == (64, 32)
    assert len(found["refused"]) == 1 and "the output errs" in found["refused"][0]

    def tiling_in_use():
        new_process()
        with trust.on_trial(None) as trial:
            torch.testing.assert_close(train(), train("reference"))
        return trial.last_job.tilings.forward

    assert tiling_in_use() == narrow
    entry = store.folder() / found["file"]
    entry.write_text(entry.read_text().replace("32", "33"))
    assert tiling_in_use().inner == 64


@pytest.mark.exhaustive
def test_tune_with_its_own_clock(checks, capsys):
    shape = ["--tokens=20", "--heads=1", "--head-size=16"]
    assert run_command("tune", "--encodings=distance+offset,low_rank", *shape, "--seconds=0.01") == 0
    shown = capsys.readouterr().out
    assert shown.count("until the time ran out") == shown.count("Stored in") == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--encodings=alibi", "got 'alibi'"),
        ("--head-size=300", "--head-size must be at most 256"),
        ("--dtype=int8", "--dtype must be"),
    ],
)
def test_tune_refuses(option, message, capsys):
    assert run_command("tune", option) == 1
    assert message in capsys.readouterr().err


def test_sweep_through_the_compiled_kernels_gives_the_records_of_the_cpu(checks, data_dir, tmp_path):
    (chair,) = data_dir.rglob("chair_0890.off")
    records = {}
    for backend in ("cpu", "triton"):
        options = ["--sizes=50,100,200", "--runs=2", "--reference-size=400", f"--out={tmp_path / backend}"]
        assert run_command("sweep", str(chair), *options, f"--backend={backend}") == 0
        lines = map(json.loads, (tmp_path / backend / "results.jsonl").read_text().splitlines())
        records[backend] = [
            [line[name] for name in ("n", "run", "error", "reference_error")] for line in lines
        ]
    assert checks and len(records["cpu"]) == 6
    # An error is a distance between outputs of about 1, so it is known to a few of their roundings.
    torch.testing.assert_close(records["triton"], records["cpu"], rtol=0, atol=4 * torch.finfo().eps)
