"""A user's `score_mod` and `mask_mod` on the CPU, beside the built-in encodings and FlexAttention."""

import functools
import subprocess
import sys

import pytest
import torch
from cpu_peers import compiled_flex
from cpu_problems import assert_agree, step
from local_problems import features

import sizegen
from sizegen import rpe

TOKENS, HEADS, CHECKED = 8192, 4, 100


def screened(x, y, z, weight):
    """Twelve operations, written by axis because FlexAttention compiles no sum over one."""

    def score_mod(score, b, h, i, j):
        square = (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2
        return score + weight[h] / (1 + square)

    return score_mod


def gaussian(x, y, z, weight):
    """Each head has a width of its own, so the heads share less."""

    def score_mod(score, b, h, i, j):
        square = (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2
        return score + torch.exp(weight[h] * square)

    return score_mod


def problem(training, tokens=TOKENS):
    tensors = features(tokens, HEADS, training=training)
    return *tensors, torch.rand(tokens, 3), (-torch.linspace(1, 2, HEADS)).requires_grad_(training)


def with_function(make, query, key, value, points, weight):
    return sizegen.attention(query, key, value, score_mod=make(*points.T, weight), backend="cpu")


def with_distance(query, key, value, points, weight):
    return sizegen.attention(query, key, value, bias=rpe.Distance(points, weight), backend="cpu")


@pytest.mark.parametrize("make", [screened, gaussian])
def test_score_mod_beside_distance(make, time_over, report):
    def first_rows_in_float64(*tensors):
        query, key, value, points, weight = (x.double() for x in tensors)
        indices = torch.arange(HEADS)[:, None, None], torch.arange(CHECKED)[:, None], torch.arange(TOKENS)
        return make(*points.T, weight)(query[..., :CHECKED, :] @ key.mT / 4, 0, *indices).softmax(-1) @ value

    tensors = problem(training=True)
    first_rows = step(lambda *x: with_function(make, *x)[..., :CHECKED, :], *tensors)
    assert_agree(first_rows, step(first_rows_in_float64, *tensors))
    ours = functools.partial(step, functools.partial(with_function, make), *tensors)
    report("time over Distance's", time_over(ours, lambda: step(with_distance, *tensors)), at_most=2)


@pytest.mark.parametrize("make", [screened, gaussian])
def test_score_mod_beside_flex(make, race, best_time):
    *own, points, weight = tensors = problem(training=False)
    flex = functools.partial(compiled_flex(make(*(axis.clone() for axis in points.T), weight), TOKENS), *own)
    assert_agree([with_function(make, *tensors)], [flex()])
    race(lambda: with_function(make, *tensors), {"FlexAttention": best_time(flex)}, target=2)


def test_mask_mod_beside_window(time_over, report):
    def attend(**options):
        return functools.partial(step, sizegen.attention, *features(65_536, HEADS, training=True), **options)

    ours, window = attend(mask_mod=lambda b, h, i, j: (i - j).abs() <= 128), attend(bias=rpe.Window(128, 128))
    assert_agree(ours(), window())
    report("time over Window's", time_over(ours, window), at_most=2)


FIRST_CALL = """
import time, torch, sizegen
attention, (q, k, v), x, weight = sizegen.attention, torch.randn(3, 4, 64, 16), torch.rand(64, 3), -torch.rand(4)
start = time.perf_counter()
output = attention(q, k, v, score_mod=lambda score, b, h, i, j: score + weight[h] * (x[i] - x[j]).norm().log1p())
print(time.perf_counter() - start)
logits = q @ k.mT / 4 + weight[:, None, None] * (x[:, None] - x).norm(dim=2).log1p()
torch.testing.assert_close(output, logits.softmax(2) @ v)
"""


def test_the_first_call_of_a_process(report):
    seconds = min(float(subprocess.check_output([sys.executable, "-c", FIRST_CALL])) for _ in range(2))
    report("seconds", seconds, at_most=0.3)


@pytest.mark.parametrize("passes", ["forward", "training"])
def test_a_closure_made_anew(passes, best_time, report):
    """On 16 tokens, where the arithmetic takes no time."""
    tensors = problem(passes == "training", tokens=16)

    def with_closure(query, key, value, points, weight):
        def score_mod(score, b, h, i, j):
            return score + weight[h] * (points[i] - points[j]).norm()

        return sizegen.attention(query, key, value, score_mod=score_mod)

    assert_agree(step(with_closure, *tensors), step(with_distance, *tensors))
    ours, built_in = (
        best_time(functools.partial(step, own, *tensors), 200) for own in (with_closure, with_distance)
    )
    report("milliseconds more than Distance", 1e3 * (ours - built_in), at_most=1)
