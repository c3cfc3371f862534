"""Reads a PyTorch Geometric `Data` or `Batch` by its attributes, without importing that library."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sizegen._graph import Graph


def unpack(data: Any, names: Iterable[str]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The features, the bounds of the graphs, and the encodings' inputs of these names."""
    if not hasattr(data, "num_nodes") or hasattr(data, "node_types"):
        raise TypeError(f"expected a tensor, or a homogeneous PyG Data or Batch, not {type(data).__name__}")
    features = _attribute(data, "x", "the features")
    inputs = {
        name: Graph.from_pyg(data)
        if name == "graph"
        else _attribute(data, "pos" if name == "points" else name, f"an encoding's {name}")
        for name in names
    }
    return features, _bounds(data, features), inputs


def _attribute(data: Any, name: str, role: str) -> Any:
    value = getattr(data, name, None)
    if value is None:
        raise ValueError(f"the data has no attribute {name!r} to give {role}")
    return value


def _bounds(data: Any, features: Tensor) -> Tensor:
    if getattr(data, "ptr", None) is not None:
        return data.ptr
    graph_of = getattr(data, "batch", None)
    if graph_of is None:
        return torch.tensor([0, len(features)], device=features.device)
    if (graph_of.diff() < 0).any():
        raise ValueError("data.batch must be sorted, so that each graph's nodes are together")
    return torch.nn.functional.pad(graph_of.bincount().cumsum(0), (1, 0))
