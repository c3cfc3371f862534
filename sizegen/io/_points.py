"""A text table or an array as a point cloud."""

import numpy as np
from numpy.typing import NDArray

from sizegen._messages import counted
from sizegen.io._cells import is_missing, is_number, role
from sizegen.io._contents import PointCloud
from sizegen.io._layout import Layout
from sizegen.io._options import Options
from sizegen.io._source import Source
from sizegen.io._surface import require_finite
from sizegen.io._table import TableReader

POINT_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".pts")


def read_point_table(source: Source, layout: Layout, options: Options) -> PointCloud:
    named = layout.find("x", "y", "z") or layout.find("x", "y")
    columns = named or [column for column in layout.columns if _holds_coordinates(layout, column)]
    if not columns:
        raise ValueError("no column holds numbers, so the file does not hold points")
    notes = list(layout.notes)
    reader = TableReader(source, layout, dict.fromkeys(columns, "number"))
    points = np.column_stack(reader.read())
    if not named and _starts_with_row_numbers(points):
        columns, points = columns[1:], points[:, 1:]
    if not named and source.suffix in POINT_SUFFIXES:
        columns, points = columns[:3], points[:, :3]
    if ignored := [column for column in layout.columns if column not in columns]:
        notes.append(f"Ignored {layout.describe(ignored)}.")
    return point_cloud(points, notes + reader.notes, options)


def point_cloud(points: NDArray[np.float64], notes: list[str], options: Options) -> PointCloud:
    if options.kind is None:
        _refuse_other_tables(points)
    if extras := _name_extra_columns(points):
        notes.append(
            f"Ignored {counted(points.shape[1] - 3, 'column')} after x, y and z, taken for {extras}."
        )
        points = points[:, :3]
    elif points.shape[1] > 3:
        notes.append(f"Read all {points.shape[1]:,} columns as coordinates.")
    require_finite(points, "points")
    return PointCloud(np.ascontiguousarray(points), tuple(notes))


def _refuse_other_tables(points: NDArray[np.float64]) -> None:
    rows, columns = points.shape
    if rows == columns > 3 and (points == points.T).all():
        doubt = "is symmetric, like an adjacency matrix; save a graph as edges or as Matrix Market"
    elif rows <= 3 and columns >= 10:
        doubt = "may have a point in each column; transpose it"
    else:
        return
    raise ValueError(
        f"the {rows:,} x {columns:,} table {doubt}, or pass --kind points if each row is a point"
    )


def _holds_coordinates(layout: Layout, column: int) -> bool:
    if layout.names and role(layout.names[column]) == "label":
        return False
    # A column with gaps is kept, so that they are reported.
    cells = layout.cells(column)
    return 2 * sum(is_number(cell) or is_missing(cell) for cell in cells) >= len(cells)


def _starts_with_row_numbers(points: NDArray[np.float64]) -> bool:
    if points.shape[1] < 4 or len(points) < 3:
        return False
    return points[0, 0] in (0, 1) and bool((np.diff(points[:, 0]) == 1).all())


def _name_extra_columns(points: NDArray[np.float64]) -> str | None:
    if points.shape[1] not in (6, 7, 9):
        return None
    extra = points[:, 3:6]
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(extra, axis=1)
    # Exporters write zeros or NaN where a normal is undefined.
    is_unit = np.abs(lengths - 1) < 0.02
    if is_unit.mean() > 0.9:
        return "normals"
    is_colour = (extra == np.floor(extra)) & (extra >= 0) & (extra <= 255)
    return "colours" if is_colour.all() and (points[:, :3] != np.floor(points[:, :3])).any() else None
