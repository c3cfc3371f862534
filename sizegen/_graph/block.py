"""What the kernels of every device are asked for, and the sparse forms of their answer."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from sizegen._graph.adjacency import Adjacency

MAX_BYTE_HOPS = 254  # a byte keeps one more value for "unreachable"


class Block(NamedTuple):
    """Some rows of an n x n encoding. Everything here has been checked, and there is at least one row.

    A row's columns are the nodes of its source's segment. With several segments, the sources are
    the consecutive nodes from `first_source` on.
    """

    adjacency: Adjacency
    sources: Tensor  # (rows,) int32, on the graph's device
    bounds: Tensor  # int64 on the CPU, of the segments from the first source's to the last's
    width: int  # of the longest of those
    first_source: int = 0


def cut_into_tiles(lengths: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tile that segments of these lengths are cut into: its segment, and its rank in that."""
    counts = -(-lengths // side)
    segment = np.arange(len(counts)).repeat(counts)
    return segment, np.arange(len(segment)) - (counts.cumsum() - counts)[segment]


class SparseRows(NamedTuple):
    """Row i is entries `starts[i]` to `starts[i + 1]`, in rising columns."""

    starts: Tensor  # (rows + 1,) int64
    columns: Tensor  # int32
    values: Tensor  # float32


class TiledWalks(NamedTuple):
    """A list of entries for each tile of pairs. sizegen/rpe/_random_walk.py gives the layout."""

    places: Tensor
    starts: Tensor
    entries: Tensor
