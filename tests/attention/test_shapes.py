"""Lengths, head sizes, strides and broadcasting, on every back end."""

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features
from torch.nn.functional import scaled_dot_product_attention

from sizegen import rpe


@pytest.mark.parametrize(
    ("rows", "cols"), [(1, 5), (5, 43), (63, 65), (64, 64), (129, 127), (1, 700), (700, 2)]
)
def test_lengths(target, rows, cols):
    check(target, *features((), 2, rows, cols), oracle.distance(2, rows, cols))


def test_one_key_takes_all_the_attention(target):
    result = check(target, *features((), 2, 5, 1), wanted=["v"])
    assert torch.equal(result["output"], result["output"][:, :1].expand(-1, 5, -1))


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0), (1, 2, 0, 0)], ids=str)
def test_empty_inputs(target, shape, pool):
    batch, heads, rows, cols = shape
    q, k, v = (x.to(target.device).requires_grad_() for x in features((batch,), heads, rows, cols))
    bias = rpe.Offset(torch.randn(2, 3, device=target.device))
    output = target.attention(q, k, v, bias=bias, weights=torch.ones(cols, device=target.device), pool=pool)
    assert output.shape == ((batch, heads, 16) if pool else q.shape)
    assert not output.any()
    assert not any(gradient.any() for gradient in torch.autograd.grad(output.sum(), (q, k, v)))


@pytest.mark.parametrize("ptr", [[0], [0, 0, 0]])
def test_ragged_batch_without_tokens(target, ptr):
    tensors = (x.to(target.device) for x in features((), 2, 0, 0))
    pooled = target.attention(*tensors, ptr=torch.tensor(ptr, device=target.device), pool="mean")
    assert torch.equal(pooled.cpu(), torch.zeros(len(ptr) - 1, 2, 16))


@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (5, 31), (31, 5), (96, 40), (256, 256)])
def test_head_sizes(target, size, value_size):
    for dtype, pool in [
        (torch.float32, None),
        (oracle.HALF_DTYPES[-1], None),
        (oracle.HALF_DTYPES[0], "mean"),
    ]:
        check(target, *features((), 1, 70, 70, size, value_size, dtype=dtype), pool=pool)


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_grouped_heads(target, key_heads, pool):
    check(target, *features((2,), 4, 43, 43, key_heads=key_heads), oracle.offset(4, 43, 43), pool=pool)


@pytest.mark.parametrize("scale", [0.0, -0.5, 1.0])
def test_scale(target, scale):
    check(target, *features((), 2, 43, 43), oracle.offset(2, 43, 43), scale=scale)


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "enable_gqa"),
    [
        ((7, 16), (9, 16), (9, 3), (7, 9), False),
        ((2, 7, 16), (9, 16), (9, 16), None, False),
        ((1, 7, 16), (3, 2, 9, 16), (2, 9, 16), None, False),
        ((2, 1, 2, 7, 16), (1, 3, 1, 9, 16), (2, 3, 2, 9, 16), (3, 1, 7, 9), False),
        ((2, 6, 7, 16), (2, 2, 9, 16), (2, 3, 9, 16), (2, 1, 1, 9), True),
        ((2, 7, 0), (2, 9, 0), (2, 9, 16), None, False),
        ((2, 7, 16), (2, 9, 16), (2, 9, 0), None, False),
    ],
    ids=str,
)
def test_broadcasts_as_sdpa_does(target, query, key, value, mask, enable_gqa):
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in (query, key, value, mask)
        if shape
    ]
    expected = scaled_dot_product_attention(*tensors, enable_gqa=enable_gqa)
    output = target.attention(*(x.to(target.device, torch.float32) for x in tensors), enable_gqa=enable_gqa)
    upstream = torch.randn(expected.shape)
    for ours, theirs in zip(
        (output, *torch.autograd.grad(output, tensors, upstream.to(output), materialize_grads=True)),
        (expected, *torch.autograd.grad(expected, tensors, upstream.double(), materialize_grads=True)),
        strict=True,
    ):
        torch.testing.assert_close(ours.cpu().float(), theirs.float())


@pytest.mark.parametrize("pool", [None, "mean"])
def test_strided_inputs_equal_contiguous_ones(target, pool):
    strided = [
        torch.randn(43, 2, 3, 16, device=target.device).permute(1, 2, 0, 3),
        torch.randn(2, 3, 16, 86, device=target.device).mT[:, :, ::2],
        torch.randn(1, 3, 43, 17, device=target.device)[..., 1:].expand(2, -1, -1, -1),
        torch.randn(43, 43, device=target.device).T,
        torch.randn(3, 43, device=target.device).T,
        torch.randn(5, 3, device=target.device).T,
    ]
    results = []
    for tensors in (strided, [tensor.contiguous() for tensor in strided]):
        *arguments, points, table = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = target.attention(
            *arguments, bias=rpe.Radial(points, table, 3.0) + rpe.Offset(table), pool=pool
        )
        loss = output.sum() if tensors is strided else (output * torch.ones_like(output)).sum()
        results.append([output, *torch.autograd.grad(loss, leaves)])
    torch.testing.assert_close(*results)


def test_offsets_past_32_bits(target):
    """Rows 2^30 elements apart. Untouched pages of the buffer take no memory."""
    buffer = torch.empty(2**32 + 2**12, dtype=torch.float16, device=target.device)
    compact = [
        *features((), 1, 5, 5, dtype=torch.float16),
        torch.randn(1, 5, 5).half(),
        torch.randn(1, 5, 16).half(),
    ]
    compact = [tensor.to(target.device) for tensor in compact]
    spread = [
        buffer.as_strided(x.shape, (0, 2**30, 1), 64 * index).copy_(x) for index, x in enumerate(compact)
    ]
    results = []
    for *tensors, upstream in (compact, spread):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = target.attention(*leaves)
        results.append([output, *torch.autograd.grad(output, leaves, upstream)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "native", ["cpu-baseline", pytest.param("triton-cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_more_than_65535_batches_times_heads(native):
    check(native, *features((33_000,), 2, 2, 3), oracle.offset(2, 2, 3, reach=1))


@pytest.mark.parametrize("encoding", [oracle.offset, oracle.radial, oracle.shortest_path, oracle.random_walk])
def test_backward_repeats_bit_for_bit(native, encoding):
    bias, tensors = encoding(2, 700, 700), features((2,), 2, 700, 700)
    leaves = [x.to(native.device).requires_grad_() for x in (*tensors, *bias.tensors.values())]
    torch.use_deterministic_algorithms(True)
    try:
        output = native.attention(
            *leaves[:3], bias=bias.make(**dict(zip(bias.tensors, leaves[3:], strict=True)))
        )
        upstream = torch.randn_like(output)
        first, *others = (torch.autograd.grad(output, leaves, upstream, retain_graph=True) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def test_half_precision_backward_in_one_kernel(fast):
    """On Hopper, these are the calls whose key kernel also adds up the query's gradient."""
    for dtype in oracle.HALF_DTYPES:
        check(fast, *features((), 2, 150, 150, dtype=dtype), is_causal=True)
        check(fast, *features((), 2, 150, 150, dtype=dtype), ptr=torch.tensor([0, 5, 150]))
        tensors, bias = features((), 2, 150, 150, 64, key_heads=1, dtype=dtype), oracle.distance(2, 150, 150)
        check(fast, *tensors, bias, wanted=["q", "k", "v", "weight0"], pool="mean")
