import functools
import itertools
import math

import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe

distance = functools.partial(oracle.distance, periodic=True)
radial = functools.partial(oracle.radial, periodic=True, cutoff=1.3)
smooth = functools.partial(oracle.within, periodic=True, smooth=True, radius=0.7)
hard = functools.partial(oracle.within, periodic=True, radius=0.7)
everything = functools.partial(radial, types=3, cubic=True)
FORMS = {"distance": distance, "radial": radial, "smooth": smooth, "typed-cubic": everything}
EACH_FORM = pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)


class TestDistance(suites.PerToken):
    make = staticmethod(distance)
    test_nan_in_a_real_point_is_not_swallowed = suites.OfPoints.test_nan_in_a_real_point_is_not_swallowed

    def test_points_far_from_the_origin_and_coincident(self, target):
        bias = self.make(2, 26, 26)
        bias.tensors["points"] += 1000
        bias.tensors["points"][5:9] = bias.tensors["points"][4]
        check(target, *features((), 2, 26, 26), bias)


@pytest.mark.parametrize(
    "make", [radial, smooth, hard, everything], ids=["radial", "smooth", "hard", "typed-cubic"]
)
def test_cross_attention_with_a_cell_for_each_sample(target, make):
    check(target, *features((2,), 2, 43, 90), make(2, 43, 90, (2,)))


@pytest.mark.parametrize("dims", [1, 2, 4])
def test_other_dimensions(fast, dims):
    check(fast, *features((), 2, 70, 70), distance(2, 70, 70, dims=dims))


def by_segment(bias, bounds):
    """With a cell for each segment, which stretches that segment's points."""
    segment = torch.repeat_interleave(torch.tensor(bounds).diff())
    stretches = 1 + torch.rand(len(bounds) - 1, 1, 1)
    tensors = {
        "cell": bias.tensors["cell"] * stretches,
        "points": bias.tensors["points"] * stretches[segment, 0],
    }
    return oracle.Encoding(
        bias.tensors | tensors, bias.make, lambda cell, **t: bias.dense(cell=cell[segment], **t)
    )


@EACH_FORM
def test_a_cell_for_each_segment(target, make):
    bias = by_segment(make(2, 119, 119), suites.BOUNDS)
    check(target, *features((), 2, 119, 119), bias, ptr=torch.tensor(suites.BOUNDS))


def test_ragged_cross_attention(target):
    ptr, key_ptr, bias = (
        torch.tensor([0, 5, 5, 9, 40]),
        torch.tensor([0, 30, 33, 33, 50]),
        everything(2, 40, 50),
    )
    of_rows, of_keys = (torch.repeat_interleave(bounds.diff()) for bounds in (ptr, key_ptr))
    stretches = 1 + torch.rand(4, 1)
    bias.tensors["points"] *= stretches[of_rows]
    bias.tensors["key_points"] *= stretches[of_keys]
    bias.tensors["cell"] = bias.tensors["cell"] * stretches[..., None]
    own_cells = bias._replace(dense=lambda cell, **t: bias.dense(cell=cell[of_rows], **t))
    check(target, *features((), 2, 40, 50), own_cells, ptr=ptr, key_ptr=key_ptr)


def test_nan_in_padding_does_not_reach_the_cell(target):
    bias, weights = distance(2, 30, 30), (torch.arange(30) % 4 > 0).float()
    spoiled = torch.tensor([math.nan, math.inf, 1e30]).repeat(30, 1) * (weights == 0)[:, None]

    def make(points, **rest):
        return bias.make(points=points.where(weights.to(points)[:, None] > 0, spoiled.to(points)), **rest)

    check(target, *features((), 2, 30, 30), bias._replace(make=make), weights=weights)


def nearest_images(points, cell):
    """By trying all that lie near."""
    shifts = torch.cartesian_prod(*[torch.arange(-4.0, 5)] * 3).double() @ cell
    return ((points[:, None] - points)[:, :, None] + shifts).norm(dim=-1).amin(-1)


