"""Second derivatives through `score_mod` and `mask_mod`, alone and beside the call's other arguments."""

import math

import pytest
import torch
from dense_oracle import dense_attention, pair_distances
from function_oracle import FLOOR, on_every_pair
from test_gallery import GALLERY, SHAPE
from test_random_programs import TOKENS, random_case

N = 70
DEFAULTS = dict.fromkeys(["mask", "weights", "ptr", "pool"]) | {"is_causal": False, "keep": 1}


def dense(q, k, v, score_mod=None, mask_mod=None, added=0, **options):
    scores = q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT * q.shape[-1] ** -0.5
    logits = scores.reshape(-1, *scores.shape[-3:])
    segments = torch.repeat_interleave(options["ptr"].diff()) if "ptr" in options else None
    if score_mod is not None:
        logits = on_every_pair(score_mod, logits.shape, logits, segments).to(q.dtype)
    if mask_mod is not None:
        logits = logits.masked_fill(~on_every_pair(mask_mod, logits.shape, None, segments), -math.inf)
    options.pop("enable_gqa", None)
    return dense_attention(q, k, v, scale=0, bias=logits.view_as(scores) + added, **DEFAULTS | options)


def check_twice(target, make, tensors, shape, oracle=None, key_heads=None):
    """`make(**tensors)` gives the call's options. The gradients, and theirs along a random direction, may each err
    by four times as much as plain float32 torch."""
    *batch, heads, rows, keys = shape
    sizes = {"q": (heads, rows), "k": (key_heads or heads, keys), "v": (key_heads or heads, keys)}
    inputs = {name: torch.randn(*batch, *size, 8) for name, size in sizes.items()} | tensors
    directions = {name: torch.randn_like(x) for name, x in inputs.items() if x.is_floating_point()}

    def run(attention, make, convert):
        own = {name: convert(x).detach().requires_grad_(name in directions) for name, x in inputs.items()}
        leaves = [own[name] for name in directions]
        result = attention(own.pop("q"), own.pop("k"), own.pop("v"), **make(**own))
        parts = result if isinstance(result, tuple) else [result]
        output = torch.cat([x.masked_fill(x == -math.inf, 0).flatten() for x in parts])
        upstream = torch.randn(len(output), generator=torch.Generator().manual_seed(0))
        upstream = upstream.to(output).requires_grad_()
        firsts = torch.autograd.grad(output, leaves, upstream, create_graph=True, materialize_grads=True)
        along = sum(
            (x * direction.to(x)).sum() for x, direction in zip(firsts, directions.values(), strict=True)
        )
        seconds = torch.autograd.grad(along, [*leaves, upstream], materialize_grads=True)
        names = [(order, name) for order in (1, 2) for name in directions]
        results = zip([(0, "q"), *names, (2, "upstream")], [output, *firsts, *seconds], strict=True)
        return {name: x.detach().cpu() for name, x in results}

    exact = run(dense, oracle or make, lambda x: x.double() if x.is_floating_point() else x)
    plain = run(dense, oracle or make, lambda x: x)
    result = run(target.attention, make, lambda x: x.to(target.device))
    for name, expected in exact.items():
        assert expected.isfinite().all(), f"the oracle's {name} is not finite"
        error, of_torch = ((x[name] - expected).abs().max() for x in (result, plain))
        # A sum over all pairs may cancel, where its rounding does not.
        scale = expected.abs().max() + (expected.numel() < rows) * exact[name[0], "q"].norm()
        assert error <= 4 * of_torch + FLOOR * scale, f"{name}: error {error:.2e}, plain torch {of_torch:.2e}"


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery(fast, name):
    makers, make = GALLERY[name]
    check_twice(fast, make, {name: maker() for name, maker in makers.items()}, SHAPE)


@pytest.mark.parametrize("seed", range(200, 212))
def test_a_random_program(fast, seed):
    check_twice(fast, *random_case(seed), (2, 2, TOKENS, TOKENS))


