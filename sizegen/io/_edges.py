"""From the edges of any format to a graph, with errors in the file's own node ids."""

import warnings
from typing import Any

import numpy as np
import torch

from sizegen._graph import Graph
from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphFile
from sizegen.io._source import Source

# Some formats declare their nodes without listing them, so the size of the file does not bound them.
_MAX_DECLARED_NODES = 20_000_000
_OR_IGNORE = "or pass --unweighted to ignore the weights"


def require_few_nodes(count: int) -> None:
    if count > _MAX_DECLARED_NODES:
        raise ValueError(f"the header declares {count:,} nodes, over the limit of {_MAX_DECLARED_NODES:,}")


def declared_nodes(count: int, first_id: int = 1) -> np.ndarray:
    require_few_nodes(count)
    return np.arange(first_id, first_id + count)


def node_indices(ids: np.ndarray, count: int, first_id: int = 1, noun: str = "node") -> np.ndarray:
    """The file's ids as int64 from 0."""
    if (bad := ids[~((ids >= first_id) & (ids < first_id + count) & (ids == np.floor(ids)))]).size:
        raise ValueError(f"{noun} {bad[0]:.15g} is out of range: {first_id} to {first_id + count - 1}")
    return ids.astype(np.int64) - first_id


def number_nodes(ends: np.ndarray) -> np.ndarray:
    """Replace the ids in `ends` by their ranks, and return the distinct ids in order."""
    lowest, highest = int(ends.min()), int(ends.max())
    if highest - lowest > 4 * ends.size:
        node_ids, ends[:] = np.unique(ends, return_inverse=True)
        return node_ids
    # A table over the range of ids saves sorting the edges.
    ends -= lowest
    is_used = np.zeros(highest - lowest + 1, dtype=bool)
    is_used[ends] = True
    if not is_used.all():
        np.take(np.cumsum(is_used) - 1, ends, out=ends, mode="clip")
    return np.flatnonzero(is_used) + lowest


def build_graph(
    source: Source, ends: np.ndarray, weights: np.ndarray | None, node_ids: np.ndarray, is_arc: Any = None
) -> GraphFile:
    """`ends` is (2, m), and indexes `node_ids`. `is_arc` is whether the file directs each edge, if it says."""
    if not len(node_ids):
        raise ValueError("the graph has no nodes")
    notes, directed = source.notes, source.options.directed or bool(np.any(is_arc))
    if weights is not None and (not source.options.weighted or (weights == 1).all()):
        weights = None
    if is_arc is None and not directed:
        notes.append("Read the edges as undirected; --directed keeps their directions.")
    if is_arc is not None and directed and (mirror := ~np.asarray(is_arc) & (ends[0] != ends[1])).any():
        notes.append(f"Made {counted(mirror.sum(), 'undirected edge')} run both ways in a directed graph.")
        ends = np.hstack([ends, ends[::-1, mirror]])
        weights = None if weights is None else np.concatenate([weights, weights[mirror]])
    if weights is not None:
        _check_weights(ends, weights, node_ids, directed)
        if zeros := int((weights == 0).sum()):
            notes.append(f"Kept {counted(zeros, 'edge')} of weight 0, for distances but not for walks.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "parallel edges")  # the notes tell of them
        graph = Graph(torch.from_numpy(ends), len(node_ids), weight=weights, directed=directed)
    if repeats := ends.shape[1] - graph.num_edges:
        reversals = "" if directed else ", counting those listed both ways"
        notes.append(f"Dropped {counted(repeats, 'repeated edge')}{reversals}.")
    return GraphFile(graph, node_ids, tuple(notes))


def _check_weights(ends: np.ndarray, weights: np.ndarray, node_ids: np.ndarray, directed: bool) -> None:
    def edge(index: int) -> str:
        return "the edge from {} to {}".format(*map(quoted, node_ids[ends[:, index]]))

    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        bad, rule = int(is_valid.argmin()), "weights must be finite and not negative"
        raise ValueError(
            f"{edge(bad)} has the weight {weights[bad]:.15g}, but {rule}; correct it, {_OR_IGNORE}"
        )
    if (weights == weights[0]).all():
        return
    tails, heads = ends if directed else (ends.min(axis=0), ends.max(axis=0))
    order = np.argsort(keys := tails * len(node_ids) + heads)
    if (is_clash := (np.diff(keys[order]) == 0) & (np.diff(weights[order]) != 0)).any():
        first, second = sorted(order[is_clash.argmax() :][:2])
        raise ValueError(
            f"{edge(first)} is repeated with different weights, {weights[first]:.15g} and "
            f"{weights[second]:.15g}; {'pass --directed, ' if ends[0, first] != ends[0, second] else ''}"
            f"combine the repeats into one row (by their sum, say), {_OR_IGNORE}"
        )
