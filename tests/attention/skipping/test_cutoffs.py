"""Calls that skip what a cutoff hides give the dense result."""

import math

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe
from sizegen._attention.skipping import search, trees

N = 530


def near(rows=N, cols=N, batch=(), **options):
    return oracle.within(1, rows, cols, batch, **{"dims": 2, "radius": 0.08, **options})


@pytest.mark.parametrize("pool", [None, "mean"])
def test_hard_radius_with_distance(fast, visited, pool):
    check(fast, *features((), 2, N, N), near(), oracle.distance(2, N, N), pool=pool)
    assert max(visited) < 0.7


def test_smooth_radius_in_half_precision(fast, visited):
    check(fast, *features((), 2, N, N, 32, dtype=torch.bfloat16), near(smooth=True))
    assert max(visited) < 0.7


def test_radial_table_that_ends_in_minus_infinity(fast, visited):
    bias = oracle.radial(2, N, N, dims=2, cutoff=0.15)
    bias.tensors["table"][0, 3:] = bias.tensors["table"][1, 4:] = -math.inf
    check(fast, *features((), 2, N, N), bias)
    assert max(visited) < 0.7


def test_offset_table_that_ends_in_minus_infinity(fast, visited):
    bias = oracle.offset(2, N, N, reach=40, start=3)
    bias.tensors["table"][:, :7] = bias.tensors["table"][0, 50:] = bias.tensors["table"][1, 60:] = -math.inf
    check(fast, *features((), 2, N, N), bias)
    assert max(visited) == pytest.approx((64 + 33 + 19) / N, rel=0.15)


def test_positions_keep_their_meaning(fast, visited):
    others = oracle.offset(2, N, N, reach=20, start=4), oracle.window(1, N, N, 400, None)
    check(fast, *features((), 2, N, N), near(), *others, is_causal=True)
    assert max(visited) < 0.7


@pytest.mark.parametrize(
    "make", [oracle.low_rank, oracle.radial, oracle.shortest_path, oracle.random_walk, oracle.custom]
)
def test_with_other_biases(fast, visited, make):
    check(fast, *features((), 2, N, N, key_heads=1), near(), make(2, N, N))
    assert max(visited) < 0.7 or make is oracle.random_walk  # whose compressed panels keep their order


@pytest.mark.parametrize("shape", [(N, N), (2, N, N), (2, 1, N), (N, 1)], ids=str)
def test_with_trained_masks(fast, visited, shape):
    check(fast, *features((), 2, N, N), near(), mask=torch.randn(shape))
    assert max(visited) < 0.7


def test_with_bool_masks(native, visited):
    for shape in [(N, N), (1, N)]:
        check(native, *features((), 2, N, N), near(), mask=torch.rand(shape) < 0.5)
    assert max(visited) < 0.7


@pytest.mark.parametrize("pool", [None, "mean"])
def test_ragged_batch_with_masses(fast, visited, pool):
    ptr, weights = torch.tensor([0, 0, 3, 400, 400, 465, N]), torch.rand(N) * (torch.rand(N) < 0.8)
    check(fast, *features((), 2, N, N), near(smooth=True), ptr=ptr, weights=weights, pool=pool)
    assert max(visited) < 0.5


def test_each_sample_has_its_own_points_and_padding(fast, visited):
    weights = torch.ones(2, N)
    weights[1, 200:] = 0
    check(fast, *features((2,), 1, N, N), near(batch=(2,)), weights=weights, pool="mean")
    assert max(visited) < 0.5


def test_samples_share_their_points(native, visited):
    check(native, *features((3,), 2, N, N), near(smooth=True))
    check(native, *features((3,), 2, N, N), near(), weights=torch.rand(3, N).round())
    assert max(visited) < 0.7


@pytest.mark.parametrize(("rows", "cols"), [(150, 700), (700, 150)])
def test_cross_attention_where_tiles_have_no_neighbour(fast, visited, rows, cols):
    bias = near(rows, cols, smooth=True)
    bias.tensors["points"][::2, 0] += 5
    output = check(fast, *features((), 2, rows, cols), bias)["output"]
    assert not output[:, ::2].any() and max(visited) < 0.7


def test_dropout_drops_the_same_pairs_as_without_skipping(fast, visited, monkeypatch):
    q, k, v = (x.to(fast.device).requires_grad_() for x in features((), 2, N, N))
    bias = rpe.Within(torch.rand(N, 2, device=fast.device), 0.1)

    def run():
        torch.manual_seed(1)
        output = fast.attention(q, k, v, dropout_p=0.4, bias=bias)
        return output, *torch.autograd.grad(output.square().sum(), (q, k, v))

    skipping = run()
    monkeypatch.setattr("sizegen._attention.skipping.limits.LEAST_KEYS", math.inf)
    torch.testing.assert_close(skipping, run(), rtol=1e-4, atol=1e-4)
    assert visited[0] < 0.7 and visited[-1] == 1


def test_kernels_read_no_tile_that_the_plan_leaves_out(fast, visited):
    """Eight far clusters of one tile each, shuffled. A NaN value spoils exactly the tiles that visit it."""
    cluster = torch.randperm(512) // 64
    points = (10.0 * cluster[:, None] + torch.rand(512, 2)).to(fast.device)
    q, k, v = (x.to(fast.device) for x in features((), 1, 512, 512))
    v[:, cluster == 3] = torch.nan
    k.requires_grad_()
    output = fast.attention(q, k, v, bias=rpe.Within(points, 2))
    for result in (output, *torch.autograd.grad(output.sum(), k)):
        assert torch.equal(result[0].isnan().any(1).cpu(), cluster == 3)
    assert visited == [8 / 64] * 2


