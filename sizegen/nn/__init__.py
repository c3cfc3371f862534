"""Modules built on `sizegen.attention`. Every later release loads their `state_dict`s."""

from sizegen.nn._bounded import _BoundedLinear
from sizegen.nn._encodings import (
    Distance,
    Edges,
    Grid,
    LowRank,
    Offset,
    Radial,
    RandomWalk,
    ShortestPath,
    Window,
    Within,
)
from sizegen.nn._layer import _MLP, _Attention, _Layer
from sizegen.nn._multihead import MultiheadAttention
from sizegen.nn._transformer import Transformer

__all__ = [
    "Distance",
    "Edges",
    "Grid",
    "LowRank",
    "MultiheadAttention",
    "Offset",
    "Radial",
    "RandomWalk",
    "ShortestPath",
    "Transformer",
    "Window",
    "Within",
]

# A pickle names the class of every submodule. Under these names, it outlives a move of the files.
for _class in (*(globals()[name] for name in __all__), _Attention, _BoundedLinear, _Layer, _MLP):
    _class.__module__ = __name__
