"""GML through NetworkX, and GraphML and GEXF through ElementTree: NetworkX loses nested graphs."""

import io
import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphFile
from sizegen.io._edges import build_graph
from sizegen.io._errors import parsing
from sizegen.io._source import MAX_DOCUMENT_BYTES, Source, require_within_limit


def read_gml(source: Source) -> GraphFile:
    import networkx

    # NetworkX refuses repeated edges unless the file calls itself a multigraph.
    text = re.sub(r"(?im)^[ \t]*graph\s*\[", "graph [ multigraph 1 ", source.document("GML"), count=1)
    with parsing("GML"):
        network = networkx.parse_gml(text, label=None)
    ids, labels = list(network), [str(label) for _, label in network.nodes(data="label") if label is not None]
    node_ids = np.array(labels if len(set(labels)) == len(ids) else list(map(str, ids)), dtype=object)
    if len(set(labels)) < len(ids) and all(isinstance(node, int) and abs(node) < 2**63 for node in ids):
        node_ids = np.array(ids, dtype=np.int64)
    return _from_records(source, ids, node_ids, list(network.edges(data=True)), network.is_directed())


def read_xml_graph(source: Source) -> GraphFile:
    require_within_limit(source.size, "GraphML and GEXF", MAX_DOCUMENT_BYTES)
    document = source.data().lstrip()  # as bytes, because XML declares its own encoding
    if b"<!ENTITY" in document:
        raise ValueError("the file defines XML entities, which are not expanded")
    with parsing("XML"):
        elements = [element for _, element in ElementTree.iterparse(io.BytesIO(document))]
    for element in elements:
        element.tag = element.tag.rpartition("}")[2].lower()  # whatever the namespace
    root = elements[-1]
    if root.tag not in ("graphml", "gexf") or len(root.findall("graph")) != 1:
        raise ValueError(
            f"the file holds {len(root.findall('graph'))} GraphML graphs or GEXF graphs, not one"
        )
    if root.find(".//hyperedge") is not None:
        raise ValueError("the graph has hyperedges, which are not read")
    keys = [key for key in root.iter("key") if key.get("for", "all") in ("edge", "all")]
    keys += root.findall(".//attributes[@class='edge']/attribute")
    names = {key.get("id"): key.get("attr.name") or key.get("title") or key.get("id") for key in keys}
    defaults = {names[key.get("id")]: value for key in keys if (value := key.findtext("default"))}
    edges, is_arc = [], []
    for graph in root.iter("graph"):
        default = graph.get("edgedefault") or graph.get("defaultedgetype", "")
        for edge in graph.findall("edge") + graph.findall(".//edges/edge"):
            values = defaults | {names.get(d.get("key"), d.get("key")): d.text for d in edge.iter("data")}
            values |= {names.get(v.get("for", v.get("id"))): v.get("value") for v in edge.iter("attvalue")}
            values |= {"weight": edge.get("weight")} if root.tag == "gexf" and "weight" in edge.attrib else {}
            edges.append((edge.get("source"), edge.get("target"), values))
            is_arc.append(
                edge.get("directed", edge.get("type", default)).lower() in ("directed", "true", "1")
            )
    ids = [element.get("id") for element in elements if element.tag == "node"]
    if None in (ids := list(dict.fromkeys([*ids, *(end for edge in edges for end in edge[:2])]))):
        raise ValueError("a node lacks its id, or an edge its source or target")
    if nested := len(root.findall(".//node//node")):
        source.notes.append(
            f"Read {counted(nested, 'nested node')} into the one graph, beside their parents."
        )
    return _from_records(source, ids, np.array(ids, dtype=object), edges, is_arc or default == "directed")


def _from_records(source: Source, ids: list[Any], node_ids: Any, edges: list[Any], is_arc: Any) -> GraphFile:
    index = {node: position for position, node in enumerate(ids)}
    ends = np.array([(index[u], index[v]) for u, v, _ in edges], dtype=np.int64).reshape(-1, 2).T
    attributes = sorted({str(name) for _, _, data in edges for name in data} - {"id"})
    # Newman's GML files call the weight "value".
    weight = next((a for wanted in ("weight", "value") for a in attributes if a.lower() == wanted), None)
    weights = None
    if weight is not None and source.options.weighted:
        values = [data.get(weight) for _, _, data in edges]
        try:
            weights = np.array([1.0 if value is None else float(value) for value in values])
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"a weight is not a number ({error!s:.99}); pass --unweighted") from None
        attributes.remove(weight)
        source.notes.append(f"Read the attribute {quoted(weight)} as edge weights; --unweighted ignores it.")
        if missing := values.count(None):
            source.notes.append(f"Gave the weight 1 to {counted(missing, 'edge')} without one.")
    if attributes:
        source.notes.append(f"Ignored the edge attributes {', '.join(map(quoted, attributes[:12]))}.")
    return build_graph(source, ends, weights, node_ids, is_arc)