def cloud(kind, n):
    uniform = torch.rand(n, 3)
    return {
        "clustered": torch.randn(5, 3)[torch.randint(5, (n,))] + uniform * 10 ** (-3 * torch.rand(n, 1)),
        "coincident": uniform[:40][torch.randint(40, (n,))],
        "collinear": uniform[:, :1] * torch.tensor([1.0, -2.0, 0.0]),
        "grid": (uniform * 20).floor() / 20,
        "wide": torch.cat([uniform[:, :2], torch.rand(n, 9) / 100], 1)[:, torch.randperm(11)],
        "with outliers": uniform.index_put(
            (torch.arange(3), torch.arange(3)), torch.tensor([1e18, -1e18, 3e3])
        ),
    }[kind]


@pytest.mark.parametrize("kind", ["clustered", "coincident", "collinear", "grid", "wide", "with outliers"])
@pytest.mark.parametrize("radius", [0, 0.07])
def test_awkward_clouds(native, visited, kind, radius):
    bias = oracle.within(1, 1500, 1500, radius=radius, points=cloud(kind, 1500))
    check(native, *features((), 1, 1500, 1500), bias)
    assert max(visited) < 0.5


def test_points_that_are_not_finite(native, visited):
    points = torch.rand(1500, 2)
    points[::100], points[1::100, 0] = torch.nan, torch.inf
    q, k, v = (x.to(native.device) for x in features((), 1, 1500, 1500))
    bias = rpe.Within(points.to(native.device), 0.05)
    torch.testing.assert_close(
        native.attention(q, k, v, bias=bias), sizegen.attention(q, k, v, bias=bias, backend="reference")
    )
    assert max(visited) < 0.5


def test_a_window_that_hides_every_pair(native, visited):
    assert not check(native, *features((), 1, N, N), near(), oracle.window(1, N, N, -N, None))["output"].any()
    assert max(visited) == 0


def test_a_full_budget_gives_coarser_lists(fast, visited, monkeypatch):
    monkeypatch.setattr(search, "_FEWEST_PAIRS", 0)
    monkeypatch.setattr(search, "_PAIRS_PER_TOKEN", 0)
    monkeypatch.setattr(search, "_TALLEST_LEVEL", 1)
    check(fast, *features((), 1, 900, 900), near(900, 900, dims=1, radius=0.01), is_causal=True)
    assert 2 * 128 / 900 < max(visited) < 0.5


def test_blocks_of_rows(fast, visited, small_blocks):
    check(
        fast,
        *features((), 1, 300, 300),
        near(300, 300, dims=1, radius=0.002),
        oracle.shortest_path(1, 300, 300),
        is_causal=True,
    )
    assert len(visited) >= 10


def test_little_to_skip_needs_no_tree(native, visited, monkeypatch):
    monkeypatch.setattr(trees, "Tree", None)
    q, k, v = (x.to(native.device) for x in features((), 2, N, N))
    points = torch.rand(N, 3, device=native.device)
    for radius in (1.7, math.inf):
        native.attention(q, k, v, bias=rpe.Within(points, radius) + rpe.Distance(points, -q.new_ones(2) * 8))
    assert visited == [1, 1]


class TestReuse:
    @pytest.fixture
    def made(self, monkeypatch, visited):
        sizegen.set_cache_budget(sizegen.set_cache_budget(0))  # each instruction set draws the same points
        made = []
        for module, name in [(trees, "kd_order"), (search.Search, "walk")]:
            run = getattr(module, name)
            monkeypatch.setattr(
                module, name, lambda *args, run=run, name=name: made.append(name) or run(*args)
            )
        return made

    def test_layers_and_the_backward_pass_share_one_search(self, native, made):
        points = torch.rand(N, 2, device=native.device, requires_grad=True)
        x, weights = torch.randn(2, N, 8, device=native.device), torch.rand(N, device=native.device).round()
        for _ in range(3):
            table = torch.randn(2, 6, device=native.device).index_fill(
                1, torch.tensor(5, device=native.device), -math.inf
            )
            x = native.attention(x, x, x, bias=rpe.Radial(points, table, 0.1), weights=weights)
        x.sum().backward()
        assert made == ["kd_order", "walk"]

    def test_a_change_that_no_version_shows_is_noticed(self, native, made):
        q, k, v = (x.to(native.device) for x in features((), 2, N, N))
        bias = rpe.Within(torch.rand(N, 2, device=native.device), 0.1)
        native.attention(q, k, v, bias=bias)
        bias.points.data[7] = 1 - bias.points[7]
        for bias.radius in (0.1, 0.2):
            expected = sizegen.attention(q, k, v, bias=bias, backend="reference")
            torch.testing.assert_close(native.attention(q, k, v, bias=bias), expected)
        assert made == ["kd_order", "walk", "kd_order", "walk", "walk"]

    def test_dead_clouds_do_not_pile_up(self, native, visited, no_cache):
        sizegen.set_cache_budget(2**29)
        q = torch.randn(1, N, 8, device=native.device)
        for _ in range(30):
            native.attention(q, q, q, bias=rpe.Within(torch.rand(N, 2, device=native.device), 0.1))
        assert 0 < len(sizegen._attention.cache._entries) <= 6
