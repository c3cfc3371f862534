import math
import warnings

import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import sizegen
from sizegen import rpe


class TestOffset(suites.Cross):
    make = staticmethod(oracle.offset)

    @pytest.mark.parametrize(
        "settings", [{"reach": 200}, {"reach": 40, "start": 100}, {"reach": 40, "start": -7}], ids=str
    )
    def test_unusual_sizes(self, target, settings):
        check(target, *features((), 2, 150, 150), self.make(2, 150, 150, **settings))


@pytest.mark.parametrize("start", [2**31, 2**63 - 1, -(2**63), 10**30])
def test_any_query_start(target, start):
    """Every pair reads one end of the table, which hides it or not."""
    q, k, v = (x.to(target.device).requires_grad_() for x in features((), 2, 70, 70))
    table = torch.full((2, 9), -math.inf, device=target.device)
    table[:, 0 if start > 0 else -1] = 0
    output = target.attention(q, k, v, bias=rpe.Offset(table.requires_grad_(), query_start=start))
    torch.testing.assert_close(output, scaled_dot_product_attention(q, k, v))
    (gradient,) = torch.autograd.grad(output[0, 0, 0], table)
    torch.testing.assert_close(gradient, torch.zeros_like(table))


def test_decoding_with_is_causal_warns_and_names_the_right_call():
    q, k, v = features((), 2, 1, 8)
    bias = oracle.offset(2, 1, 8, start=7)
    with pytest.warns(UserWarning, match="causal_lower_right") as caught:
        first_alone = sizegen.attention(q, k, v, is_causal=True, bias=bias.make(**bias.tensors))
    assert caught[0].filename == __file__
    torch.testing.assert_close(first_alone, v[:, :1])
    with warnings.catch_warnings(action="error"):
        output = sizegen.attention(q, k, v, causal_lower_right(1, 8), bias=bias.make(**bias.tensors))
    torch.testing.assert_close(output, scaled_dot_product_attention(q, k, v, bias.dense(**bias.tensors)))
