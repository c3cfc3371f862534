from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from sizegen._cli import options
from sizegen._cli.output import say

if TYPE_CHECKING:
    from sizegen._graph import Graph
    from sizegen.io import GraphCollection, GraphFile, Mesh, PointCloud


def info(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A mesh, point cloud or graph file, or a TU folder.")
    ],
    kind: options.Kind = None,
    directed: options.Directed = False,
    header: options.Header = None,
    unweighted: options.Unweighted = False,
    json: options.Json = False,
) -> None:
    """Show what a file holds, and what was dropped or assumed in reading it."""
    from sizegen import io

    content = io.read(file, kind=kind, directed=directed, header=header, weighted=not unweighted)
    facts = _facts(content)
    if json:
        print(dumps({**facts, "notes": content.notes}, indent=2))
        return
    say(str(file), "bold")
    for name, value in facts.items():
        say(f"  {name.replace('_', ' '):<18} {_spell(value)}")
    for note in content.notes:
        say(note)


def _facts(content: "Mesh | PointCloud | GraphFile | GraphCollection") -> dict[str, Any]:
    from sizegen import io

    if isinstance(content, io.Mesh):
        return {
            "kind": "mesh",
            "vertices": len(content.vertices),
            "faces": len(content.faces),
            "area": content.area,
        }
    if isinstance(content, io.PointCloud):
        return {"kind": "points", "points": len(content.points), "dimensions": content.points.shape[1]}
    facts = _graph_facts(content.graph)
    if isinstance(content, io.GraphCollection):
        sizes = content.ptr.diff()
        facts["graphs"] = len(sizes)
        facts["smallest_graph"], facts["largest_graph"] = int(sizes.min()), int(sizes.max())
        facts["classes"] = dict(
            zip(content.label_values.tolist(), content.labels.bincount().tolist(), strict=True)
        )
    return facts


def _graph_facts(graph: "Graph") -> dict[str, Any]:
    import numpy as np
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    starts, nodes = graph._adjacency.out_starts.numpy(), graph._adjacency.out_nodes.numpy()
    matrix = csr_array((np.ones(len(nodes), dtype=bool), nodes, starts), shape=(graph.num_nodes,) * 2)
    components, labels = connected_components(matrix, connection="weak")
    return {
        "kind": "graph",
        "nodes": graph.num_nodes,
        "edges": graph.num_edges,
        "self_loops": int(matrix.diagonal().sum()),
        "directed": graph.directed,
        "weighted": len(graph._adjacency.weight) > 0,
        "components": int(components),
        "largest_component": int(np.bincount(labels).max()),
    }


def _spell(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.7g}"
        case dict():
            return "; ".join(f"{count:,} of class {label}" for label, count in value.items())
    return str(value)
