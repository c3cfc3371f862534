"""From the edges of any format to a graph, with errors in the file's own node ids."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sizegen._graph import Graph
from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphFile

_OR_IGNORE = "or pass --unweighted to ignore the weights"


def build_graph(
    ends: NDArray[np.int64],
    weights: NDArray[np.float64] | None,
    node_ids: NDArray[Any],
    directed: bool,
    notes: list[str],
) -> GraphFile:
    """`ends` is (2, m), and indexes `node_ids`."""
    if not len(node_ids):
        raise ValueError("the graph has no nodes")
    if weights is not None:
        _check_weights(ends, weights, node_ids, directed)
        if zeros := int((weights == 0).sum()):
            notes.append(f"Kept {counted(zeros, 'edge')} of weight 0, for distances but not for walks.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "parallel edges")  # the notes tell of them
        graph = Graph(
            torch.from_numpy(ends),
            len(node_ids),
            weight=None if weights is None or (weights == 1).all() else torch.from_numpy(weights),
            directed=directed,
        )
    if repeats := ends.shape[1] - graph.num_edges:
        reversals = "" if directed else ", counting those listed both ways"
        notes.append(f"Dropped {counted(repeats, 'repeated edge')}{reversals}.")
    return GraphFile(graph, node_ids, tuple(notes))


def number_nodes(ends: NDArray[np.int64]) -> NDArray[np.int64]:
    """Replace the ids in `ends` by their ranks, and return the distinct ids in order."""
    lowest, highest = int(ends.min()), int(ends.max())
    if highest - lowest > 4 * ends.size:
        node_ids, ranks = np.unique(ends, return_inverse=True)
        ends[:] = ranks.reshape(ends.shape)
        return node_ids
    # A table over the range of ids saves sorting the edges.
    ends -= lowest
    is_used = np.zeros(highest - lowest + 1, dtype=bool)
    is_used[ends] = True
    ranks = np.cumsum(is_used) - 1
    for row in ends:
        row[:] = ranks[row]
    return np.flatnonzero(is_used) + lowest


def _check_weights(
    ends: NDArray[np.int64], weights: NDArray[np.float64], node_ids: NDArray[Any], directed: bool
) -> None:
    def edge(index: int) -> str:
        source, target = node_ids[ends[:, index]]
        return f"the edge from {quoted(source)} to {quoted(target)}"

    bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if bad.size:
        raise ValueError(
            f"{edge(bad[0])} has the weight {weights[bad[0]]:.15g}, but weights must be finite and not "
            f"negative; correct it, {_OR_IGNORE}"
        )
    if (weights == weights[:1]).all():
        return
    source, target = ends if directed else (ends.min(axis=0), ends.max(axis=0))
    keys = source * len(node_ids) + target
    order = np.argsort(keys)
    clashes = np.flatnonzero((np.diff(keys[order]) == 0) & (np.diff(weights[order]) != 0))
    if clashes.size:
        first, second = sorted(order[clashes[0] : clashes[0] + 2])
        is_reversed = ends[0, first] != ends[0, second]
        raise ValueError(
            f"{edge(first)} is repeated with different weights, {weights[first]:.15g} and "
            f"{weights[second]:.15g}; {'pass --directed, ' if is_reversed else ''}"
            f"combine the repeats into one row (by their sum, say), {_OR_IGNORE}"
        )
