"""Local attention on the CPU. Points come in random order, and every time includes the planning."""

import functools
import math

import pytest
import scipy.sparse
import torch
from cpu_problems import assert_first_rows_match_float64, step
from local_problems import (
    assert_rows_match_float64,
    by_edges,
    edge_list,
    empty_cache,
    features,
    local,
    public_file,
    surface,
)
from memory import megabytes_added
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import sizegen
import sizegen.io
from sizegen import rpe
from sizegen._attention.skipping import limits

SEQUENCE = 32_768


def cloud(tokens, heads=4, training=False):
    """The tensors, and the radius."""
    points, radius = surface(tokens)
    weight = (-torch.linspace(1, 2, heads) / radius).requires_grad_(training)
    return [*features(tokens, heads, training=training), points, weight], radius


def dense_on_few_keys(keys, query, key, value, bias_of, *tensors):
    """The dense kernel, for as many rows, on only this many keys."""
    few = [x.detach()[..., :keys, :].clone().requires_grad_() for x in (key, value)]
    return functools.partial(
        step,
        lambda q, k, v, *rest: sizegen.attention(q, k, v, bias=bias_of(*rest), backend="cpu"),
        query,
        *few,
        *tensors,
    )


def test_training_on_a_surface(time_over, best_time, report):
    tensors, radius = cloud(10**5, training=True)
    ours = functools.partial(step, local, *tensors, radius=radius)
    results = ours()
    assert_rows_match_float64(results[0], *tensors, radius)
    dense = dense_on_few_keys(
        1024, *tensors[:3], lambda x, w: rpe.Distance(x, 0 * w, key_points=x[:1024]), *tensors[3:]
    )
    report("time over the dense kernel's on 1,024 keys", time_over(ours, dense), at_most=1)
    seconds = best_time(ours, 5)  # before the peer, whose gigabytes disturb the heap

    rows, keys = edge_list(tensors[3], radius)
    peer = functools.partial(step, by_edges, *tensors, rows=rows, keys=keys)
    for result, other in zip(results, peer(), strict=True):  # a few pairs lie within rounding of the radius
        assert (result - other).norm() <= 2e-3 * other.norm()
    theirs = best_time(peer, 1)
    report("neighbours", len(rows) / 10**5)
    report("seconds", seconds)
    report("seconds, edge list", theirs)
    report("speed-up over the edge list", theirs / seconds, at_least=20)


@pytest.mark.parametrize(
    ("tokens", "heads", "training", "target"), [(10**6, 4, True, 1.5), (10**7, 1, False, 2)]
)
def test_larger_surfaces(tokens, heads, training, target, measured, best_time, report):
    tensors, radius = cloud(10**5, heads, training)
    small = best_time(functools.partial(step, local, *tensors, radius=radius), 7)
    tensors, radius = cloud(tokens, heads, training)
    run = functools.partial(step, local, *tensors, radius=radius)
    megabytes = megabytes_added(run)
    results, seconds, _ = measured(run, rounds=2)
    assert_rows_match_float64(results[0], *tensors, radius)
    report("seconds", seconds)
    report("seconds at 10^5", small)
    report("time a point over that at 10^5", seconds / tokens / (small / 10**5), at_most=target)
    report("memory added over that of q, k and v", megabytes * 1e6 / (3 * tensors[0].nbytes), at_most=4)


def test_window_beside_flex(time_over, best_time, report):
    tensors = features(SEQUENCE, 8, 32)
    mask = torch.compile(create_block_mask)(
        lambda b, h, i, j: (i - j).abs() <= 128, 1, 1, SEQUENCE, SEQUENCE, device="cpu"
    )
    flex = functools.partial(torch.compile(flex_attention, dynamic=False), *tensors, block_mask=mask)
    ours = functools.partial(sizegen.attention, *tensors, bias=rpe.Window(128, 128))
    torch.testing.assert_close(ours(), flex())
    report("speed-up over FlexAttention", 1 / time_over(ours, flex), at_least=3)
    report("seconds", best_time(ours, 5))


