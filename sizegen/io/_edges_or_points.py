"""Decide whether a text table lists edges or points, or ask."""

import re

import numpy as np

from sizegen.io._cells import is_integer, is_missing, is_number, to_float
from sizegen.io._contents import GraphFile, PointCloud
from sizegen.io._edge_list import endpoint_columns, konect_banner, read_edge_list
from sizegen.io._layout import Layout, find_layout, header_or_data
from sizegen.io._points import chosen_columns, cloud_of_unnamed_columns, finite_cloud
from sizegen.io._source import Source
from sizegen.io._table import TableReader

_POINT_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".pts")
_EDGE_SUFFIXES = (".edges", ".edge", ".edgelist", ".el", ".wel", ".ncol", ".cites")
_GROUPED_ID = re.compile(r"\d{1,3}|[1-9]\d{0,2}[.,]\d{3}")
_SCAN_VALUES = re.compile(r"(i )?(intensity|reflectance|r g b|red green blue|nx ny nz)\b", re.IGNORECASE)
_SAYS_GRAPH = re.compile(r"\b(edges:|edge ?list|(un)?directed (graph|network))", re.IGNORECASE)


def edges_or_points(reason: str) -> ValueError:
    return ValueError(f"{reason}, so it may hold edges or points; pass --kind graph or --kind points")


def read_table(source: Source) -> GraphFile | PointCloud:
    options = source.options
    if options.kind == "mesh":
        raise ValueError("the file is in no mesh format, such as OFF, OBJ, PLY or STL")
    layout = find_layout(source)
    if options.wanted == "graph" or (options.kind is None and _lists_edges(source, layout)):
        return read_edge_list(source, layout)
    if options.header is None and layout.header is None and _starts_with_column_numbers(layout):
        raise header_or_data(layout.sample[0])
    return _read_points(source, layout)


def _read_points(source: Source, layout: Layout) -> PointCloud:
    chosen = chosen_columns(source, layout.names, layout.width)
    named = chosen or layout.find("x", "y", "z") or layout.find("x", "y")
    # A column with gaps is kept, so that they are reported.
    numeric = [
        c for c in layout.columns if np.mean([is_number(v) or is_missing(v) for v in layout.cells(c)]) >= 0.5
    ]
    if not (columns := named or [column for column in numeric if not layout.is_label(column)]):
        raise ValueError("no column holds numbers, so the file does not hold points")
    pieces = TableReader(source, layout, dict.fromkeys(columns, "number")).read()
    points = np.column_stack(list(map(np.concatenate, pieces)))
    del pieces
    is_numbered = len(points) > 2 and points[0, 0] in (0, 1) and (np.diff(points[:, 0]) == 1).all()
    if not named and len(columns) > 3 and is_numbered:
        columns, points = columns[1:], points[:, 1:]
    if not named and (source.suffix in _POINT_SUFFIXES or _names_scan_values(layout, columns[3:])):
        columns, points = columns[:3], points[:, :3]
    if ignored := [column for column in layout.columns if column not in columns]:
        source.notes.append(f"Ignored {layout.describe(ignored)}.")
    return finite_cloud(source, points) if named else cloud_of_unnamed_columns(source, points)


def _names_scan_values(layout: Layout, columns: list[int]) -> bool:
    return bool(layout.names and _SCAN_VALUES.match(" ".join(layout.names[column] for column in columns)))


def _lists_edges(source: Source, layout: Layout) -> bool:
    if layout.find("source", "target") or konect_banner(layout)[0] or source.suffix in _EDGE_SUFFIXES:
        return True
    if layout.find("x", "y"):
        return False
    endpoints = endpoint_columns(layout)
    numbers = [cell for c in endpoints for cell in layout.cells(c) if is_number(cell)]
    is_whole = all(to_float(cell).is_integer() or is_missing(cell) for cell in numbers)
    if not is_whole and any(map(layout.is_numeric, endpoints)):
        if sum(map(layout.is_numeric, layout.columns)) < 2:
            raise edges_or_points("the table has one column of fractions and no other numbers")
        if any(map(is_integer, numbers)) and all(map(_GROUPED_ID.fullmatch, numbers)):
            raise edges_or_points("the numbers could be ids with their thousands grouped")
        return False
    if source.suffix in _POINT_SUFFIXES and sum(map(layout.is_numeric, layout.columns)) >= 3:
        return False
    if not all(map(layout.is_numeric, endpoints)) or any(map(_SAYS_GRAPH.search, layout.comments)):
        return True

    if source.suffix in _POINT_SUFFIXES:
        raise edges_or_points(f"the file is named {source.suffix} but has two columns of whole numbers")
    if not all(is_integer(cell) or cell.isdecimal() or is_missing(cell) for cell in numbers):
        raise edges_or_points("the first two columns are whole numbers written with decimals")
    if any(cell.startswith("-") for cell in numbers):
        raise edges_or_points("the first two columns are whole numbers, some of them negative")
    others = [column for column in layout.columns if column > endpoints[1] and layout.is_numeric(column)]
    if others and not layout.find("weight") and not _are_weights(layout, endpoints, others):
        raise edges_or_points(f"the table has {len(others) + 2} columns of numbers, the first two whole")
    source.notes.append("Took the rows for edges; --kind points reads them as coordinates.")
    return True


def _are_weights(layout: Layout, endpoints: list[int], others: list[int]) -> bool:
    """One more column of ones, or of positive fractions, unless they are heights over a grid."""
    values = [to_float(cell) for cell in layout.cells(others[0]) if is_number(cell)]
    if len(others) > 1 or min(values) < 0:
        return False
    xs, ys = (set(layout.cells(column)) for column in endpoints)
    # The sample may stop partway along a line of a large grid.
    unfilled = len(xs) * len(ys) - len(values)
    is_grid = min(len(xs), len(ys)) > 1 and 0 <= unfilled <= max(len(xs), len(ys)) * (len(values) > 100)
    is_fractional = not all(is_integer(cell) for cell in layout.cells(others[0]))
    return (set(values) == {1} or is_fractional) and not is_grid


def _starts_with_column_numbers(layout: Layout) -> bool:
    """pandas heads unnamed columns 0, 1, 2, which stands out above fractions."""
    first, *rest = ([row.cells[column] for column in layout.columns] for row in layout.sample[:10])
    is_counting = first == [str(column) for column in range(len(first))]
    return is_counting and bool(rest) and not any(all(map(is_integer, cells)) for cells in rest)
