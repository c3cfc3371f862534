"""Random small graphs against SciPy, real graphs, and what must hold however the kernels are run."""

import signal
import threading

import graph_cases as cases
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sizegen import _native
from sizegen._graph import Graph
from sizegen._graph.panels import hop_panel, walk_panel


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.lists(st.integers(0, 150), max_size=6).map(lambda sizes: [*sizes, 1]),
    both_ways=st.booleans(),
    cap=st.integers(0, 12),
    steps=st.lists(st.integers(0, 6), min_size=1, max_size=3).map(tuple),
    data=st.data(),
)
def test_any_block_of_any_batch(device, sizes, both_ways, cap, steps, data):
    matrix, segments = cases.small_graphs(sizes, both_ways=both_ways, seed_of_weights=cap)
    start = data.draw(st.integers(0, sum(sizes) - 1))
    rows = range(start, data.draw(st.integers(start + 1, sum(sizes))))
    adjacency = Graph.from_scipy(matrix).to(device)._adjacency

    hops, defined, size = cases.within_segments(cases.distances(matrix, rows), rows, segments)
    panel = hop_panel(adjacency, rows, cap, segments).cpu().numpy()
    np.testing.assert_array_equal(panel[defined], cases.capped(hops, cap)[defined])
    for slot, k in zip(
        cases.as_dense(walk_panel(adjacency, rows, steps, segments), size), steps, strict=True
    ):
        expected = cases.within_segments(cases.walks(matrix, rows, k), rows, segments)[0]
        cases.assert_walks_close(slot[defined], (size * expected)[defined], k)


def read_real_graph(path):
    if ".mtx" in path.suffixes:
        return sp.csr_array(scipy.io.mmread(path)).astype(np.float64)
    comma = {"delimiter": ",", "skiprows": 1} if path.suffix == ".csv" else {}
    ids, pairs = np.unique(
        np.loadtxt(path, comments=["#", "%"], usecols=(0, 1), **comma), return_inverse=True
    )
    return cases.from_edges(len(ids), *pairs.T, both_ways=path.name not in ("wiki-Vote.txt", "cora.cites"))


@pytest.mark.parametrize(
    "name",
    [
        "CA-GrQc.txt",
        "wiki-Vote.txt",
        "lastfm_asia_edges.csv",
        "cora.cites",
        "out.opsahl-powergrid",
        "chesapeake.mtx",
        "wave.mtx.gz",
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda-on-host"], indirect=True)
def test_real_graphs(name, device, data_dir):
    matrix = read_real_graph(data_dir / "graphs" / name)
    graph = Graph.from_scipy(matrix)
    sources = np.random.default_rng(0).integers(0, graph.num_nodes, 33)
    np.testing.assert_array_equal(graph.shortest_paths(sources), cases.distances(matrix, sources))
    cases.assert_walks_close(graph.walk_power(3, sources).to_dense(), cases.walks(matrix, sources, 3), 3)


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "baseline"])
def test_every_instruction_set(instruction_set, monkeypatch):
    if instruction_set not in _native.supported_instruction_sets():
        pytest.skip(f"this CPU has no {instruction_set}")
    monkeypatch.setenv("SIZEGEN_ISA", instruction_set)
    matrix = cases.random_graph(4200, 9000)
    adjacency = Graph.from_scipy(matrix)._adjacency
    hops = cases.capped(cases.distances(matrix, range(640)), 7)
    for count in (40, 100, 200, 640):
        np.testing.assert_array_equal(hop_panel(adjacency, range(count), 7, None), hops[:count])
    cases.assert_walks_close(
        walk_panel(adjacency, range(32), (8,), None)[0], 4200 * cases.walks(matrix, range(32), 8), 8
    )


def test_the_thread_count_changes_no_bit():
    adjacency = Graph.from_scipy(cases.case("hubs"))._adjacency
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            results.append(
                (hop_panel(adjacency, range(700), 4, None), walk_panel(adjacency, range(700), (4,), None))
            )
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_ctrl_c_stops_a_call_that_would_not_end(device):
    graph = Graph.from_scipy(cases.case("random")).to(device)
    graph.walk_power(1, [0])

    press = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        press.start()
        with pytest.raises(KeyboardInterrupt):
            graph.walk_power(10**9, torch.arange(64))
    finally:
        press.cancel()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.gpu
def test_offsets_past_32_bits_on_a_side_stream():
    n, rows = 140_000, 32_768
    matrix = cases.random_graph(n, 4 * n)
    last = range(rows - 3, rows)
    with torch.cuda.stream(torch.cuda.Stream()):
        adjacency = Graph.from_scipy(matrix).to("cuda")._adjacency
        hops = hop_panel(adjacency, range(rows), 6, None)[-3:].cpu()
        walks = walk_panel(adjacency, range(rows // 2, rows), (7,), None)[0, -3:].cpu()
    np.testing.assert_array_equal(hops, cases.capped(cases.distances(matrix, last), 6))
    cases.assert_walks_close(walks, n * cases.walks(matrix, last, 7), 7)
