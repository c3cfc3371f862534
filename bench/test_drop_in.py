"""What a user gains or pays by switching from torch's attention: graph batches, plain calls and T5."""

import functools
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from memory import megabytes_added
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

import sizegen
from sizegen import io, rpe

GRAPHS, HEADS, MAX_DISTANCE = 256, 4, 20
FIXED_COST = 50e-6


@pytest.fixture(scope="module")
def proteins():
    """The adjacency matrix of each graph."""
    if "SIZEGEN_DATA" not in os.environ:
        pytest.skip("SIZEGEN_DATA is not set")
    data = io.read(Path(os.environ["SIZEGEN_DATA"], "graphs", "PROTEINS_full"))
    step = data.graph.walk_power(1)
    matrix = scipy.sparse.csr_array((step.values(), step.col_indices(), step.crow_indices()), step.shape)
    return [matrix[start:stop, start:stop] for start, stop in itertools.pairwise(data.ptr.tolist())]


def padded_columns(graphs):
    """Each pair's column of the table, `(B, n, n)`. Padding keys get the one after the last."""
    longest = max(graph.shape[0] for graph in graphs)
    columns = torch.full((len(graphs), longest, longest), MAX_DISTANCE + 2)
    for own, graph in zip(columns, graphs, strict=True):
        hops = scipy.sparse.csgraph.shortest_path(graph, unweighted=True)
        own[:, : len(hops)] = 0
        own[: len(hops), : len(hops)] = torch.from_numpy(
            np.where(np.isinf(hops), MAX_DISTANCE + 1, hops.clip(max=MAX_DISTANCE))
        )
    return columns


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("choice", ["random", "up-to-100-nodes"])
def test_batch_of_proteins(race, report, best_time, proteins, choice, size):
    """One layer, forward and backward. The second choice of graphs wastes less of the peer's time on padding."""
    torch.manual_seed(0)
    eligible = [graph for graph in proteins if choice == "random" or graph.shape[0] <= 100]
    graphs = [eligible[index] for index in torch.randperm(len(eligible))[:GRAPHS]]
    sizes = [graph.shape[0] for graph in graphs]
    ptr = torch.tensor([0, *itertools.accumulate(sizes)])
    edges = torch.from_numpy(np.stack(scipy.sparse.block_diag(graphs).nonzero()))
    table = torch.randn(HEADS, MAX_DISTANCE + 2, requires_grad=True)
    *features, upstream = (torch.randn(HEADS, sum(sizes), size, requires_grad=True) for _ in range(4))

    def padded(tokens):
        return pad_sequence(tokens.detach().transpose(0, 1).split(sizes), True).transpose(1, 2).contiguous()

    *padded_features, padded_upstream = (padded(x).requires_grad_() for x in (*features, upstream))
    columns, answer = padded_columns(graphs), []

    def theirs():
        extended = torch.nn.functional.pad(table, (0, 1), value=-torch.inf)
        # Of indexing, embedding and index_select, this has the fastest backward pass.
        bias = extended.index_select(1, columns.flatten()).view(HEADS, *columns.shape).transpose(0, 1)
        output = scaled_dot_product_attention(*padded_features, bias)
        answer[:] = output.detach(), *torch.autograd.grad(output, [*padded_features, table], padded_upstream)

    def ours(graph=None):
        """A new batch at every step, as in training: the graph is built and searched in the time."""
        bias = rpe.ShortestPath(graph or sizegen.Graph(edges, sum(sizes), directed=True), table)
        output = sizegen.attention(*features, bias=bias, ptr=ptr)
        return output.detach(), *torch.autograd.grad(output, [*features, table], upstream)

    peer = best_time(theirs, rounds=2)
    *per_token, of_table = ours()
    real = (torch.arange(max(sizes)) < ptr.diff()[:, None])[:, None, :, None]
    for result, expected in zip(
        [*map(padded, per_token), of_table], [answer[0] * real, *answer[1:]], strict=True
    ):
        assert (result - expected).abs().max() <= 1e-3 * expected.abs().max()
    report("nodes in the largest graph", max(sizes))
    race(ours, {"padded SDPA": peer}, target=5 if choice == "random" else None)
    known = sizegen.Graph(edges, sum(sizes), directed=True)
    report("speed-up with distances cached", peer / best_time(lambda: ours(known), 5))


