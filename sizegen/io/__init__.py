"""Read meshes, point clouds, graphs and folders of graphs; docs/files.md gives the formats and limits."""

from sizegen.io._contents import GraphCollection, GraphFile, Mesh, PointCloud
from sizegen.io._describe import describe
from sizegen.io._errors import FileError
from sizegen.io._read import read

__all__ = ["FileError", "GraphCollection", "GraphFile", "Mesh", "PointCloud", "describe", "read"]
