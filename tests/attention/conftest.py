import functools
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import sizegen
from sizegen import _native
from sizegen._attention import blocks, repeats, skipping
from sizegen._attention.skipping import limits
from sizegen.rpe import _random_walk, _shortest_path

pytest.register_assert_rewrite("dense_oracle", "encoding_suites")
sys.path.append(str(Path(__file__).parents[1] / "graph"))  # for graph_cases

# Compiling takes seconds a kernel, so by default only one in this many simulated cases runs.
ONE_SIMULATED_IN = 48


class Target(NamedTuple):
    """A back end on a device."""

    backend: str
    device: str

    @property
    def attention(self):
        return functools.partial(sizegen.attention, backend=self.backend)

    @property
    def simulated(self):
        return self == ("triton", "cpu")


SIMULATED = [] if torch.cuda.is_available() else ["triton-simulated80", "triton-simulated90"]
ON_GPU = pytest.param("triton-cuda", marks=pytest.mark.gpu)
EVERY_CPU = [f"cpu-{name}" for name in _native.supported_instruction_sets()]


def pytest_collection_modifyitems(config, items):
    """Tests that take `simulate` themselves always run, unless they are marked `exhaustive`."""
    amount, seed = config.getoption("--simulate"), config.getoption("--simulate-seed")

    def is_left_out(item):
        sampled = "triton-simulated" in item.name or item.get_closest_marker("exhaustive")
        if amount == "none":
            return sampled or "simulate" in item.fixturenames
        return amount == "some" and sampled and zlib.crc32(f"{seed}{item.nodeid}".encode()) % ONE_SIMULATED_IN

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture
def simulate(monkeypatch):
    """`gpu_sim.install`. Afterwards no launch may have had a finding, and no machine code a hazard."""
    triton = pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("a process has either NVIDIA's driver or the simulator's")
    import gpu_sim

    from sizegen._attention.triton import chips

    def install(capability=90, **options):
        gpu_sim.install(capability, **{"assemble": capability == 90, **options})
        chips.describe.cache_clear()

    monkeypatch.setattr(triton.runtime.driver, "_active", None)  # and so again afterwards
    monkeypatch.setenv("SIZEGEN_SELF_CHECK", "0")
    gpu_sim.compiled.clear()
    yield install
    assert gpu_sim.findings() == []
    assembled = [kernel for kernel in gpu_sim.compiled if kernel.asm["cubin"].startswith(b"\x7fELF")]
    assert [(kernel.name, hazard) for kernel in assembled for hazard in gpu_sim.hazards(kernel)] == []


def make_target(request):
    backend, _, detail = request.param.partition("-")
    if detail.startswith("simulated"):
        request.getfixturevalue("simulate")(int(detail.removeprefix("simulated")))
    if backend == "cpu":
        request.getfixturevalue("monkeypatch").setenv("SIZEGEN_ISA", detail)
    return Target(backend, "cuda" if detail == "cuda" else "cpu")


@pytest.fixture(params=["reference", *EVERY_CPU, *SIMULATED, ON_GPU])
def target(request):
    """Every back end, every instruction set that this CPU runs, and two simulated chips."""
    return make_target(request)


@pytest.fixture(params=[EVERY_CPU[0], *SIMULATED, ON_GPU])
def fast(request):
    """The back ends with kernels."""
    return make_target(request)


@pytest.fixture(params=[*EVERY_CPU, ON_GPU])
def native(request):
    """The back ends that are quick enough for large inputs."""
    return make_target(request)


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """NaN in fresh buffers, so that a value left unwritten shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(autouse=True)
def no_earlier_calls():
    repeats._known.clear()


@pytest.fixture
def small_blocks(monkeypatch, no_cache):
    """Streams everything, 64 rows at a time."""
    for budgets in (blocks.BYTES, blocks.PAIRS):
        for device in budgets:
            monkeypatch.setitem(budgets, device, 1)


@pytest.fixture
def visited(monkeypatch):
    """Searches for tiles in calls of any size. The list gets the share of all pairs that each pass visits."""
    for device in limits.LEAST_PAIRS:
        monkeypatch.setitem(limits.LEAST_PAIRS, device, 0)
    for name, value in [("LEAST_KEYS", 0), ("FEW_KEYS", 0), ("MOST_KEPT", 1), ("LEAST_SAVING", 0.05)]:
        monkeypatch.setattr(limits, name, value)
    shares, planned = [], skipping.planned

    def recorded(kernels, call, **options):
        call = planned(kernels, call, **options)
        plan = call.plan(next(iter(call.plans or ["queries"])), 64, torch.int64)
        shares.append(float(plan.pairs()) / (call.query.shape[2] * call.key.shape[2]))
        return call

    monkeypatch.setattr(skipping, "planned", recorded)
    return shares


@pytest.fixture
def panels_made(monkeypatch):
    """The name of the function behind each graph panel that is computed."""
    made = []

    def recorded(make, *arguments, **options):
        made.append(make.__name__)
        return make(*arguments, **options)

    for module, name in [(_shortest_path, "hop_panel"), (_random_walk, "walk_panel")]:
        monkeypatch.setattr(module, name, functools.partial(recorded, getattr(module, name)))
    return made
