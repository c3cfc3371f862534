"""The counts that `sizegen info` shows."""

from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from sizegen._graph import Graph
from sizegen._graph_matrices import to_matrix
from sizegen.io._contents import GraphCollection, GraphFile, Mesh, PointCloud


def describe(content: Mesh | PointCloud | GraphFile | GraphCollection) -> dict[str, Any]:
    """The `kind`, the counts and the `notes` of what `read` returned, as `sizegen info --json` prints them."""
    facts: dict[str, Any]
    if isinstance(content, Mesh):
        counts = {"vertices": len(content.vertices), "faces": len(content.faces)}
        facts = {"kind": "mesh", **counts, "area": content.area}
    elif isinstance(content, PointCloud):
        facts = {"kind": "points", "points": len(content.points), "dimensions": content.points.shape[1]}
    else:
        facts = _graph_facts(content.graph)
    if isinstance(content, GraphCollection):
        sizes, members = content.ptr.diff(), content.labels.bincount().tolist()
        facts |= {
            "graphs": len(sizes),
            "smallest_graph": int(sizes.min()),
            "largest_graph": int(sizes.max()),
            "classes": dict(zip(content.label_values.tolist(), members, strict=True)),
        }
    return facts | {"notes": list(content.notes)}


def _graph_facts(graph: Graph) -> dict[str, Any]:
    matrix = to_matrix(graph)
    weighted = matrix.dtype.kind == "f"
    matrix.data = np.ones(matrix.nnz, dtype=bool)  # an edge of weight 0 counts too
    components, labels = connected_components(matrix, connection="weak")
    return {
        "kind": "graph",
        "nodes": graph.num_nodes,
        "edges": graph.num_edges,
        "self_loops": int(matrix.diagonal().sum()),
        "directed": graph.directed,
        "weighted": weighted,
        "components": int(components),
        "largest_component": int(np.bincount(labels).max()),
    }
