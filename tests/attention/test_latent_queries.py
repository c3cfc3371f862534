"""Keys with segments and masses of their own, the gradients of masses, sums, and each row's log-sum-exp."""

import itertools
import math

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features
from op_scenes import assert_near

import sizegen
from sizegen import rpe

# Among these are segments with no queries, with no keys and with neither; the keys both lead and lag.
PTR = torch.tensor([0, 3, 3, 73, 73, 78, 79, 90])
KEY_PTR = torch.tensor([0, 1, 6, 20, 20, 20, 150, 163])
ROWS, KEYS = 90, 163
RAGGED = {"ptr": PTR, "key_ptr": KEY_PTR}
QKV = ["q", "k", "v"]


def masses(*shape):
    return 30 * (torch.rand(shape) - 0.2).relu()


def narrow_window(heads, rows, cols):
    return oracle.window(heads, rows, cols, left=60, right=70)


ENCODINGS = [oracle.distance, oracle.within, oracle.low_rank, oracle.offset, narrow_window, oracle.custom]


@pytest.mark.parametrize("make", ENCODINGS)
@pytest.mark.parametrize("pool", [None, "mean"])
def test_ragged_cross_attention(target, make, pool):
    check(target, *features((), 2, ROWS, KEYS), make(2, ROWS, KEYS), pool=pool, **RAGGED)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("pool", [None, "sum"])
def test_ragged_cross_attention_in_blocks(target, pool):
    biases = [make(2, ROWS, KEYS) for make in (oracle.custom, oracle.offset, narrow_window)]
    options = {"key_weights": masses(KEYS), "pool": pool, "return_lse": pool is None, **RAGGED}
    check(
        target,
        *features((), 2, ROWS, KEYS),
        *biases,
        wanted=[*QKV, "key_weights", "table1", "col_phase0"],
        **options,
    )


@pytest.mark.usefixtures("small_blocks")
def test_edges_between_segments_of_queries_and_keys(target):
    pairs = (
        (
            torch.bucketize(torch.arange(ROWS), PTR, right=True)[:, None]
            == torch.bucketize(torch.arange(KEYS), KEY_PTR, right=True)
        )
        .nonzero()[::7]
        .T
    )
    edges = oracle.Encoding(
        {"values": torch.randn(pairs.shape[1], 2)},
        lambda values: rpe.Edges(pairs.to(values.device), values),
        lambda values: values.new_zeros(ROWS, KEYS, 2).index_put(tuple(pairs), values).permute(2, 0, 1),
    )
    check(target, *features((), 2, ROWS, KEYS), edges, oracle.custom(2, ROWS, KEYS), **RAGGED)


def test_many_segments_of_a_users_bias(target):
    ptr, key_ptr = (torch.randint(most, (41,)).cumsum(0) for most in (3, 7))
    ptr, key_ptr = ptr - ptr[0], key_ptr - key_ptr[0]
    rows, keys = int(ptr[-1]), int(key_ptr[-1])
    check(target, *features((), 2, rows, keys), oracle.custom(2, rows, keys), ptr=ptr, key_ptr=key_ptr)


@pytest.mark.usefixtures("small_blocks")
def test_causality_counts_over_all_tokens(target):
    with pytest.warns(UserWarning, match="counted over all tokens"):
        check(target, *features((), 2, ROWS, KEYS), oracle.custom(2, ROWS, KEYS), is_causal=True, **RAGGED)


@pytest.mark.parametrize(
    "bounds", [([0, 5, 5], [0, 0, 5]), ([0, 0], [0, 5]), ([0, 2, 5], [0, 0, 0]), ([0], [0])]
)
def test_no_pair_at_all(target, bounds):
    ptr, key_ptr = map(torch.tensor, bounds)
    q, k, v = (x.to(target.device).requires_grad_() for x in features((), 2, bounds[0][-1], bounds[1][-1]))
    output, lse = target.attention(
        q, k, v, ptr=ptr.to(q.device), key_ptr=key_ptr.to(q.device), return_lse=True
    )
    assert output.shape == q.shape and lse.shape == q.shape[:2]
    assert (lse == -math.inf).all()
    assert not any(x.any() for x in (output, *torch.autograd.grad(output.sum(), (q, k, v))))


