"""Gradients of gradients, against the dense oracle in float64."""

import functools
import math
import types
import weakref

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features
from op_scenes import assert_near, ops_run
from test_masks_and_masses import dropout_mask
from torch.fx.experimental.proxy_tensor import make_fx

import sizegen
from sizegen import rpe
from sizegen._attention.second import tiles

QKV = ["q", "k", "v"]
PTR = torch.tensor([0, 3, 3, 73, 74, 78, 90])


@pytest.fixture
def small_groups(monkeypatch):
    for device in tiles.CELLS:
        monkeypatch.setitem(tiles.CELLS, device, 2000)


def check_twice(target, q, k, v, *encodings, extra=(), **options):
    """In every input at once."""
    names = [*QKV, *extra, *(f"{name}{index}" for index, own in enumerate(encodings) for name in own.tensors)]
    return check(target, q, k, v, *encodings, **{"wanted": names, "moved": names, **options})


def smooth(heads, rows, cols, **options):
    return oracle.within(heads, rows, cols, smooth=True, **options)


def edges(heads, rows, cols):
    pairs = (torch.rand(rows, cols) < 0.1).nonzero().T
    return oracle.Encoding(
        {"values": torch.randn(pairs.shape[1], heads)},
        lambda values: rpe.Edges(pairs.to(values.device), values),
        lambda values: values.new_zeros(rows, cols, heads).index_put(tuple(pairs), values).permute(2, 0, 1),
    )


OF_TOKENS = [
    oracle.distance,
    oracle.radial,
    smooth,
    oracle.within,
    oracle.low_rank,
    oracle.offset,
    oracle.window,
    oracle.custom,
]
OF_GRAPHS = [oracle.shortest_path, oracle.random_walk]


@pytest.mark.parametrize("make", [*OF_TOKENS, *OF_GRAPHS, edges])
def test_each_encoding(fast, make):
    check_twice(fast, *features((2,), 2, 70, 70), make(2, 70, 70))


WITH_OPTIONS = {
    "grid": oracle.grid,
    "joint grid": functools.partial(oracle.grid, joint=True),
    "periodic distance": functools.partial(oracle.distance, periodic=True),
    "on a ring": functools.partial(oracle.distance, periodic=True, dims=1),
    "periodic cutoff": functools.partial(smooth, periodic=True),
    "cubic": functools.partial(oracle.radial, cubic=True),
    "typed": functools.partial(oracle.radial, types=3),
    "all of them": functools.partial(oracle.radial, types=3, cubic=True, periodic=True),
}


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_grids_cells_types_and_splines(fast, name):
    check_twice(fast, *features((2,), 2, 40, 70), WITH_OPTIONS[name](2, 40, 70, batch=(2,)))


@pytest.mark.parametrize("moved", ["cell0", "key_points0", "weight0"])
@pytest.mark.parametrize("wanted", ["cell0", "points0"])
def test_stress_alone(fast, moved, wanted):
    bias = oracle.distance(2, 9, 11, periodic=True)
    check(fast, *features((), 2, 9, 11), bias, wanted=list({moved: 0, wanted: 0}), moved=[moved])


def test_a_crystal_that_skips(fast, visited):
    cutoff = smooth(1, 530, 530, radius=0.2, dims=2, periodic=True)
    radial = oracle.radial(1, 530, 530, knots=3, cutoff=0.2, dims=2, periodic=True, types=2, cubic=True)
    radial.tensors.update(cutoff.tensors)
    names = ["points0", "points1"]
    check(fast, *features((), 1, 530, 530), cutoff, radial, pool="sum", wanted=names, moved=names)
    assert max(visited) < 0.8


def test_wide_points_are_subtracted_before_they_are_rounded(fast):
    tensors = [x.to(fast.device) for x in (*features((), 2, 20, 20), torch.rand(20, 3), torch.randn(2, 5))]
    results = []
    for points in (tensors[3], tensors[3].double() + 5203000):
        leaves = [x.detach().requires_grad_() for x in (*tensors[:3], points, tensors[4])]
        results.append(torch.autograd.grad(force_loss(fast.attention, *leaves), leaves))
    for far, near in zip(*reversed(results), strict=True):
        assert_near(far.float() / near.abs().max(), near / near.abs().max())


