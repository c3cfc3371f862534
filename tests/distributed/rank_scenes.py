"""Calls over all tokens, and their comparison with one process in float64."""

import itertools
import math

import torch
import torch.distributed as dist
from torch.nn.attention.bias import causal_lower_right

import sizegen
from sizegen import rpe

TOKENS, HEADS = 203, 4
PTR = [0, 0, 30, 31, 150, 150, 190, TOKENS]
KEY_PTR = [0, 4, 4, 70, 90, 100, 100, 111]


class Scene:
    """Gives the same numbers in any dtype, and remembers the tensors that should get gradients."""

    def __init__(self, dtype):
        self.dtype, self.leaves = dtype, []
        self.generator = torch.Generator().manual_seed(0)

    def fixed(self, *shape):
        return torch.randn(shape, generator=self.generator).bfloat16().to(self.dtype)

    def trained(self, *shape, of=lambda x: x):
        self.leaves.append(of(self.fixed(*shape)).requires_grad_())
        return self.leaves[-1]

    def points(self, tokens=TOKENS):
        """Along a line, so that far shares are hidden from each other."""
        return self.trained(tokens, 3, of=lambda x: x / 4 + torch.arange(tokens)[:, None] / 16)

    def masses(self, *shape):
        return self.trained(*shape, of=lambda x: (3 * x).clamp(min=0))

    def graph(self, bounds=(0, TOKENS), directed=False):
        edges = []
        for first, stop in itertools.pairwise(bounds):
            sources = torch.arange(first, stop).repeat(2)
            steps = torch.randint(-9, 10, sources.shape, generator=self.generator)
            edges.append(torch.stack([sources, (sources + steps).clamp(first, max(first, stop - 1))]))
        return sizegen.Graph(torch.cat(edges, 1), bounds[-1], directed=directed)

    def hops(self, reach=None, **graph):
        table = self.trained(HEADS, 7)
        table = table if reach is None else table.masked_fill(torch.arange(7) > reach, -math.inf)
        return rpe.ShortestPath(self.graph(**graph), table)

    def edges(self, bounds=(0, TOKENS), key_bounds=(0, TOKENS)):
        rows, keys = (torch.repeat_interleave(torch.tensor(own).diff()) for own in (bounds, key_bounds))
        pairs = (rows[:, None] == keys).nonzero()
        chosen = torch.randint(len(pairs), (3000,), generator=self.generator)
        return rpe.Edges(pairs[chosen].T, self.trained(3000, HEADS))

    def grid(self, *shape, **options):
        coords = torch.randint(12, (TOKENS, 2), generator=self.generator)
        return rpe.Grid(coords, self.trained(*shape), **options)

    def cell(self, *batch):
        return self.trained(*batch, 3, 3, of=lambda x: x / 8 + torch.diag(torch.tensor([13, 6, 6])))

    def own_bias(self, keys=None):
        points = self.points()
        return Gaussian(points, points if keys is None else self.points(keys), self.trained(HEADS))


class Gaussian(rpe.Bias):
    """It reads a leaf, and a tensor that is computed from that leaf."""

    def __init__(self, points, key_points, height):
        self.points, self.key_points, self.height, self.width = points, key_points, height, height.exp()

    def block(self, rows, cols):
        squares = (self.points[rows, None] - self.key_points[cols]).square().sum(-1)
        return self.height[:, None, None] * torch.exp(-squares / self.width[:, None, None])


def _lowest_rows(scene):
    """Rows of finfo.min attend uniformly, however the keys are shared out."""
    mask = scene.fixed(TOKENS, TOKENS)
    mask[::7], mask[3::7] = torch.finfo(scene.dtype).min, -math.inf
    return {"attn_mask": mask}


def _functions(scene, **others):
    slope, shift, kind = scene.trained(HEADS), scene.trained(TOKENS), torch.arange(TOKENS) // 50
    return {
        "score_mod": lambda s, b, h, i, j: (
            2 * torch.tanh(s / 2) + slope[h] * (i - j) / 64 + shift[j] * (b + 1) / 4
        ),
        "mask_mod": lambda b, h, i, j: (kind[i] == kind[j]) | (j % 9 == 0),
        **others,
    }


def _table_function(scene):
    table = scene.trained(TOKENS, TOKENS)
    return {"score_mod": lambda s, b, h, i, j: s * table[i, j]}


