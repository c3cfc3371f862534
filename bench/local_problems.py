"""Clouds with a given number of neighbours, and checks of local attention against float64."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import sizegen
import sizegen.io
from sizegen import rpe

NEIGHBOURS = 64


def public_file(*parts):
    if "SIZEGEN_DATA" not in os.environ:
        pytest.skip("SIZEGEN_DATA is not set")
    return Path(os.environ["SIZEGEN_DATA"], *parts)


@functools.lru_cache(1)
def _bunny():
    import trimesh

    return trimesh.load(public_file("meshes", "stanford-bunny.obj"), force="mesh")


def surface(tokens):
    """Points of the Stanford bunny in random order, and the radius that gives each about 64 neighbours."""
    import trimesh

    points = trimesh.sample.sample_surface(_bunny(), tokens, seed=0)[0]
    return torch.tensor(points, dtype=torch.float32), (NEIGHBOURS * _bunny().area / np.pi / tokens) ** 0.5


def sphere(tokens, device="cpu"):
    """The same on the unit sphere, which needs no file."""
    points = torch.randn(tokens, 3, generator=torch.Generator().manual_seed(0)).to(device)
    return torch.nn.functional.normalize(points), 2 * (NEIGHBOURS / tokens) ** 0.5


def features(tokens, heads=4, size=16, training=False, **options):
    torch.manual_seed(0)
    return [torch.randn(1, heads, tokens, size, requires_grad=training, **options) for _ in range(3)]


def empty_cache():
    """The next call plans from nothing, and keeps its plan for its own backward pass."""
    sizegen.set_cache_budget(sizegen.set_cache_budget(0))


def local(query, key, value, points, weight, radius, **options):
    empty_cache()
    bias = rpe.Within(points, radius) + rpe.Distance(points, weight)
    return sizegen.attention(query, key, value, bias=bias, **options)


def row_in_float64(row, query, key, value, points, weight, radius):
    """The row's query, as a leaf, and its output."""
    lengths = (points - points[row]).norm(dim=1)  # rounded as the op rounds them, to agree on the edge
    keys = (lengths <= radius).nonzero()[:, 0]
    q, k, v = (x.detach()[0].double() for x in (query[:, :, row, None], key[:, :, keys], value[:, :, keys]))
    bias = weight.detach()[:, None, None] * (points[keys].double() - points[row]).norm(dim=1)
    return q, (q.requires_grad_() @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1) @ v


def assert_rows_match_float64(output, *problem, rows=100):
    for row in range(rows):
        expected = row_in_float64(row, *problem)[1]
        torch.testing.assert_close(output[0, :, row, None].double(), expected, atol=1e-5, rtol=0)


def edge_list(points, radius):
    """Rows and keys of the visible pairs, sorted by row."""
    tree = KDTree(points.numpy())
    pairs = tree.sparse_distance_matrix(tree, radius, output_type="ndarray")
    order = np.argsort(pairs["i"], kind="stable")
    return torch.from_numpy(pairs["i"][order]), torch.from_numpy(pairs["j"][order])


def by_edges(query, key, value, points, weight, rows, keys):
    """As PyTorch Geometric's TransformerConv does it."""
    from torch_geometric.utils import scatter, softmax

    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
    logits = (q.index_select(0, rows) * k.index_select(0, keys)).sum(-1) / q.shape[-1] ** 0.5
    logits = logits + (points[rows] - points[keys]).norm(dim=1, keepdim=True) * weight
    messages = softmax(logits, rows, num_nodes=len(q))[..., None] * v.index_select(0, keys)
    return scatter(messages, rows, dim_size=len(q)).transpose(0, 1)[None]
