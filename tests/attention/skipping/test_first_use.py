"""The check on first use passes the kernels that follow lists, and notices when they follow them wrongly."""

import math

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features

pytest.importorskip("triton")

from sizegen._attention.plan import Plan
from sizegen._attention.triton import self_check, trust

N = 390


@pytest.fixture
def triton(fast, visited, monkeypatch, tmp_path):
    """With the check on and an empty store, and a list of whether each check ran through lists."""
    monkeypatch.setenv("SIZEGEN_SELF_CHECK", "1")
    monkeypatch.setenv("SIZEGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trust, "_verdicts", {})
    listed, why_wrong = [], self_check.why_wrong
    monkeypatch.setattr(
        self_check, "why_wrong", lambda job: listed.append(job.call.plans is not None) or why_wrong(job)
    )
    return fast, listed


def cutoff():
    return oracle.within(1, N, N, dims=1, radius=0.02, smooth=True)


def decay():
    bias = oracle.offset(1, N, N, reach=60)
    bias.tensors["table"] -= 2 * torch.arange(-60, 61).abs()
    return bias


def hops():
    bias = oracle.shortest_path(1, N, N, edges=oracle.random_edges([0, 30, N], 1.2))
    bias.tensors["table"][:, 3:] = -math.inf
    return bias


ON_TRITON = pytest.mark.parametrize(
    "fast",
    [
        pytest.param("triton-cuda", marks=pytest.mark.gpu)
        if torch.cuda.is_available()
        else "triton-simulated80"
    ],
    indirect=True,
)


@ON_TRITON
@pytest.mark.parametrize(
    "options",
    [{}, {"ptr": torch.tensor([0, 30, N]), "pool": "mean", "is_causal": True}],
    ids=["plain", "ragged"],
)
@pytest.mark.parametrize("make", [cutoff, decay, hops])
def test_right_kernels_pass(triton, visited, make, options):
    target, listed = triton
    check(target, *features((), 1, N, N), make(), **options)
    assert any(listed) and max(visited) < 0.7


@ON_TRITON
def test_a_kernel_that_stops_short_of_its_list_fails(triton, monkeypatch):
    cut = Plan.cut

    def short(plan, *arguments):
        plan = cut(plan, *arguments)
        tiles = plan.tiles.clone()
        tiles[..., 3] -= 1
        return plan._replace(tiles=tiles)

    monkeypatch.setattr(Plan, "cut", short)
    monkeypatch.setattr(trust.Tilings, "fallbacks", lambda _: [])
    with pytest.raises(RuntimeError, match=r"failed their check.*the output errs"):
        check(triton[0], *features((), 1, N, N), cutoff())
