"""The PTX of csrc/cuda on the GPU simulator, launched by its own host code, against SciPy."""

import contextlib
import itertools
import random
import re
from pathlib import Path
from types import SimpleNamespace

import graph_cases as cases
import numpy as np
import pytest
import torch

from sizegen._graph import Graph, cuda, devices
from sizegen._graph.panels import hop_panel, walk_panel

pytest.importorskip("triton")

import gpu_sim
from gpu_sim import cuda_runtime

if reason := gpu_sim.why_unavailable():
    pytest.skip(reason, allow_module_level=True)
pytestmark = pytest.mark.skipif(cuda_runtime.NVCC is None, reason="needs nvcc")

CSRC = Path(__file__).parents[2] / "csrc"
SEGMENTS = [5, 0, 1, 40, 0, 0, 64, 65, 150, 2, 33, 0]


def pytest_generate_tests(metafunc):
    """With --simulate=all, every graph, and everything in both orders. Otherwise a seeded part."""
    everything = metafunc.config.getoption("--simulate", default="some") == "all"
    choices = {"name": cases.NAMES, "order": ["forward", "reverse"]}
    choices = {argument: values for argument, values in choices.items() if argument in metafunc.fixturenames}
    if choices:
        rows = list(itertools.product(*choices.values()))
        rows = rows if everything else random.Random(metafunc.function.__name__).sample(rows, 1)
        metafunc.parametrize(list(choices), rows)


@pytest.fixture(scope="module")
def built():
    return cuda_runtime.CudaExtension("_graph_cuda", CSRC / "cuda", CSRC)


@pytest.fixture
def extension(built, monkeypatch):
    """Graphs on the CPU go to the simulated kernels, which must give no finding."""
    native = SimpleNamespace(load=lambda _: built.module, why_missing=lambda _: None)
    monkeypatch.setattr(cuda, "_native", native)
    monkeypatch.setattr(cuda, "_stream_on", lambda _: contextlib.nullcontext((0, 0)))
    monkeypatch.setitem(devices.KERNELS, "cpu", lambda _: cuda)
    built.configure()
    with built.running():
        yield built
    gpu_sim.notes()
    assert list(map(str, gpu_sim.findings())) == []


@pytest.fixture
def simulated(extension, order):
    extension.configure(reverse_order=order == "reverse")
    yield extension
    assert any(extension.launches().values())


@pytest.fixture
def push_only(monkeypatch):
    monkeypatch.setattr(cuda, "_MAX_WIDTH_TO_PULL", 0)
    monkeypatch.setattr(cuda, "_MAX_PUSHED_FILL", 100)


def launches(extension, kernel):
    return sum(count for entry, count in extension.launches().items() if kernel in entry)


def expected_rows(full, rows, segments):
    segments = torch.tensor([0, full.shape[1]]) if segments is None else segments
    return cases.within_segments(full, rows, segments)


def check_hops(matrix, rows, cap, segments=None):
    panel = hop_panel(Graph.from_scipy(matrix)._adjacency, rows, cap, segments).numpy()
    hops, defined, _ = expected_rows(cases.distances(matrix, rows), rows, segments)
    np.testing.assert_array_equal(panel[defined], cases.capped(hops, cap)[defined])


def check_walks(matrix, rows, steps, segments=None):
    panel = walk_panel(Graph.from_scipy(matrix)._adjacency, rows, steps, segments).numpy()
    for slot, k in zip(panel, steps, strict=True):
        walks, defined, size = expected_rows(cases.walks(matrix, rows, k), rows, segments)
        cases.assert_walks_close(slot[defined], (size * walks)[defined], k)
    return panel


