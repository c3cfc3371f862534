"""Time and memory against the number of points: pooled attention with a distance bias, one head, d = 16.

The local curve adds a radius that holds 64 neighbours. plot_scaling.py draws the results.
"""

import functools

import pytest
import torch
from cpu_peers import best_chunk, chunked_sdpa, compiled_flex, distance_score, stored_sdpa
from cpu_problems import CHECKED_ROWS, assert_agree, assert_first_rows_match_float64, inputs, ours, step
from local_problems import assert_rows_match_float64, features, local, row_in_float64, sphere
from memory import megabytes_added

from sizegen import rpe

SIZE = 16
DISTINCT = 400
TOKENS = (800, 3200, 10_000, 32_000, 100_000)
# The most tokens, forward and in training, that take a few seconds. Training in chunks leaves holes in the heap,
# so it comes last.
LARGEST = {
    "sizegen": (100_000, 32_000),
    "SDPA with the bias stored": (10_000, 10_000),
    "FlexAttention": (32_000, 0),
    "SDPA in row chunks": (32_000, 10_000),
}


def repeated(tokens, training):
    """Inputs, and the float64 answer, which is that for their distinct tokens since each stands equally often."""
    *own, points, weight = distinct = inputs(DISTINCT, SIZE, training)
    doubles = [x.detach().double().requires_grad_(x.requires_grad) for x in distinct]
    output, *gradients = step(lambda *x: stored_sdpa(*x).mean(-2), *doubles)
    order = torch.randperm(tokens) % DISTINCT
    own = [x.detach()[..., order, :].requires_grad_(training) for x in own]
    shares = [gradient[..., order, :] * DISTINCT / tokens for gradient in gradients[:3]]
    return (*own, points[order], weight), [output, *shares, *gradients[3:]]


def pooled(method, tensors, best_time):
    if method == "sizegen":
        return functools.partial(ours, pool="mean")
    if method == "FlexAttention":
        flex = compiled_flex(distance_score(*tensors[3:]), len(tensors[3]))
        flex(*tensors[:3])
        return lambda query, key, value, *_: flex(query, key, value).mean(-2)
    if method == "SDPA in row chunks":
        chunk = best_chunk(best_time, *tensors)
        return lambda *x: chunked_sdpa(*x, chunk=chunk).mean(-2)
    return lambda *x: stored_sdpa(*x).mean(-2)


@pytest.fixture
def on_curve(measured, benchmark, report):
    def measure(run, method, passes, tokens, rounds):
        measurement = measured(run, rounds)
        benchmark.extra_info["curve"] = {"method": method, "passes": passes, "tokens": tokens}
        report("seconds", measurement.seconds)
        report("MB added", measurement.megabytes)
        return measurement

    return measure


@pytest.fixture
def add_point(on_curve, best_time):
    def add(method, passes, tokens):
        tensors, expected = repeated(tokens, passes == "training")
        run = functools.partial(step, pooled(method, tensors, best_time), *tensors)
        if tokens <= 10_000:  # the first call of a process also loads code
            assert_agree(run(), expected)
        results, seconds, megabytes = on_curve(run, method, passes, tokens, 3 if tokens <= 10_000 else 1)
        assert_agree(results, expected)
        return seconds, megabytes

    return add


@pytest.mark.parametrize("tokens", [*TOKENS, 10**6, 10**7])
@pytest.mark.parametrize("passes", ["forward", "training"])
def test_within_a_radius(on_curve, passes, tokens):
    (points, radius), training = sphere(tokens), passes == "training"
    tensors = [
        *features(tokens, 1, SIZE, training),
        points,
        torch.tensor([-1 / radius], requires_grad=training),
    ]
    run = functools.partial(step, local, *tensors, radius=radius, pool="mean")
    if tokens <= 100_000:
        run()
    mean, *gradients = on_curve(
        run, "sizegen, 64 neighbours", passes, tokens, 3 if tokens <= 10**6 else 1
    ).result
    if training:
        # Each row's weights add up to 1, so the values' gradients add up to that of the mean.
        assert_agree([gradients[2].sum(2)], [2 * mean])
        for row in range(10):
            query, output = row_in_float64(row, *tensors, radius)
            expected = torch.autograd.grad((2 * mean * output).sum() / tokens, query)
            assert_agree([gradients[0][0, :, row, None]], expected)
    else:
        output = local(*tensors, radius)
        assert_rows_match_float64(output, *tensors, radius, rows=10)
        assert_agree([mean], [output.mean(2)])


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
