"""From rows of numbers to a point cloud: which columns are coordinates, and which rows are points."""

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import PointCloud
from sizegen.io._source import Source


def chosen_columns(source: Source, names: list[str], width: int) -> list[int]:
    """The positions that `--columns` gives, by name or counting from 1."""
    positions = {str(c + 1): c for c in range(width)} | {n.casefold(): c for c, n in enumerate(names)}
    positions |= {name: c for c, name in enumerate(names)}
    chosen = [positions.get(name, positions.get(name.casefold(), -1)) for name in source.options.columns]
    if -1 in chosen or len(set(chosen)) < len(chosen):
        choices = "".join(f", {quoted(name)}" for name in names[:12])
        raise ValueError(f"--columns must pick different columns out of: 1 to {width}{choices}")
    return chosen


def require_finite(is_finite: np.ndarray, noun: str) -> None:
    if not is_finite.all():
        count = f"{(~is_finite).sum():,} of {len(is_finite):,} {noun}"
        raise ValueError(
            f"NaN or infinite coordinates in {count}, first in number {is_finite.argmin() + 1:,}"
        )


def finite_cloud(source: Source, points: np.ndarray) -> PointCloud:
    """Without the rows of NaN that mark where a sensor measured nothing."""
    is_finite = np.isfinite(points).all(axis=1)
    if not is_finite.any():
        raise ValueError("every point is NaN or infinite" if len(points) else "the file has no points")
    if dropped := int((~is_finite).sum()):
        source.notes.append(f"Dropped {counted(dropped, 'point')} with NaN or infinite coordinates.")
        points = points[is_finite]
    return PointCloud(np.ascontiguousarray(points, np.float64), tuple(source.notes))


def cloud_of_unnamed_columns(source: Source, points: np.ndarray) -> PointCloud:
    rows, columns = points.shape
    if source.options.kind is None and (doubt := _doubt(points)):
        raise ValueError(
            f"the {rows:,} x {columns:,} table {doubt}, or pass --kind points if rows are points"
        )
    if extras := _name_extra_columns(points):
        source.notes.append(f"Ignored {counted(columns - 3, 'column')} after x, y and z, taken for {extras}.")
        points = points[:, :3]
    elif columns > 3:
        source.notes.append(f"Read all {columns:,} columns as coordinates.")
    require_finite(np.isfinite(points).all(axis=1) | np.isnan(points).all(axis=1), "points")
    return finite_cloud(source, points)


def _doubt(points: np.ndarray) -> str | None:
    rows, columns = points.shape
    if rows == columns > 3 and (points == points.T).all():
        return "is symmetric, like an adjacency matrix; save a graph as edges or as Matrix Market"
    if rows <= 3 and columns >= 10:
        return "may have a point in each column; transpose it"
    if columns == 7 and rows > 9 and _may_end_in_shades(points) and not _name_extra_columns(points):
        return "may end in an intensity and colours; pass --columns 1,2,3"
    return None


def _may_end_in_shades(points: np.ndarray) -> bool:
    """Colours from 0 to 1 stand out beside larger coordinates, or by their many steps of 1/255."""
    levels = 255 * points[:, 4:]
    if not 0 <= levels.min() <= levels.max() <= 255:
        return False
    is_stepped = np.abs(levels - levels.round()).max() < 0.15 and len(np.unique(levels)) > 18
    return bool(is_stepped or np.abs(points[:, :3]).max(axis=0).min() > 1)


def _name_extra_columns(points: np.ndarray) -> str | None:
    """Normals or colours follow the coordinates, at once or after an intensity."""
    width, xyz = points.shape[1], points[:, :3]
    for first in (first for first in (3, 4) if first + 3 <= width <= 11):
        extra = points[:, first : first + 3]
        # Exporters write zeros or NaN where a normal is undefined.
        if (np.abs(np.linalg.norm(extra, axis=1) - 1) < 0.02).mean() > 0.9:
            return "normals"
        if not ((extra == np.floor(extra)) & (extra >= 0) & (extra < 2**16)).all():
            continue
        if 0 < extra.max() < 16 and (first == 4 or width not in (6, 7, 9)):  # more likely counts or flags
            continue
        if (xyz != np.floor(xyz)).any() or (first == 4 and extra.max() < 256 <= np.abs(xyz).max()):
            return "colours"
    return None
