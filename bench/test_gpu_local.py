"""Local attention on a GPU. Our times include the planning, and our points and nodes come in random order.

FlexAttention gets every advantage that leaves it exact: tokens in a compact order, a block mask built beforehand,
and 1,024 copies of a table to spread its gradient's atomics over. scripts/gpu-report selects by the words "flex"
and "million", so the tests here have neither in their names.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gpu_peers import COPIES, assert_same, step
from local_problems import assert_rows_match_float64, empty_cache, features, local, sphere
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import sizegen
from sizegen import rpe
from sizegen._attention.skipping import limits
from sizegen._attention.skipping.orders import kd_order

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
DEVICE = "cuda"
POINTS, SEQUENCE, GRID_SIDE = 10**5, 32_768, 400


class Problem(NamedTuple):
    """`visible` and `added` count tokens by their place in `order`."""

    heads: int
    size: int
    order: torch.Tensor
    table: torch.Tensor  # (heads, columns)
    bias: Callable  # of the table
    visible: Callable | None  # of i and j
    added: Callable | None  # of i, j and a function that reads a column of the head's table


def cloud():
    points, radius = sphere(POINTS, DEVICE)
    order = kd_order(points[None], np.array([0, POINTS]), on_host=False)[0].long()
    x, y, z = (axis.clone() for axis in points[order].T)

    def distance(i, j):
        return ((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2).sqrt()

    return Problem(
        4,
        16,
        order,
        (-torch.linspace(1, 2, 4, device=DEVICE)[:, None] / radius).requires_grad_(),
        lambda table: rpe.Within(points, radius) + rpe.Distance(points, table[:, 0]),
        lambda i, j: distance(i, j) <= radius,
        lambda i, j, read: read(0) * distance(i, j),
    )


def window():
    order, unused = torch.arange(SEQUENCE, device=DEVICE), torch.empty(8, 0, device=DEVICE)
    return Problem(
        8, 32, order, unused, lambda _: rpe.Window(128, 128), lambda i, j: (i - j).abs() <= 128, None
    )


def alibi():
    order = torch.arange(SEQUENCE, device=DEVICE)
    return Problem(
        8,
        32,
        order,
        -(2.0 ** -torch.arange(1, 9, device=DEVICE))[:, None],
        lambda table: rpe.Distance(order.float()[:, None], table[:, 0]),
        None,
        lambda i, j, read: read(0) * (i - j).abs(),
    )


def two_hops():
    """On a grid, where the peer can compute hops and need not read them."""
    ids = torch.randperm(GRID_SIDE**2, device=DEVICE).view(GRID_SIDE, GRID_SIDE)
    graph = sizegen.Graph(torch.cat([torch.stack([x[1:], x[:-1]]).flatten(1) for x in (ids, ids.T)], 1))

    def hops(i, j):
        return (i // GRID_SIDE - j // GRID_SIDE).abs() + (i % GRID_SIDE - j % GRID_SIDE).abs()

    return Problem(
        4,
        16,
        ids.flatten(),
        torch.randn(4, 3, device=DEVICE, requires_grad=True),
        lambda table: rpe.ShortestPath(graph, torch.nn.functional.pad(table, (0, 2), value=-math.inf)),
        lambda i, j: hops(i, j) <= 2,
        lambda i, j, read: read(hops(i, j).clamp(max=2)),
    )


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def inputs(problem):
    return features(
        len(problem.order), problem.heads, problem.size, True, device=DEVICE, dtype=torch.bfloat16
    )


def ours(problem, tensors):
    empty_cache()
    return sizegen.attention(*tensors, bias=problem.bias(problem.table))


def block_mask(problem):
    if problem.visible is None:
        return None
    tokens = len(problem.order)
    mask = torch.compile(create_block_mask)(
        lambda b, h, i, j: problem.visible(i, j), 1, 1, tokens, tokens, device=DEVICE
    )
    torch.cuda.synchronize()
    return mask


def peer(problem, tensors):
    compiled, mask = torch.compile(flex_attention, dynamic=False), block_mask(problem)
    ordered = [x.detach()[:, :, problem.order].requires_grad_() for x in tensors]

    def attend():
        copies = COPIES if problem.table.requires_grad and torch.is_grad_enabled() else 1
        tables = problem.table.expand(copies, -1, -1).clone()

        def score_mod(score, b, h, i, j):
            return score + problem.added(i, j, lambda column: tables[i % copies, h, column])

        return compiled(*ordered, score_mod if problem.added else None, mask)

    return attend, ordered


@pytest.mark.parametrize(
    ("make", "backward"),
    [(cloud, True), (window, False), (window, True), (alibi, False), (two_hops, True)],
    ids=["cloud-training", "window-forward", "window-training", "alibi-forward", "two-hops-training"],
)
def test_beside_a_block_mask(make, backward, race, best_time, report):
    problem = make()
    tensors = inputs(problem)
    attend, ordered = peer(problem, tensors)
    run, theirs = step(functools.partial(ours, problem, tensors), backward), step(attend, backward)
    assert_same(run()[:, :, problem.order], theirs())
    if backward:
        for own, other in zip(tensors, ordered, strict=True):
            assert_same(own.grad[:, :, problem.order], other.grad)
    race(run, {"FlexAttention": best_time(theirs, 5)})
    planned = step(lambda: sizegen.attention(*tensors, bias=problem.bias(problem.table)), backward)
    report("seconds, with the cache kept", best_time(planned, 5))
    if problem.visible is not None:
        report("seconds to build the peer's mask", best_time(lambda: block_mask(problem), 2))


@pytest.mark.parametrize("make", [cloud, alibi, two_hops])
def test_beside_the_dense_kernels(make, race, best_time, monkeypatch):
    problem = make()
    run = step(functools.partial(ours, problem, inputs(problem)), False)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "LEAST_KEYS", math.inf)
        expected, seconds = run(), best_time(run, 2)
    assert_same(run(), expected)
    race(run, {"dense": seconds}, 4 if make is alibi else None)


@pytest.mark.parametrize(("factor", "heads", "backward", "target"), [(10, 4, True, 1.5), (100, 1, False, 2)])
def test_larger_clouds(factor, heads, backward, target, timed, best_time, report):
    """In float32, so that rows can be checked as tightly as on the CPU."""

    def prepared(tokens):
        points, radius = sphere(tokens, DEVICE)
        weight = (-torch.linspace(1, 2, heads, device=DEVICE) / radius).requires_grad_()
        problem = [*features(tokens, heads, training=True, device=DEVICE), points, weight, radius]
        run = step(functools.partial(local, *problem), backward)
        assert_rows_match_float64(run(), *problem)
        empty_cache()
        return run, 3 * problem[0].nbytes

    small = best_time(prepared(POINTS)[0], 5)
    run, feature_bytes = prepared(factor * POINTS)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds = timed(run, 3)
    added = torch.cuda.max_memory_allocated() - before
    report("seconds", seconds)
    report("time a point over that at 10^5", seconds / factor / small, at_most=target)
    report("memory added over that of q, k and v", added / feature_bytes, at_most=4)
