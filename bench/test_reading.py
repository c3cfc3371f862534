"""Time and peak memory of reading an edge list, from the text to a `Graph`, and the time of a large scan."""

import gzip
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from sizegen import io

ROWS_AT_ONCE = 100_000


def write_edges(path, row, edges):
    """Random edges among a tenth as many nodes; returns how many are distinct."""
    ends = np.random.default_rng(0).integers(edges // 10, size=(edges, 2))
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as stream:
        stream.write("# source\ttarget\n")
        for block in np.split(ends, edges // ROWS_AT_ONCE):
            stream.write(row * ROWS_AT_ONCE % tuple(block.ravel().tolist()))
    keys = np.sort(ends.min(axis=1) * edges + ends.max(axis=1))
    return 1 + np.count_nonzero(np.diff(keys))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def read(path):
    before, start = peak_bytes(), time.process_time()
    edges = io.read(path).graph.num_edges
    return edges, time.process_time() - start, peak_bytes() - before


@pytest.mark.parametrize(
    ("name", "row", "edges", "seconds"),
    [
        pytest.param("edges.txt", "%d\t%d\n", 10**6, None, id="ids-1M"),
        pytest.param("edges.txt", "%d\t%d\n", 10**7, 3, id="ids-10M"),
        pytest.param("edges.txt.gz", "%d\t%d\n", 10**7, None, id="gzip-10M"),
        pytest.param("edges.txt", "%d\t%d\t0.5\n", 10**7, None, id="weights-10M"),
        pytest.param("edges.txt", "user%d\tuser%d\n", 10**7, 8, id="names-10M"),
    ],
)
def test_edge_list(benchmark, report, tmp_path, name, row, edges, seconds):
    path = tmp_path / name
    distinct = write_edges(path, row, edges)
    # A child of the fork server starts with a small peak of its own, and not with this process's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        pool.submit(peak_bytes).result()
        found, cpu_seconds, peak = benchmark.pedantic(lambda: pool.submit(read, path).result(), rounds=1)
    report("file, MiB", path.stat().st_size / 2**20)
    report("CPU seconds", cpu_seconds, at_most=seconds)
    report("peak memory, bytes an edge", peak / edges)
    path.unlink()
    assert found == distinct


def test_scan_of_ten_million_points(benchmark, tmp_path):
    laspy = pytest.importorskip("laspy")
    points = np.random.default_rng(0).integers(10**5, size=(10**7, 3)) / 100
    scan = laspy.create(point_format=3)
    scan.x, scan.y, scan.z = points.T
    scan.write(path := tmp_path / "scan.laz")
    cloud = benchmark.pedantic(io.read, (path,), rounds=1)
    path.unlink()
    assert np.abs(cloud.points - points).max() < 1e-9
