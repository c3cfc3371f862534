"""Checks a call with functions against torch's own evaluation of them on every pair, as FlexAttention defines it."""

import math

import torch

import sizegen

FLOOR = (
    2e-6  # of a result's size: the kernels' transcendental functions err by a few roundings more than torch's
)


class MappedIndices(torch.overrides.TorchFunctionMode):
    """Indexing would read a scalar tensor's value, which vmap does not allow."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(entry, torch.Tensor) for entry in key):
                return torch.ops.aten.index(args[0], [torch.as_tensor(entry) for entry in key])
        return function(*args, **kwargs or {})


def on_every_pair(function, shape, score=None, segments=None):
    """`(B, H, L, S)`. With `segments`, b is that of each query."""
    scores = () if score is None else (0,)
    for axes in [
        (None, None, None, 0),
        (None if segments is None else 0, None, 0, None),
        (None, 0, None, None),
    ]:
        function = torch.vmap(function, (*scores, *axes))
    b, h, i, j = map(torch.arange, shape)
    with MappedIndices():
        results = [
            function(*([] if score is None else [score[own]]), own if segments is None else segments, h, i, j)
            for own in b
        ]
    return torch.stack(results)


def features(target, *shape, size=8):
    return torch.randn(3, *shape, size).to(target.device).unbind()


def dense(q, k, v, score_mod=None, mask_mod=None, added=0, segments=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q @ k.mT * q.shape[-1] ** -0.5
    if score_mod is not None:
        logits = on_every_pair(score_mod, logits.shape, logits, segments).to(q.dtype)
    logits = logits + added
    if mask_mod is not None:
        logits = logits.masked_fill(~on_every_pair(mask_mod, logits.shape, None, segments), -math.inf)
    return torch._safe_softmax(logits, -1) @ v


def check(target, make, tensors=None, shape=(2, 3, 70, 75), oracle=None, fused=True, size=16, **options):
    """`make(**tensors)` gives the functions by name. The error may be four times that of plain float32 torch."""
    batch, heads, rows, keys = shape
    inputs = {name: torch.randn(batch, heads, n, size) for name, n in [("q", rows), ("k", keys), ("v", keys)]}
    inputs |= tensors or {}
    upstream = torch.randn(batch, heads, rows, size)

    def run(attend, convert):
        own = {name: convert(x).detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
        leaves = {name: x for name, x in own.items() if x.requires_grad}
        output = attend(own.pop("q"), own.pop("k"), own.pop("v"), own)
        gradients = torch.autograd.grad(
            output, [*leaves.values()], upstream.to(output), materialize_grads=True
        )
        return {
            name: x.detach().cpu() for name, x in zip(["output", *leaves], [output, *gradients], strict=True)
        }

    def ours(q, k, v, own):
        if target.backend != "reference" and fused is not None:
            explained = sizegen.explain(q, k, v, backend=target.backend, **make(**own), **options)
            assert bool(explained.unfused) != fused, explained
        return target.attention(q, k, v, **make(**own), **options)

    def theirs(q, k, v, own):
        return dense(q, k, v, **(oracle or make)(**own))

    exact = run(theirs, lambda x: x.double() if x.is_floating_point() else x)
    plain, result = run(theirs, lambda x: x), run(ours, lambda x: x.to(target.device))
    for name, expected in exact.items():
        assert expected.isfinite().all(), f"the oracle's {name} is not finite"
        error, of_torch = ((x[name] - expected).abs().max() for x in (result, plain))
        # A sum over all pairs may cancel, where its rounding does not.
        scale = expected.abs().max() if expected.numel() >= rows else expected.abs().max() + exact["q"].norm()
        assert error <= 4 * of_torch + FLOOR * scale, f"{name}: error {error:.2e}, plain torch {of_torch:.2e}"
    return result
