"""`sizegen.nn.Transformer` and the encoding modules, against the same model written with stored biases."""

import itertools
import math

import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from torch.nn.functional import gelu, layer_norm
from torch.testing import assert_close

import sizegen
from sizegen import nn

HEADS, WIDTH = 2, 32


def every_encoding():
    return [
        nn.Distance(HEADS),
        nn.Radial(HEADS, cutoff=1.0, knots=5),
        nn.LowRank(HEADS, rank=3),
        nn.Offset(HEADS, max_offset=4),
        nn.RandomWalk(HEADS, steps=(1, 2)),
        nn.ShortestPath(HEADS, max_distance=3),
    ]


def make_model(encodings=None, **settings):
    encodings = every_encoding() if encodings is None else encodings
    model = nn.Transformer(4, WIDTH, 3, num_heads=HEADS, encodings=encodings, **settings)
    for name, parameter in model.named_parameters():
        if "encodings" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def make_batch(sizes):
    """Arguments for the model, and the adjacency matrix."""
    adjacency = torch.block_diag(*[torch.rand(size, size) < 2 / max(size, 1) for size in sizes])
    total = len(adjacency)
    return adjacency, {
        "x": torch.randn(total, 4),
        "points": torch.rand(total, 3),
        "factors": torch.randn(total, 3),
        "graph": sizegen.Graph(adjacency.nonzero().T, total, directed=True),
        "ptr": torch.tensor([0, *itertools.accumulate(sizes)]),
    }


def dense_bias(parameters, adjacency, points, factors):
    distance, radial, low_rank, offset, walk, path = parameters
    size = len(points)
    lengths = (points[:, None] - points).norm(dim=-1)
    hats = (1 - (4 * lengths.clamp(max=1)[..., None] - torch.arange(5)).abs()).relu()
    step = adjacency.double() / adjacency.sum(1, keepdim=True).clamp(min=1)
    hops = scipy.sparse.csgraph.shortest_path(adjacency.numpy(), unweighted=True)
    return (
        distance[:, None, None] * lengths
        + torch.einsum("ijt,ht->hij", hats, radial)
        + factors @ low_rank @ factors.T
        + offset[:, (torch.arange(size) - torch.arange(size)[:, None]).clamp(-4, 4) + 4]
        + size * torch.einsum("hs,sij->hij", walk, torch.stack([step, step @ step]))
        + path[:, np.where(np.isinf(hops), 4, hops.clip(max=3)).astype(int)]
    )


def dense_model(
    model,
    adjacency,
    x,
    points,
    factors,
    masses,
    *,
    depth=2,
    cap=None,
    norm=True,
    residual=True,
    pool="mean",
    **_,
):
    """One graph through the documented formulas, in float64, reading the parameters by their stored names."""
    stored = {name: parameter.double() for name, parameter in model.named_parameters()}

    def linear(name, state):
        matrix = (
            stored[f"{name}.left"] @ stored[f"{name}.right"]
            if f"{name}.left" in stored
            else stored[f"{name}.weight"]
        )
        matrix = matrix if cap is None else matrix * min(1, cap / torch.linalg.matrix_norm(matrix, 2))
        return state @ matrix.T + stored.get(f"{name}.bias", 0)

    def normed(state):
        return layer_norm(state, [WIDTH]) if norm else state

    state = linear("embedding", x.double())
    for index in range(depth):
        own, last = f"layers.{index}.", index == depth - 1
        encodings = [value for name, value in stored.items() if name.startswith(f"{own}attention.encodings")]
        bias = dense_bias(encodings, adjacency, points.double(), factors.double()) + masses.log()
        q, k, v = (
            linear(f"{own}attention.{name}", normed(state)).view(len(x), HEADS, -1)
            for name in ("query", "key", "value")
        )
        shares = (torch.einsum("ihe,jhe->hij", q, k) / math.sqrt(WIDTH / HEADS) + bias).softmax(-1)
        update = linear(f"{own}attention.output", torch.einsum("hij,jhe->ihe", shares, v).flatten(1))
        state = residual * state + update
        if last and pool:
            state = (masses.double() / masses.sum())[None] @ state
        update = linear(f"{own}mlp.output", gelu(linear(f"{own}mlp.hidden", normed(state))))
        state = update if last else residual * state + update
    return state


