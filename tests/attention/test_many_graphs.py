"""A batch of 256 small graphs costs the sum of their squared sizes, and nothing crosses between them."""

import pytest
import torch
from op_scenes import ENCODINGS, Scene, assert_near, attend

import sizegen
from sizegen import _graph, rpe


@pytest.mark.parametrize("name", ENCODINGS)
def test_256_graphs(name):
    scene = Scene(700, names=[name], segments=256, pool="mean")
    scene.check(attend(*scene.arguments, **scene.options))


def test_ops_do_not_grow_with_the_number_of_graphs():
    def count(graphs):
        scene = Scene(700, segments=graphs, weighted=True, pool="mean")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            attend(*scene.arguments, **scene.options).sum().backward()
        return len(profile.events())

    assert count(256) < count(8) + 100


@pytest.mark.parametrize("name", ["shortest_path", "random_walk"])
def test_reference_searches_each_graph_alone(name, monkeypatch):
    function, pairs = "hop_rows" if name == "shortest_path" else "walk_rows", []
    search = getattr(_graph, function)

    def counted(adjacency, rows, *rest):
        pairs.append(len(rows) * adjacency.num_nodes)
        return search(adjacency, rows, *rest)

    monkeypatch.setattr(_graph, function, counted)
    scene = Scene(200, names=[name], segments=20, pool="mean")
    scene.check(attend(*scene.arguments, **scene.options, backend="reference"))
    assert sum(pairs) == scene.options["ptr"].diff().square().sum()


def test_a_million_nodes_in_small_graphs(device):
    """All pairs would be 10^12, which no test would live to finish."""
    size, graphs = 8, 2**17
    nodes = torch.arange(size * graphs, device=device).view(graphs, size)
    paths = sizegen.Graph(torch.stack([nodes[:, :-1].flatten(), nodes[:, 1:].flatten()]))
    q, k, v = torch.randn(3, 1, size * graphs, 4, device=device).unbind()
    table = torch.randn(1, size + 1, device=device, requires_grad=True)
    ptr = torch.arange(graphs + 1, device=device) * size
    output = sizegen.attention(q, k, v, bias=rpe.ShortestPath(paths, table), ptr=ptr, pool="mean")

    hops = (nodes[0, :, None] - nodes[0]).abs()
    q, k, v = (x.double().view(graphs, 1, size, 4) for x in (q, k, v))
    expected = ((q @ k.mT / 2 + table.double()[:, hops]).softmax(-1) @ v).mean(-2)
    assert_near(output, expected)
    assert_near(*(torch.autograd.grad(x.square().sum(), table)[0] for x in (output, expected)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_users_encoding_is_asked_only_for_pairs_within_graphs(backend):
    class Counting(rpe.Bias):
        pairs = 0

        def block(self, rows, cols):
            self.pairs += (rows.stop - rows.start) * (cols.stop - cols.start)
            return torch.zeros(())

    scene, bias = Scene(700, names=[], segments=256), Counting()
    sizegen.attention(*scene.arguments[0], bias=bias, backend=backend, **scene.options)
    assert bias.pairs == scene.options["ptr"].diff().square().sum()
