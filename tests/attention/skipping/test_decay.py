"""Decay is skipped only where that cannot change the result. Most of these inputs are made to break the rule."""

import math

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe

N = 640
FAR = 600  # a key that the first rows would drop, were it like the others


def alibi(slopes=(1.0, 0.5), n=N):
    bias = oracle.distance(len(slopes), n, n, dims=1)
    bias.tensors.update(weight=-torch.tensor(slopes), points=torch.arange(n).float()[:, None])
    return oracle.with_fixed(bias, points=bias.tensors["points"])


def assert_rows_match(target, q, k, v, bias, **options):
    """Each channel of each row, against the size of what was summed into it."""
    wide = {name: x.double() if x.is_floating_point() else x for name, x in options.items()}
    exact, size = (
        sizegen.attention(q.double(), k.double(), values, bias=bias.make(**bias.tensors), **wide)
        for values in (v.double(), v.double().abs())
    )
    oracle._devices[-1] = target.device
    bias = bias.make(**{name: x.to(target.device) for name, x in bias.tensors.items()})
    options = {name: x.to(target.device) for name, x in options.items()}
    output = target.attention(*(x.to(target.device) for x in (q, k, v)), bias=bias, **options).cpu()
    # Logits of several hundred are rounded to 3e-5; a dropped key that mattered would err by its whole share.
    # Weights below float32's range are zero with or without skipping.
    assert ((output - exact).abs() <= 3e-4 * size + 2.0**-120 * v.abs().max()).all()


@pytest.mark.parametrize("is_causal", [False, True])
def test_alibi(fast, visited, is_causal):
    check(fast, *features((), 2, N, N), alibi(), is_causal=is_causal)
    assert max(visited) < (0.3 if is_causal else 0.5)


def test_each_head_has_its_own_plan(fast, visited):
    check(fast, *features((2,), 4, N, N, key_heads=2), alibi((2.0, 0.001, -0.001, 2.0)), pool="mean")
    assert 0.5 < max(visited) < 0.7


def test_points_in_random_order(fast, visited):
    bias = oracle.distance(2, N, N, dims=2)
    bias.tensors["weight"] = torch.tensor([-300.0, -500.0])
    check(fast, *features((), 2, N, N), bias, weights=torch.rand(N), ptr=torch.tensor([0, 30, N]))
    assert max(visited) < 0.7


def test_cross_attention_in_half_precision(fast, visited):
    bias = oracle.distance(1, 200, N, dims=1)
    bias.tensors["weight"] = torch.tensor([-600.0])
    check(fast, *features((), 2, 200, N, dtype=torch.bfloat16), bias)
    assert max(visited) < 0.8


def test_tables(fast, visited):
    offset, radial = oracle.offset(2, N, N, reach=100, start=-50), oracle.radial(2, N, N, dims=1, cutoff=0.1)
    offset.tensors["table"] -= 0.6 * torch.arange(-100, 101).abs()
    radial.tensors["table"] -= 10 * torch.arange(7)
    for bias in (offset, radial):
        check(fast, *features((), 2, N, N), bias)
    assert max(visited) < 0.7


@pytest.mark.parametrize("scale", [0.25, -0.25])
def test_one_loud_far_key_counts(fast, visited, scale):
    q, k, v = features((), 2, N, N)
    q[:, 3], k[:, FAR] = 3 * math.copysign(1, scale), 52
    output = check(fast, q, k, v, alibi((1.0, 1.0)), scale=scale)["output"]
    torch.testing.assert_close(output[:, 3], v[:, FAR])
    assert max(visited) < 0.7


def test_one_loud_query_counts(native, visited):
    q, k, v = features((), 2, N, N)
    q[:, 3] *= 3000
    assert_rows_match(native, q, k, v, alibi())
    assert max(visited) < 0.7


