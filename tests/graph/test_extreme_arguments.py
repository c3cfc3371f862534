"""No integer, size or stride from Python may crash the C++ graph kernels: it works, or it raises.

A stray access shows best under `scripts/sanitize tests/graph -k extreme`.
"""

import contextlib
import functools
import random

import graph_cases as cases
import numpy as np
import pytest
import torch

from sizegen import _native
from sizegen._graph import Graph, panels

REFUSALS = (ValueError, TypeError, OverflowError, MemoryError)
POWERS = (7, 8, 15, 16, 31, 32, 63, 64)
EXTREMES = [sign * 2**power + shift for power in POWERS for sign in (1, -1) for shift in (-2, -1, 0, 1)]
INTEGERS = [-1, 0, 1, 2, 3, *EXTREMES]
STEPS = [k for k in INTEGERS if not 300 < k < 2**63]  # the others would only take long
SIZES = [70, 0, 1, 300]
TRIALS = 300


@functools.cache
def batch(both_ways):
    matrix, segments = cases.small_graphs(SIZES, both_ways=both_ways, seed_of_weights=0)
    return Graph.from_scipy(matrix), segments


def misshapen(array, rng):
    """An array like this one, but for its size, strides, alignment or type. It owns all that it spans."""
    axis = rng.randrange(array.ndim)
    size = rng.choice([0, 1, max(array.shape[axis] - 1, 0), array.shape[axis] + 1])
    resized = np.resize(array, (*array.shape[:axis], size, *array.shape[axis + 1 :]))
    first = np.resize(array, (*array.shape[:axis], 1, *array.shape[axis + 1 :]))

    def with_stride(base, shape, stride):
        strides = (*base.strides[:axis], stride, *base.strides[axis + 1 :])
        return np.lib.stride_tricks.as_strided(base, shape, strides)

    return rng.choice(
        [
            resized,
            np.array(resized, order="F"),
            np.flip(np.flip(array, axis).copy("K"), axis),
            array.repeat(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)],
            with_stride(first, array.shape, 0),
            with_stride(first, first.shape, rng.choice([2**31, 2**62, -(2**63)])),
            np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape),
            np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
            array[None],
            np.zeros((), array.dtype),
            np.zeros(array.shape, np.int16),
        ]
    )


def spoiled(name, value, rng):
    """The argument, with something extreme about it."""
    if name.endswith("_edges"):  # their contents are trusted, and zeros or a part of them are still edges
        place = rng.randrange(1, 3) if rng.random() < 0.8 else 0
        part = misshapen(value[place], rng) if place else value[0][: rng.choice([0, 1, 2, -1])]
        return (*value[:place], part, *value[place + 1 :])
    if isinstance(value, np.ndarray):
        if name in ("sources", "bounds", "starts") and rng.random() < 0.5:
            limits, value = np.iinfo(value.dtype), value.copy()
            value.flat[rng.randrange(value.size)] = min(max(rng.choice(INTEGERS), limits.min), limits.max)
            return value
        return misshapen(value, rng)
    choices = {
        "k": STEPS,
        "steps": [(), *((1, k) for k in STEPS)],
        "first_rows": [[], *([0, row] for row in INTEGERS)],
        "effort": [-1.0, 0.0, float("nan"), float("inf")],
        "pool": [(0, 2), *((_native.thread_pool()[0], count) for count in INTEGERS)],
        "instruction_set": ["", "avx", *_native.supported_instruction_sets()],
        "memory": [None],
    }
    return rng.choice(choices.get(name, INTEGERS))


def job_arguments(rng, all_nodes):
    graph, segments = batch(rng.random() < 0.5)
    arrays = tuple(tensor.numpy() for tensor in graph._adjacency)
    start = 0 if all_nodes else rng.randrange(graph.num_nodes)
    stop = graph.num_nodes if all_nodes else rng.randint(start + 1, graph.num_nodes)
    return {
        "out_edges": arrays[:3],
        "in_edges": arrays[3:6],
        "component": graph._adjacency.component.numpy(),
        "weighted": True,
        "sources": np.arange(start, stop, dtype=np.int32),
        "bounds": segments.numpy(),
        "pool": _native.thread_pool(),
        "instruction_set": rng.choice(_native.supported_instruction_sets()),
        "memory": _native.load("_graph_cpu").Memory(),
    }


