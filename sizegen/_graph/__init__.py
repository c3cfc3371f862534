"""Graphs, their hop distances and the powers of their random walks. Other packages import only from here."""

from sizegen._graph.adjacency import Adjacency
from sizegen._graph.block import MAX_BYTE_HOPS, TiledWalks, cut_into_tiles
from sizegen._graph.cuda import why_unavailable as why_cuda_unavailable
from sizegen._graph.graph import Graph
from sizegen._graph.memory import recycling
from sizegen._graph.near import TILE_SOURCES, NearNodes, cluster_order, near_nodes
from sizegen._graph.panels import MAX_TILED_BYTES, check_segments, hop_panel, tiled_walk_panel, walk_panel
from sizegen._graph.plain import hop_rows, walk_rows

__all__ = [
    "MAX_BYTE_HOPS",
    "MAX_TILED_BYTES",
    "TILE_SOURCES",
    "Adjacency",
    "Graph",
    "NearNodes",
    "TiledWalks",
    "check_segments",
    "cluster_order",
    "cut_into_tiles",
    "hop_panel",
    "hop_rows",
    "near_nodes",
    "recycling",
    "tiled_walk_panel",
    "walk_panel",
    "walk_rows",
    "why_cuda_unavailable",
]

# Pickles then hold the public name, and outlive a move of the files.
Graph.__module__ = "sizegen"