def test_each_segment_keeps_the_digits_of_its_own_coordinates(target):
    starts = 10**15 * torch.arange(1, len(PTR))
    near = [torch.randint(50, (n, 1)) for n in (ROWS, KEYS)]
    far = [
        x + starts.repeat_interleave(ptr.diff())[:, None]
        for x, ptr in zip(near, RAGGED.values(), strict=True)
    ]
    q, k, v = (x.to(target.device) for x in features((), 1, ROWS, KEYS))

    def attend(points, key_points):
        bias = rpe.Distance(points.to(q.device), -q.new_ones(1) / 8, key_points=key_points.to(q.device))
        return target.attention(q, k, v, bias=bias, **{name: x.to(q.device) for name, x in RAGGED.items()})

    assert_near(attend(*far), attend(*(x.float() for x in near)))


@pytest.mark.parametrize("decays", [False, True])
def test_ragged_cross_attention_skips(fast, visited, decays):
    ptr, key_ptr = torch.tensor([0, 200, 200, 270, 600]), torch.tensor([0, 500, 530, 530, 900])
    bias = oracle.distance(2, 600, 900, dims=1) if decays else oracle.within(2, 600, 900, dims=1, radius=0.05)
    if decays:
        bias.tensors["weight"] = torch.tensor([-400.0, -900.0])
    options = {"ptr": ptr, "key_ptr": key_ptr, "key_weights": masses(900), "return_lse": True}
    check(fast, *features((), 2, 600, 900), bias, wanted=[*QKV, "key_weights"], **options)
    assert max(visited) < 0.7 * (ptr.diff() * key_ptr.diff()).sum() / (600 * 900)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("make", [oracle.shortest_path, oracle.random_walk])
def test_graphs(target, make):
    bias = oracle.within_segments(make, 2, PTR.tolist())
    options = {"ptr": PTR, "key_ptr": PTR, "key_weights": masses(ROWS), "return_lse": True}
    check(target, *features((), 2, ROWS, ROWS), bias, wanted=[*QKV, "key_weights"], **options)


@pytest.mark.parametrize("pool", [None, "mean", "sum"])
@pytest.mark.parametrize(("name", "cols"), [("weights", 70), ("weights", 43), ("key_weights", 70)])
@pytest.mark.parametrize("trained", [False, True])
def test_masses(target, name, cols, pool, trained):
    given = masses(3, cols)
    given[1] = 0
    wanted = [*QKV, name] if trained else QKV
    result = check(target, *features((3,), 2, 70, cols), pool=pool, wanted=wanted, **{name: given})
    assert not trained or not result[name][given == 0].any()


@pytest.mark.parametrize("pool", [None, "mean", "sum"])
def test_masses_alone_are_trained_in_a_ragged_batch(target, pool):
    check(target, *features((), 2, ROWS, ROWS), weights=masses(ROWS), ptr=PTR, pool=pool, wanted=["weights"])


def test_a_tiny_mass_near_by_keeps_its_gradient(fast, visited):
    """The far keys may be skipped, but not these, whose weight is just as negligible."""
    bias = oracle.distance(1, 600, 600, dims=1)
    bias.tensors["weight"] = torch.tensor([-300.0])
    given = torch.where(torch.arange(600) % 2 == 0, 1e-12, 1.0)
    result = check(fast, *features((), 1, 600, 600), bias, key_weights=given, wanted=["key_weights"])
    assert result["key_weights"][::2].abs().max() > 0.1 and max(visited) < 0.7


