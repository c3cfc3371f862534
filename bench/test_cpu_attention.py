"""The C++ attention kernels beside their peers: one head of 16,384 points in 3-D, with a distance bias."""

import functools
import os
import subprocess
from pathlib import Path

import pytest
import torch
from cpu_peers import best_chunk, chunked_sdpa, compiled_flex, distance_score
from cpu_problems import assert_agree, assert_first_rows_match_float64, inputs, ours, step
from local_problems import features

import sizegen
from sizegen import rpe

TOKENS = 16_384


@pytest.fixture(scope="module")
def peers(best_time):
    """`peers(size, training)`: the seconds of each peer, whose answers are compared with ours too.

    Pooling a peer's output adds nothing measurable, so these times serve the pooled cases as well.
    """

    @functools.cache
    def measure(size, training):
        query, *rest = inputs(TOKENS, size, training)
        chunk = best_chunk(best_time, query, *rest)
        chunked = functools.partial(step, chunked_sdpa, query, *rest, chunk=chunk)
        answer = chunked()
        assert_agree(step(ours, query, *rest), answer)
        times = {f"SDPA in chunks of {chunk}": best_time(chunked)}
        if not training:
            flex = functools.partial(compiled_flex(distance_score(*rest[2:]), TOKENS), query, *rest[:2])
            assert_agree([flex()], answer)
            times["FlexAttention"] = best_time(flex, rounds=1)
        return times

    return measure


@pytest.mark.parametrize(
    ("size", "passes", "pool", "target"),
    [
        (8, "forward", "mean", 8),
        (8, "training", "mean", 16),
        (16, "forward", None, 5),
        (16, "forward", "mean", 8),
        (16, "training", None, 8),
        (16, "training", "mean", 16),
        (64, "forward", None, 3),
        (64, "forward", "mean", 4),
        (64, "training", None, 4),
        (64, "training", "mean", 7),
    ],
)
def test_against_peers(race, peers, size, passes, pool, target):
    tensors = inputs(TOKENS, size, passes == "training")
    if pool:
        assert_agree(step(ours, *tensors, pool=pool), step(lambda *x: ours(*x).mean(-2), *tensors))
    race(lambda: step(ours, *tensors, pool=pool), peers(size, passes == "training"), target)


