"""Each encoding's values and gradients against float64, on every back end."""

import itertools

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe

OF_POINTS = [oracle.distance, oracle.radial]
CROSS = [*OF_POINTS, oracle.low_rank, oracle.offset, oracle.custom]
OF_GRAPHS = [oracle.shortest_path, oracle.random_walk]
EVERY = CROSS + OF_GRAPHS
BOUNDS = [0, 5, 5, 6, 76, 119, 119]


def within_segments(encoding, heads, bounds):
    return encoding(heads, bounds[-1], bounds[-1], **({"bounds": bounds} if encoding in OF_GRAPHS else {}))


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("encoding", EVERY)
def test_float32(target, encoding, pool):
    check(target, *features((), 2, 141, 141), encoding(2, 141, 141), pool=pool)


@pytest.mark.parametrize("encoding", EVERY)
def test_half_features_take_a_float32_bias(target, encoding):
    for dtype, pool in zip(target.half_dtypes, [None, "mean"], strict=False):
        check(target, *features((), 2, 141, 141, 32, dtype=dtype), encoding(2, 141, 141), pool=pool)


def test_half_precision_backward_in_one_kernel(fast):
    """On Hopper, these are the calls whose key kernel also adds up the query's gradient."""
    for dtype in fast.half_dtypes:
        check(fast, *features((), 2, 150, 150, dtype=dtype), is_causal=True)
        check(fast, *features((), 2, 150, 150, dtype=dtype), ptr=torch.tensor([0, 5, 150]))
        tensors, bias = features((), 2, 150, 150, 64, key_heads=1, dtype=dtype), oracle.distance(2, 150, 150)
        check(fast, *tensors, bias, wanted=["q", "k", "v", "weight0"], pool="mean")


@pytest.mark.parametrize("encoding", CROSS)
def test_cross_attention_with_one_bias_for_all_heads(target, encoding):
    check(target, *features((2,), 2, 43, 111), encoding(1, 43, 111))


@pytest.mark.parametrize("encoding", [*OF_POINTS, oracle.low_rank])
def test_each_sequence_has_its_own_tokens(target, encoding):
    check(target, *features((2, 1), 2, 43, 43), encoding(2, 43, 43, batch=(2, 1)), pool="mean")


@pytest.mark.parametrize("pool", [None, "mean"])
def test_sum_of_every_kind(target, pool):
    check(target, *features((2,), 2, 70, 70), *(encoding(2, 70, 70) for encoding in EVERY), pool=pool)


def test_sum_with_repeated_kinds(target):
    encodings = [oracle.distance(2, 70, 70, dims=dims) for dims in (1, 2)]
    encodings += [oracle.offset(2, 70, 70, reach=reach) for reach in (0, 3)]
    check(target, *features((), 2, 70, 70), *encodings, oracle.custom(2, 70, 70), oracle.custom(1, 70, 70))


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("encoding", EVERY)
def test_ragged_batch(target, encoding, pool):
    bias = within_segments(encoding, 2, BOUNDS)
    check(
        target, *features((), 2, 119, 119), bias, ptr=torch.tensor(BOUNDS), pool=pool, is_causal=pool is None
    )


def test_ragged_batch_of_weighted_graphs(target):
    edges, weights = torch.tensor([[0, 0, 2, 2, 3], [0, 1, 3, 4, 2]]), torch.tensor([1.0, 3, 1, 4, 9])
    graph = sizegen.Graph(edges, weight=weights, directed=True)
    walk = torch.zeros(5, 5).index_put((*edges,), torch.tensor([2 / 4, 6 / 4, 3 / 5, 12 / 5, 3]))
    bias = oracle.Encoding(
        {"weight": torch.randn(2, 1)},
        lambda weight: rpe.RandomWalk(graph.to(weight.device), weight, (1,)),
        lambda weight: weight[..., None] * walk,
    )
    check(target, *features((), 2, 5, 5), bias, ptr=torch.tensor([0, 2, 5]))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    "encodings", [OF_GRAPHS, [oracle.custom, oracle.offset, oracle.radial, oracle.shortest_path]]
)
@pytest.mark.usefixtures("small_blocks")
def test_streamed_in_row_blocks(target, encodings, ragged):
    bounds = [0, 30, 30, 140, 150] if ragged else [0, 150]
    biases = [within_segments(encoding, 2, bounds) for encoding in encodings]
    options = {"ptr": torch.tensor(bounds), "pool": "mean"} if ragged else {"is_causal": True}
    weights = torch.rand(150) * (torch.rand(150) > 0.1)
    check(target, *features((), 2, 150, 150), *biases, weights=weights, **options)


