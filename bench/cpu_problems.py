"""The problem that the CPU benchmarks share, one head with a distance bias, and the checks of its answers."""

import torch

import sizegen
from sizegen import rpe

CHECKED_ROWS = slice(0, 100)


def features(tokens, size, training=False):
    """Query, key and value."""
    torch.manual_seed(0)
    return [torch.randn(1, 1, tokens, size, requires_grad=training) for _ in range(3)]


def inputs(tokens, size, training=False):
    """Query, key, value, points and weight."""
    return (
        *features(tokens, size, training),
        torch.rand(tokens, 3),
        torch.tensor([-2.0], requires_grad=training),
    )


def ours(query, key, value, points, weight, **options):
    """The queries stand at the first of the points."""
    bias = rpe.Distance(points[: query.shape[-2]], weight, key_points=points)
    return sizegen.attention(query, key, value, bias=bias, backend="cpu", **options)


def step(attend, *tensors, **options):
    """The output and, if anything needs them, the gradients of its squared norm."""
    output = attend(*tensors, **options)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return [output.detach(), *(torch.autograd.grad(output.square().sum(), leaves) if leaves else ())]


def assert_agree(results, expected):
    # The peers' cdist is good to about 1e-3 at short distances; tests/ compares more tightly, with float64.
    for result, other in zip(results, expected, strict=True):
        assert (result - other).abs().max() <= 2e-3 * other.abs().max()


def assert_first_rows_match_float64(output, query, key, value, bias, is_causal=False):
    query, key, value = (x.detach().double() for x in (query[..., CHECKED_ROWS, :], key, value))
    logits = (
        query @ key.mT / query.shape[-1] ** 0.5 + bias.block(CHECKED_ROWS, slice(0, key.shape[-2])).detach()
    )
    if is_causal:
        logits = logits + torch.full_like(logits, -torch.inf).triu(1)
    torch.testing.assert_close(
        output[..., CHECKED_ROWS, :].double(), logits.softmax(-1) @ value, atol=1e-5, rtol=0
    )