def assert_same_training(model, output, expected, other=None):
    assert_close(output.cpu(), expected.float())
    upstream = torch.randn(output.shape)
    gradients = torch.autograd.grad(output, list(model.parameters()), upstream.to(output))
    theirs = torch.autograd.grad(expected, list((other or model).parameters()), upstream.to(expected))
    assert_close(gradients, theirs, atol=2e-5, rtol=1e-4, check_device=False)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pool": None},
        {"depth": 3, "cap": 0.8, "rank": 5},
        {"depth": 1, "cap": 1.0, "norm": False, "residual": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("weighted", [False, True])
def test_matches_the_dense_model(settings, weighted):
    model, (adjacency, batch) = make_model(**settings), make_batch([5, 1, 43, 9])
    masses = torch.rand(58) + 0.1 if weighted else torch.ones(58)
    spans = [slice(*bounds) for bounds in itertools.pairwise(batch["ptr"].tolist())]
    per_token = (batch["x"], batch["points"], batch["factors"], masses)
    expected = [
        dense_model(model, adjacency[span, span], *(x[span] for x in per_token), **settings) for span in spans
    ]
    assert_same_training(model, model(**batch, weights=masses if weighted else None), torch.cat(expected))


@pytest.mark.gpu
def test_gpu_matches_the_cpu():
    encodings = [nn.Distance(HEADS), nn.ShortestPath(HEADS, 5)]
    model, on_gpu = make_model(encodings, cap=1.0, rank=5), make_model(encodings, cap=1.0, rank=5).cuda()
    on_gpu.load_state_dict(model.state_dict())
    batch = make_batch([5, 1, 28, 9])[1] | {"weights": torch.rand(43)}
    del batch["factors"]
    output = on_gpu(**{name: value.to("cuda") for name, value in batch.items()})
    assert_same_training(on_gpu, output, model(**batch), model)


@pytest.mark.parametrize("pool", ["mean", None])
def test_padded_batch_with_nans_equals_the_ragged_one(pool):
    model, sizes = make_model(every_encoding()[:4], pool=pool), [5, 0, 12]
    batch = make_batch(sizes)[1] | {"graph": None}
    padded = {
        name: torch.nn.utils.rnn.pad_sequence(batch[name].split(sizes), True, math.nan)
        for name in ("x", "points", "factors")
    }
    real = torch.arange(12) < torch.tensor(sizes)[:, None]
    output = model(**padded, weights=real)
    if pool is None:
        assert not output[~real].any()
    assert_same_training(model, output if pool else output[real], model(**batch))


def test_last_attention_pools_inside_the_kernel(monkeypatch):
    shapes = []

    def recorded(*arguments, **options):
        output = sizegen.attention(*arguments, **options)
        shapes.append(tuple(output.shape))
        return output

    monkeypatch.setattr("sizegen.nn._layer.attention", recorded)
    assert make_model([])(torch.randn(7, 43, 4)).shape == (7, 3)
    assert shapes == [(7, HEADS, 43, WIDTH // HEADS), (7, HEADS, WIDTH // HEADS)]


def test_cap_and_rank_hold_at_every_step_of_an_ascent():
    model, batch = make_model(cap=0.7, rank=3, norm=False), make_batch([5, 9])[1]
    optimiser = torch.optim.Adam(model.parameters(), lr=0.5, maximize=True)
    for _ in range(20):
        optimiser.zero_grad()
        model(**batch).square().sum().backward()
        optimiser.step()
        matrices = model.matrices()
        assert len(matrices) == 1 + 2 * 6
        for name, matrix in matrices.items():
            singular = np.linalg.svd(matrix.detach().double().numpy(), compute_uv=False)
            assert singular[0] <= 0.7 * (1 + 1e-6)
            assert "attention" not in name or singular[3] < 1e-6
    assert singular[0] == pytest.approx(0.7)  # the ascent did push against the cap


def test_matrices_within_the_cap_are_untouched():
    capped, free = make_model([], cap=100.0), make_model([])
    free.load_state_dict(capped.state_dict())
    assert_close(capped.matrices(), free.matrices(), rtol=0, atol=0)


def test_diverged_weights_give_nan_not_an_error():
    model = make_model([], cap=1.0)
    model.embedding.weight.data[0, 0] = math.nan
    assert model(torch.randn(5, 4)).isnan().all()


def test_new_encodings_change_nothing_and_then_learn():
    plain, batch = make_model([]), make_batch([5, 9])[1]
    model = nn.Transformer(4, WIDTH, 3, num_heads=HEADS, encodings=every_encoding())
    added = model.load_state_dict(plain.state_dict(), strict=False).missing_keys
    output = model(**batch)
    assert_close(output, plain(batch["x"], ptr=batch["ptr"]))
    output.square().sum().backward()
    assert len({id(model.get_parameter(name)) for name in added}) == 2 * 6
    assert all(model.get_parameter(name).grad.any() for name in added)


def test_dropout_only_in_training():
    model, x = make_model([], dropout=0.5), torch.randn(43, 4)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


@pytest.mark.parametrize("mode", ["autocast", "bfloat16", "float64"])
def test_other_precisions(mode):
    model, batch = make_model(cap=1.0, rank=5), make_batch([5, 300])[1]
    expected = model(**batch)
    if mode != "autocast":
        model, batch["x"] = model.to(getattr(torch, mode)), batch["x"].to(getattr(torch, mode))
    with torch.autocast("cpu", enabled=mode == "autocast"):
        output = model(**batch)
    output.sum().backward()
    assert output.dtype == (torch.float64 if mode == "float64" else torch.bfloat16)
    assert_close(output.float(), expected, atol=1e-5 if mode == "float64" else 2e-2, rtol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_compiles_whole_and_once():
    torch.compiler.reset()
    model = make_model(cap=1.0, rank=5, depth=1)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, sizes in enumerate([[5, 38, 1, 7, 2, 9], [20, 3, 50], [9] * 11]):
        batch = make_batch(sizes)[1] | {"weights": torch.rand(sum(sizes))}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_training(model, compiled(**batch), model(**batch))


class Recency(torch.nn.Module):
    """A user's own encoding module."""

    inputs = ("time",)

    def forward(self, time):
        return sizegen.rpe.Distance(time[:, None], -torch.ones(1))


class StoredBias(torch.nn.Module):
    def forward(self):
        return torch.zeros(5, 5)


def pyg_graphs(sizes):
    geometric = pytest.importorskip("torch_geometric.data")
    graphs = []
    for size in sizes:
        adjacency, own = make_batch([size])
        own["time"] = torch.rand(size)
        data = geometric.Data(
            own["x"], adjacency.nonzero().T, pos=own["points"], factors=own["factors"], time=own["time"]
        )
        graphs.append((data, own))
    return geometric.Batch.from_data_list([data for data, _ in graphs]), graphs


def test_takes_pyg_data_and_batches():
    model, (batch, graphs) = make_model([*every_encoding(), Recency()]), pyg_graphs([5, 1, 43])
    expected = torch.cat([model(**own) for _, own in graphs])
    assert_close(model(batch), expected)
    assert_close(model(graphs[2][0]), expected[2:])
    assert_close(model(batch, graph=sizegen.Graph.from_pyg(batch), points=batch.pop("pos")), expected)
    with pytest.raises(ValueError, match="no attribute 'pos'"):
        model(batch)


def test_pyg_batch_vector_stands_in_for_ptr():
    model, (batch, _) = make_model([nn.ShortestPath(HEADS)]), pyg_graphs([5, 1, 43])
    expected = model(batch)
    del batch.ptr
    assert_close(model(batch), expected)
    batch.batch = batch.batch.flip(0)
    with pytest.raises(ValueError, match="must be sorted"):
        model(batch)


def test_compiled_model_takes_pyg_batches_of_any_size():
    torch.compiler.reset()
    model = make_model([nn.ShortestPath(HEADS)], depth=1)
    compiled = torch.compile(model, dynamic=True, backend="aot_eager")
    for index, sizes in enumerate([[5, 38, 1, 7, 2, 9], [20, 3, 50]]):
        batch, _ = pyg_graphs(sizes)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(compiled(batch), model(batch))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Transformer(4, 30, 3), "width must be a multiple of num_heads"),
        (lambda: make_model(depth=0), "depth must be at least 1"),
        (lambda: make_model(cap=0.0), "cap must be positive"),
        (lambda: make_model(rank=1.5), "rank must be an integer"),
        (lambda: make_model(pool="max"), "pool must be"),
        (lambda: make_model(dropout=2), "dropout must be"),
        (lambda: make_model(backend="cuda"), "backend must be"),
        (lambda: make_model([StoredBias()])(torch.ones(5, 4)), "StoredBias must return a sizegen.rpe.Bias"),
        (lambda: make_model(sizegen.rpe.Offset(torch.ones(1, 3))), "encodings must be modules"),
        (lambda: nn.Radial(2, 1.0, knots=1), "knots must be at least 2"),
        (lambda: nn.RandomWalk(2, steps=3), "steps must be a sequence"),
        (lambda: nn.ShortestPath(0), "num_heads must be at least 1"),
        (lambda: nn.LowRank(2, 3)(torch.ones(5, 4)), "factors has 4 columns"),
        (lambda: make_model([])(torch.ones(5, 7)), "x has 7 features"),
        (lambda: make_model([])(torch.ones(5, 4).long()), "x must be floating-point"),
        (lambda: make_model([])([1.0]), "expected a tensor, or a homogeneous PyG"),
        (
            lambda: make_model([])(torch.ones(2, 5, 4), ptr=torch.tensor([0, 5])),
            "with ptr, x must have shape",
        ),
        (
            lambda: make_model([])(torch.ones(5, 4), points=torch.ones(5, 3)),
            "no encoding of this model reads points=",
        ),
        (lambda: make_model(nn.Distance(HEADS))(torch.ones(5, 4)), "needs points="),
        (lambda: make_model(nn.Offset(3))(torch.ones(5, 4)), "table is for 3 heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