@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("pool", [None, "mean", "sum"])
def test_cross_attention_with_grouped_heads(fast, pool):
    biases = [make(4, 37, 90, batch=(2,)) for make in (oracle.distance, oracle.low_rank)]
    tensors = features((2,), 4, 37, 90, size=5, value_size=7, key_heads=2)
    check_twice(fast, *tensors, *biases, pool=pool, is_causal=True, scale=-0.7, key_weights=torch.rand(2, 90))


@pytest.mark.parametrize("moved", ["q", "k", "v", "points0", "weight0"])
@pytest.mark.parametrize("wanted", ["q", "k", "v", "points0", "weight0"])
def test_each_pair_of_inputs(fast, moved, wanted):
    check(
        fast,
        *features((), 2, 9, 9),
        oracle.distance(2, 9, 9),
        wanted=list({moved: 0, wanted: 0}),
        moved=[moved],
    )


@pytest.mark.parametrize("shape", [(70, 70), (2, 1, 1, 70), (2, 2, 70, 70), (70, 1)])
def test_masks(fast, shape):
    hidden = torch.rand(shape) < 0.3
    check_twice(fast, *features((2,), 2, 70, 70), mask=~hidden)
    mask = torch.randn(shape).masked_fill(hidden, -math.inf)
    check_twice(fast, *features((2,), 2, 70, 70), mask=mask, extra=["mask"], return_lse=True)


@pytest.mark.parametrize("pool", [None, "mean", "sum"])
@pytest.mark.parametrize("trained", [False, True])
def test_ragged_batch_with_masses(fast, pool, trained):
    options = {"weights": (torch.rand(90) + 0.5) * (torch.rand(90) > 0.2), "ptr": PTR, "pool": pool}
    biases = [oracle.within_segments(make, 2, PTR.tolist()) for make in (oracle.distance, *OF_GRAPHS)]
    check_twice(fast, *features((), 2, 90, 90), *biases, extra=["weights"] * trained, **options)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("ptr", [None, PTR])
@pytest.mark.parametrize("make", [*OF_GRAPHS, oracle.custom])
def test_in_blocks_of_rows(fast, make, ptr):
    bounds = [0, 90] if ptr is None else ptr.tolist()
    biases = [oracle.within_segments(own, 2, bounds) for own in (make, oracle.offset, oracle.distance)]
    check_twice(fast, *features((), 2, 90, 90), *biases, ptr=ptr, is_causal=True, pool="sum")


def test_latent_queries_with_lse(fast):
    options = {"ptr": PTR, "key_ptr": torch.tensor([0, 1, 6, 20, 20, 150, 163]), "return_lse": True}
    biases = [make(2, 90, 163) for make in (oracle.distance, oracle.custom)]
    check_twice(
        fast,
        *features((), 2, 90, 163),
        *biases,
        key_weights=torch.rand(163) + 0.5,
        extra=["key_weights"],
        **options,
    )


@pytest.mark.parametrize("dtype", oracle.HALF_DTYPES)
def test_half_precision(fast, dtype):
    check_twice(fast, *features((), 2, 70, 70, dtype=dtype), oracle.distance(2, 70, 70))


def test_under_a_cutoff(fast, visited):
    biases = smooth(2, 400, 400, radius=0.1, points=torch.rand(2, 400, 2)), oracle.offset(2, 400, 400)
    names, masses = [*QKV, "points0"], (torch.rand(400) - 0.1).relu()
    tensors = features((2,), 2, 400, 400)
    check(fast, *tensors, *biases, weights=masses, return_lse=True, wanted=names, moved=names)
    assert max(visited) < 0.8


def test_every_kind_of_operand_follows_the_pairs_that_a_cutoff_leaves(fast):
    torch.manual_seed(3)
    keep = dropout_mask(fast, (), 2, 70, 70, 0.25) / 0.75
    others = [make(2, 70, 70) for make in (oracle.radial, oracle.offset, oracle.shortest_path, edges)]
    options = {"mask": torch.randn(70, 70), "extra": ["mask"], "keep": keep, "call": with_dropout(fast)}
    check_twice(fast, *features((), 2, 70, 70), smooth(2, 70, 70, radius=0.3), *others, **options)


def with_dropout(target):
    def attend(*tensors, **options):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return target.attention(*tensors, dropout_p=0.25, **options)

    return attend


def test_under_decay(fast, visited):
    bias = oracle.distance(2, 500, 500, dims=1)
    bias.tensors["weight"] = torch.tensor([-200.0, -500.0])
    check(fast, *features((), 2, 500, 500), bias, wanted=QKV, moved=QKV)
    assert max(visited) < 0.8


