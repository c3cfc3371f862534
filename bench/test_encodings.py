"""What each encoding costs in training on the CPU, beside `Distance` or no bias. Times include making the bias."""

import functools
import math

import pytest
import torch
from cpu_problems import step
from local_problems import empty_cache, features

import sizegen
from sizegen import rpe

TOKENS, HEADS, CHECKED = 8192, 4, 100
DEGREE = 16
SKEWED = torch.tensor([[1, 0, 0], [0.3, 1, 0], [-0.2, 0.25, 1]])


def training(make, *tensors):
    def attend(query, key, value, *own):
        return sizegen.attention(query, key, value, bias=make(*own), backend="cpu")

    return functools.partial(step, attend, *features(TOKENS, HEADS, training=True), *tensors)


def assert_first_rows_match(make, dense, *tensors):
    """The first rows' output, and the gradients of its square. `dense` gives those rows' bias in plain torch."""

    def ours(query, key, value, *own):
        return sizegen.attention(query, key, value, bias=make(*own), backend="cpu")[..., :CHECKED, :]

    def exact(query, key, value, *own):
        bias = dense(*(x.double() if x.is_floating_point() else x for x in own))
        return (query[..., :CHECKED, :].double() @ key.double().mT / 4 + bias).softmax(-1) @ value.double()

    inputs = [*features(TOKENS, HEADS, training=True), *tensors]
    for result, expected in zip(step(ours, *inputs), step(exact, *inputs), strict=True):
        assert (result - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_edges(order, time_over, report):
    torch.manual_seed(0)
    rows = torch.arange(TOKENS).repeat_interleave(DEGREE)
    keys = torch.rand(TOKENS, TOKENS).topk(DEGREE).indices.sort().values.view(-1)
    edge_index = torch.stack([rows, keys])[
        :, torch.randperm(len(rows)) if order == "shuffled" else slice(None)
    ]
    tensors = edge_index, torch.randn(len(rows), HEADS, requires_grad=True)

    def dense(edge_index, values):
        first = edge_index[0] < CHECKED
        bias = values.new_zeros(CHECKED, TOKENS, HEADS).index_put(tuple(edge_index[:, first]), values[first])
        return bias.permute(2, 0, 1)

    assert_first_rows_match(rpe.Edges, dense, *tensors)
    ratio = time_over(training(rpe.Edges, *tensors), training(lambda: None))
    report("time over that with no bias", ratio, at_most=1.2)


@pytest.fixture
def over_distance(time_over, report):
    """Checks an encoding, and times it against `Distance`. Points are trained on both sides, or on neither."""

    def measure(make, dense, *tensors, forces=False, target=2.5):
        assert_first_rows_match(make, dense, *tensors)
        plain = training(rpe.Distance, torch.rand(TOKENS, 3, requires_grad=forces), weight())
        report("time over Distance's", time_over(training(make, *tensors), plain, rounds=5), at_most=target)

    torch.manual_seed(0)
    return measure


def weight():
    return (-torch.linspace(1, 2, HEADS)).requires_grad_()


def in_a_cell(tokens):
    """No two are half a cell apart, where a skewed cell's distance jumps and rounding picks the side."""
    return torch.randint(10_001, (tokens, 3)) / 10_001 @ SKEWED


def first_distances(points, cell=None):
    differences = points[:CHECKED, None] - points
    if cell is not None:
        fractions = differences @ cell.inverse()
        differences = (fractions - fractions.round()) @ cell
    return differences.norm(dim=-1)


@pytest.mark.parametrize(
    ("side", "shape", "joint"),
    [(128, (3, 65), False), (91, (15, 15), True), (91, (181, 181), True)],
    ids=["by-axis", "joint", "joint-global"],
)
def test_grid(side, shape, joint, over_distance):
    """Point Transformer V3's table on scattered voxels; and an image, with a short table and with every offset."""
    pixels = torch.cartesian_prod(torch.arange(side), torch.arange(side))[:TOKENS]
    coords, reach = pixels if joint else torch.randint(side, (TOKENS, 3)), shape[-1] // 2

    def dense(coords, table):
        index = ((coords - coords[:CHECKED, None]).clamp(-reach, reach) + reach).unbind(-1)
        return table[:, *index] if joint else sum(table[:, axis, own] for axis, own in enumerate(index))

    table = torch.randn(HEADS, *shape, requires_grad=True)
    over_distance(functools.partial(rpe.Grid, joint=joint), dense, coords, table)


@pytest.mark.parametrize("forces", [False, True], ids=["weight", "forces-and-stress"])
def test_periodic_distance(forces, over_distance):
    points, cell = (x.clone().requires_grad_(forces) for x in (in_a_cell(TOKENS), SKEWED))
    over_distance(
        lambda points, weight, cell: rpe.Distance(points, weight, cell=cell),
        lambda points, weight, cell: weight[:, None, None] * first_distances(points, cell),
        points,
        weight(),
        cell,
        forces=forces,
    )


@pytest.mark.parametrize(
    ("types", "knots", "interpolation", "target"),
    [(8, 16, "linear", 2.5), (31, 128, "linear", 2.5), (8, 16, "cubic", None)],
)
def test_typed_radial(types, knots, interpolation, target, over_distance):
    of_points = torch.randint(types, (TOKENS,))

    def make(points, table):
        return rpe.Radial(points, table, 1.5, types=of_points, interpolation=interpolation)

    def dense(points, table):
        position = first_distances(points).clamp(max=1.5) * (knots - 1) / 1.5
        knot = position.long().clamp(max=knots - 2)
        slopes = torch.nn.functional.pad((table[..., 2:] - table[..., :-2]) / 2, (1, 1))
        start, end, start_slope, end_slope = (
            x[:, of_points[:CHECKED, None], of_points, knot + step]
            for x in (table, slopes)
            for step in (0, 1)
        )
        t = position - knot
        if interpolation == "linear":
            return start.lerp(end, t)
        return start.lerp(end, t * t * (3 - 2 * t)) + t * (1 - t) * ((1 - t) * start_slope - t * end_slope)

    table = torch.randn(HEADS, types, types, knots, requires_grad=True)
    over_distance(make, dense, torch.rand(TOKENS, 3), table, target=target)


@pytest.mark.parametrize("shape", ["cubic", "skewed"])
def test_periodic_radius(shape, time_over, report):
    """100,000 points with 64 neighbours each. Every time includes the planning."""
    torch.manual_seed(0)
    tokens, cell = 10**5, SKEWED if shape == "skewed" else torch.eye(3)
    points, radius = torch.rand(tokens, 3) @ cell, (64 / tokens * 3 / 4 / math.pi) ** (1 / 3)
    tensors = features(tokens, HEADS, training=True)

    def attend(query, key, value, cell):
        empty_cache()
        return sizegen.attention(query, key, value, bias=rpe.Within(points, radius, cell=cell), backend="cpu")

    query, key, value = (x.detach().double() for x in tensors)
    far = first_distances(points.double(), cell.double()) > radius
    expected = (query[..., :CHECKED, :] @ key.mT / 4).masked_fill(far, -math.inf).softmax(-1) @ value
    assert (attend(*tensors, cell)[..., :CHECKED, :] - expected).abs().max() <= 1e-5
    periodic, plain = (functools.partial(step, attend, *tensors, cell=own) for own in (cell, None))
    report("time over that without a cell", time_over(periodic, plain, rounds=5))
