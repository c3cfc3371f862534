"""Corners of tracing a function: modules, torch's gradient modes, writes in place and rare operations."""

import math

import pytest
import torch
from function_oracle import check, dense, features

import sizegen

N = 70


def test_modules_and_no_grad_inside_a_function(target):
    embedding = torch.nn.Embedding(5, 2).to(target.device)
    (q, k, v), gain = features(target, 1, 2, N), torch.ones((), device=target.device, requires_grad=True)

    def score_mod(score, b, h, i, j):
        with torch.no_grad():
            fixed = gain * (i - j) / N
        return score + embedding((i - j) % 5)[h] + fixed

    offsets = (torch.arange(N)[:, None] - torch.arange(N)).to(target.device)
    outputs = (
        target.attention(q, k, v, score_mod=score_mod),
        dense(q, k, v, added=embedding(offsets % 5).permute(2, 0, 1) + offsets / N),
    )
    results = [
        (x, *torch.autograd.grad(x.square().mean(), [embedding.weight, gain], materialize_grads=True))
        for x in outputs
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("extra", [torch.neg, torch.sinc], ids=["fused", "unfused"])
@pytest.mark.filterwarnings("ignore:sizegen runs")
def test_a_blank_may_be_changed_in_place(native, extra):
    def make(u):
        def score_mod(score, b, h, i, j):
            bias = torch.ones_like(score)
            score = score * bias
            bias.mul_(extra(u[i] - u[j]))
            bias.masked_fill_(j > i, -math.inf)
            return score + bias

        return {"score_mod": score_mod}

    def oracle(u):
        return {"score_mod": lambda s, b, h, i, j: torch.where(j > i, -math.inf, s + extra(u[i] - u[j]))}

    check(native, make, {"u": torch.randn(75)}, oracle=oracle, fused=extra is torch.neg)


def test_a_change_in_place_that_would_be_lost_is_an_error():
    q, total = torch.randn(2, N, 8), torch.zeros(())
    with pytest.raises(RuntimeError, match="add_ on a tensor that all pairs share"):
        sizegen.attention(q, q, q, score_mod=lambda score, b, h, i, j: total.add_(score))
    with pytest.raises(RuntimeError, match="cannot hold"):
        sizegen.attention(q, q, q, score_mod=lambda score, b, h, i, j: score + (i - j).div_(2))
    with pytest.raises(RuntimeError, match="under no_grad"):
        sizegen.attention(q, q, q, score_mod=torch.no_grad()(lambda score, b, h, i, j: score.abs_()))


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: torch.logaddexp(
            *[s * x + torch.where(i + x > j, 0, -math.inf) for x in (1, 2)]
        ),
        lambda s, b, h, i, j: torch.erfc(s + 5).log(),
        lambda s, b, h, i, j: s + (i - j).div(other=7, rounding_mode="floor") / 5,
        lambda s, b, h, i, j: s + torch.remainder(input=i, other=j + 1) / 9,
    ],
    ids=["logaddexp of hidden pairs", "the tail of erfc", "a named divisor", "a named dividend"],
)
def test_corners_of_fused_operations(native, score_mod):
    q, k, v = features(native, 1, 2, N)
    expected = dense(*[x.cpu().double() for x in (q, k, v)], score_mod)
    output = native.attention(q, k, v, score_mod=score_mod)
    torch.testing.assert_close(output.cpu(), expected.float())


def test_logaddexp_has_its_second_derivative_at_a_tie():
    q, u = torch.randn(1, 1, N, 8), torch.zeros(N, requires_grad=True)
    results = []
    for attend in (sizegen.attention, dense):
        output = attend(q, q, q, score_mod=lambda s, b, h, i, j: s + torch.logaddexp(u[i], u[j]))
        (gradient,) = torch.autograd.grad(output.square().mean(), u, create_graph=True)
        results.append(torch.autograd.grad(gradient @ torch.arange(N).float(), u))
    torch.testing.assert_close(*results)


def test_training_may_read_tensors_from_inference_mode(native):
    q, k, v = features(native, 1, 2, N)
    with torch.inference_mode():
        labels, table = torch.arange(N, device=native.device) // 9, torch.randn(N, device=native.device)

    def gradient(labels, table):
        output = native.attention(
            q.requires_grad_(),
            k,
            v,
            score_mod=lambda s, b, h, i, j: s + table[i - j],
            mask_mod=lambda b, h, i, j: labels[i] == labels[j],
        )
        return torch.autograd.grad(output.square().sum(), q)

    torch.testing.assert_close(gradient(labels, table), gradient(labels.clone(), table.clone()))


def test_a_read_keeps_its_gradient_after_a_use_under_no_grad(native):
    def make(x, table):
        def score_mod(score, b, h, i, j):
            own, row = x[i], table[(i + j) % 5]
            with torch.no_grad():
                gate = (own * row).sum().clamp(max=row[0])
                gate.sin_()
            return score + gate * (own * row * x[j]).sum()

        return {"score_mod": score_mod}

    check(native, make, {"x": torch.randn(75, 3), "table": torch.randn(5, 3)})
