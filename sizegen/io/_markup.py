"""GML and GraphML through NetworkX."""

import re
from typing import Any

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphFile
from sizegen.io._edges import build_graph
from sizegen.io._errors import parsing
from sizegen.io._options import Options
from sizegen.io._source import MAX_DOCUMENT_BYTES, Source

GML_OPENING = re.compile(r"^[ \t]*graph\s*\[", re.IGNORECASE | re.MULTILINE)


def read_gml(source: Source, options: Options) -> GraphFile:
    import networkx

    # NetworkX refuses repeated edges unless the file calls itself a multigraph.
    text = GML_OPENING.sub("graph [ multigraph 1 ", source.document("GML"), count=1)
    with parsing("GML, or truncated"):
        network = networkx.parse_gml(text, label=None)
    labels = [str(label) for _, label in network.nodes(data="label") if label is not None]
    if len(set(labels)) == len(network):
        return _from_network(network, np.array(labels, dtype=object), options)
    ids = list(network)
    are_integers = all(isinstance(node, int) and abs(node) < 2**63 for node in ids)
    node_ids = np.array(ids, dtype=np.int64) if are_integers else np.array(list(map(str, ids)), dtype=object)
    return _from_network(network, node_ids, options)


def read_graphml(source: Source, options: Options) -> GraphFile:
    from networkx.readwrite.graphml import GraphMLReader

    source.require_at_most(MAX_DOCUMENT_BYTES, "GraphML")
    with source.binary() as stream:
        # As bytes, because XML declares its own encoding.
        document = stream.read().lstrip()
    if b"<!ENTITY" in document:
        raise ValueError("the file defines XML entities, which are not expanded")
    reader = GraphMLReader(force_multigraph=True)
    with_namespace = f'<graphml xmlns="{reader.NS_GRAPHML}">'.encode()
    with parsing("GraphML, or truncated"):
        networks = list(reader(string=document.replace(b"<graphml>", with_namespace, 1)))
    if len(networks) != 1:
        raise ValueError(f"the file holds {len(networks)} GraphML graphs, where one was expected")
    return _from_network(networks[0], np.array(list(networks[0]), dtype=object), options)


def _from_network(network: Any, node_ids: np.ndarray, options: Options) -> GraphFile:
    index = {node: position for position, node in enumerate(network)}
    edges = list(network.edges(data=True))
    pairs = np.array([(index[u], index[v]) for u, v, _ in edges], dtype=np.int64).reshape(-1, 2)
    defaults = network.graph.get("edge_default")
    defaults = defaults if isinstance(defaults, dict) else {}
    attributes = sorted({str(name) for _, _, data in edges for name in data} | set(defaults))
    # Newman's GML files call the weight "value".
    weight = next((a for wanted in ("weight", "value") for a in attributes if a.lower() == wanted), None)

    notes, weights = [], None
    if weight is not None and options.weighted:
        values = [data.get(weight, defaults.get(weight)) for _, _, data in edges]
        weights = np.array([_to_weight(value) for value in values], dtype=np.float64)
        attributes.remove(weight)
        notes.append(f"Read the attribute {quoted(weight)} as edge weights; --unweighted ignores it.")
        if missing := values.count(None):
            notes.append(f"Gave the weight 1 to {counted(missing, 'edge')} without one.")
    if ignored := [quoted(name) for name in attributes if name != "id"]:
        notes.append(f"Ignored the edge attributes {', '.join(ignored[:12])}.")
    if options.directed and not network.is_directed():
        notes.append("The file says that it is undirected, so each edge runs both ways.")
        between = pairs[:, 0] != pairs[:, 1]
        pairs = np.vstack([pairs, pairs[between, ::-1]])
        weights = None if weights is None else np.concatenate([weights, weights[between]])
    return build_graph(pairs.T, weights, node_ids, options.directed or network.is_directed(), notes)


def _to_weight(value: Any) -> float:
    try:
        return 1.0 if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"the weight {quoted(value)} is not a number; pass --unweighted to ignore it"
        ) from None
