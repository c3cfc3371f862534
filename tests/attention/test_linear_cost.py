"""A ragged batch costs the sum of its segments. Bytes allocated stand for time, so nothing here is timed."""

import dense_oracle as oracle
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sizegen
from sizegen import rpe
from sizegen._attention import blocks


class BytesMade(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **keywords or {})
        if not op.is_view:
            self.total += sum(x.nbytes for x in tree_leaves(results) if torch.is_tensor(x))
        return results


class Halved(rpe.Distance):
    def block(self, rows, cols):
        return super().block(rows, cols) / 2


def subclass(*sizes):
    return oracle.distance(*sizes)._replace(make=Halved)


def bytes_made(lengths, dtype, make, pool):
    ptr = torch.tensor([0, *lengths]).cumsum(0)
    tokens = int(ptr[-1])
    encoding = make(1, tokens, tokens)
    tensors = {name: x.to(dtype).requires_grad_() for name, x in encoding.tensors.items()}
    features = [x.requires_grad_() for x in oracle.features((), 1, tokens, tokens, 4, dtype=dtype)]
    with BytesMade() as made:
        sizegen.attention(*features, bias=encoding.make(**tensors), ptr=ptr, pool=pool).sum().backward()
    return made.total


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.float32, oracle.custom),
        (torch.float32, subclass),
        (torch.float64, oracle.custom),
        (torch.float64, oracle.distance),
    ],
)
@pytest.mark.parametrize("pattern", [[4] * 8, [4] * 7 + [40]], ids=["even", "with-long-ones"])
def test_four_times_the_segments_cost_four_times_as_much(monkeypatch, pattern, dtype, make, pool):
    monkeypatch.setitem(blocks.PAIRS, "cpu", 256)
    few, many = (bytes_made(pattern * repeats, dtype, make, pool) for repeats in (4, 16))
    assert many < 4.2 * few


def test_one_long_segment_does_not_shrink_the_blocks_of_a_graph(monkeypatch, panels_made, no_cache):
    monkeypatch.setitem(blocks.BYTES, "cpu", 64 * 300)
    bounds = [*range(0, 4001, 4), 4300]
    graph = sizegen.Graph(oracle.random_edges(bounds), 4300)
    bias = rpe.ShortestPath(graph, torch.randn(1, 5))
    sizegen.attention(*oracle.features((), 1, 4300, 4300), bias=bias, ptr=torch.tensor(bounds))
    assert len(panels_made) <= 3 + 300 // 64 + 1
