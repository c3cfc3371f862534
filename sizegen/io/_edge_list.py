"""A text table as a list of edges."""

import re

import numpy as np

from sizegen._messages import quoted
from sizegen.io._cells import is_number, is_word
from sizegen.io._contents import GraphFile
from sizegen.io._edges import build_graph, number_nodes
from sizegen.io._layout import Layout, header_or_data
from sizegen.io._names import Names
from sizegen.io._rows import require_count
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


def read_edge_list(source: Source, layout: Layout) -> GraphFile:
    _refuse_adjacency_matrix(layout)
    endpoints, notes = endpoint_columns(layout), source.notes
    has_integer_ids = _has_integer_ids(layout, endpoints)
    if not has_integer_ids and not layout.find("source", "target"):
        _refuse_misplaced_ends(layout, endpoints)
    weight = _weight_column(layout, endpoints) if source.options.weighted else []
    if ignored := [column for column in layout.columns if column not in endpoints + weight]:
        notes.append(f"Read edges from {layout.describe(endpoints)}, and ignored {layout.describe(ignored)}.")

    def read_as(id_type: CellType) -> tuple[Names, np.ndarray, np.ndarray | None]:
        types: dict[int, CellType] = dict.fromkeys(endpoints, id_type)
        columns = (reader := TableReader(source, layout, types | dict.fromkeys(weight, "number"))).read()
        ends = np.concatenate(columns[0] + columns[1]).reshape(2, -1)
        return reader.names, ends, np.concatenate(columns[2]) if weight else None

    try:
        names, ends, weights = read_as("id" if has_integer_ids else "name")
    except NameAmongIds as error:
        names, ends, weights = read_as("name")
        if source.options.kind != "graph" and _are_strays(np.array(list(map(is_word, names.codes)))[ends]):
            raise error
        notes.append("Not every id is a whole number, so all were read as names.")
    if weights is not None and (weights != 1).any():
        notes.append(f"Read {layout.describe(weight)} as edge weights; --unweighted ignores it.")
    _require_declared_edges(layout, ends.shape[1])

    if names.codes:
        if source.options.header is None and not layout.find("weight"):
            _check_header(layout, endpoints, names, ends)
        node_ids, ranks = names.sort(notes)
        np.take(ranks, ends, out=ends, mode="clip")
    elif konect_banner(layout)[0] == "bip":
        left, right = number_nodes(ends[:1]), number_nodes(ends[1:])
        ends[1] += len(left)
        node_ids = np.array([*(f"L{i}" for i in left), *(f"R{i}" for i in right)], dtype=object)
        notes.append("The file is bipartite, so each column has its own nodes: L1, L2, ... and R1, R2, ...")
    else:
        # The first row may give the numbers of nodes and edges below it, too exactly for chance.
        is_counts = ends[1, 0] == ends.shape[1] - 1 > 3 and ends[0, 0] - ends[:, 1:].max() in (0, 1)
        if is_counts and source.options.header is None and layout.header is None:
            raise header_or_data(layout.sample[0])
        node_ids = number_nodes(ends)
    content = build_graph(source, ends, weights, node_ids)
    if (
        source.name == "edge.csv"
        and not source.options.wanted
        and ends.shape[1] > 4 * content.graph.num_edges
    ):
        doubt = "most edges repeat, as if the ids restart in each graph of an OGB data set"
        raise ValueError(f"{doubt}; pass that data set's folder, or --kind graph if this is one graph")
    return content


def _are_strays(is_name: np.ndarray) -> bool:
    """One row with a word among numbers, or last rows such as 'Total,4', are more likely damage than edges."""
    rows = np.flatnonzero(is_name.any(axis=0))
    return len(rows) < 2 or (not is_name[1].any() and len(rows) == is_name.shape[1] - rows[0] < 6)


def _has_integer_ids(layout: Layout, endpoints: list[int]) -> bool:
    cells = [cell for column in endpoints for cell in layout.cells(column)]
    # 007 is a name: as a number it would lose its zeros, and merge with 7.
    if any(re.fullmatch(r"0\d[\d.]*|\d{20,}", cell) for cell in cells):
        return False
    each_has_numbers = all(any(map(is_number, layout.cells(column))) for column in endpoints)
    return each_has_numbers and 2 * sum(map(is_number, cells)) > len(cells)


def _weight_column(layout: Layout, endpoints: list[int]) -> list[int]:
    if named := layout.find("weight"):
        if named[0] in endpoints:
            raise ValueError("the header does not name two columns of nodes beside the weight")
        return [column for column in named if any(layout.cells(column))]
    if konect_banner(layout)[1] in ("unweighted", "positive"):
        return []
    later = [column for column in layout.columns if column > max(endpoints)][:1]
    return [column for column in later if layout.is_numeric(column) and not layout.is_label(column)]


def _refuse_adjacency_matrix(layout: Layout) -> None:
    for columns in (layout.columns, layout.columns[1:]):
        if len(columns) == len(layout.sample) > 3 or len(layout.sample) > len(columns) > 100:
            entries = [layout.cells(column) for column in columns]
            is_binary = {cell for column in entries for cell in column} <= {"0", "1", "0.0", "1.0"}
            if is_binary or entries == [list(row) for row in zip(*entries, strict=True)]:
                raise ValueError("the table looks like an adjacency matrix; save one edge to a row")


def _refuse_misplaced_ends(layout: Layout, endpoints: list[int]) -> None:
    """Rows such as '1 -> 2', 'a likes b' or '(1, 2)' would otherwise pass for edges between odd names."""
    sources, targets = (set(layout.cells(column)) for column in endpoints)
    if sources & targets:
        return
    row = layout.sample[0]
    if any(all(re.fullmatch(r"[(\[]\d+|\d+[:)\]]", name) for name in names) for names in (sources, targets)):
        raise ValueError(f"{row}, has punctuation round its ids; remove it")
    for column in layout.columns:
        if column not in endpoints and (sources | targets) & set(layout.cells(column)):
            advice = "add a header that calls the two ends source and target"
            raise ValueError(f"in {row}, {layout.describe([column])} may hold nodes too; {advice}")


def _require_declared_edges(layout: Layout, rows: int) -> None:
    pattern = _KONECT_COUNTS if konect_banner(layout)[0] else _SNAP_COUNTS
    counts = next(filter(None, map(pattern.match, layout.comments)), None)
    if counts and int(counts[1]) > rows:
        require_count(int(counts[1]), rows, f"edges in the comment {quoted(counts.string)}")


def _check_header(layout: Layout, endpoints: list[int], names: Names, ends: np.ndarray) -> None:
    """Among names, what tells a header from a first edge is that its words are not used again."""
    if layout.header and layout.names and any(layout.names[column] in names.codes for column in endpoints):
        raise header_or_data(layout.header)
    is_known_data = layout.header or layout.names or any(map(is_number, layout.sample[0].cells))
    if not is_known_data and not any((ends[:, 1:] == end).any() for end in ends[:, 0]):
        raise header_or_data(layout.sample[0])