@pytest.mark.usefixtures("small_groups")
def test_within_a_few_hops(fast, visited):
    path = torch.randperm(300).unfold(0, 2, 1).T
    bias = oracle.shortest_path(2, 300, 300, edges=path)
    bias.tensors["table"][:, 4:] = -math.inf
    check_twice(fast, *features((), 2, 300, 300), bias)
    assert max(visited) < 0.5


@pytest.mark.usefixtures("small_groups")
def test_dropout(fast):
    torch.manual_seed(3)
    keep = dropout_mask(fast, (2,), 2, 70, 43, 0.25) / 0.75
    attend = with_dropout(fast)
    check_twice(
        fast, *features((2,), 2, 70, 43), oracle.distance(2, 70, 43), keep=keep, call=attend, return_lse=True
    )


def force_loss(attention, q, k, v, points, table, cell=None, **options):
    bias = (
        rpe.Within(points, 0.5, smooth=True, cell=cell)
        + rpe.Radial(points, table, 0.5, cell=cell)
        + rpe.Distance(points, table[:, 0], cell=cell)
    )
    (forces,) = torch.autograd.grad(
        attention(q, k, v, bias=bias, pool="sum", **options).sum(), points, create_graph=True
    )
    return forces.square().sum()


def test_forces_are_continuous_at_a_smooth_cutoff(target):
    q, k, v = (x.to(target.device) for x in features((), 2, 3, 3))
    table = torch.randn(2, 5, device=target.device)

    def forces(gap):
        """The third point lies this far inside the first one's radius."""
        points = q.new_tensor([[0, 0], [0.5, 0.1], [1 - gap, 0]]).requires_grad_()
        bias = rpe.Within(points, 1.0, smooth=True) + rpe.Radial(points, table, 1.0, interpolation="cubic")
        energy = target.attention(q, k, v, bias=bias, pool="sum").sum()
        return torch.autograd.grad(energy, points, create_graph=True)[0].detach()

    near, nearer = ((forces(gap) - forces(-gap)).norm() for gap in (1e-3, 1e-4))
    assert 0.05 * near < nearer < 0.2 * near


@pytest.mark.parametrize("periodic", [False, True])
def test_coincident_points_the_edge_and_padding_give_no_nan(target, periodic):
    edge = torch.tensor(0.5)
    along = torch.stack(
        [0 * edge, 0 * edge, edge * 1e-30, edge, edge.nextafter(0 * edge), edge / 3, edge * math.nan]
    )
    tensors = [*features((), 2, 7, 7), torch.nn.functional.pad(along[:, None], (0, 2)), torch.randn(2, 5)]
    tensors += [torch.eye(3)] * periodic
    tensors = [x.to(target.device).requires_grad_() for x in tensors]
    loss = force_loss(target.attention, *tensors, weights=along.isfinite().float().to(target.device))
    gradients = torch.autograd.grad(loss, tensors)
    assert all(x.isfinite().all() for x in gradients) and all(x.any() for x in gradients[:5])


def test_a_first_derivative_pays_nothing_for_a_second(fast):
    q, k, v = (x.to(fast.device).requires_grad_() for x in features((), 2, 5, 5))
    with ops_run() as plain:
        torch.autograd.grad(fast.attention(q, k, v).sum(), q)
    assert not {"aten::bmm", "_SecondBackward"} & set(plain)
    with ops_run() as twice:
        torch.autograd.grad(fast.attention(q, k, v).sum(), q, create_graph=True)[0].sum().backward()
    assert {"aten::bmm", "_SecondBackward"} <= set(twice)


@pytest.mark.parametrize("options", [{"is_causal": True, "scale": 0.5}, {"mask": torch.arange(9) > 2}])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_call_that_goes_to_torch(batch, options):
    def attend(*tensors, **options):
        with ops_run() as names:
            output = sizegen.attention(*tensors, **options)
        assert "aten::scaled_dot_product_attention" in names
        return output

    on_cpu = types.SimpleNamespace(device="cpu")
    check(
        on_cpu, *features(batch, 4, 7, 9, key_heads=2), wanted=["q", "v"], moved=["q"], call=attend, **options
    )


class Learnt(rpe.Bias):
    """It reads a tensor, another that is made of that one, and a module's parameters, and shows none of them."""

    def __init__(self, points, module, first=lambda x: x):
        doubled = 2 * points
        self.between = lambda rows, cols: (
            module(first(points)[rows, None] - doubled[cols]).sin().movedim(-1, 0)
        )

    def block(self, rows, cols):
        return self.between(rows, cols)