def test_a_huge_far_value_counts(fast, visited):
    q, k, v = features((), 1, N, N)
    v[:, 300, 5] = 1e30
    assert_rows_match(fast, q, k, v, alibi((0.4,)))
    assert max(visited) < 0.9


def test_a_channel_that_is_zero_nearby_gets_its_far_values(native, visited):
    q, k, v = features((), 1, N, N)
    v *= 1e6
    v[..., 2] = (torch.arange(N) == 300) * 1e6
    assert_rows_match(native, q, k, v, alibi((0.3,), N))


def test_many_faint_keys_add_up(native, visited):
    """Each far key has 2^-27 of the weight, and there are 2^15."""
    n = 2**15 + 64
    points = (torch.arange(n) >= 64).float()[:, None].to(native.device)
    v = torch.ones(1, n, 1, device=native.device).index_fill(1, torch.arange(64, device=native.device), -1)
    for nats, expected in [(math.log(2**21), 2**-11), (60, 0)]:
        bias = rpe.Distance(points[:64], v.new_tensor([-nats]), key_points=points)
        output = native.attention(0 * v[:, :64], 0 * v, v, bias=bias)
        torch.testing.assert_close(output + 1, torch.full_like(output, expected), rtol=0, atol=2e-6)
    assert visited == [1, 64 / n]


def test_what_lifts_a_far_key_counts(native, visited):
    q, k, v = features((), 2, N, N)
    lift = torch.zeros(N).index_fill(0, torch.tensor(FAR), 620)
    assert_rows_match(native, q, k, v, alibi(), attn_mask=lift)
    assert_rows_match(native, q, k, v, alibi(), attn_mask=lift.repeat(N, 1))
    by_rank = alibi()._replace(
        make=lambda weight: (
            alibi().make(weight=weight) + rpe.LowRank(weight.new_ones(N, 1), lift[:, None].to(weight))
        )
    )
    assert_rows_match(native, q, k, v, by_rank)
    assert visited[-1] < 0.7


def test_what_silences_the_near_keys_counts(native, visited):
    q, k, v = features((), 2, N, N)
    far = torch.arange(N) >= 400
    assert_rows_match(native, q, k, v, alibi(), attn_mask=far)
    assert_rows_match(native, q, k, v, alibi(), attn_mask=torch.where(far, 0, -1e4))
    assert_rows_match(native, q, k, v, alibi((0.3, 0.3)), weights=torch.where(far, 1, 1e-37))
    k[:, :400], q = -100 * q[:, :1], q[:, :1].expand(-1, N, -1)
    assert_rows_match(native, q, k, v, alibi())


@pytest.mark.parametrize("name", ["key", "value", "point"])
def test_a_far_nan_is_not_swallowed(native, visited, name):
    q, k, v = (x.to(native.device) for x in features((), 1, N, N))
    points = torch.arange(N, device=native.device).float()[None, :, None]
    {"key": k, "value": v, "point": points}[name][0, FAR, 0] = torch.nan
    assert native.attention(q, k, v, bias=rpe.Distance(points[0], -q.new_ones(1)))[..., 0].isnan().all()


def test_gradients_follow_a_huge_far_value(native, visited):
    q, k, v = features((), 1, N, N)
    v[:, 300] = 1e20
    upstream = (torch.arange(N) == 190).float()[:, None]

    def gradient(dtype, attention, device):
        query, key, value = (x.to(device, dtype) for x in (q, k, v))
        bias = rpe.Distance(torch.arange(N, device=device)[:, None], query.new_tensor([-0.4]))
        output = attention(query.requires_grad_(), key, value, bias=bias)
        return torch.autograd.grad((output * upstream.to(output)).sum(), query)[0].cpu().float()

    exact = gradient(torch.float64, sizegen.attention, "cpu")
    torch.testing.assert_close(
        gradient(torch.float32, native.attention, native.device), exact, rtol=1e-3, atol=1e-4
    )
    assert max(visited) < 0.9
