"""Relative positional encodings: biases on the attention logits that need no stored L x S array.

Pass one, or a sum of them, as `sizegen.attention(..., bias=...)`. A bias holds its tensors by reference and is
cheap to make, so make it in each forward pass. In every shape, H is 1 or the query's number of heads.
"""

from sizegen._bias import Bias
from sizegen.rpe._distance import Distance
from sizegen.rpe._edges import Edges
from sizegen.rpe._grid import Grid
from sizegen.rpe._low_rank import LowRank
from sizegen.rpe._offset import Offset
from sizegen.rpe._radial import Radial
from sizegen.rpe._random_walk import RandomWalk
from sizegen.rpe._shortest_path import ShortestPath
from sizegen.rpe._window import Window
from sizegen.rpe._within import Within

__all__ = [
    "Bias",
    "Distance",
    "Edges",
    "Grid",
    "LowRank",
    "Offset",
    "Radial",
    "RandomWalk",
    "ShortestPath",
    "Window",
    "Within",
]

# Pickles then hold the public names, and outlive a move of the files.
for _name in __all__:
    globals()[_name].__module__ = __name__