@pytest.mark.parametrize(
    ("encoding", "settings"),
    [
        (oracle.distance, {"dims": 11}),
        (oracle.radial, {"knots": 2, "cutoff": 0.5, "dims": 1}),
        (oracle.radial, {"knots": 70, "cutoff": 3.0}),
        (oracle.low_rank, {"rank": 20}),
        (oracle.low_rank, {"rank": 70}),
        (oracle.offset, {"reach": 200}),
        (oracle.offset, {"reach": 40, "start": 100}),
        (oracle.offset, {"reach": 40, "start": -7}),
        (oracle.shortest_path, {"cap": 0}),
        (oracle.shortest_path, {"cap": 40}),
        (oracle.random_walk, {"steps": (0, 1, 2, 5, 2), "degree": 12}),
        (oracle.random_walk, {"steps": (1,), "degree": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_unusual_sizes(target, encoding, settings):
    check(target, *features((), 2, 150, 150), encoding(2, 150, 150, **settings))


@pytest.mark.parametrize("streamed", [False, True])
def test_sparse_walks_on_one_back_end_after_another(fast, streamed, request):
    """The C++ kernels take walks this sparse as lists, which must not reach a back end that cannot read them."""
    if streamed:
        request.getfixturevalue("small_blocks")
    tensors, bias = features((), 1, 260, 260), oracle.random_walk(1, 260, 260, steps=(2,), degree=2)
    sizegen.attention(*tensors, bias=bias.make(**bias.tensors), backend="cpu")
    check(fast, *tensors, bias, wanted=[])


@pytest.mark.parametrize("cap", [254, 520])
def test_far_and_unreachable_nodes_stay_distinct(native, cap):
    path = torch.stack([torch.arange(599), torch.arange(1, 600)])
    edges = torch.cat([path, path.flip(0), torch.tensor([[600], [601]])], 1)
    check(native, *features((), 1, 602, 602), oracle.shortest_path(1, 602, 602, cap=cap, edges=edges))


def test_table_wider_than_a_byte(fast):
    check(fast, *features((), 1, 70, 70), oracle.shortest_path(1, 70, 70, cap=300))


def test_minus_infinity_in_a_table_hides_pairs(target):
    hops, window = oracle.shortest_path(2, 150, 150), oracle.offset(2, 150, 150)
    hops.tensors["table"][:, -1] = -torch.inf
    window.tensors["table"][0, [0, -1]] = -torch.inf
    window.tensors["table"][1, [0, -1]] = -1e30
    check(target, *features((), 2, 150, 150), hops, window)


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


@pytest.mark.parametrize("encoding", OF_POINTS)
def test_nan_in_a_real_point_is_not_swallowed(target, encoding):
    bias = encoding(2, 26, 26)
    bias.tensors["points"][5, 0] = torch.nan
    bias = bias.make(**{name: tensor.to(target.device) for name, tensor in bias.tensors.items()})
    assert target.attention(*(x.to(target.device) for x in features((), 2, 26, 26)), bias=bias).isnan().all()


@pytest.mark.parametrize("encoding", OF_POINTS)
def test_points_far_from_the_origin_and_coincident(target, encoding):
    bias = encoding(2, 26, 26)
    bias.tensors["points"] += 1000
    bias.tensors["points"][5:9] = bias.tensors["points"][4]
    check(target, *features((), 2, 26, 26), bias)


def test_distances_256_and_257_differ_in_half_precision(target):
    for dtype in target.half_dtypes:
        query, key = torch.zeros(1, 1, 16).to(dtype), torch.zeros(1, 2, 16).to(dtype)
        bias = oracle.distance(1, 1, 2, dims=1)
        bias.tensors.update(
            weight=torch.ones(1), points=torch.zeros(1, 1), key_points=torch.tensor([[256.0], [257.0]])
        )
        output = check(target, query, key, torch.eye(2, dtype=dtype)[None], bias, wanted=[])["output"]
        assert output[0, 0, 1].item() == pytest.approx(torch.e / (1 + torch.e), rel=torch.finfo(dtype).eps)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_every_subset_of_gradients(fast, pool):
    names = ["q", "k", "v", "weight0", "points0"]
    sizes = (
        range(len(names) + 1) if fast.backend == "cpu" else [0, 1]
    )  # on a GPU each subset is a compilation
    for wanted in itertools.chain.from_iterable(itertools.combinations(names, size) for size in sizes):
        check(fast, *features((), 2, 20, 20), oracle.distance(2, 20, 20), wanted=list(wanted), pool=pool)


@pytest.mark.parametrize(
    "encoding", [oracle.radial, oracle.low_rank, oracle.offset, oracle.custom, *OF_GRAPHS]
)
def test_gradient_of_one_bias_tensor_alone(fast, encoding):
    bias = encoding(2, 20, 20)
    for name in bias.tensors:
        check(fast, *features((), 2, 20, 20), bias, wanted=[f"{name}0"])


@pytest.mark.parametrize("encoding", EVERY)
def test_block_gives_the_dense_bias(encoding):
    bias = encoding(2, 30, 30)
    tensors = {name: tensor.double() for name, tensor in bias.tensors.items()}
    block = (bias.make(**tensors) + bias.make(**tensors)).block(slice(3, 11), slice(20, 29))
    torch.testing.assert_close(block, 2 * bias.dense(**tensors)[..., 3:11, 20:29], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("encoding", [oracle.distance, oracle.offset, oracle.radial, *OF_GRAPHS])
def test_many_tiles(native, encoding):
    dtype = torch.bfloat16 if native.device == "cuda" else torch.float32
    check(native, *features((), 2, 1024, 1024, 64, dtype=dtype), encoding(2, 1024, 1024))
