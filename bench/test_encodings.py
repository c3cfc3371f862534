"""What each encoding costs in training on the CPU, beside `Distance` or no bias. Times include making the bias."""

import functools

import pytest
import torch
from cpu_problems import step
from local_problems import features

import sizegen
from sizegen import rpe

TOKENS, HEADS, CHECKED = 8192, 4, 100
DEGREE = 16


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
