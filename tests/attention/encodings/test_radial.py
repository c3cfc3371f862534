import functools

import dense_oracle as oracle
import encoding_suites as suites
import pytest
import scipy.interpolate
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


class TestTyped(suites.OfPoints):
    make = staticmethod(functools.partial(oracle.radial, types=3))
    test_many_tiles = None  # the oracle would hold a table for each pair


class TestCubic(suites.PerToken):
    make = staticmethod(functools.partial(oracle.radial, cubic=True))
    test_many_tiles = None  # the oracle would hold every knot's weight for each pair

    @pytest.mark.parametrize("knots", [2, 3, 40])
    def test_against_scipy(self, target, knots):
        """The bias and its slope, read off a query that sees one moving key and one on its own spot."""
        table, places = torch.randn(1, knots), torch.linspace(0, 2.4, 97)
        slopes = torch.gradient(table[0], spacing=2 / (knots - 1))[0] * (
            torch.arange(knots) % (knots - 1) > 0
        )
        spline = scipy.interpolate.CubicHermiteSpline(
            torch.linspace(0, 2, knots).double(), table[0].double(), slopes
        )
        key_points = torch.stack([0 * places, places], 1)[..., None].to(target.device).requires_grad_()
        zeros, eye = key_points.new_zeros(97, 1, 2, 1), torch.eye(2, device=target.device)
        bias = rpe.Radial(
            zeros[0, 0, :1], table.to(target.device), 2.0, key_points=key_points, interpolation="cubic"
        )
        logits = target.attention(zeros[:, :, :1], zeros, eye, bias=bias)[:, 0, 0].log().diff()[:, 0]
        (gradient,) = torch.autograd.grad(logits.sum(), key_points)
        for order, result in enumerate([logits + table[0, 0], gradient[:, 1, 0]]):
            expected = torch.from_numpy(spline(places.clamp(max=2), order))
            assert (result.cpu() - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize("cubic", [False, True], ids=["linear", "cubic"])
@pytest.mark.parametrize(("types", "knots"), [(1, 2), (2, 9), (5, 20), (9, 30), (30, 30)])
def test_tables_from_tiny_to_longer_than_the_pairs(native, types, knots, cubic):
    """The CPU kernel sums a gradient in copies of the table, in the table itself, or in a list."""
    bias = oracle.radial(1, 70, 75, knots=knots, types=types, cubic=cubic)
    check(native, *features((), 1, 70, 75), bias)


def test_uni_mol(target):
    """Its bias is a small network on Gaussians of an affine map of the distance, one map for each pair of types.

    As a table of 256 cubic knots, that network and its parameters' gradients are right to four digits.
    """
    types, points = torch.randint(4, (2, 30)), 3 * torch.rand(2, 30, 3).double()
    gain, shift = 1 + 0.2 * torch.randn(4, 4, 1).double(), 0.3 * torch.randn(4, 4, 1).double()
    means, hidden, heads = (
        3 * torch.rand(16).double(),
        torch.randn(16, 16).double() / 4,
        torch.randn(16, 2).double(),
    )
    parameters, (q, k, v) = (
        [x.requires_grad_() for x in (gain, shift, means, heads)],
        features((2,), 2, 30, 30),
    )

    def network(mapped):
        return torch.nn.functional.gelu((-2 * (mapped[..., None] - means).square()).exp() @ hidden) @ heads

    pair = types[:, :, None], types[:, None], 0
    theirs = network(gain[pair] * oracle.pair_distances(points) + shift[pair]).movedim(-1, 1)
    expected = (q.double() @ k.double().mT / 4 + theirs).softmax(-1) @ v.double()
    table = network(gain * torch.linspace(0, 5.5, 256) + shift).movedim(-1, 0).to(target.device)
    bias = rpe.Radial(
        points.to(target.device), table, 5.5, types=types.to(target.device), interpolation="cubic"
    )
    output = target.attention(*(x.to(target.device) for x in (q, k, v)), bias=bias).cpu()
    results = [(x, *torch.autograd.grad(x.square().sum(), parameters)) for x in (output, expected)]
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).abs().max() <= 5e-4 * exact.abs().max()


@pytest.mark.parametrize(
    ("table", "options", "error", "message"),
    [
        (
            torch.ones(1, 2, 2, 5),
            {"types": torch.tensor([0, 2, 1])},
            ValueError,
            "types holds 2, but the table has 2",
        ),
        (torch.ones(1, 2, 2, 5), {"types": torch.tensor([0, 2**32, 1])}, ValueError, "holds 4294967296"),
        (
            torch.ones(1, 2, 2, 5),
            {"types": torch.zeros(3).int(), "key_types": torch.tensor([0, -1, 1])},
            ValueError,
            "key_types holds -1",
        ),
        (torch.ones(1, 2, 2, 5), {"types": torch.zeros(3)}, TypeError, "types must hold integers"),
        (torch.ones(1, 2, 2, 5), {"types": torch.zeros(3, 1).int()}, ValueError, "for each of the 3 points"),
        (torch.ones(3, 2, 2, 5), {"types": torch.zeros(3).int()}, ValueError, "table is for 3 heads"),
        (torch.ones(1, 2, 2, 5), {}, ValueError, "or, with types"),
        (torch.ones(1, 5), {"types": torch.zeros(3).int()}, ValueError, r"\(H, Z, Z, T\)"),
        (torch.ones(1, 5), {"key_types": torch.zeros(3).int()}, ValueError, "key_types needs types"),
        (torch.ones(1, 5), {"interpolation": "nearest"}, ValueError, "'linear' or 'cubic'"),
        (torch.tensor([[0, -torch.inf]]), {"interpolation": "cubic"}, ValueError, "finite knots.*Within"),
    ],
)
def test_bad_options_are_refused(table, options, error, message):
    with pytest.raises(error, match=message):
        sizegen.attention(*features((), 1, 3, 3), bias=rpe.Radial(torch.rand(3, 2), table, 1.0, **options))


@pytest.mark.parametrize("types", [0, 2])
@pytest.mark.parametrize("wall", [-torch.inf, torch.finfo(torch.float32).min], ids=["-inf", "finfo.min"])
def test_radial_knots_can_hide_pairs(target, wall, types):
    bias = oracle.radial(2, 70, 70, knots=9, cutoff=1.0, types=types)
    bias.tensors["table"][0, ..., 5:] = bias.tensors["table"][1, ..., [3, 8]] = wall
    check(target, *features((), 2, 70, 70), bias)


@pytest.mark.parametrize("typed", [False, True])
def test_radial_on_its_knots_and_infinitely_far(target, typed):
    """Beside a hidden knot, one still holds its own value. At the cutoff, moving away changes nothing."""
    table = torch.tensor([[1, -torch.inf, 2, 3]], device=target.device)
    key_points = torch.tensor([[0], [1], [2], [3], [1e30]], device=target.device, requires_grad=True)
    zeros = torch.zeros(1, 5, 16, device=target.device)
    types = {"types": zeros[0, :1, 0].long(), "key_types": zeros[0, :, 0].long()} if typed else {}
    bias = rpe.Radial(
        zeros[0, :1, :1], table[:, None, None] if typed else table, 3.0, key_points=key_points, **types
    )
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