def method_arguments(job, rows):
    """Valid ones, for each method."""
    width, counts = max(SIZES), np.zeros(rows, np.int64)
    assert job.count_walks(2, float("inf"), 0, counts)
    return {
        "byte_hops": {"cap": 5, "out": np.zeros((width, rows), np.uint8).T},
        "wide_hops": {"cap": 5, "unreachable": -1, "out": np.zeros((rows, width), np.int32)},
        "count_walks": {"k": 2, "effort": 1.0, "most_skipped": 1, "counts": counts},
        "sparse_walks": {
            "k": 2,
            "starts": np.r_[0, counts.cumsum()],
            "columns": np.zeros(counts.sum(), np.int32),
            "values": np.zeros(counts.sum(), np.float32),
        },
        "tiled_walks": {
            "steps": (1, 2),
            "places": np.zeros(rows, np.int64),
            "starts": np.zeros((2, rows // 64 + 3, width // 64 + 2), np.int64),
            "entries": np.zeros(20 * rows, np.uint64),
        },
        "dense_walks": {"steps": (1, 2), "scaled": True, "out": np.zeros((2, width, rows), np.float32).mT},
        "cluster_order": {},
        "near_nodes": {"first_rows": [0, 64, 70, rows - 1], "reach": 2, "most_nodes": 1000},
    }


@pytest.mark.parametrize("method", [name for name in dir(_native.load("_graph_cpu").Job) if name[0] != "_"])
def test_native_methods(method):
    make_job, rng, accepted = _native.load("_graph_cpu").Job, random.Random(method), 0
    for _ in range(TRIALS):
        shared = job_arguments(rng, all_nodes=method in ("cluster_order", "near_nodes"))
        own = method_arguments(make_job(**shared), len(shared["sources"]))[method]
        getattr(make_job(**shared), method)(**own)
        arguments = rng.choice([shared, own, own]) or shared
        name = rng.choice(list(arguments))
        arguments[name] = spoiled(name, arguments[name], rng)
        with contextlib.suppress(*REFUSALS):
            getattr(make_job(**shared), method)(**own)
            accepted += 1
    assert 0 < accepted < TRIALS


def test_native_allocations():
    memory = _native.load("_graph_cpu").Memory()
    for size in INTEGERS:
        with contextlib.suppress(*REFUSALS):
            buffer = memory.allocate(size)
            buffer[:1] = buffer[-1:] = 1
            assert len(buffer) == size


def test_running_out_of_memory_is_named():
    with pytest.raises(MemoryError, match=r"graph kernels ran out of memory, asking for 4\.61e\+09 GB"):
        _native.load("_graph_cpu").Memory().allocate(2**62)


def test_graph_methods_and_panels():
    rng, accepted = random.Random(0), 0

    def number(usual, extremes=INTEGERS):
        return rng.choice(extremes) if rng.random() < 0.25 else usual

    def ids(values):
        tensor = torch.tensor([number(value) for value in values])
        return rng.choice([tensor, tensor.int(), tensor.repeat(2)[::2], tensor[:1].expand(len(tensor))])

    def rows():
        return range(number(60), number(350))

    def walk_panel(graph, segments):
        return panels.walk_panel(graph._adjacency, rows(), (number(2, STEPS),), ids(segments))

    calls = [
        lambda graph, _: graph.walk_power(number(2, STEPS), ids([0, 370])),
        lambda graph, _: graph.shortest_paths(ids([0, 370])),
        lambda graph, segments: panels.hop_panel(graph._adjacency, rows(), number(4), ids(segments)),
        walk_panel,
    ]
    for _ in range(3 * TRIALS):
        graph, segments = batch(rng.random() < 0.5)
        with contextlib.suppress(*REFUSALS):
            rng.choice(calls)(graph, segments.tolist())
            accepted += 1
    assert 0 < accepted < 3 * TRIALS