def _nan_where_hidden(scene):
    slope = scene.trained(HEADS)
    return {"score_mod": lambda s, b, h, i, j: s + slope[h] * torch.log(1.0 + i - j), "is_causal": True}


def _unfused_function(scene, **others):
    shift, floor = scene.trained(TOKENS), scene.trained(len(PTR), of=lambda x: x.abs() + 1)

    def score_mod(s, b, h, i, j):
        return torch.special.xlog1py(torch.special.ndtr(s + shift[i] * shift[j]), floor[b])

    return {
        "score_mod": score_mod,
        **others,
    }


def _ragged(**options):
    return {"ptr": torch.tensor(PTR), "batch": (), **options}


def _latent(**options):
    return _ragged(key_ptr=torch.tensor(KEY_PTR), keys=KEY_PTR[-1], **options)


# Besides the options of the call: "batch", "keys", "key_heads" and "value_size" shape its features.
SCENES = {
    "plain": lambda s: {},
    "causal-grouped": lambda s: {"is_causal": True, "enable_gqa": True, "key_heads": 2, "scale": 0.7},
    "offset-causal": lambda s: {"bias": rpe.Offset(s.trained(HEADS, 81)), "is_causal": True},
    "window-offset": lambda s: {
        "bias": rpe.Window(9, 4, query_start=3) + rpe.Offset(s.trained(1, 9), query_start=2)
    },
    "cross-lower-right": lambda s: {
        "attn_mask": causal_lower_right(TOKENS, 260),
        "keys": 260,
        "value_size": 5,
    },
    "distance-low-rank": lambda s: {
        "bias": rpe.Distance(s.points(), s.trained(HEADS))
        + rpe.LowRank(s.trained(HEADS, TOKENS, 2), s.trained(HEADS, TOKENS, 2))
    },
    "within-lse": lambda s: {"bias": rpe.Within(s.points(), 2.01, smooth=True), "return_lse": True},
    "bool-mask": lambda s: {"attn_mask": (s.fixed(2, 1, TOKENS, TOKENS) > 0).tril(20)},
    "trained-mask": lambda s: {"attn_mask": s.trained(2, 1, 1, TOKENS)},
    "broadcast-mask": lambda s: {"attn_mask": s.trained(2, 1, 1, TOKENS, TOKENS), "batch": (2, 2)},
    "lowest-rows": _lowest_rows,
    "masses-lse": lambda s: {"weights": s.masses(2, TOKENS), "return_lse": True},
    "masses-mean": lambda s: {"weights": s.masses(2, TOKENS), "pool": "mean"},
    "mean-lse": lambda s: {"pool": "mean", "return_lse": True, "bias": rpe.Offset(s.trained(HEADS, 9))},
    "key-masses-sum": lambda s: {"key_weights": s.masses(90), "keys": 90, "pool": "sum"},
    "ragged-causal": lambda s: _ragged(is_causal=True, bias=rpe.Offset(s.trained(HEADS, 81))),
    "ragged-masses-sum": lambda s: _ragged(weights=s.masses(TOKENS), pool="sum", return_lse=True),
    "ragged-masses-mean": lambda s: _ragged(weights=s.masses(TOKENS), pool="mean"),
    "latent": lambda s: _latent(key_weights=s.masses(KEY_PTR[-1]), bias=rpe.Offset(s.trained(HEADS, 301))),
    "latent-own-bias": lambda s: _latent(bias=s.own_bias(KEY_PTR[-1]), pool="mean"),
    "latent-edges": lambda s: _latent(bias=s.edges(PTR, KEY_PTR)),
    "grid": lambda s: {"bias": s.grid(HEADS, 2, 9) + s.grid(HEADS, 5, 7, joint=True)},
    "periodic-within": lambda s: {"bias": rpe.Within(s.points(), 2.01, smooth=True, cell=s.cell())},
    "ragged-cells": lambda s: _ragged(
        bias=rpe.Distance(s.points(), s.trained(HEADS), cell=s.cell(len(PTR) - 1))
    ),
    "typed-cubic": lambda s: {
        "bias": rpe.Radial(
            s.points(), s.trained(HEADS, 3, 3, 6), 4.0, types=torch.arange(TOKENS) % 3, interpolation="cubic"
        )
    },
    "edges": lambda s: {"bias": s.edges() + rpe.Offset(s.trained(HEADS, 81))},
    "graphs": lambda s: {"bias": s.hops() + rpe.RandomWalk(s.graph(), s.trained(HEADS, 2) / 16, (1, 3))},
    "ragged-graphs": lambda s: _ragged(
        bias=s.hops(bounds=PTR) + rpe.RandomWalk(s.graph(PTR), s.trained(HEADS, 1) / 16)
    ),
    "few-hops-directed": lambda s: {"bias": s.hops(2, directed=True) + rpe.Offset(s.trained(HEADS, 9))},
    "ragged-few-hops": lambda s: _ragged(bias=s.hops(3, bounds=PTR), is_causal=True),
    "own-bias": lambda s: {"bias": s.own_bias() + s.hops(2), "is_causal": True},
    "ragged-own-bias": lambda s: _ragged(bias=s.own_bias()),
    "functions": _functions,
    "ragged-functions": lambda s: _functions(s, **_ragged()),
    "function-of-a-table": _table_function,
    "function-nan-where-hidden": _nan_where_hidden,
    "function-and-own-bias": lambda s: _functions(s, bias=s.own_bias(), is_causal=True),
    "unfused-function": lambda s: _unfused_function(s, enable_gqa=True, key_heads=2),
    "ragged-unfused-function": lambda s: _unfused_function(s, **_ragged(is_causal=True)),
    "many-segments-own-bias": lambda s: {
        "ptr": torch.tensor([*range(0, TOKENS, 5), TOKENS]),
        "batch": (),
        "bias": s.own_bias(),
    },
}