def test_when_the_distance_is_that_of_the_nearest_image():
    fractions, one = torch.rand(40, 3).double(), torch.ones(1).double()
    upright = torch.diag(torch.tensor([1.0, 2, 3])).double() @ torch.linalg.qr(torch.randn(3, 3).double())[0]
    skewed = torch.tensor([[1, 0, 0], [0.8, 1, 0], [0.4, -0.7, 1]]).double()
    for cell in (upright, skewed):
        ours = rpe.Distance(fractions @ cell, one, cell=cell).block(slice(0, 40), slice(0, 40))[0]
        nearest, half_height = nearest_images(fractions @ cell, cell), 0.5 / cell.inverse().norm(dim=0).max()
        promised = (nearest < half_height) | (cell is upright)
        torch.testing.assert_close(ours[promised], nearest[promised])
        assert (ours > nearest + 1e-3).any() == (cell is skewed)


def test_neighbours_on_a_lattice_lie_exactly_at_the_radius(target):
    sites = torch.cartesian_prod(torch.arange(6), torch.arange(7))
    steps = (sites[:, None] - sites) % torch.tensor([6, 7])
    squares = torch.minimum(steps, torch.tensor([6, 7]) - steps).square().sum(-1)
    zeros, eye = torch.zeros(1, 42, 1, device=target.device), torch.eye(42, device=target.device)[None]
    cell = torch.tensor([[6, 0], [0, 7]], device=target.device)
    for square in (0, 1, 2, 5, 9):
        bias = rpe.Within(sites.to(target.device), math.sqrt(square), cell=cell)
        assert torch.equal(target.attention(zeros, zeros, eye, bias=bias)[0].cpu() > 0, squares <= square)


def test_a_huge_vector_leaves_an_axis_open_and_exact(target):
    bias = distance(2, 40, 40, dims=2)
    bias.tensors["cell"][1] = torch.tensor([0, 1e9])
    bias.tensors["cell"][0, 1] = 0
    bias.tensors["points"][:, 0] = torch.randint(1001, (40,)) / 1001 * bias.tensors["cell"][0, 0]
    check(target, *features((), 2, 40, 40), bias)


def test_timestamps_with_a_period(target):
    times, period = torch.randint(40, (30, 1)), torch.tensor([[7]])
    stamps, bias = (times + 17 * 10**17).to(target.device), distance(2, 30, 30)
    stamped = oracle.Encoding(
        {"weight": bias.tensors["weight"]},
        lambda weight: rpe.Distance(stamps, weight, cell=period.to(target.device)),
        lambda weight: bias.dense(weight, times.to(weight), cell=period.to(weight)),
    )
    check(target, *features((), 2, 30, 30), stamped)


N = 530


def walled(heads, rows, cols, dims):
    bias = radial(heads, rows, cols, dims=dims, cutoff=0.3, types=2)
    bias.tensors["table"][..., 4:] = bias.tensors["table"][0, 1, 0, 2:] = -math.inf
    return bias


@pytest.mark.parametrize(
    "make",
    [functools.partial(hard, radius=0.15), functools.partial(smooth, radius=0.15), walled],
    ids=["hard", "smooth", "radial"],
)
def test_a_cutoff_skips_across_the_faces(fast, visited, make):
    check(fast, *features((), 2, N, N), make(2, N, N, dims=2))
    assert max(visited) < (0.4 if fast.backend == "cpu" else 0.9)


def test_segments_and_padding_skip_by_their_own_cells(native, visited):
    bounds, weights = [0, 3, 3, 400, N], (torch.rand(N) < 0.8).float()
    bias = by_segment(smooth(1, N, N, dims=2, radius=0.2), bounds)
    check(native, *features((), 1, N, N), bias, ptr=torch.tensor(bounds), weights=weights)
    assert max(visited) < 0.3


def test_decay_skips_across_the_faces(native, visited):
    bias = distance(1, 800, 800, dims=1)
    bias.tensors["weight"] = torch.tensor([-200.0])
    check(native, *features((), 1, 800, 800), bias, wanted=["q", "v"])
    assert max(visited) < 0.8


@pytest.mark.parametrize("seed", range(4))
def test_bounds_of_single_pairs_hold_in_very_skewed_cells(seed):
    torch.manual_seed(seed)
    bias = distance(2, 12, 12)
    bias.tensors.update(cell=torch.randn(3, 3), weight=torch.tensor([-1.0, 1.0]))
    term, dense = suites.term_of(bias, 12, 12), bias.dense(**{n: x.double() for n, x in bias.tensors.items()})
    for i, j in itertools.product(range(12), repeat=2):
        assert (dense[:, i, j] <= suites.bound_of(term, slice(i, i + 1), slice(j, j + 1))).all()


