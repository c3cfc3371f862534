"""`score_mod` and `mask_mod` on a GPU, beside compiled FlexAttention: bfloat16, 8 heads of size 64.

Both run the same function, and our times include tracing it and planning the tiles. FlexAttention gets its block
mask built beforehand, and 1,024 copies of a trainable table to spread the gradient's atomics over.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from gpu_peers import COPIES, HEADS, SIZE, assert_same, step
from local_problems import empty_cache, features
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import sizegen

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
DEVICE, TOKENS = "cuda", 16_384


class Problem(NamedTuple):
    score: Callable | None = (
        None  # of the score, h, i, j, and a function that reads a column of the head's table
    )
    mask_mod: Callable | None = None
    columns: int = 0  # of the trainable table


def soft_cap():
    return Problem(lambda score, h, i, j, read: 20 * torch.tanh(score / 20))


def gaussian():
    x, y, z = (torch.rand(TOKENS, device=DEVICE) for _ in range(3))

    def score_of(score, h, i, j, read):
        return score + read(0) * torch.exp(
            -4 * ((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2)
        )

    return Problem(score_of, columns=1)


def log_buckets():
    """As in T5. The logarithm is taken between integers, where no rounding decides a bucket."""

    def score_of(score, h, i, j, read):
        bucket = (torch.log((j - i).abs() + 1.5) * (2 / math.log(2))).long().clamp(max=15)
        return score + read(bucket + 16 * (j > i))

    return Problem(score_of, columns=32)


def window():
    return Problem(mask_mod=lambda b, h, i, j: (i - j).abs() <= 256)


def documents_with_alibi():
    labels = torch.randint(16, (TOKENS,), device=DEVICE).sort().values
    slopes = 2.0 ** -torch.arange(1, HEADS + 1, device=DEVICE)
    return Problem(
        lambda score, h, i, j, read: score - slopes[h] * (i - j),
        lambda b, h, i, j: (i >= j) & (labels[i] == labels[j]),
    )


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def ours(problem, *tensors):
    *qkv, table = tensors

    def score_mod(score, b, h, i, j):
        return problem.score(score, h, i, j, lambda column: table[h, column])

    def attend():
        empty_cache()
        return sizegen.attention(*qkv, score_mod=problem.score and score_mod, mask_mod=problem.mask_mod)

    return attend


def peer(problem, *tensors):
    *qkv, table = tensors
    compiled, mask = torch.compile(flex_attention, dynamic=False), None
    if problem.mask_mod is not None:
        mask = create_block_mask(problem.mask_mod, 1, 1, TOKENS, TOKENS, device=DEVICE)

    def attend():
        copies = COPIES if torch.is_grad_enabled() else 1
        tables = table.expand(copies, -1, -1).clone()

        def score_mod(score, b, h, i, j):
            return problem.score(score, h, i, j, lambda column: tables[i % copies, h, column])

        return compiled(*qkv, problem.score and score_mod, mask)

    return attend


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("make", [soft_cap, gaussian, log_buckets, window, documents_with_alibi])
def test_beside_the_same_function(make, backward, race, best_time):
    problem = make()
    qkv = features(TOKENS, HEADS, SIZE, device=DEVICE, dtype=torch.bfloat16)
    tensors = [*qkv, torch.randn(HEADS, problem.columns, device=DEVICE)]
    own, others = ([x.clone().requires_grad_(backward) for x in tensors] for _ in range(2))
    run, theirs = step(ours(problem, *own), backward), step(peer(problem, *others), backward)
    assert_same(run(), theirs())
    if backward:
        for leaf, other in zip(own[:3], others[:3], strict=True):
            assert_same(leaf.grad, other.grad)
    race(run, {"FlexAttention": best_time(theirs, 5)})
