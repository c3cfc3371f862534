import functools
import math
import types

import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features
from op_scenes import assert_near

import sizegen
from sizegen import rpe


def listed(edge_index, heads, rows, cols):
    def dense(values):
        cells = edge_index[0] * cols + edge_index[1]
        return values.new_zeros(rows * cols, heads).index_add(0, cells, values).T.view(heads, rows, cols)

    def make(values):
        return rpe.Edges(edge_index.to(values.device), values)

    return oracle.Encoding({"values": torch.randn(edge_index.shape[1], heads)}, make, dense)


def edges(heads, rows, cols, degree=3):
    """In no order, and a tenth of them twice."""
    edge_index = torch.stack([torch.randint(n, (degree * rows,)) for n in (rows, cols)])
    return listed(torch.cat([edge_index, edge_index[:, ::10]], 1), heads, rows, cols)


class TestEdges(suites.Cross):
    make = staticmethod(edges)

    @suites.POOLS
    def test_ragged_batch(self, target, pool):
        bias = listed(oracle.random_edges(suites.BOUNDS, 4), 2, 119, 119)
        ptr = torch.tensor(suites.BOUNDS)
        check(target, *features((), 2, 119, 119), bias, ptr=ptr, pool=pool, is_causal=pool is None)


def test_graphormer_bonds(target):
    """Graphormer's single-hop edge encoding: an embedding of the matrix of bond types, whose 0 is no bond."""
    bonds = (torch.randint(1, 5, (50, 50)) * (torch.rand(50, 50) < 0.05)).triu(1)
    bonds = bonds + bonds.T
    edge_index = bonds.nonzero().T.to(target.device)
    bias = oracle.Encoding(
        {"embedding": torch.randn(4, 2)},
        lambda embedding: rpe.Edges(edge_index, embedding[bonds[bonds > 0] - 1]),
        lambda embedding: torch.cat([0 * embedding[:1], embedding])[bonds].permute(2, 0, 1),
    )
    check(target, *features((), 2, 50, 50), bias)


@pytest.mark.parametrize("count", [0, 1, 70 * 70])
def test_from_no_edge_to_all(target, count):
    edge_index = torch.cartesian_prod(*[torch.arange(70, dtype=torch.int32)] * 2).T[:, :count]
    check(target, *features((), 2, 70, 70), listed(edge_index, 2, 70, 70))


def hub(heads, tokens):
    """Node 3 is joined to all, both ways, among random edges."""
    star = torch.stack([torch.full((tokens,), 3), torch.arange(tokens)])
    edge_index = torch.cat([star, star.flip(0), oracle.random_edges([0, tokens], 8)], 1)
    return listed(edge_index, heads, tokens, tokens)


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_beside_a_radius(fast, visited, batch):
    near = oracle.within(1, 530, 530, batch, dims=2, radius=0.08)
    check(fast, *features(batch, 2, 530, 530), near, hub(2, 530), is_causal=bool(batch))
    assert max(visited) < 0.7


def test_beside_a_window(fast):
    check(fast, *features((), 2, 200, 200), oracle.window(1, 200, 200, 70, 3), hub(2, 200))


def test_a_large_value_outlasts_decay(native, visited):
    decay, bias = oracle.distance(1, 800, 800, dims=1), edges(1, 800, 800, 1)
    decay.tensors["weight"] = torch.tensor([-400.0])
    bias.tensors["values"] += 60
    check(native, *features((), 1, 800, 800), decay, bias, wanted=["q", "v", "values1"])
    assert max(visited) < 0.9


@pytest.mark.parametrize("bounds", [None, [0, 70, 70, 150]], ids=str)
def test_in_blocks_of_rows(target, small_blocks, bounds):
    bias = listed(oracle.random_edges(bounds or [0, 150], 4), 2, 150, 150)
    ptr = bounds and torch.tensor(bounds)
    check(target, *features((), 2, 150, 150), bias, oracle.custom(2, 150, 150), ptr=ptr)


def test_ragged_cross_attention(target):
    ptr, key_ptr = torch.tensor([0, 5, 5, 9, 80]), torch.tensor([0, 70, 73, 73, 90])
    edge_index = (torch.block_diag(*map(torch.rand, ptr.diff(), key_ptr.diff())) > 0.8).nonzero().T
    check(target, *features((), 2, 80, 90), listed(edge_index, 2, 80, 90), ptr=ptr, key_ptr=key_ptr)


