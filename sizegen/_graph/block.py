"""What the kernels of every device are asked for, and the sparse form of their answer."""

from typing import NamedTuple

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


class SparseWalks(NamedTuple):
    """Row i of step s is entries `starts[s, i]` to `starts[s, i + 1]`, in rising columns."""

    starts: Tensor  # (steps, rows + 1) int64
    columns: Tensor  # int32
    values: Tensor  # float32
