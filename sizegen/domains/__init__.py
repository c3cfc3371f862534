"""Continuous domains, whose samples are the inputs of every size: surfaces, point clouds and graphons."""

from sizegen.domains._base import Domain, Tokens
from sizegen.domains._cube import Cube
from sizegen.domains._graphons import BlockModel, Graphon
from sizegen.domains._large_graph import LargeGraph
from sizegen.domains._points import MeshSurface, PointSet
from sizegen.domains._sources import load
from sizegen.domains._surfaces import Sphere, Torus

__all__ = [
    "BlockModel",
    "Cube",
    "Domain",
    "Graphon",
    "LargeGraph",
    "MeshSurface",
    "PointSet",
    "Sphere",
    "Tokens",
    "Torus",
    "load",
]