def share(tokens, parts, group):
    """This rank's tokens, where `parts` gives the ranks' proportions."""
    rank = dist.get_rank(group)
    return slice(*(tokens * sum(parts[:end]) // sum(parts) for end in (rank, rank + 1)))


def _results(name, dtype, attend):
    """The outputs, and the gradients of the features and of the scene's leaves."""
    scene = Scene(torch.promote_types(dtype, torch.float32))
    options = SCENES[name](scene)
    batch, keys = options.pop("batch", (2,)), options.pop("keys", TOKENS)
    key_heads, value_size = options.pop("key_heads", HEADS), options.pop("value_size", 8)
    shapes = (HEADS, TOKENS, 8), (key_heads, keys, 8), (key_heads, keys, value_size)
    features = [scene.fixed(*batch, *shape).to(dtype) for shape in shapes]
    if "weights" in options:
        features = [x.masked_fill(options["weights"][..., None, :, None] == 0, math.nan) for x in features]
    features = [x.requires_grad_() for x in features]
    outputs, rows = attend(features, options)
    output, *lse = outputs if options.get("return_lse") else [outputs]
    if options.get("pool"):
        loss = (output * scene.fixed(*output.shape)).sum()
    else:
        loss = (output * scene.fixed(*batch, HEADS, TOKENS, value_size)[..., rows, :]).sum()
    for own in lse:
        loss = loss + (own.nan_to_num(neginf=0) * scene.fixed(*batch, HEADS, TOKENS)[..., rows]).sum()
    gradients = torch.autograd.grad(loss, features + scene.leaves)
    return options, [output, *(own[..., None] for own in lse), *gradients]


def compare(group, name, row_parts, key_parts, dtype=torch.float32, backend="auto"):
    def in_one_process(features, options):
        return sizegen.attention(*features, **options, backend="reference"), slice(None)

    def across_ranks(features, options):
        own = [x[..., share(x.shape[-2], parts, group), :] for x, parts in zip(features, sides, strict=True)]
        return sizegen.distributed.attention(*own, group=group, **options, backend=backend), rows

    sides, rows = (row_parts, key_parts, key_parts), share(TOKENS, row_parts, group)
    options, expected = _results(name, torch.float64, in_one_process)
    _, found = _results(name, dtype, across_ranks)
    assert found[0].dtype == dtype
    first = 2 if options.get("return_lse") else 1
    cuts = [None if options.get("pool") else row_parts, *[row_parts] * (first - 1), *sides]
    tolerance = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 2e-2}[dtype]
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        scale = max(1, float(theirs.detach().nan_to_num(neginf=0).abs().max()))
        if index < len(cuts) and cuts[index] is not None:
            tokens = share(theirs.shape[-2], cuts[index], group)
            ours, theirs = ours if index < first else ours[..., tokens, :], theirs[..., tokens, :]
        torch.testing.assert_close(
            ours.double(),
            theirs,
            rtol=0,
            atol=tolerance * scale,
            msg=lambda text, index=index: f"{index}: {text}",
        )