@pytest.mark.parametrize("make", [distance, smooth, everything], ids=["distance", "smooth", "typed-cubic"])
@pytest.mark.parametrize("backend", ["reference"])
def test_forces_and_stress_can_be_trained(make, backend):
    bias, (q, k, v) = make(2, 30, 30), features((), 2, 30, 30)

    def second_derivatives(attend, dtype):
        tensors = {name: x.to(dtype).requires_grad_() for name, x in bias.tensors.items()}
        energy = attend(*(x.to(dtype) for x in (q, k, v)), tensors).square().sum()
        first = torch.autograd.grad(energy, [tensors["points"], tensors["cell"]], create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), list(tensors.values()))

    def dense(q, k, v, tensors):
        return (q @ k.mT / 4 + bias.dense(**tensors)).softmax(-1) @ v

    ours = second_derivatives(
        lambda q, k, v, tensors: sizegen.attention(q, k, v, bias=bias.make(**tensors), backend=backend),
        torch.float32,
    )
    for result, expected in zip(ours, second_derivatives(dense, torch.float64), strict=True):
        assert (result - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_a_radius_past_half_the_least_height_names_the_ways_out():
    tensors, points = features((), 1, 4, 4), torch.rand(4, 2)
    cell = torch.tensor([[0.1, 0], [0.1, 0.1]])  # both vectors are longer than its least height
    sizegen.attention(*tensors, bias=rpe.Within(points, 0.05 / math.sqrt(2), cell=cell))
    for radius in (0.036, math.inf):
        with pytest.raises(
            ValueError, match=r"half the cell's least height, 0\.0707.*larger cell.*key_points"
        ):
            sizegen.attention(*tensors, bias=rpe.Within(points, radius, cell=cell))


@pytest.mark.parametrize(
    ("cell", "ptr", "error", "message"),
    [
        ([1.0, 2.0], None, TypeError, "cell must be a tensor"),
        (torch.ones(2), None, ValueError, "cell must have shape"),
        (torch.eye(3), None, ValueError, r"must end in the shape \(2, 2\)"),
        (torch.eye(2).repeat(3, 1, 1), None, ValueError, "does not broadcast to the query's batch"),
        (torch.eye(2).repeat(3, 1, 1), [0, 1, 4], ValueError, r"does not broadcast to the segments = \(2,\)"),
        (torch.tensor([[1.0, 0], [0, 0]]), None, ValueError, "independent.*does not repeat"),
        (torch.tensor([[0.1, 0.3], [0.2, 0.6]]), None, ValueError, "independent"),
        (torch.eye(2) * math.nan, None, ValueError, "finite"),
        (torch.eye(2) * 1e25, None, ValueError, "scale the points and the cell alike"),
    ],
)
def test_bad_cells_are_refused(cell, ptr, error, message):
    with pytest.raises(error, match=message):
        bias = rpe.Distance(torch.rand(4, 2), torch.ones(1), cell=cell)
        sizegen.attention(*features((), 1, 4, 4), bias=bias, ptr=ptr and torch.tensor(ptr))


def test_a_cube_whose_height_rounds_above_its_side():
    side, tokens = 49.0, torch.ones(1, 2, 3)
    assert 1 / (1 / side) > side
    bias = rpe.Within(torch.rand(2, 3), 2.0, cell=side * torch.eye(3))
    torch.testing.assert_close(sizegen.attention(tokens, tokens, tokens, bias=bias), tokens)


def test_a_subclass_may_have_a_cell_of_its_own():
    class Boxed(rpe.Distance):
        def __init__(self, points, weight, cell):
            self.cell = cell
            super().__init__(points, weight)

    points, weight, tensors = torch.rand(9, 3), torch.ones(1), features((), 1, 9, 9)
    boxed = Boxed(points, weight, "a name")
    assert boxed.cell == "a name"
    assert torch.equal(*(sizegen.attention(*tensors, bias=x) for x in (boxed, rpe.Distance(points, weight))))