@pytest.mark.parametrize("encoding", ["Distance", "Offset"])
def test_alibi(encoding, timed, best_time, report, monkeypatch):
    tensors, slopes = features(SEQUENCE, 8, 32), 2.0 ** -torch.arange(1, 9)
    bias = rpe.Distance(torch.arange(SEQUENCE).float()[:, None], -slopes)
    if encoding == "Offset":
        bias = rpe.Offset(-slopes[:, None] * torch.arange(-SEQUENCE, SEQUENCE + 1).abs())

    def run():
        empty_cache()
        return sizegen.attention(*tensors, bias=bias)

    assert_first_rows_match_float64(run(), *tensors, bias)
    seconds = timed(run, 3)
    monkeypatch.setattr(limits, "LEAST_KEYS", math.inf)
    report("seconds", seconds)
    report("speed-up over the dense kernel", best_time(run, 1) / seconds, at_least=4)


def within_two_hops(query, key, value, table, graph):
    empty_cache()
    hidden = table.new_full((len(table), 2), -math.inf)
    return sizegen.attention(query, key, value, bias=rpe.ShortestPath(graph, torch.cat([table, hidden], 1)))


def assert_two_hops_match_float64(output, query, key, value, table, graph):
    starts, nodes = (x.numpy() for x in graph._adjacency[:2])
    one = scipy.sparse.csr_array((nodes * 0 + 1.0, nodes, starts), (graph.num_nodes,) * 2)
    for row in range(0, graph.num_nodes, graph.num_nodes // 100):
        hops = dict.fromkeys((one[[row]] @ one).indices, 2) | dict.fromkeys(one[[row]].indices, 1) | {row: 0}
        q, k, v = (
            x.detach()[0].double() for x in (query[:, :, [row]], key[:, :, [*hops]], value[:, :, [*hops]])
        )
        expected = (q @ k.mT / 4 + table.detach()[:, None, [*hops.values()]]).softmax(-1) @ v
        torch.testing.assert_close(output[0, :, [row]].double(), expected, atol=1e-5, rtol=0)


def test_two_hops_on_wave(time_over, best_time, report):
    graph = sizegen.io.read(public_file("graphs", "wave.mtx.gz")).graph
    tensors = [*features(graph.num_nodes, training=True), torch.randn(4, 3, requires_grad=True)]
    ours = functools.partial(step, within_two_hops, *tensors, graph=graph)
    assert_two_hops_match_float64(ours()[0], *tensors, graph)
    dense = dense_on_few_keys(2048, *tensors[:3], lambda: None)
    report("time over the unbiased dense kernel's on 2,048 keys", time_over(ours, dense, 3), at_most=1)
    report("seconds", best_time(ours))


@pytest.mark.parametrize("kind", ["grid", "random"])
def test_two_hops_on_a_million_nodes(kind, measured, report):
    """A random graph is the worst case: no two rows of a tile share a key."""
    torch.manual_seed(0)
    ids = torch.randperm(10**6).view(1000, 1000)
    edges = torch.cat([torch.stack([x[1:], x[:-1]]).flatten(1) for x in (ids, ids.T)], 1)
    graph = sizegen.Graph(edges if kind == "grid" else torch.randint(10**6, edges.shape), 10**6)
    tensors = [*features(10**6, 1), torch.randn(1, 3)]
    results, seconds, megabytes = measured(functools.partial(step, within_two_hops, *tensors, graph=graph), 1)
    assert_two_hops_match_float64(results[0], *tensors, graph)
    report("seconds", seconds)
    report("MB added", megabytes)


@pytest.mark.parametrize("tokens", [4096, 16_384])
def test_dense_calls_pay_little_for_the_search(tokens, time_over, report, monkeypatch):
    tensors, points = features(tokens), torch.rand(tokens, 3)
    bias = rpe.Distance(points, torch.full((4,), -8.0)) + rpe.Within(points, 1.2)

    def run(least_keys):
        monkeypatch.setattr(limits, "LEAST_KEYS", least_keys)
        return sizegen.attention(*tensors, bias=bias)

    searching, blind = functools.partial(run, limits.LEAST_KEYS), functools.partial(run, math.inf)
    assert torch.equal(searching(), blind())
    report("time over that with no search", time_over(searching, blind, 9), at_most=1.03)


def test_a_cluster_of_coincident_points_takes_linear_memory(measured, report):
    """Half of the points coincide, so a list of the pairs of tiles would be quadratic."""
    tokens = 200_000
    points = torch.rand(tokens, 3) * (torch.rand(tokens, 1) < 0.5)
    tensors = [*features(tokens, 1, 4), points, torch.tensor([-1.0])]
    results, seconds, megabytes = measured(functools.partial(step, local, *tensors, radius=0.03), 1)
    assert_rows_match_float64(results[0], *tensors, 0.03, rows=10)
    report("seconds", seconds)
    report("MB added", megabytes, at_most=100)