@pytest.fixture(scope="module")
def peak(tmp_path_factory):
    """Operations a second on torch's threads, with this CPU's widest vectors."""
    here, program = Path(__file__).parent, tmp_path_factory.mktemp("peak") / "fma_peak"
    flags = ["-std=c++17", "-O2", "-march=native", "-DSIZEGEN_ISA=native", f"-I{here.parent / 'csrc'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, here / "fma_peak.cpp", "-o", program], check=True)
    # One core's, since on a shared machine several at once measure less, which would flatter every share.
    return float(subprocess.check_output(program)) * torch.get_num_threads()


def test_peak_beside_torch_matmul(timed, report, peak):
    """A share above 1 would show that the peak was measured wrongly."""
    left, right = torch.randn(2, 2048, 2048).unbind()
    report("peak, GFLOP/s", peak / 1e9)
    report("share of the peak", 2 * 2048**3 / timed(lambda: left @ right) / peak, at_most=1)


@pytest.mark.parametrize("size", [16, 64, 128])
@pytest.mark.parametrize(
    ("passes", "pool", "products"),
    [("forward", None, 2), ("training", None, 7), ("forward", "mean", 1), ("training", "mean", 5)],
)
def test_share_of_peak(timed, best_time, report, peak, passes, pool, products, size):
    """Eight heads of 8,192 points. Only the matrix products count as work."""
    heads, tokens = 8, 8192
    own = features(tokens, heads, size, training=passes == "training")
    points, weight = (
        torch.rand(tokens, 3),
        (-torch.linspace(1, 2, heads)).requires_grad_(passes == "training"),
    )
    with torch.no_grad():
        rows = ours(*own, points, weight)
        assert_first_rows_match_float64(rows, *own, rpe.Distance(points, weight))
    run = functools.partial(step, ours, *own, points, weight, pool=pool)
    if pool:
        torch.testing.assert_close(run()[0], rows.mean(-2))
    seconds = timed(run, max(2, 600 // (products * size)))
    # On a shared machine, this shows whether other programs had a part of the cores meanwhile.
    square = torch.randn(2048, 2048)
    report("share of torch's matrix product", 2 * 2048**3 / best_time(lambda: square @ square) / peak)
    target = None if pool else {16: 0.55, 64: 0.72}.get(size)
    report("share of the peak", 2 * products * size * heads * tokens**2 / seconds / peak, at_least=target)


@pytest.mark.parametrize("size", [16, 64])
def test_pooling_speeds_up_training(time_over, report, size):
    tensors = inputs(TOKENS, size, training=True)
    assert_agree(step(ours, *tensors, pool="mean"), step(lambda *x: ours(*x).mean(-2), *tensors))
    share = time_over(lambda: step(ours, *tensors, pool="mean"), lambda: step(ours, *tensors))
    report("speed-up over unpooled", 1 / share, at_least=1.25)


@pytest.mark.parametrize(
    ("variant", "target"), [("causal", 0.6), ("offset", 1.5), ("radial-16", 1.5), ("radial-64", 1.5)]
)
@pytest.mark.parametrize("passes", ["forward", "training"])
def test_cost_beside_distance(time_over, report, variant, target, passes):
    *qkv, points, weight = tensors = inputs(TOKENS, 16, passes == "training")
    name, _, knots = variant.partition("-")
    table = torch.randn(1, int(knots or 257), requires_grad=passes == "training")
    parameter, make_bias = {
        "causal": (weight, functools.partial(rpe.Distance, points)),
        "offset": (table, rpe.Offset),
        "radial": (table, functools.partial(rpe.Radial, points, cutoff=1.5)),
    }[name]
    causal = name == "causal"

    def attend(query, key, value, parameter):
        return sizegen.attention(
            query, key, value, is_causal=causal, bias=make_bias(parameter), backend="cpu"
        )

    output = attend(*qkv, parameter).detach()
    assert_first_rows_match_float64(output, *qkv, make_bias(parameter.detach()), is_causal=causal)
    ratio = time_over(lambda: step(attend, *qkv, parameter), lambda: step(ours, *tensors))
    report("time over Distance's", ratio, at_most=target)


@pytest.mark.parametrize("passes", ["forward", "training"])
def test_two_threads(time_over, report, passes):
    tensors, threads = inputs(TOKENS, 16, passes == "training"), torch.get_num_threads()

    def on(count):
        torch.set_num_threads(count)
        return step(ours, *tensors, pool="mean")

    try:
        assert all(map(torch.equal, on(1), on(2)))
        report("speed-up over one thread", 1 / time_over(lambda: on(2), lambda: on(1)), at_least=1.8)
    finally:
        torch.set_num_threads(threads)


def test_memory_of_pooled_training_at_131072_tokens(measured, report):
    tensors = inputs(131_072, 16, training=True)
    megabytes = measured(lambda: ours(*tensors, pool="mean").sum().backward(), rounds=1).megabytes
    assert tensors[2].grad.sum().item() == pytest.approx(16, rel=1e-4)  # each row's weights sum to 1
    report("MB added", megabytes, at_most=300)


class OwnDistance(rpe.Distance):
    """The kernels do not know a subclass's `block`, so it is streamed to them."""

    def block(self, rows, cols):
        return super().block(rows, cols)


@pytest.mark.parametrize(("backend", "encoding"), [("cpu", OwnDistance), ("reference", rpe.Distance)])
def test_plain_torch_blocks_do_not_pile_up(measured, report, backend, encoding):
    *qkv, points, weight = inputs(20_000, 16, training=True)

    def train():
        sizegen.attention(*qkv, bias=encoding(points, weight), pool="mean", backend=backend).sum().backward()

    megabytes = measured(train, rounds=1).megabytes
    assert qkv[2].grad.sum().item() == pytest.approx(16, rel=1e-4)
    report(
        "memory added, over one float32 L x S array", megabytes * 1e6 / (4 * len(points) ** 2), at_most=0.5
    )
