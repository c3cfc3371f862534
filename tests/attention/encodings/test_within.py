import functools
import math

import dense_oracle as oracle
import encoding_suites
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe


class TestSmooth(encoding_suites.OfPoints):
    make = staticmethod(functools.partial(oracle.within, smooth=True, radius=0.8))
    test_nan_in_a_real_point_is_not_swallowed = None  # such a point is within no radius

    def test_timestamps(self, target):
        times = torch.randint(9, (40, 1))
        stamps = (times + 17 * 10**17).to(target.device)
        dense = oracle.within(1, 40, 40, radius=3.5, smooth=True).dense(times.float())
        bias = oracle.Encoding({}, lambda: rpe.Within(stamps, 3.5, smooth=True), lambda: dense)
        check(target, *features((), 2, 40, 40), bias)


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("dims", [1, 3, 5])
def test_hard(target, dims, pool):
    check(target, *features((2,), 2, 70, 141), oracle.within(1, 70, 141, (2,), dims, radius=0.3), pool=pool)


def neighbours(target, points, radius, **options):
    """Uniform attention over one-hot values shows who sees whom."""
    n = len(points)
    zeros, one_hot = torch.zeros(1, n, 1, device=target.device), torch.eye(n, device=target.device)[None]
    bias = rpe.Within(points.to(target.device), radius, **options)
    return target.attention(zeros, zeros, one_hot, bias=bias)[0].cpu() > 0


@pytest.mark.parametrize("unit", [1, 2.0**-100, 2.0**100])
def test_a_pair_at_the_radius_is_visible(target, unit):
    grid = torch.cartesian_prod(*[torch.arange(6)] * 2)
    squares = (grid[:, None] - grid).square().sum(-1)
    for square in (1, 2, 5, 13, 25):
        assert torch.equal(
            neighbours(target, grid.float() * unit, math.sqrt(square) * unit), squares <= square
        )
        assert torch.equal(
            neighbours(target, grid.float() * unit, math.sqrt(square) * unit * (1 - 3e-7)), squares < square
        )


@pytest.mark.parametrize("smooth", [False, True])
def test_radii_of_zero_and_infinity(target, smooth):
    points = torch.rand(10, 3).repeat(3, 1)
    assert torch.equal(neighbours(target, points, 0, smooth=smooth), torch.eye(10).repeat(3, 3) > 0)
    assert neighbours(target, points * 1e30, math.inf, smooth=smooth).all()


def test_a_nan_point_has_no_neighbour(target):
    points = torch.rand(20, 3)
    points[4, 1] = torch.nan
    real = torch.arange(20) != 4
    assert torch.equal(neighbours(target, points, 2), real[:, None] & real)


def test_smooth_output_and_forces_do_not_jump_at_the_radius(target):
    q, k, v = (x.to(target.device) for x in features((), 1, 2, 2))

    def at(distance):
        points = torch.tensor([[0.0], [distance]], device=target.device, requires_grad=True)
        output = target.attention(q, k, v, bias=rpe.Within(points, 1, smooth=True))
        return output, *torch.autograd.grad(output.sum(), points)

    torch.testing.assert_close(at(1 - 1e-6), at(1 + 1e-6), atol=1e-3, rtol=0)
    torch.testing.assert_close(at(1), at(2), atol=0, rtol=0)
    assert at(0.5)[1].abs().max() > 0.1


@pytest.mark.parametrize("radius", [-1e-9, math.nan, -math.inf])
def test_a_bad_radius_is_refused(radius):
    with pytest.raises(ValueError, match="radius must be at least 0"):
        rpe.Within(torch.rand(4, 3), radius)


def test_radii_that_are_no_numbers_or_too_extreme():
    points = torch.rand(4, 3)
    for radius in (torch.tensor(1.0), "1", None):
        with pytest.raises(TypeError, match="radius must be a number"):
            rpe.Within(points, radius)
    with pytest.raises(ValueError, match="scale the points and the radius alike"):
        sizegen.attention(*features((), 1, 4, 4), bias=rpe.Within(points, 1e-20, smooth=True))
