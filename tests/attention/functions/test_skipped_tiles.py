"""Masks skip tiles with no block mask, and `explain` says so."""

import math

import pytest
import torch
from function_oracle import check

import sizegen
from sizegen import rpe

N = 1024
SHAPE = (1, 2, N, N)


def documents():
    return {"labels": torch.randint(8, (N,))}


def points():
    return {"x": torch.rand(N, 2)}


MASKS = {
    "window": (dict, lambda: lambda b, h, i, j: (i - j).abs() <= 20, 0.2),
    "window of each head": (dict, lambda: lambda b, h, i, j: (i >= j) & (i - j < 10 + 100 * h), 0.2),
    "dilated": (dict, lambda: lambda b, h, i, j: ((i - j).abs() <= 200) & (i % 4 == j % 4), 0.25),
    "shuffled documents": (documents, lambda labels: lambda b, h, i, j: labels[i] == labels[j], 0.3),
    "prefix": (dict, lambda: lambda b, h, i, j: (j < 30) | (i >= j), 0.55),
    "grid": (
        dict,
        lambda: lambda b, h, i, j: ((i // 32 - j // 32).abs() <= 2) & ((i % 32 - j % 32).abs() <= 2),
        0.4,
    ),
    "radius": (
        points,
        lambda x: lambda b, h, i, j: ((x[i] - x[j]) * (x[i] - x[j])).sum().sqrt() < 0.05,
        0.45,
    ),
    "blocks": (
        lambda: {"kept": torch.eye(8).flip(0) > 0},
        lambda kept: lambda b, h, i, j: kept[i // 128, j // 128],
        0.13,
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_skips(fast, visited, name):
    tensors, make, most = MASKS[name]
    check(fast, lambda **own: {"mask_mod": make(**own)}, tensors(), SHAPE)
    assert 0 < max(visited) <= most


def test_a_read_written_twice_skips_as_one(visited):
    x, features = torch.rand(N, 2), torch.randn(3, 1, N, 4)
    for square in (lambda i, j: (x[i] - x[j]) * (x[i] - x[j]), lambda i, j: (x[i] - x[j]).square()):
        sizegen.attention(*features, mask_mod=lambda b, h, i, j, own=square: own(i, j).sum() < 0.01)
    assert visited[0] == visited[1] < 0.5


def test_a_score_of_minus_infinity_skips_too(fast, visited):
    def make(x):
        return {
            "score_mod": lambda s, b, h, i, j: torch.where(
                (i - j).abs() > 20, -math.inf, s.tanh() + x[i] @ x[j]
            )
        }

    check(fast, make, points(), SHAPE)
    assert max(visited) <= 0.2


def test_a_bias_that_decays_skips_but_not_past_a_function_without_a_bound(fast, visited):
    slopes = torch.tensor([1.0, 2.0], device=fast.device)
    check(fast, lambda: {"score_mod": lambda s, b, h, i, j: s - (h + 1) * (i - j).abs()}, {}, SHAPE)
    assert max(visited) <= 0.3
    visited.clear()
    bias = rpe.Distance(torch.arange(N, device=fast.device)[:, None], -slopes)
    fast.attention(
        *torch.randn(3, 2, N, 16, device=fast.device), bias=bias, score_mod=lambda s, b, h, i, j: s * s
    )
    assert visited == [1]


def test_nan_never_hides_a_tile_that_the_mask_shows(fast, visited):
    x = torch.rand(N, 2)
    x[700] = torch.nan
    check(
        fast,
        lambda: {"mask_mod": lambda b, h, i, j: ~((x.to(i.device)[i] - x.to(i.device)[j]).norm() > 0.05)},
        {},
        SHAPE,
    )
    assert max(visited) < 1


def test_explain():
    q, table = torch.randn(2, 4096, 8), torch.randn(2, 5)

    class Own(rpe.Bias):
        def block(self, rows, cols):
            return torch.zeros(1, 1)

    state = torch.get_rng_state()
    local = sizegen.explain(
        q, q, q, None, 0.1, bias=rpe.Offset(table), mask_mod=lambda b, h, i, j: i // 256 == j // 256
    )
    assert str(local) == "back end: cpu\nfused: Offset, mask_mod\nvisited: 6.25% of the pairs"
    assert torch.equal(state, torch.get_rng_state())
    slow = sizegen.explain(
        q, q, q, bias=Own(), score_mod=lambda s, b, h, i, j: s.lgamma(), ptr=torch.tensor([0, 2048, 4096])
    )
    assert (slow.fused, slow.visited) == ((), 0.5)
    assert [part.split(": ")[0] for part in slow.unfused] == [
        "Own",
        "score_mod",
    ] and "lgamma" in slow.unfused[1]
    short = sizegen.explain(q[:, :3], q[:, :3], q[:, :3], is_causal=True)
    assert (short.backend, short.visited) == ("torch", 6 / 9)
    assert sizegen.explain(*[q.double()] * 3, bias=rpe.Window(3, 3)).backend == "reference"