@pytest.mark.parametrize("passes", ["forward", "training"])
@pytest.mark.parametrize("size", [16, 64, 128])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1),
        (1, 8, 1, 4096),
        (1, 8, 16, 4096),
        (1, 8, 128, 4096),
        (64, 8, 16, 16),
        (8, 8, 128, 128),
        (32, 8, 128, 128),
        (1, 8, 1024, 1024),
        (32, 8, 512, 512),
    ],
    ids=lambda shape: "x".join(map(str, shape)),
)
def test_plain_call(timed, best_time, report, shape, size, passes):
    """`shape` is batch, heads, queries and keys."""
    torch.manual_seed(0)
    *leading, rows, cols = shape
    features = [
        torch.randn(*leading, n, size, requires_grad=passes == "training") for n in (rows, cols, cols)
    ]
    upstream = torch.randn(*leading, rows, size)

    def step(attend):
        output = attend(*features)
        return [output, *(torch.autograd.grad(output, features, upstream) if output.requires_grad else ())]

    ours, theirs = (functools.partial(step, f) for f in (sizegen.attention, scaled_dot_product_attention))
    torch.testing.assert_close(ours(), theirs())
    # Medians over back-to-back pairs, since the clock rate and the allocator drift by more than the target's margin.
    rounds = min(500, max(7, int(0.3 / best_time(theirs, 1))))
    seconds, peer = np.transpose([(best_time(ours, 1), best_time(theirs, 1)) for _ in range(rounds)])
    timed(ours, 1)
    if rows * cols == 1:
        report("microseconds added to SDPA's", np.median(seconds - peer) * 1e6, at_most=FIXED_COST * 1e6)
    else:
        report("speed over SDPA's", np.median(peer / seconds))
        report("the same, apart from 50 us", np.median((peer + FIXED_COST) / seconds), at_least=0.9)


@pytest.mark.parametrize("passes", ["forward", "training"])
def test_fixed_cost_with_a_bias(timed, report, passes):
    features = [torch.randn(1, 1, 2, 16, requires_grad=passes == "training") for _ in range(3)]
    table = torch.randn(1, 3)

    def step():
        output = sizegen.attention(*features, bias=rpe.Offset(table))
        if output.requires_grad:
            torch.autograd.grad(output, features, output)
        return output

    bias = table[0, torch.tensor([[1, 2], [0, 1]])]
    torch.testing.assert_close(step(), scaled_dot_product_attention(*features, bias))
    report("microseconds a call", timed(step, 1000) * 1e6)


def t5_in_this_process(implementation, passes, path):
    """Saves the hidden states of 4,096 tokens, and prints the time and the memory that they took."""
    from transformers import T5EncoderModel

    sizegen.hf.register()
    attention = "sizegen" if implementation == "sizegen" else "sdpa"
    encoder = T5EncoderModel.from_pretrained("google-t5/t5-small", attn_implementation=attention).encoder
    encoder.to(torch.float64 if implementation == "float64" else torch.float32)

    def step(tokens):
        ids = torch.randint(32_000, (1, tokens), generator=torch.Generator().manual_seed(0))
        text = (ids, torch.ones_like(ids))
        with torch.set_grad_enabled(passes == "training"):
            states = encoder(*text).last_hidden_state
        if states.requires_grad:
            states.square().sum().backward()
        return states.detach()

    step(64)
    states, start = [], time.perf_counter()
    megabytes = megabytes_added(lambda: states.append(step(4096)))
    print(json.dumps({"seconds": time.perf_counter() - start, "MB added": megabytes}))
    torch.save(states[0], path)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """`t5(implementation, passes)`: the figures and the hidden states, from a process of their own."""
    if importlib.util.find_spec("transformers") is None:
        pytest.skip("transformers is not installed")
    path = tmp_path_factory.mktemp("t5") / "states.pt"

    @functools.cache
    def run(implementation, passes):
        printed = subprocess.check_output([sys.executable, __file__, implementation, passes, path])
        return json.loads(printed.splitlines()[-1]), torch.load(path)

    return run


@pytest.mark.parametrize("passes", ["forward", "training"])
def test_t5_at_4096_tokens(benchmark, report, t5, passes):
    results = {"original": t5("original", passes), "sizegen": benchmark.pedantic(t5, ("sizegen", passes))}
    _, exact = t5("float64", "forward")
    # The largest error is that of one ill-conditioned token, and differs sevenfold between torch's own two paths.
    errors = {name: float((states - exact).square().mean().sqrt()) for name, (_, states) in results.items()}
    assert errors["sizegen"] <= 2 * errors["original"]
    for name, (figures, _) in results.items():
        for what, value in (figures | {"RMS error against float64": errors[name]}).items():
            report(f"{what}, {name}", value)


if __name__ == "__main__":
    t5_in_this_process(*sys.argv[1:])