def learnt_problem(tokens, device, dtype=torch.float32):
    module = torch.nn.Linear(2, 1, device=device, dtype=dtype)
    return module, torch.rand(tokens, 2).to(device, dtype).requires_grad_()


def derivatives(order, total, points, module):
    for _ in range(order - 1):
        total = torch.autograd.grad(total, points, create_graph=True)[0].square().sum()
    return torch.autograd.grad(total, [points, *module.parameters()])


def energy_in_blocks(attention, points, module, **options):
    tokens = points.cos()[None]
    return attention(tokens, tokens, tokens, bias=Learnt(points, module, **options)).square().mean()


def dense_energy(points, module):
    tokens, everything = points.cos()[None], slice(None)
    logits = tokens @ tokens.mT / 2**0.5 + Learnt(points, module).block(everything, everything)
    return (logits.softmax(-1) @ tokens).square().mean()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("order", [2, 3])
def test_blocks_of_the_reference_have_every_derivative(order):
    module, points = learnt_problem(130, "cpu", torch.float64)
    totals = energy_in_blocks(sizegen.attention, points, module), dense_energy(points, module)
    torch.testing.assert_close(
        *(derivatives(order, total, points, module) for total in totals), atol=0, rtol=1e-9
    )


@pytest.mark.usefixtures("small_blocks")
def test_the_graph_of_a_gradient_keeps_no_block(target):
    module, points = learnt_problem(256, target.device)
    energy, saved = energy_in_blocks(target.attention, points, module), weakref.WeakSet()

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.add(self)

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda own: own.tensor):
        (forces,) = torch.autograd.grad(energy, points, create_graph=True)
    assert 0 < max(own.tensor.numel() for own in saved) <= points.numel()
    results = derivatives(1, forces.square().sum(), points, module)
    for result, expected in zip(
        results, derivatives(2, dense_energy(points, module), points, module), strict=True
    ):
        assert_near(result / expected.abs().max(), expected / expected.abs().max())


@pytest.mark.usefixtures("small_blocks")
def test_a_tensor_that_cannot_be_watched_costs_memory_and_says_so():
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    module, points = learnt_problem(130, "cpu", torch.float64)
    with pytest.warns(UserWarning, match="memory for every pair"):
        results = derivatives(
            2, energy_in_blocks(sizegen.attention, points, module, first=Same.apply), points, module
        )
    torch.testing.assert_close(
        results, derivatives(2, dense_energy(points, module), points, module), atol=0, rtol=1e-9
    )


@pytest.mark.usefixtures("small_blocks")
def test_the_references_blocks_keep_their_dropout():
    def attend(*tensors):
        torch.manual_seed(0)
        return sizegen.attention(*tensors, dropout_p=0.5)

    tensors = [x.double().requires_grad_() for x in features((), 1, 70, 130, size=2)]
    total = attend(*tensors).square().sum()
    with_graph = torch.autograd.grad(total, tensors, create_graph=True)
    torch.testing.assert_close(with_graph, torch.autograd.grad(total, tensors))
    assert torch.autograd.gradgradcheck(attend, tensors, fast_mode=True)


def test_a_third_derivative_is_refused(fast):
    q, k, v = (x.to(fast.device).requires_grad_() for x in features((), 1, 5, 5))
    total = fast.attention(q, k, v).square().sum()
    for _ in range(2):
        total = torch.autograd.grad(total, q, create_graph=True)[0].square().sum()
    with pytest.raises(RuntimeError, match="no third derivative"):
        total.backward()


def test_hessians_by_transforms():
    q, k, v = features((), 2, 4, 4)
    points, weight = torch.rand(2, 4, 2), torch.randn(2)

    def energy(points, backend="cpu"):
        return sizegen.attention(q, k, v, bias=rpe.Distance(points, weight), backend=backend).square().sum()

    expected = torch.stack(
        [torch.autograd.functional.hessian(lambda x: energy(x, "reference"), x) for x in points]
    )
    assert_near(torch.autograd.functional.hessian(energy, points[0]), expected[0])
    assert_near(torch.vmap(torch.func.jacrev(torch.func.grad(energy)))(points), expected)
    traced = make_fx(lambda x: torch.func.grad(energy)(x))(points[0])
    assert_near(torch.autograd.functional.jacobian(traced, points[1]), expected[1])
