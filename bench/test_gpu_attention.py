"""Biased attention on a GPU: bfloat16, 8 heads of size 64."""

import pytest
import torch
from gpu_peers import COLUMNS, Workload, assert_same, step

import sizegen

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
TOKENS = 65_536
DENSE_TOKENS = 32_768  # the largest power of two at which a dense bias and its gradient fit in 80 GB


@pytest.fixture(autouse=True)
def uncached():
    """Every timed call includes its breadth-first searches."""
    budget = sizegen.set_cache_budget(0)
    yield
    sizegen.set_cache_budget(budget)
    torch.compiler.reset()


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "forward+backward"])
@pytest.mark.parametrize(("peer", "tokens"), [("flex", TOKENS), ("dense", DENSE_TOKENS)])
@pytest.mark.parametrize("encoding", COLUMNS)
def test_against_peer(encoding, peer, tokens, backward, race, best_time):
    workload = Workload(encoding, tokens)
    ours, theirs = step(workload.ours(), backward), step(getattr(workload, peer)(), backward)
    assert_same(ours(), theirs())
    race(ours, {peer: best_time(theirs, 2)}, 2 if backward else 1)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "forward+backward"])
def test_ceiling_of_unbiased_flash_attention(backward, timed, report):
    unbiased = step(Workload("offset", TOKENS).unbiased(), backward)
    unbiased()
    report("seconds", timed(unbiased))


@pytest.mark.parametrize("encoding", COLUMNS)
def test_pooled_against_unpooled(encoding, race, best_time):
    workload = Workload(encoding, TOKENS)
    pooled, unpooled = step(workload.ours("mean"), True), step(workload.ours(), True)
    assert_same(pooled(), unpooled().float().mean(2))
    race(pooled, {"unpooled": best_time(unpooled, 5)}, 1.25)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_million_tokens_pooled(dtype, timed, report):
    """Each token stands 1,000 times, so attention on the 1,000 distinct ones gives the same mean."""
    torch.manual_seed(0)
    distinct = [torch.randn(1, 1000, 16, device="cuda").to(dtype) for _ in "qkv"] + [
        torch.rand(1000, 3, device="cuda")
    ]
    weight = torch.tensor([-2.0], device="cuda")

    def pooled(q, k, v, points):
        return sizegen.attention(q, k, v, bias=sizegen.rpe.Distance(points, weight), pool="mean")

    repeated = [tensor.tile(1000, 1) for tensor in distinct]
    run = step(lambda: pooled(*repeated), False)
    result, exact = run(), pooled(*(tensor.double() for tensor in distinct))
    assert_same(result, exact)
    report("relative error", ((result - exact).norm() / exact.norm()).item())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    report("seconds", timed(run, 2), at_most=1 if dtype == torch.bfloat16 else None)
    report("GB added", (torch.cuda.max_memory_allocated() - before) / 1e9, at_most=1)