def test_padding_may_hold_nan(target):
    q, k, v = (x.to(target.device) for x in features((), 2, 5, 5))
    given = q.new_tensor([2.0, 0, 1, 0, 3])
    spoilt = [x.where(given[:, None] > 0, math.nan) for x in (k, v)]
    results = []
    for key, value in ((k, v), spoilt):
        leaf = given.clone().requires_grad_()
        output, lse = target.attention(q, key, value, key_weights=leaf, return_lse=True)
        results.append([output, lse, *torch.autograd.grad(output.sum() + lse.sum(), leaf)])
    assert all(map(torch.equal, *results)) and output.abs().sum(-1).all()


@pytest.mark.parametrize("pool", [None, "mean", "sum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lse(target, pool, dtype):
    tensors = features((2, 3), 4, 70, 70, key_heads=2, value_size=5, dtype=dtype)
    options = {"mask": torch.rand(70, 70) > 0.3, "weights": masses(3, 70), "is_causal": True}
    check(target, *tensors, oracle.distance(4, 70, 70), pool=pool, return_lse=True, **options)


def test_lse_of_rows_that_see_nothing(target):
    q, k, v = (x[0].to(target.device).requires_grad_() for x in features((), 1, 4, 4))
    mask = torch.tensor([True, False, True, True], device=q.device)[:, None]
    output, lse = target.attention(q, k, v, mask, weights=q.new_tensor([1e30, 1, 0, 1e-3]), return_lse=True)
    assert lse.isinf().tolist() == [False, True, True, False]
    assert_near(lse[0], (q[0] @ k[0] / 4).double() + math.log(1e30))
    gradients = torch.autograd.grad(torch.logaddexp(lse, lse)[[0, 3]].sum() + output.sum(), (q, k, v))
    assert all(x.isfinite().all() for x in gradients)


@pytest.mark.parametrize(("rate", "value_size"), [(0.5, 16), (1.0, 16), (0.0, 0)])
def test_lse_depends_on_neither_dropout_nor_values(target, rate, value_size):
    q, k, v = (x.to(target.device).requires_grad_() for x in features((), 2, 20, 30))
    _, lse = target.attention(q, k, v[..., :value_size], dropout_p=rate, return_lse=True)
    expected = (q.double() @ k.double().mT / 4).logsumexp(-1)
    assert_near(lse, expected)
    for pair in zip(*(torch.autograd.grad(x.square().sum(), (q, k)) for x in (lse, expected)), strict=True):
        assert_near(*pair)


def test_partial_attentions_merge(target):
    def merged(q, k, v, key_weights, **_):
        parts = [
            target.attention(q, k[:, a:b], v[:, a:b], key_weights=key_weights[a:b], return_lse=True)
            for a, b in itertools.pairwise([0, 50, 50, 130])
        ]
        outputs, sums = map(torch.stack, zip(*parts, strict=True))
        return (sums.softmax(0)[..., None] * outputs).sum(0)

    check(
        target, *features((), 2, 20, 130), key_weights=masses(130), wanted=[*QKV, "key_weights"], call=merged
    )


def test_masses_under_transforms():
    q, k, v = features((), 2, 9, 9)
    given = torch.rand(3, 9) + 0.1

    def energy(weights, backend="cpu"):
        return sizegen.attention(q, k, v, weights=weights, pool="sum", backend=backend).square().sum()

    expected = torch.stack([torch.func.grad(energy)(own, "reference") for own in given])
    assert_near(torch.stack([torch.func.grad(energy)(own) for own in given]), expected)
    _, along = torch.func.jvp(lambda own: energy(own, "reference"), (given[0],), (given[1],))
    assert_near(along, expected[0] @ given[1])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_compiled(backend):
    torch.compiler.reset()

    def attend(*arguments, **options):
        return sizegen.attention(*arguments, backend=backend, **options)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=backend == "cpu", dynamic=True)
    options = {"key_weights": masses(KEYS), "pool": "sum", "return_lse": True, **RAGGED}
    target = type("Target", (), {"device": "cpu"})
    bias = oracle.distance(2, ROWS, KEYS)
    check(target, *features((), 2, ROWS, KEYS), bias, wanted=[*QKV, "key_weights"], call=compiled, **options)
