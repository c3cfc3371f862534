"""Graphs, their hop distances and the powers of their random walks."""

from sizegen._graph.graph import Graph

__all__ = ["Graph"]
