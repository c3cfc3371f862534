"""Graphs of many shapes as SciPy matrices, and what SciPy says of them."""

import functools

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse import csgraph

from sizegen._graph.block import TiledWalks


def from_edges(n, tails, heads, *, both_ways=True, seed_of_weights=None):
    matrix = sp.csr_array((np.ones(len(tails)), (tails, heads)), shape=(n, n))
    matrix = sp.csr_array((matrix + matrix.T if both_ways else matrix) > 0).astype(np.float64)
    if seed_of_weights is not None:
        matrix.data = np.random.default_rng(seed_of_weights).uniform(0.1, 3, matrix.nnz)
    return matrix


def random_graph(n, edges, seed=0, **options):
    return from_edges(n, *np.random.default_rng(seed).integers(0, n, (2, edges)), **options)


def path(n, **options):
    return from_edges(n, np.arange(n - 1), np.arange(1, n), **options)


def grid(side, **options):
    nodes = np.arange(side * side).reshape(side, side)
    tails = np.concatenate([nodes[:-1].ravel(), nodes[:, :-1].ravel()])
    return from_edges(
        side * side, tails, np.concatenate([nodes[1:].ravel(), nodes[:, 1:].ravel()]), **options
    )


def hubs(n, edges, **options):
    rng = np.random.default_rng(1)
    return from_edges(n, rng.integers(0, n, edges), (n * rng.random(edges) ** 5).astype(int), **options)


def chain_of_cycles(n):
    """Deep and directed, with many strong components."""
    back = np.arange(4, n, 7)
    tails, heads = np.r_[np.arange(n - 1), back], np.r_[np.arange(1, n), back - 4]
    return shuffled(from_edges(n, tails, heads, both_ways=False))


def shuffled(matrix):
    order = np.random.default_rng(2).permutation(matrix.shape[0])
    return matrix[order][:, order]


def beside(*matrices):
    return sp.csr_array(sp.block_diag(matrices))


_MAKERS = {
    "one-node": lambda: sp.csr_array((1, 1)),
    "no-edges": lambda: sp.csr_array((70, 70)),
    "random": lambda: random_graph(1500, 4000),
    "scattered": lambda: random_graph(1100, 600),
    "directed": lambda: random_graph(700, 1500, both_ways=False),
    "weighted": lambda: random_graph(600, 2000, seed_of_weights=3),
    "weighted-directed": lambda: random_graph(333, 2000, both_ways=False, seed_of_weights=4),
    "dense": lambda: random_graph(300, 30_000, seed_of_weights=5),
    "hubs": lambda: hubs(1300, 5000),
    "directed-hubs": lambda: hubs(900, 5000, both_ways=False),
    "grid": lambda: grid(31),
    "long-path": lambda: beside(path(600), path(5)),
    "broom": lambda: shuffled(beside(path(300), random_graph(400, 1500), path(1))),
    "one-way-path": lambda: path(400, both_ways=False),
    "cycles": lambda: chain_of_cycles(500),
}
NAMES = list(_MAKERS)


@functools.cache
def case(name):
    return _MAKERS[name]()


def small_graphs(sizes, **options):
    """A batch and its segment bounds."""
    parts = [random_graph(n, 3 * n // 2, seed, **options) for seed, n in enumerate(sizes) if n]
    return beside(*parts), torch.tensor(np.r_[0, np.cumsum(sizes)])


def distances(matrix, sources):
    hops = csgraph.dijkstra(matrix, unweighted=True, indices=np.asarray(sources))
    return np.where(np.isinf(hops), -1, hops).astype(np.int64)


def capped(hops, cap):
    return np.where(hops < 0, cap + 1, np.minimum(hops, cap))


def walks(matrix, sources, k):
    degree = matrix.sum(axis=1)
    transition = sp.diags_array(1 / np.where(degree > 0, degree, 1)) @ matrix
    mass = np.zeros((len(sources), matrix.shape[0]))
    mass[np.arange(len(sources)), np.asarray(sources)] = 1
    for _ in range(k):
        mass = mass @ transition
    return mass


def within_segments(full, rows, segments):
    """Full rows cut down to their segments, the mask of the defined entries, and the segments' sizes."""
    bounds = segments.numpy()
    segment = bounds.searchsorted(np.asarray(rows), side="right") - 1
    sizes = np.diff(bounds)[segment, None]
    offsets = np.arange(sizes.max())
    columns = np.minimum(bounds[segment, None] + offsets, full.shape[1] - 1)
    return np.take_along_axis(full, columns, axis=1), offsets < sizes, sizes


def as_dense(panel, widths):
    """(steps, rows, widest). `widths` is the size of each row's segment, or one size for all."""
    if not isinstance(panel, TiledWalks):
        return panel.cpu().numpy()
    places, starts, entries = (tensor.numpy() for tensor in panel)
    widths = np.broadcast_to(np.ravel(widths), len(places))
    dense = np.zeros((len(starts), starts.shape[1] * 64, widths.max()))
    for band, width in dict(zip(places // 64, widths, strict=True)).items():
        for step, bounds in enumerate(starts[:, band, : -(-width // 64) + 1]):
            cells, bits = entries[bounds[0] : bounds[-1]].T
            tiles = np.arange(len(bounds) - 1).repeat(np.diff(bounds))
            np.add.at(dense[step], (64 * band + cells % 64, 64 * tiles + cells // 64), bits.view(np.float32))
    return dense[:, places].astype(np.float32)


def assert_walks_close(actual, expected, k):
    """Each step rounds the probabilities and a short sum of positive terms; nothing cancels."""
    np.testing.assert_allclose(actual, expected, rtol=4 * (k + 1) * np.finfo(np.float32).eps, atol=1e-36)
