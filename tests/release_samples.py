"""The objects in tests/samples, and what is computed from each. Only the public interface is used.

Run as a script, this writes the samples of whichever sizegen Python finds:

    PYTHONPATH=RELEASE_CHECKOUT python tests/release_samples.py tests/samples/RELEASE

Samples of a release are never written again. Pickles name this module's classes, so those keep their names.
"""

import functools
import math
import pickle
import sys
from pathlib import Path

import torch

import sizegen
from sizegen import Graph, domains, nn, rpe

TOKENS, HEADS, WIDTH = 7, 2, 4


def numbers(*shape, phase=0.0):
    """Irregular values that depend on no random generator."""
    return torch.sin(torch.arange(math.prod(shape)).double() ** 2 + phase).float().reshape(shape)


def points():
    return numbers(TOKENS, 3, phase=1)


def graph(*, weighted=False, directed=False):
    edges = [[0, 1, 2, 3, 3, 4], [1, 2, 0, 2, 4, 5]]
    return Graph(edges, TOKENS, weight=[1, 2, 3, 4, 5, 6] if weighted else None, directed=directed)


def parameter(*shape):
    return torch.nn.Parameter(numbers(*shape, phase=2))


class Stored(rpe.Bias):
    """A user's own encoding, which calls no constructor of its base."""

    def __init__(self, values):
        self.values = values

    def block(self, rows, cols):
        return self.values[:, rows, cols]


class Doubled(rpe.Distance):
    """A user's variant of a built-in encoding."""

    def block(self, rows, cols):
        return 2 * super().block(rows, cols)


BIASES = {
    "distance": lambda: rpe.Distance(points(), parameter(HEADS)),
    "distance-across": lambda: rpe.Distance(points(), parameter(HEADS), key_points=numbers(TOKENS, 3)),
    "radial": lambda: rpe.Radial(points(), parameter(HEADS, 4), 1.5),
    "low-rank": lambda: rpe.LowRank(parameter(HEADS, TOKENS, 2), numbers(TOKENS, 2)),
    "offset": lambda: rpe.Offset(parameter(HEADS, 5), query_start=1),
    "random-walk": lambda: rpe.RandomWalk(graph(weighted=True), parameter(HEADS, 2), (1, 3)),
    "shortest-path": lambda: rpe.ShortestPath(graph(directed=True), parameter(HEADS, 4)),
}
COMPOSITE_BIASES = {
    "sum": lambda: BIASES["radial"]() + BIASES["offset"]() + BIASES["random-walk"](),
    "own-biases": lambda: Stored(parameter(HEADS, TOKENS, TOKENS)) + Doubled(points(), parameter(HEADS)),
}
GRAPHS = {"graph": graph, "graph-directed-weighted": lambda: graph(weighted=True, directed=True)}
DOMAINS = {
    "point-set": lambda: domains.PointSet(points()),
    "large-graph": lambda: domains.LargeGraph(graph()),
    "block-model": lambda: domains.BlockModel([[0.8, 0.1], [0.1, 0.4]]),
}


def every_encoding():
    of_tokens = [nn.Distance(HEADS), nn.Radial(HEADS, 1.5, 3), nn.LowRank(HEADS, 3), nn.Offset(HEADS, 2)]
    return [*of_tokens, nn.RandomWalk(HEADS, (1, 2)), nn.ShortestPath(HEADS, 2)]


MODULES = {
    "transformer": lambda: nn.Transformer(3, WIDTH, 2, depth=1, num_heads=HEADS, encodings=every_encoding()),
    "transformer-bounded": lambda: nn.Transformer(
        3, WIDTH, 2, num_heads=HEADS, cap=1.0, rank=1, norm=False, pool=None
    ),
    "multihead": lambda: nn.MultiheadAttention(WIDTH, HEADS),
    "multihead-across": lambda: nn.MultiheadAttention(WIDTH, HEADS, kdim=3, vdim=3, add_bias_kv=True),
}
MAKERS = BIASES | COMPOSITE_BIASES | GRAPHS | DOMAINS | MODULES


@functools.singledispatch
def results(bias):
    """The tensors that a sample gives when it is used."""
    query, key, value = (numbers(HEADS, TOKENS, WIDTH, phase=phase) for phase in (3, 4, 5))
    output = sizegen.attention(query.requires_grad_(), key, value, bias=bias)
    # The documented attributes stay readable, and gradients reach them.
    held = [getattr(bias, name, None) for name in ("weight", "table", "left")]
    leaves = [query, *(tensor for tensor in held if tensor is not None)]
    block = bias.block(slice(1, 4), slice(0, TOKENS))
    return [output, block, *torch.autograd.grad(output.square().sum(), leaves)]


@results.register
def _(graph: Graph):
    facts = torch.tensor([graph.num_nodes, graph.num_edges, graph.directed])
    bias = rpe.RandomWalk(graph, numbers(HEADS, 1)) + rpe.ShortestPath(graph, numbers(HEADS, 4))
    return [facts, graph.shortest_paths(), graph.walk_power(2).to_dense(), *results(bias)]


@results.register
def _(domain: domains.Domain):
    return [domain.quadrature(16).features, torch.tensor(list(repr(domain).encode()), dtype=torch.uint8)]


@results.register
def _(module: torch.nn.Module):
    if isinstance(module, nn.MultiheadAttention):
        keys = numbers(TOKENS, module.kdim, phase=3)
        output = module(numbers(TOKENS, WIDTH), keys, keys)[0]
    else:
        encoded = any("encodings" in name for name in module.state_dict())
        inputs = {"points": points(), "factors": points(), "graph": graph()} if encoded else {}
        output = module(numbers(TOKENS, 3), **inputs)
    gradients = torch.autograd.grad(output.square().sum(), list(module.parameters()))
    return [output, torch.cat([gradient.flatten() for gradient in gradients])]


def write(folder):
    folder.mkdir(parents=True)
    expected = {}
    for name, make in MAKERS.items():
        sample = make()
        if name in MODULES:
            for phase, tensor in enumerate(sample.state_dict().values()):
                tensor.copy_(numbers(*tensor.shape, phase=phase))
            torch.save(sample.state_dict(), folder / f"{name}.state.pt")
        torch.save(sample, folder / f"{name}.pt")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample))
        expected[name] = [tensor.detach().clone() for tensor in results(sample)]
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    import release_samples  # so that pickles name this module, and not __main__

    release_samples.write(Path(sys.argv[1]))
