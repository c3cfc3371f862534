"""Pooled attention on the CPU over whole graphs of 10^5 nodes and more. One head, d = 16."""

import os
from pathlib import Path

import pytest
import torch
from cpu_problems import assert_first_rows_match_float64, features
from torch.nn.functional import scaled_dot_product_attention

import sizegen
import sizegen.io
from sizegen import rpe

NODES, DEGREE, SIZE = 100_000, 16, 16


def encode(name, graph, training=False):
    """The bias and its parameters."""
    if name == "walk":
        weight = torch.tensor([[0.01]], requires_grad=training)
        return rpe.RandomWalk(graph, weight), weight
    table = torch.linspace(2, -2, 18)[None].requires_grad_(training)
    return rpe.ShortestPath(graph, table), table


@pytest.fixture(scope="module")
def random_graph():
    torch.manual_seed(0)
    return sizegen.Graph(torch.randint(NODES, (2, NODES * DEGREE // 2)), NODES)


@pytest.fixture(scope="module")
def wave():
    if "SIZEGEN_DATA" not in os.environ:
        pytest.skip("SIZEGEN_DATA is not set")
    return sizegen.io.read(Path(os.environ["SIZEGEN_DATA"], "graphs", "wave.mtx.gz")).graph


@pytest.fixture(scope="module")
def unbiased_seconds(best_time):
    tensors = features(NODES, SIZE)
    return best_time(lambda: scaled_dot_product_attention(*tensors), rounds=3)


@pytest.mark.parametrize(("encoding", "target"), [("walk", 0.8), ("shortest-path", 1.2)])
def test_forward_beside_unbiased_sdpa(encoding, target, random_graph, unbiased_seconds, timed, report):
    """Making the encoding is part of the time."""
    tensors, (bias, _) = features(NODES, SIZE), encode(encoding, random_graph)
    output = sizegen.attention(*tensors, bias=bias)
    assert_first_rows_match_float64(output, *tensors, bias)

    def pooled():
        torch.testing.assert_close(sizegen.attention(*tensors, bias=bias, pool="mean"), output.mean(-2))

    seconds = timed(pooled, rounds=3)
    report("seconds", seconds)
    report("seconds, unbiased SDPA", unbiased_seconds)
    report("time over unbiased SDPA's", seconds / unbiased_seconds, at_most=target)


@pytest.mark.parametrize("encoding", ["walk", "shortest-path"])
@pytest.mark.parametrize("graph_name", ["random_graph", "wave"])
def test_training_step(graph_name, encoding, request, measured, report):
    graph = request.getfixturevalue(graph_name)
    tensors, (bias, parameters) = features(graph.num_nodes, SIZE, True), encode(encoding, graph, True)

    def train():
        sizegen.attention(*tensors, bias=bias, pool="mean").sum().backward()

    _, seconds, megabytes = measured(train, rounds=1)
    report("seconds", seconds)
    report("MB added", megabytes, at_most=1000)
    assert tensors[2].grad.sum().item() == pytest.approx(SIZE, rel=1e-4)  # each row's weights sum to 1
    assert 0 < parameters.grad.abs().max() < torch.inf
