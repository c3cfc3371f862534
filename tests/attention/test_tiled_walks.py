"""Attention on graphs large and sparse enough for their walks to reach the CPU kernels as lists."""

import graph_cases as cases
import numpy as np
import pytest
import torch

import sizegen
from sizegen import _native, rpe
from sizegen._attention import blocks, cpu

HEADS = 2


@pytest.fixture
def kinds(monkeypatch):
    """The kind of the walk's term in each block of the forward pass."""
    seen, forward = [], cpu.forward

    def recorded(call, *results):
        seen.extend(term.kind._name for term in call.terms if "walks" in term.kind._name)
        forward(call, *results)

    monkeypatch.setattr(cpu, "forward", recorded)
    return seen


class Nothing(rpe.Bias):
    """A user's bias, which makes the op run on blocks of rows."""

    def block(self, rows, cols):
        return torch.zeros(1, 1, 1)


def check(matrix, steps, *, ptr=None, causal=False, in_blocks=False):
    """Outputs and gradients may err against float64 by twice what plain torch does, plus one rounding."""
    n = matrix.shape[0]
    sizes = torch.tensor([n]) if ptr is None else ptr.diff()
    segment = torch.arange(len(sizes)).repeat_interleave(sizes)
    visible = segment[:, None] == segment
    visible = visible.tril() if causal else visible
    walks = torch.tensor(np.stack([cases.walks(matrix, range(n), k) for k in steps])) * sizes[segment]
    inputs = [*torch.randn(3, HEADS, n, 8), 5 / n * torch.randn(HEADS, len(steps))]
    upstream = torch.randn(HEADS, n, 8)

    def dense(query, key, value, weight):
        logits = query @ key.mT / 8**0.5 + torch.einsum("hs,sij->hij", weight, walks.to(weight.dtype))
        return logits.where(visible, -torch.inf).softmax(-1) @ value

    def fused(query, key, value, weight):
        bias = rpe.RandomWalk(sizegen.Graph.from_scipy(matrix), weight, steps)
        bias = bias + Nothing() if in_blocks else bias
        return sizegen.attention(query, key, value, is_causal=causal, bias=bias, ptr=ptr, backend="cpu")

    def results(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))

    runs = results(fused, torch.float32), results(dense, torch.float32), results(dense, torch.float64)
    for name, ours, plain, exact in zip(("output", "q", "k", "v", "weight"), *runs, strict=True):
        # The weight's gradient is a few numbers, on which plain torch may be exact by luck. Both reach 5 roundings.
        roundings = 8 if name == "weight" else 1
        allowed = 2 * (plain - exact).abs().max() + roundings * torch.finfo().eps * exact.abs().max()
        assert (ours - exact).abs().max() <= allowed, name


GRAPHS = {
    "random": lambda: cases.random_graph(1111, 2000),
    "weighted-directed": lambda: cases.random_graph(900, 3000, both_ways=False, seed_of_weights=0),
    "grid": lambda: cases.grid(30),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", GRAPHS)
def test_whole_graphs(name, causal, kinds):
    check(GRAPHS[name](), (3, 1, 3, 0), causal=causal)
    assert kinds == ["tiled_walks"]


@pytest.mark.parametrize("instruction_set", _native.supported_instruction_sets())
def test_row_blocks_of_a_ragged_batch(instruction_set, kinds, monkeypatch):
    monkeypatch.setenv("SIZEGEN_ISA", instruction_set)
    monkeypatch.setitem(blocks.PAIRS, "cpu", 192 * HEADS * 700)
    matrix, ptr = cases.small_graphs([5, 0, 700, 1, 333, 64])
    check(matrix, (2, 3), ptr=ptr, in_blocks=True)
    assert kinds.count("tiled_walks") > 3


def test_a_streamed_block_is_cut_again_where_walks_fill_in(kinds, no_cache, monkeypatch):
    monkeypatch.setitem(blocks.BYTES, "cpu", 256 * 1024)
    check(cases.beside(cases.path(512), cases.random_graph(512, 20_000)), (2,))
    assert kinds == ["tiled_walks"] * 2 + ["walks"] * 8


def test_many_walks_into_one_node_are_summed_first(kinds):
    """Each of 40 nodes reaches one sink by 200 ways, which would round its logit 200 times."""
    sources, ways = np.arange(40), np.arange(40, 240)
    tails, heads = np.r_[sources.repeat(200), ways], np.r_[np.tile(ways, 40), [240] * 200]
    check(cases.from_edges(1700, tails, heads, both_ways=False), (2,))
    assert kinds == ["tiled_walks"]


def test_the_thread_count_changes_no_bit(kinds, no_cache):
    bias = rpe.RandomWalk(sizegen.Graph.from_scipy(GRAPHS["random"]()), torch.tensor([[0.01]]))
    tensors, before, outputs = torch.randn(3, 1, 1111, 8), torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            outputs.append(sizegen.attention(*tensors, bias=bias, backend="cpu"))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*outputs)
    assert set(kinds) == {"tiled_walks"}
