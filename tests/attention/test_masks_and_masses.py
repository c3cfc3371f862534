"""Masks, causality, masses, padding and dropout, on every back end."""

import math

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features
from torch.nn.attention import SDPBackend, sdpa_kernel

from sizegen import rpe


def output_and_gradients(function, *tensors, upstream=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    upstream = torch.ones_like(output) if upstream is None else upstream
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("additive", [False, True])
def test_row_with_no_visible_key(target, additive, pool):
    mask = torch.rand(70, 70) > 0.3
    mask[3] = False
    if additive:
        mask = torch.randn(70, 70).masked_fill(~mask, -torch.inf)
    result = check(target, *features((), 2, 70, 70), mask=mask, pool=pool)
    assert not result["q"][:, 3].any()
    assert pool or not result["output"][:, 3].any()


def test_row_of_finfo_min_matches_sdpa(target):
    mask = torch.zeros(70, 70)
    mask[3] = mask[:, 60:] = torch.finfo(torch.float32).min
    tensors = [*features((1,), 2, 70, 70), mask]
    with sdpa_kernel(SDPBackend.MATH):
        expected = output_and_gradients(torch.nn.functional.scaled_dot_product_attention, *tensors)
    result = output_and_gradients(target.attention, *(tensor.to(target.device) for tensor in tensors))
    torch.testing.assert_close(result, expected, check_device=False)


def test_banded_mask_hides_whole_tiles(target):
    band = (torch.arange(600) - torch.arange(600)[:, None]).abs() <= 10
    check(target, *features((), 1, 600, 600), mask=band)


@pytest.mark.parametrize("shape", [(70, 45), (2, 1, 1, 45), (2, 3, 70, 45), (3, 70, 1), (45,)], ids=str)
def test_trainable_mask_keeps_its_shape(target, shape):
    check(target, *features((2,), 3, 70, 45), mask=torch.randn(shape))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shape", [(150, 70), (2, 1, 1, 70), (2, 1, 1, 150, 70)], ids=str)
def test_trainable_mask_in_row_blocks(target, shape):
    check(target, *features((2, 2), 1, 150, 70), mask=torch.randn(shape), pool="mean")


def test_mask_that_shifts_all_logits_has_no_gradient(target):
    tensors = (x.to(target.device) for x in (*features((), 1, 20, 150), torch.ones(1, 1, 1)))
    gradient = output_and_gradients(target.attention, *tensors)[-1]
    torch.testing.assert_close(gradient, torch.zeros(1, 1, 1), check_device=False)


def test_half_precision_mask(target):
    for dtype in oracle.HALF_DTYPES:
        check(target, *features((), 2, 70, 45, dtype=dtype), mask=torch.randn(70, 45).to(dtype))


@pytest.mark.parametrize(("rows", "cols"), [(150, 150), (150, 43), (43, 150)])
@pytest.mark.parametrize("pool", [None, "mean"])
def test_causal_aligns_top_left(target, rows, cols, pool):
    check(target, *features((), 1, rows, cols), is_causal=True, pool=pool)


def test_causal_intersects_a_mask(target):
    check(target, *features((2,), 1, 70, 70), mask=torch.rand(2, 1, 1, 70) > 0.3, is_causal=True)


@pytest.mark.parametrize("shift", [-128.0, 1000.0])
def test_shifting_all_logits_changes_nothing(target, shift):
    tensors = features((), 1, 70, 70)
    table = oracle.offset(1, 70, 70, reach=0)
    table.tensors["table"].fill_(shift)
    unshifted = check(target, *tensors, wanted=[])["output"]
    by_mask = check(target, *tensors, mask=torch.tensor([shift]), wanted=["q", "k", "v"])["output"]
    by_table = check(target, *tensors, table, wanted=["q", "k", "v"])["output"]
    for shifted in (by_mask, by_table):
        torch.testing.assert_close(
            shifted, unshifted, rtol=0, atol=abs(shift) * torch.finfo(torch.float32).eps
        )


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("cols", [70, 45])
def test_masses(target, cols, pool):
    weights = 7 * torch.rand(3, cols) * (torch.rand(3, cols) > 0.2)
    weights[1] = 0
    check(target, *features((3,), 2, 70, cols), oracle.distance(2, 70, cols), weights=weights, pool=pool)


def test_masses_of_any_magnitude(target):
    tensors = [tensor.to(target.device) for tensor in features((), 1, 43, 43)]
    weights = torch.rand(43, dtype=torch.float64, device=target.device)
    expected = target.attention(*tensors, weights=weights, pool="mean")
    for scaled in (weights * 1e-60, weights * 1e300, (weights * 3e38).float()):
        torch.testing.assert_close(target.attention(*tensors, weights=scaled, pool="mean"), expected)


@pytest.mark.parametrize("masses", [[1e-50, 1e-40, 1], [1e-300, 3e-300, 1e300], [5e-324, 1e-323, 1]], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_tiny_masses_keep_their_ratio(target, masses, ragged):
    weights = torch.tensor(masses, dtype=torch.float64, device=target.device)
    zeros, ptr = torch.zeros(1, 3, 16, device=target.device), torch.tensor([0, 3], device=target.device)
    value = torch.eye(3, device=target.device)[None]
    shares = target.attention(
        zeros, zeros, value, is_causal=True, weights=weights, ptr=ptr if ragged else None
    )
    # This is rounded to float32, as every logit is.
    logarithm = abs(math.log(masses[0]) - math.log(masses[2]))
    assert (shares[0, 1, 0] / shares[0, 1, 1]).item() == pytest.approx(
        masses[0] / masses[1], rel=4 * logarithm * torch.finfo().eps
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "encoding",
    [None, oracle.distance, oracle.offset, oracle.low_rank],
    ids=lambda e: getattr(e, "__name__", "none"),
)
def test_logits_near_1e10(target, dtype, encoding):
    """Each row then takes one value alone, and gives it all of its gradient."""
    q, k, v = features((), 1, 70, 70, dtype=dtype)
    q, k, bias = q * 7e4, k * 9e4, encoding and encoding(1, 70, 70)
    chosen = (q.double() @ k.double().mT).argmax(-1)[0]
    bias = bias and bias.make(**{name: x.to(target.device) for name, x in bias.tensors.items()})
    tensors = (x.to(target.device) for x in (q, k, v))
    output, *gradients = output_and_gradients(
        lambda *qkv: target.attention(*qkv, bias=bias, scale=0.3), *tensors
    )
    torch.testing.assert_close(output.cpu(), v[:, chosen])
    torch.testing.assert_close(gradients[2][0, :, 0].cpu(), chosen.bincount(minlength=70).to(dtype))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_splitting_a_token_in_two_changes_nothing(target):
    q, k, v, points = (tensor.to(target.device) for tensor in (*features((), 1, 43, 43), torch.rand(43, 3)))
    weight = torch.tensor([-2.0], device=target.device)
    whole = target.attention(q, k, v, bias=rpe.Distance(points, weight), pool="mean")
    index = [*range(43), 7]
    weights = torch.ones(44, device=target.device)
    weights[[7, 43]] = 0.5
    bias = rpe.Distance(points[index], weight)
    split = target.attention(q[:, index], k[:, index], v[:, index], bias=bias, weights=weights, pool="mean")
    torch.testing.assert_close(split, whole)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_nan_in_padding_reaches_nothing(target, pool):
    real = (torch.rand(70) > 0.3).to(target.device)
    clean = [*features((), 2, 70, 70), torch.rand(70, 3), torch.randn(70, 2), torch.randn(70, 70)]
    clean = [tensor.to(target.device) for tensor in clean]
    dirty = [tensor.where(real[:, None], torch.nan) for tensor in clean]
    dirty[-1] = dirty[-1].where(real, torch.nan)
    weight = torch.tensor([-1.0, 2.0], device=target.device)

    def attend(q, k, v, points, factors, mask, weight):
        bias = rpe.Distance(points, weight) + rpe.LowRank(factors, factors)
        return target.attention(q, k, v, mask, bias=bias, weights=real.float(), pool=pool)

    expected = output_and_gradients(attend, *clean, weight)
    upstream = None if pool else torch.ones_like(expected[0]).where(real[:, None], torch.nan)
    result = output_and_gradients(attend, *dirty, weight, upstream=upstream)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    for per_token in result[bool(pool) : -1]:
        assert not per_token[..., ~real, :].any()


@pytest.mark.parametrize("pool", [None, "mean"])
def test_nan_in_another_segment_reaches_nothing(target, pool):
    clean = [tensor.to(target.device) for tensor in (*features((), 2, 90, 90), torch.rand(90, 3))]
    other = ((torch.arange(90) >= 20) & (torch.arange(90) < 33)).to(target.device)
    ptr, weight = torch.tensor([0, 20, 33, 90], device=target.device), torch.ones(1, device=target.device)

    def attend(q, k, v, points):
        return target.attention(q, k, v, bias=rpe.Distance(points, weight), ptr=ptr, pool=pool)

    expected = output_and_gradients(attend, *clean)
    result = output_and_gradients(
        attend, *(tensor.masked_fill(other[:, None], torch.nan) for tensor in clean)
    )
    if pool:
        torch.testing.assert_close(result[0][[0, 2]], expected[0][[0, 2]], rtol=0, atol=0)
    for ours, theirs in list(zip(result, expected, strict=True))[bool(pool) :]:
        torch.testing.assert_close(ours[..., ~other, :], theirs[..., ~other, :], rtol=0, atol=0)


@pytest.mark.parametrize("batch", [(2, 2), (2, 1)])
def test_a_bool_mask_hides_a_nan_logit(target, batch):
    q, k, v = (tensor.to(target.device) for tensor in features((2, 2), 1, 9, 9))
    mask = (torch.arange(9, device=target.device) != 5).repeat(*batch, 1, 1, 1)
    spoiled = k.where(mask.mT, torch.nan)
    assert torch.equal(target.attention(q, spoiled, v, mask), target.attention(q, k, v, mask))


def test_nan_in_a_real_key_is_not_swallowed(target):
    q, k, v = (tensor.to(target.device) for tensor in features((), 1, 43, 43))
    k[0, 5, 0] = torch.nan
    assert target.attention(q, k, v).isnan().all()


def test_massless_and_empty_segments_pool_to_zero(target):
    weights = torch.rand(50)
    weights[10:30] = 0
    ptr = torch.tensor([0, 10, 30, 30, 50], dtype=torch.int32)
    output = check(target, *features((), 2, 50, 50), weights=weights, ptr=ptr, pool="mean")["output"]
    assert not output[1:3].any()


def dropout_mask(target, batch, heads, rows, cols, rate, **options):
    """Uniform attention on one-hot values outputs the mask."""
    zeros = torch.zeros(*batch, heads, max(rows, cols), 16, device=target.device)
    value = torch.eye(cols, device=target.device).expand(*batch, heads, -1, -1)
    return (
        target.attention(zeros[..., :rows, :], zeros[..., :cols, :], value, dropout_p=rate, **options) > 0
    ).cpu()


@pytest.mark.parametrize("pool", [None, "mean"])
def test_dropout_uses_one_mask_in_both_passes(fast, pool):
    def seeded(function, *args, **kwargs):
        with torch.random.fork_rng(devices=[0] if fast.device == "cuda" else []):
            torch.manual_seed(1)
            return function(*args, **kwargs)

    keep = seeded(dropout_mask, fast, (2,), 2, 70, 60, 0.3) / 0.7
    call = lambda *args, **kwargs: seeded(fast.attention, *args, dropout_p=0.3, **kwargs)  # noqa: E731
    check(fast, *features((2,), 2, 70, 60), oracle.distance(2, 70, 60), keep=keep, call=call, pool=pool)


def test_dropout_mask_does_not_depend_on_row_blocks(fast, request):
    torch.manual_seed(1)
    whole = dropout_mask(fast, (), 1, 150, 60, 0.5)
    request.getfixturevalue("small_blocks")
    torch.manual_seed(1)
    zero = oracle.Wave(*(torch.zeros(size, device=fast.device) for size in (1, 150, 60)))
    assert torch.equal(dropout_mask(fast, (), 1, 150, 60, 0.5, bias=zero), whole)


def test_dropout_is_independent_at_the_stated_rate(target):
    first, second = (dropout_mask(target, (2,), 2, 128, 64, 0.25).double() for _ in range(2))
    assert abs(first.mean() - 0.75) < 5 * (0.75 * 0.25 / first.numel()) ** 0.5
    first, second = ((mask - 0.75) / (0.75 * 0.25) ** 0.5 for mask in (first, second))
    products = [first * second, first[0] * first[1], first[:, 0] * first[:, 1]]
    products += [first[..., 1:] * first[..., :-1], first[..., 1:, :] * first[..., :-1, :]]
    products += [products[-1][..., 1:] * products[-1][..., :-1]]
    for product in products:
        assert abs(product.mean()) < 5 / product.numel() ** 0.5


def test_dropping_everything_gives_zeros(target):
    tensors = (tensor.to(target.device) for tensor in features((), 1, 5, 5))
    result = output_and_gradients(lambda *qkv: target.attention(*qkv, dropout_p=1.0), *tensors)
    assert not any(tensor.any() for tensor in result)
