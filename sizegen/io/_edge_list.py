"""A text table as a list of edges."""

import re

import numpy as np

from sizegen._messages import quoted
from sizegen.io._cells import is_number, role
from sizegen.io._contents import GraphFile
from sizegen.io._edges import build_graph, number_nodes
from sizegen.io._layout import Layout, header_or_data
from sizegen.io._names import number_names, sort_names
from sizegen.io._options import Options
from sizegen.io._source import Source
from sizegen.io._table import CellType, NameAmongIds, TableReader

_KONECT_BANNER = re.compile(r"%\s*(sym|asym|bip)\s+([a-z_]+)\s*", re.IGNORECASE)
_KONECT_COUNTS = re.compile(r"%\s*(\d+)\s+\d+\s+\d+")
_NOT_AN_END = re.compile(r"|unnamed: 0|index|edge[ _]?id|weight", re.IGNORECASE)
_SNAP_COUNTS = re.compile(r"#\s*nodes:\s*\d+\s+edges:\s*(\d+)", re.IGNORECASE)


def endpoint_columns(layout: Layout) -> list[int]:
    if named := layout.find("source", "target"):
        return named
    others = [c for c in layout.columns if not (layout.names and _NOT_AN_END.fullmatch(layout.names[c]))]
    return others[:2] if len(others) >= 2 else layout.columns[:2]


def konect_banner(layout: Layout) -> tuple[str, str]:
    """KONECT's words for the structure and the weights, or empty strings."""
    banner = next(filter(None, map(_KONECT_BANNER.fullmatch, layout.comments)), None)
    return (banner[1].lower(), banner[2].lower()) if banner else ("", "")


def read_edge_list(source: Source, layout: Layout, options: Options) -> GraphFile:
    _refuse_adjacency_matrix(layout)
    endpoints = endpoint_columns(layout)
    has_integer_ids = _has_integer_ids(layout, endpoints)
    if not has_integer_ids and not layout.find("source", "target"):
        _refuse_misplaced_ends(layout, endpoints)
    weight = _weight_column(layout, endpoints) if options.weighted else []
    notes = list(layout.notes)
    if ignored := [column for column in layout.columns if column not in endpoints + weight]:
        notes.append(f"Read edges from {layout.describe(endpoints)}, and ignored {layout.describe(ignored)}.")

    def read_as(id_type: CellType) -> tuple[TableReader, list[np.ndarray]]:
        types: dict[int, CellType] = dict.fromkeys(endpoints, id_type)
        reader = TableReader(source, layout, types | dict.fromkeys(weight, "number"))
        return reader, reader.read()

    try:
        reader, columns = read_as("id" if has_integer_ids else "name")
    except NameAmongIds:
        if options.kind != "graph":
            raise
        notes.append("Not every id is a whole number, so all were read as names.")
        has_integer_ids = False
        reader, columns = read_as("name")
    notes += reader.notes
    weights = columns.pop() if weight else None
    ends = np.concatenate(columns)
    del columns
    names, ends = ([], ends) if has_integer_ids else number_names(ends)
    ends = ends.reshape(2, -1)
    if weights is not None and (weights != 1).any():
        notes.append(f"Read {layout.describe(weight)} as edge weights; --unweighted ignores it.")
    _require_declared_edges(layout, ends.shape[1])

    if names:
        _check_header(layout, endpoints, names, ends, options)
        node_ids, ranks = sort_names(names, notes)
        ends = ranks[ends]
    elif konect_banner(layout)[0] == "bip":
        left, right = number_nodes(ends[:1]), number_nodes(ends[1:])
        ends[1] += len(left)
        node_ids = np.array([*(f"L{i}" for i in left), *(f"R{i}" for i in right)], dtype=object)
        notes.append("The file is bipartite, so each column has its own nodes: L1, L2, ... and R1, R2, ...")
    else:
        if options.header is None and layout.header is None and _starts_with_counts(ends):
            raise header_or_data(layout.sample[0])
        node_ids = number_nodes(ends)
    if not options.directed:
        notes.append("Read the edges as undirected; --directed keeps their directions.")
    return build_graph(ends, weights, node_ids, options.directed, notes)