# Each is a function of the score, of x_i - x_j and of a weight; and then the same with nothing undefined.
UNDEFINED = {
    "on hidden pairs": (
        lambda s, d, w: s * w * torch.log(d + 0.1) + w / (d + 0.1).floor().add(1),
        lambda s, d, w: s * w * torch.log(d.abs() + 0.1) + w / (d.abs() + 0.1).floor().add(1),
    ),
    "on an unused branch": (
        lambda s, d, w: s + w * torch.where(d > 0.5, (d - 0.4).sqrt() / d, d),
        lambda s, d, w: s + w * torch.where(d > 0.5, (d.clamp(min=0.5) - 0.4).sqrt() / d.clamp(min=0.5), d),
    ),
    "on the way to a limit": (
        lambda s, d, w: s + w * torch.exp(-1 / (d * d)),
        lambda s, d, w: s + w * torch.exp(-1 / (d * d).clamp(min=1e-3)),
    ),
    "at a power of zero": (
        lambda s, d, w: s + w * d.abs() ** 1.5,
        lambda s, d, w: s + w * torch.where(d == 0, 0, d.abs().masked_fill(d == 0, 1) ** 1.5),
    ),
    "at an angle of nothing": (
        lambda s, d, w: s + w * torch.atan2(d * d, d),
        lambda s, d, w: s + w * torch.where(d > 0, d.atan(), 0),
    ),
}


@pytest.mark.parametrize("where", UNDEFINED)
def test_what_is_undefined_and_has_no_effect_gives_no_nan(target, where):
    def maker(function):
        return lambda x, w: {
            "score_mod": lambda s, b, h, i, j: function(s, x[i] - x[j], w[h]),
            "mask_mod": lambda b, h, i, j: i >= j,
        }

    make, oracle = map(maker, UNDEFINED[where])
    check_twice(target, make, {"x": torch.linspace(0, 4, N), "w": torch.randn(2)}, (1, 2, N, N), oracle)


def test_coincident_points(target):
    def make(x, w):
        return {"score_mod": lambda s, b, h, i, j: s + w[h] * (x[i] - x[j]).norm()}

    def oracle(x, w):
        return {"added": w[:, None, None] * pair_distances(x, x)}

    tensors = {"x": torch.randn(N // 2, 3).repeat(2, 1), "w": torch.randn(2)}
    check_twice(target, make, tensors, (1, 2, N, N), oracle)


@pytest.mark.filterwarnings("ignore:sizegen runs")
@pytest.mark.usefixtures("small_blocks")
def test_a_function_that_cannot_be_fused(target):
    def make(x, gain):
        return {"score_mod": lambda s, b, h, i, j: torch.lgamma(2 + (gain[h] * s + x[i] - x[j]).sin())}

    check_twice(target, make, {"x": torch.randn(130), "gain": torch.randn(2)}, (2, 130, 130))


def capped_near_by(x, y, gain):
    return {
        "score_mod": lambda s, b, h, i, j: gain[b, h] * torch.tanh(s + 20 * (x[i] - y[j]).square().sum()),
        "mask_mod": lambda b, h, i, j: (x[i] - y[j]).norm() < 0.02,
    }


@pytest.mark.parametrize("pool", [None, "sum"])
def test_latent_queries_that_skip(fast, visited, pool):
    ptr, key_ptr = torch.tensor([0, 200, 200, 230, 400]), torch.tensor([0, 350, 360, 360, 600])

    def make(x, y, gain, **options):
        return capped_near_by(x, y, gain) | options | {"pool": pool, "return_lse": True, "enable_gqa": True}

    tensors = {"x": torch.rand(400, 1), "y": torch.rand(600, 1), "gain": torch.randn(4, 2)}
    tensors |= {
        "key_weights": (torch.rand(600) + 0.5) * (torch.rand(600) > 0.2),
        "ptr": ptr,
        "key_ptr": key_ptr,
    }
    check_twice(fast, make, tensors, (2, 400, 600), key_heads=1)
    assert max(visited) < 0.7 * (ptr.diff() * key_ptr.diff()).sum() / (400 * 600)


@pytest.mark.parametrize("trained", [False, True])
def test_a_weighted_sum_that_skips(fast, visited, trained):
    masses = (torch.rand(2, 400) + 0.5) * (torch.rand(2, 400) > 0.2)

    def make(x, gain, weights=masses):
        return capped_near_by(x, x, gain) | {"weights": weights.to(x), "pool": "sum"}

    tensors = {"x": torch.rand(400, 1), "gain": torch.randn(2, 2)} | ({"weights": masses} if trained else {})
    check_twice(fast, make, tensors, (2, 2, 400, 400))
    assert max(visited) < 0.6


@pytest.mark.parametrize(
    "mask_mod",
    [lambda b, h, i, j: h > 0, lambda b, h, i, j: j % 3 == 0, lambda b, h, i, j: (i - j).abs() <= 4 * h + b],
    ids=["heads", "keys", "a window for each head"],
)
def test_masks_that_ignore_an_index(fast, mask_mod):
    check_twice(fast, lambda: {"mask_mod": mask_mod, "return_lse": True}, {}, (2, 2, N, N))
