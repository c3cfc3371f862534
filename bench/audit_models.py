"""Models whose behaviour under a growing input follows from how they are made."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from scipy.spatial import cKDTree

import sizegen
from sizegen import domains

TRAIN_SIZE, TARGET_SIZE = 256, 4096


class Known(NamedTuple):
    """`converges` and `transfers` are None where the model is too near the threshold to have a right answer."""

    model: Callable[..., torch.Tensor]
    converges: bool | None
    transfers: bool | None
    domain: Any = "torus"
    arguments: dict[str, Any] | None = None


_GENERATOR = torch.Generator().manual_seed(0)
_EMBEDDING, _READOUT = torch.randn(4, 16, generator=_GENERATOR), torch.randn(16, 4, generator=_GENERATOR) / 4


def _encoded(tokens):
    return (tokens.features @ _EMBEDDING).relu()


def pooled_encoder(tokens):
    return _encoded(tokens).mean(0).tanh() @ _READOUT


def distance_attention(tokens):
    """Of 8 queries: the first tokens, which `probes` holds fixed."""
    x, points = tokens.features[None], tokens.points
    bias = sizegen.rpe.Distance(points[:8], -torch.ones(1), key_points=points)
    return torch.cat([sizegen.attention(x[:, :8], x, x, bias=bias)[0], x[0, 8:]])


def neighbour_distances(tokens):
    return torch.from_numpy(cKDTree(tokens.points).query(tokens.points, 2)[0][:, 1])


def edge_density(tokens):
    return torch.tensor(2 * tokens.graph.num_edges / (len(tokens) * (len(tokens) - 1)))


def mean_degree(tokens):
    return torch.tensor(2 * tokens.graph.num_edges / len(tokens))


def _plus(drift):
    return lambda tokens: pooled_encoder(tokens) + drift(len(tokens))


_THIN_BLOCKS = domains.BlockModel([[0.008, 0.001], [0.001, 0.004]])

# Where a model transfers, its mean moves by O(1 / n) and its scatter is O(1 / sqrt(n)). The pooled encoder's
# scatter at 256 tokens is about 0.045, and adding c log n to its four outputs moves them by 5.5 c. The mean
# degree's scatter is 1 / 16, and c log n moves it by 2.8 c.
KNOWN = {
    "mean point": Known(lambda t: t.points.mean(0), True, True),
    "one mean coordinate": Known(lambda t: t.points[:, 0].mean(), True, True),
    "pooled encoder": Known(pooled_encoder, True, True),
    "standard deviation": Known(lambda t: t.points.std(0), True, True),
    "median": Known(lambda t: t.points.median(0).values, True, True),
    "attention, 8 probes": Known(distance_attention, True, True, arguments={"probes": 8}),
    "edge density": Known(edge_density, True, True, _THIN_BLOCKS),
    "mean degree at alpha = 0": Known(mean_degree, True, True, domains.load("constant", alpha=0)),
    "max pooling": Known(lambda t: _encoded(t).amax(0), True, None),
    "nearest-neighbour distance": Known(lambda t: neighbour_distances(t).mean(), True, False),
    "encoder + n^-0.4": Known(_plus(lambda n: n**-0.4), True, False),
    "encoder + 0.02 log n": Known(_plus(lambda n: 0.02 * math.log(n)), False, False),
    "encoder + 0.012 log n": Known(_plus(lambda n: 0.012 * math.log(n)), False, False),
    "encoder + 0.005 log n": Known(_plus(lambda n: 0.005 * math.log(n)), False, True),
    "encoder + 0.001 log n": Known(_plus(lambda n: 0.001 * math.log(n)), False, True),
    "sum pooling": Known(lambda t: _encoded(t).sum(0), False, False),
    "centred sum": Known(lambda t: t.points.sum(0), False, False),
    "log-sum-exp pooling": Known(lambda t: _encoded(t).logsumexp(0), False, False),
    "mean degree at alpha = 0.2": Known(mean_degree, False, False, domains.load("constant", alpha=0.2)),
    "mean degree + 0.02 log n": Known(
        lambda t: mean_degree(t) + 0.02 * math.log(len(t)), False, None, domains.load("constant", alpha=0)
    ),
    "first token": Known(lambda t: t.points[0], False, None),
}