def _has_integer_ids(layout: Layout, endpoints: list[int]) -> bool:
    cells = [cell for column in endpoints for cell in layout.cells(column)]
    # 007 is a name: as a number it would lose its zeros, and merge with 7.
    if any(re.fullmatch(r"0\d[\d.]*|\d{20,}", cell) for cell in cells):
        return False
    return 2 * sum(map(is_number, cells)) > len(cells) and all(
        any(map(is_number, layout.cells(column))) for column in endpoints
    )


def _weight_column(layout: Layout, endpoints: list[int]) -> list[int]:
    if named := layout.find("weight"):
        return [column for column in named if any(layout.cells(column))]
    if konect_banner(layout)[1] in ("unweighted", "positive"):
        return []
    later = [column for column in layout.columns if column > max(endpoints)][:1]
    return [
        c for c in later if layout.is_numeric(c) and not (layout.names and role(layout.names[c]) == "label")
    ]


def _refuse_adjacency_matrix(layout: Layout) -> None:
    for columns in (layout.columns, layout.columns[1:]):
        if len(columns) == len(layout.sample) > 3 or len(layout.sample) > len(columns) > 100:
            entries = [layout.cells(column) for column in columns]
            is_binary = {cell for column in entries for cell in column} <= {"0", "1", "0.0", "1.0"}
            if is_binary or entries == [list(row) for row in zip(*entries, strict=True)]:
                raise ValueError(
                    "the table looks like an adjacency matrix; save one edge to a row, or as Matrix Market"
                )


def _refuse_misplaced_ends(layout: Layout, endpoints: list[int]) -> None:
    """Rows such as '1 -> 2', 'a likes b' or '(1, 2)' would otherwise pass for edges between odd names."""
    sources, targets = (set(layout.cells(column)) for column in endpoints)
    if sources & targets:
        return
    row = layout.sample[0]
    if any(all(re.fullmatch(r"[(\[]\d+|\d+[:)\]]", name) for name in names) for names in (sources, targets)):
        raise ValueError(f"line {row.number}, {quoted(row.text)}, has punctuation round its ids; remove it")
    for column in layout.columns:
        if column not in endpoints and (sources | targets) & set(layout.cells(column)):
            raise ValueError(
                f"in rows such as {quoted(row.text)}, {layout.describe([column])} may hold nodes too; "
                "add a header that calls the two ends source and target"
            )


def _starts_with_counts(ends: np.ndarray) -> bool:
    """Whether the first row gives the numbers of nodes and edges below it, too exactly for chance."""
    nodes, edges = ends[:, 0]
    return bool(edges == ends.shape[1] - 1 > 3 and ends[:, 1:].max() in (nodes - 1, nodes))


def _require_declared_edges(layout: Layout, rows: int) -> None:
    pattern = _KONECT_COUNTS if konect_banner(layout)[0] else _SNAP_COUNTS
    counts = next(filter(None, map(pattern.match, layout.comments)), None)
    if counts and int(counts[1]) > rows:
        raise ValueError(
            f"the comment {quoted(counts.string)} declares {int(counts[1]):,} edges, but the file has "
            f"{rows:,}: it is truncated; if that is intended, delete the comment"
        )


def _check_header(
    layout: Layout, endpoints: list[int], names: list[str], ends: np.ndarray, options: Options
) -> None:
    """Among names, what tells a header from a first edge is that its words are not used again."""
    if options.header is not None or layout.find("weight"):
        return
    if layout.header:
        if layout.names and any(layout.names[column] in names for column in endpoints):
            raise header_or_data(layout.header)
        return
    is_known_data = layout.names or any(map(layout.is_numeric, layout.columns))
    if not is_known_data and not np.isin(ends[:, 1:], ends[:, 0]).any():
        raise header_or_data(layout.sample[0])
