"""DIMACS, METIS and Pajek. NetworkX reads only the last, and merges its sections and nodes of one label."""

import re
from itertools import islice

import numpy as np

from sizegen._messages import quoted
from sizegen.io._contents import GraphFile, PointCloud
from sizegen.io._edges import build_graph, declared_nodes, node_indices
from sizegen.io._edges_or_points import read_table
from sizegen.io._rows import Line, Rows, read_rows, require_count
from sizegen.io._source import Source

_METIS_HEADER = re.compile(r"(\d+)\s+(\d+)(?:\s+([01]{1,3})(?:\s+(\d{1,4}))?)?")


def _weighted_pairs(source: Source, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    weights = np.where(rows.lengths > 2, rows.values.take(rows.starts + 2, mode="clip"), 1)
    if source.options.weighted and (weights != 1).any():
        source.notes.append("Read the third values as edge weights; --unweighted ignores them.")
    return rows.first(2).T, weights


def read_dimacs(source: Source) -> GraphFile:
    lines = ((number, text) for number, text in source.lines() if text[0] not in "cCnN")
    if not (header := re.fullmatch(r"[pP]\s+\w+\s+(\d+)\s+(\d+)", next(lines, (0, ""))[1])):
        raise ValueError("the file lacks a line such as 'p sp NODES EDGES': it is truncated or not DIMACS")
    source.require_room(int(header[2]), "edges")
    node_ids = declared_nodes(int(header[1]))
    rows = read_rows(((number, text.lstrip("aAeE")) for number, text in lines), "an edge", 2)
    ends, weights = _weighted_pairs(source, rows)
    require_count(int(header[2]), len(weights), "edges")
    return build_graph(source, node_indices(ends, len(node_ids)), weights, node_ids)


def read_metis(source: Source) -> GraphFile | PointCloud:
    """Edge lists are named .graph too. They have no line of counts, or else rows that are all equally long."""
    top = [text for _, text in islice(source.lines("%"), 1000) if text[0] != "#"]
    if not (header := top and _METIS_HEADER.fullmatch(top[0])) or source.options.kind == "points":
        return read_table(source)
    try:
        return _read_neighbours(source, header)
    except ValueError as error:
        if len(top) == 1 or len({len(text.partition("#")[0].split()) for text in top}) > 1:
            raise
        source.notes.append(f"Read the file as a table, since as METIS {error}.")
        return read_table(source)


def _read_neighbours(source: Source, header: re.Match[str]) -> GraphFile:
    """Under the counts and the format code, line i lists the neighbours of node i, and may be blank."""
    nodes, edges = int(header[1]), int(header[2])
    has_size, has_mass, has_weights = map(int, (header[3] or "").zfill(3))
    skipped, step = has_size + has_mass * int(header[4] or 1), 1 + has_weights
    source.require_room(nodes, "nodes", bytes_each=1)
    node_ids = declared_nodes(nodes)
    lines = list(source.lines("%", blank=True))
    lines = lines[[text for _, text in lines].index(header[0]) + 1 :]
    if any(text for _, text in lines[nodes:]):  # then the blank lines are no nodes
        lines = [line for line in lines if line[1]]
        require_count(nodes, len(lines), "nodes")
    values, starts, lengths, _ = read_rows(lines[:nodes], "a node's list", skipped)
    entries = values[np.arange(len(values)) - starts.repeat(lengths) >= skipped]
    require_count(2 * edges * step, len(entries), f"values, for {edges:,} edges")
    tails = np.arange(len(starts)).repeat(lengths - skipped)[::step]
    heads = node_indices(entries[::step], nodes)
    if not np.array_equal(np.sort(tails * nodes + heads), np.sort(heads * nodes + tails)):
        raise ValueError("some edge is not listed at both its ends")
    if has_weights and source.options.weighted:
        source.notes.append("Read the edge weights; --unweighted ignores them.")
    weights = entries[1::2][tails <= heads] if has_weights else None
    return build_graph(source, np.stack([tails, heads])[:, tails <= heads], weights, node_ids, False)


def read_pajek(source: Source) -> GraphFile:
    node_ids, labels, section = declared_nodes(0), {}, ""
    edges: list[Line] = []
    is_arc: list[bool] = []
    for number, text in source.lines(comment="\0"):  # a label may hold any other character
        first, *rest = text.split()
        if first[0] == "*":
            section, row = first.lower(), 0
            if section == "*vertices" and not len(node_ids) and rest and rest[0].isdecimal():
                node_ids = declared_nodes(int(rest[0]))
            elif section not in ("*network", "*edges", "*arcs", "*edgeslist", "*arcslist", "*matrix"):
                raise ValueError(f"line {number}, {quoted(text)}, is not part of one Pajek network")
        elif first[0] == "%":
            continue
        elif section == "*vertices":
            labels[first] = (text.split('"')[1] if rest[0][0] == '"' else rest[0]) if rest else first
        elif section == "*matrix":
            require_count(len(node_ids), len(rest) + 1, f"columns for line {number}")
            row += 1
            edges += [(number, f"{row} {j} {w}") for j, w in enumerate(text.split(), 1) if w.strip("0.")]
        elif section.endswith("list"):
            edges += [(number, f"{first} {other.lstrip('-')}") for other in rest]
        else:
            has_weight = len(rest) > 1 and not rest[1][0].isalpha()  # a colour or a label may follow
            edges.append((number, " ".join([first, *rest[: 1 + has_weight]])))
        is_arc += [not section.startswith("*edges")] * (len(edges) - len(is_arc))
    if section in ("*network", "*vertices"):
        raise ValueError("the file ends before its *Edges or *Arcs: it is truncated")
    if section == "*matrix":
        require_count(len(node_ids), row, "rows of a matrix")
    ends, weights = _weighted_pairs(source, read_rows(edges, "an edge", 2))
    if len(labels) == len(node_ids) == len({labels.get(str(node)) for node in node_ids} - {None}):
        node_ids = np.array([labels[str(node)] for node in node_ids], dtype=object)
    return build_graph(source, node_indices(ends, len(node_ids)), weights, node_ids, np.array(is_arc, bool))