def test_an_edge_between_segments_is_refused():
    bias = rpe.Edges(torch.tensor([[0, 3], [1, 1]]), torch.ones(2, 1))
    with pytest.raises(ValueError, match=r"edge \(3, 1\) leads from segment 2 to segment 0"):
        sizegen.attention(*features((), 1, 4, 4), bias=bias, ptr=torch.tensor([0, 2, 2, 4]))


def test_minus_infinity_hides_and_nan_in_padding_is_harmless(target):
    edge_index = torch.tensor([[0, 1, 2, 3], [1, 3, 0, 0]], device=target.device)
    values = torch.tensor([[-math.inf], [math.nan], [math.log(2)], [math.nan]], device=target.device)
    zeros, eye = values.new_zeros(1, 4, 1), torch.eye(4, device=target.device)[None]
    bias, weights = rpe.Edges(edge_index, values.requires_grad_()), values.new_tensor([1, 1, 1, 0])
    shares = target.attention(zeros, zeros, eye, bias=bias, weights=weights)[0]
    expected = torch.tensor([[6, 0, 6, 0], [4, 4, 4, 0], [6, 3, 3, 0], [0, 0, 0, 0]]) / 12
    torch.testing.assert_close(shares.cpu(), expected)
    (gradient,) = torch.autograd.grad(shares[:, :2].sum(), values)
    torch.testing.assert_close(gradient.cpu(), torch.tensor([[0], [0], [1 / 8], [0]]))


def test_the_gradient_has_the_same_bits_on_any_number_of_threads():
    tensors, bias, threads = features((3,), 2, 700, 700), edges(1, 700, 700), torch.get_num_threads()
    values, gradients = bias.tensors["values"].requires_grad_(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            gradients += torch.autograd.grad(
                sizegen.attention(*tensors, bias=bias.make(values)).sum(), values
            )
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*gradients)


@pytest.mark.exhaustive
def test_the_check_on_first_use(simulate, monkeypatch, tmp_path):
    simulate(80)
    monkeypatch.delenv("SIZEGEN_SELF_CHECK")
    monkeypatch.setenv("SIZEGEN_CACHE_DIR", str(tmp_path))
    bias = listed(oracle.random_edges([0, 9, 40]), 2, 40, 40)
    simulated = types.SimpleNamespace(
        device="cpu", attention=functools.partial(sizegen.attention, backend="triton")
    )
    check(simulated, *features((), 2, 40, 40), bias, ptr=torch.tensor([0, 9, 40]))
    assert any(tmp_path.rglob("*")), "no pass was stored"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_one_compiled_graph_serves_every_size(backend):
    def attend(q, k, v, edge_index, values):
        return sizegen.attention(q, k, v, bias=rpe.Edges(edge_index, values), backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(30, "default"), (47, "fail_on_recompile")]:
        values = torch.randn(3 * tokens, 2, requires_grad=True)
        arguments = (*features((), 2, tokens, tokens), torch.randint(tokens, (2, 3 * tokens)), values)
        with torch.compiler.set_stance(stance):
            outputs = compiled(*arguments), attend(*arguments)
        assert_near(*outputs)
        assert_near(*(torch.autograd.grad(output.square().sum(), values)[0] for output in outputs))


@pytest.mark.parametrize(
    ("edge_index", "values", "error", "message"),
    [
        ([[0], [6]], (1, 2), ValueError, r"edge_index\[1\] has the node id 6, but there are 6 keys"),
        ([[4], [0]], (1, 2), ValueError, r"edge_index\[0\] has the node id 4, but there are 4 queries"),
        ([[0, -1], [1, 1]], (2, 2), ValueError, "the node id -1"),
        ([[0.0], [1.0]], (1, 2), TypeError, "edge_index must hold integers"),
        ([[0, 1]], (2, 2), ValueError, r"must have shape \(2, E\)"),
        ([[0], [1]], (2, 2), ValueError, "a row for each of the 1 edges"),
        ([[0], [1]], (1,), ValueError, r"values must have shape \(E, H\)"),
        ([[0], [1]], (1, 3), ValueError, "values is for 3 heads"),
    ],
)
def test_bad_edges_are_refused(edge_index, values, error, message):
    with pytest.raises(error, match=message):
        sizegen.attention(
            *features((), 2, 4, 6), bias=rpe.Edges(torch.tensor(edge_index), torch.ones(values))
        )
