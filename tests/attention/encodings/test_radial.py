import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe


class TestRadial(suites.OfPoints):
    make = staticmethod(oracle.radial)

    @pytest.mark.parametrize(
        "settings", [{"knots": 2, "cutoff": 0.5, "dims": 1}, {"knots": 70, "cutoff": 3.0}], ids=str
    )
    def test_unusual_sizes(self, target, settings):
        check(target, *features((), 2, 150, 150), self.make(2, 150, 150, **settings))


@pytest.mark.parametrize("wall", [-torch.inf, torch.finfo(torch.float32).min], ids=["-inf", "finfo.min"])
def test_radial_knots_can_hide_pairs(target, wall):
    bias = oracle.radial(2, 70, 70, knots=9, cutoff=1.0)
    bias.tensors["table"][0, 5:] = bias.tensors["table"][1, [3, 8]] = wall
    check(target, *features((), 2, 70, 70), bias)


def test_radial_on_its_knots_and_infinitely_far(target):
    """Beside a hidden knot, one still holds its own value. At the cutoff, moving away changes nothing."""
    table = torch.tensor([[1, -torch.inf, 2, 3]], device=target.device)
    key_points = torch.tensor([[0], [1], [2], [3], [1e30]], device=target.device, requires_grad=True)
    zeros = torch.zeros(1, 5, 16, device=target.device)
    bias = rpe.Radial(zeros[0, :1, :1], table, 3.0, key_points=key_points)
    shares = target.attention(zeros[:, :1], zeros, torch.eye(5, device=target.device)[None], bias=bias)[0, 0]
    torch.testing.assert_close(shares, table[0, [0, 1, 2, 3, 3]].softmax(0))
    (gradient,) = torch.autograd.grad(shares[0], key_points)
    torch.testing.assert_close(gradient[:, 0], -shares[0] * shares * (key_points[:, 0] == 2))


@pytest.mark.parametrize("cutoff", [1e-39, 5e-324])
def test_cutoff_too_small_for_float32(cutoff):
    """In float64, a point is then at the first knot from itself, and beyond the last from all others."""
    tensors, table = features((), 2, 40, 40, dtype=torch.float64), torch.randn(2, 5, dtype=torch.float64)
    bias = rpe.Radial(torch.rand(40, 3), table, cutoff)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *tensors, table[:, 4 - 4 * torch.eye(40).long()]
    )
    torch.testing.assert_close(sizegen.attention(*tensors, bias=bias), expected)
    with pytest.raises(ValueError, match="too small for float32"):
        sizegen.attention(*(x.float() for x in tensors), bias=bias)


def test_small_cloud_beside_a_far_sentinel(target):
    bias = oracle.radial(2, 40, 40, cutoff=9e-10)
    bias.tensors["points"] *= 1e-9
    bias.tensors["points"][7] = 1e15
    check(target, *features((), 2, 40, 40), bias, wanted=["q", "table0"])