def some_rows(matrix, count):
    n = matrix.shape[0]
    return range(n // 7, min(n, n // 7 + count))


def test_distances(name, simulated):
    matrix = cases.case(name)
    sources = np.random.default_rng(0).integers(0, matrix.shape[0], 70)
    hops = Graph.from_scipy(matrix).shortest_paths(sources)
    np.testing.assert_array_equal(hops, cases.distances(matrix, sources))


def test_hop_panels(name, simulated):
    for cap in (0, 1, 5, 254):
        check_hops(cases.case(name), some_rows(cases.case(name), 37), cap)


def test_walk_panels(name, simulated, monkeypatch):
    monkeypatch.setattr(cuda, "_MIN_PRODUCT_DENSITY", 2)  # so dense graphs reach the kernels too
    for steps in [(1,), (3, 0, 1, 3), (7, 2)]:
        check_walks(cases.case(name), some_rows(cases.case(name), 37), steps)


def test_searches_of_every_slab_shape(simulated):
    matrix = cases.random_graph(130, 260)
    for count in (129, 300, 1100):
        sources = np.arange(count) % 130
        hops = Graph.from_scipy(matrix).shortest_paths(sources)
        np.testing.assert_array_equal(hops, cases.distances(matrix, sources))


def test_a_search_deeper_than_a_byte_counts(simulated):
    check_hops(cases.path(275, both_ways=False), range(3), 260)


@pytest.mark.parametrize(("depth", "levels"), [(6, 7), (7, 15), (15, 31)])
def test_a_search_stops_at_the_first_wait_after_its_end(depth, levels, simulated):
    check_hops(cases.beside(cases.path(depth + 1), cases.path(90)), range(1), 200)
    assert launches(simulated, "AdvanceLevel") == levels


@pytest.mark.parametrize("both_ways", [True, False])
def test_segments(both_ways, simulated):
    matrix, segments = cases.small_graphs(SEGMENTS, both_ways=both_ways, seed_of_weights=0)
    check_hops(matrix, range(3, 350), 3, segments)
    check_walks(matrix, range(3, 190), (3, 0, 1), segments)


@pytest.mark.parametrize("pulled_width", [0, 1024], ids=["push", "pull"])
def test_an_edge_across_segments_touches_no_stray_address(pulled_width, simulated, monkeypatch):
    monkeypatch.setattr(cuda, "_MAX_WIDTH_TO_PULL", pulled_width)
    monkeypatch.setattr(cuda, "_MAX_PUSHED_FILL", 100)
    adjacency = Graph.from_scipy(cases.random_graph(120, 500))._adjacency
    segments = torch.tensor([0, 40, 43, 70, 120])
    hop_panel(adjacency, range(40, 70), 4, segments)
    walk_panel(adjacency, range(40, 70), (1, 2, 3), segments)


@pytest.mark.parametrize("n", [200, 1100, 4200], ids=["one-warp", "four-warps", "sixteen-warps"])
def test_pushed_walks_with_hubs(n, simulated, push_only, monkeypatch):
    monkeypatch.setattr(cuda, "_MAX_TEAMS", 2)  # so that each takes several rows
    check_walks(cases.hubs(n, 2 * n, seed_of_weights=0), range(n - 5, n), (0, 2, 4))
    assert launches(simulated, "PullLanes") == 0


def test_pushed_walks_wider_than_shared_memory(simulated, push_only):
    """From the largest hub, whose neighbours include the others."""
    check_walks(cases.hubs(25_000, 37_000), range(1), (2, 3))
    assert launches(simulated, "PullLanes") == 0


def test_walks_are_probed_then_pushed_then_pulled(simulated):
    check_walks(cases.random_graph(1100, 5000, seed_of_weights=0), range(5), (1, 3, 5))
    assert launches(simulated, "PushWalks") == 2
    assert 0 < launches(simulated, "PullLanes") < 4


def test_pulled_walks_of_hubs_in_several_batches(simulated, monkeypatch):
    monkeypatch.setattr(cuda, "_FREE_SCRATCH", 0)
    check_walks(cases.hubs(200, 900, both_ways=False), range(70), (3,))
    assert launches(simulated, "RowsToLanes") == 3


def test_the_order_of_threads_changes_no_bit(extension):
    matrix, results = cases.hubs(1300, 2000, seed_of_weights=0), []
    for reverse_order in (False, True):
        extension.configure(reverse_order=reverse_order)
        results.append(check_walks(matrix, range(4), (2, 3, 6)))
    np.testing.assert_array_equal(*results)


def use_every_kernel():
    graph = Graph.from_scipy(cases.random_graph(40, 100))
    graph.shortest_paths([1, 1, 2])
    graph.walk_power(3, range(8))
    hop_panel(graph._adjacency, range(40), 3, None)


def test_these_checks_reach_every_kernel(extension):
    use_every_kernel()
    assert all(extension.launches().values())


# What to find in the PTX, what to put there, and what must then be reported.
FAULTS = {
    "plain-store": (r"st\.relaxed\.gpu", "st", "race: global access after write"),
    "plain-or": (
        r"atom\.global\.or\.b32\s+(\S+), (\S+), (\S+);",
        r"ld.global.b32 \1, \2; or.b32 \1, \1, \3; st.global.b32 \2, \1;",
        "race: global write after read",
    ),
    "plain-add": (
        r"atom\.shared\.add\.u32\s+(\S+), (\S+), (\S+);",
        r"{ .reg .b32 sum; ld.shared.u32 \1, \2; add.u32 sum, \1, \3; st.shared.u32 \2, sum; }",
        "race: shared write after read",
    ),
    "no-barrier": (r"bar\.sync\s+0;", "", "race: shared access after write"),
    "barrier-in-a-branch": (
        r"bar\.sync\s+0;",
        "{ .reg .pred low; setp.lt.u32 low, %tid.x, 16; @low bar.sync 0; @!low bar.sync 0; }",
        "divergent barrier",
    ),
    "stray-store": (r"(st\.global\.v4\.f32\s+\[%\w+)\]", r"\1+1048576]", "out-of-bounds global write"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault, extension, request):
    """Each team here is one warp, whose lanes need not run in step on a chip."""
    pattern, replacement, finding = FAULTS[fault]
    extension.configure(ptx=re.sub(pattern, replacement, extension.ptx))
    use_every_kernel()
    request.getfixturevalue("push_only")
    Graph.from_scipy(cases.grid(7)).walk_power(2, [24])
    assert finding in {found.what for found in gpu_sim.findings()}


def test_a_planted_wrong_value_is_noticed(extension):
    extension.configure(ptx=extension.ptx.replace("atom.shared.add.u32", "atom.shared.exch.b32"))
    with pytest.raises(AssertionError, match="Not equal"):
        check_walks(cases.grid(33), range(3), (2,))


def test_memory_that_was_freed_is_reported(extension, monkeypatch):
    job = cuda._job
    monkeypatch.setattr(cuda, "_job", lambda block, groups: job(block, groups.clone()))
    hop_panel(Graph([[0], [1]])._adjacency, range(2), 1, None)
    assert "out-of-bounds global read" in {found.what for found in gpu_sim.findings()}


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (35, r"built with CUDA \d+\.\d+, which is too new .*update the driver"),
        (222, "too new .*update the driver"),
        (209, "no machine code for cuda:0 .*8.0 or later"),
        (999, "cannot load the graph kernels on cuda:0"),
    ],
    ids=["old-driver", "old-compiler-in-the-driver", "old-chip", "anything-else"],
)
def test_the_probe_says_why_the_kernels_cannot_load(error, reason, extension):
    extension.configure(load_error=error)
    assert re.search(reason, cuda.why_unavailable(torch.device("cuda:0")))
    extension.configure()
    assert cuda.why_unavailable(torch.device("cuda:0")) is None
    check_hops(cases.path(3), range(3), 2)  # the error is not left for a later launch to report
