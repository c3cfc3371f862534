"""Time and memory against the number of points: pooled attention with a distance bias, one head, d = 16.

plot_scaling.py draws the results.
"""

import functools

import pytest
import torch
from cpu_peers import best_chunk, chunked_sdpa, compiled_flex, stored_sdpa
from cpu_problems import CHECKED_ROWS, assert_agree, assert_first_rows_match_float64, inputs, ours, step
from memory import megabytes_added

from sizegen import rpe

SIZE = 16
DISTINCT = 400
TOKENS = (800, 3200, 10_000, 32_000, 100_000)
# The most tokens, forward and in training, that take no more than a few minutes and 16 GB. Training in chunks
# leaves gigabytes of holes in the heap, so it comes last.
LARGEST = {
    "sizegen": (100_000, 100_000),
    "SDPA with the bias stored": (32_000, 10_000),
    "FlexAttention": (32_000, 0),
    "SDPA in row chunks": (100_000, 100_000),
}


def repeated(tokens, training):
    """Inputs, and the float64 answer, which is that for their distinct tokens since each stands equally often."""
    *features, points, weight = distinct = inputs(DISTINCT, SIZE, training)
    doubles = [x.detach().double().requires_grad_(x.requires_grad) for x in distinct]
    output, *gradients = step(lambda *x: stored_sdpa(*x).mean(-2), *doubles)
    order = torch.randperm(tokens) % DISTINCT
    features = [x.detach()[..., order, :].requires_grad_(training) for x in features]
    shares = [gradient[..., order, :] * DISTINCT / tokens for gradient in gradients[:3]]
    return (*features, points[order], weight), [output, *shares, *gradients[3:]]


def pooled(method, tensors, best_time):
    if method == "sizegen":
        return functools.partial(ours, pool="mean")
    if method == "FlexAttention":
        flex = compiled_flex(*tensors[3:])
        flex(*tensors[:3])
        return lambda query, key, value, *_: flex(query, key, value).mean(-2)
    if method == "SDPA in row chunks":
        chunk = best_chunk(best_time, *tensors)
        return lambda *x: chunked_sdpa(*x, chunk=chunk).mean(-2)
    return lambda *x: stored_sdpa(*x).mean(-2)


@pytest.fixture
def add_point(measured, best_time, benchmark, report):
    def add(method, passes, tokens):
        tensors, expected = repeated(tokens, passes == "training")
        run = functools.partial(step, pooled(method, tensors, best_time), *tensors)
        if tokens <= 10_000:  # the first call of a process also loads code
            assert_agree(run(), expected)
        results, seconds, megabytes = measured(run, rounds=5 if tokens <= 10_000 else 1)
        assert_agree(results, expected)
        benchmark.extra_info["curve"] = {"method": method, "passes": passes, "tokens": tokens}
        report("seconds", seconds)
        report("MB added", megabytes)
        return seconds, megabytes

    return add


@pytest.mark.parametrize(
    ("method", "passes", "tokens"),
    [
        (method, passes, tokens)
        for method, limits in LARGEST.items()
        for passes, largest in zip(("forward", "training"), limits, strict=True)
        for tokens in TOKENS
        if tokens <= largest
    ],
)
def test_pooled(add_point, method, passes, tokens):
    add_point(method, passes, tokens)


def test_million_points(add_point, best_time, report):
    query, key, value, points, weight = inputs(10**6, SIZE)
    rows = ours(query[..., CHECKED_ROWS, :], key, value, points, weight)
    assert_first_rows_match_float64(rows, query, key, value, rpe.Distance(points, weight))

    tenth = functools.partial(ours, *repeated(10**5, False)[0], pool="mean")
    seconds, megabytes = add_point("sizegen", "forward", 10**6)
    report("time a pair over that at 10^5", seconds / best_time(tenth) / 100, at_most=1.3)
    report("memory added a token over that at 10^5", megabytes / megabytes_added(tenth) / 10, at_most=1.3)
