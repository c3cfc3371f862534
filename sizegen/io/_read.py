"""The public `read`: it checks the flags against the file's format, and calls that format's reader."""

import os
from collections.abc import Sequence

import numpy as np

from sizegen._messages import quoted
from sizegen._paths import user_path
from sizegen.io._collections import read_folder, refuse_part_of_folder
from sizegen.io._contents import GraphCollection, GraphFile, Mesh, PointCloud
from sizegen.io._errors import naming
from sizegen.io._formats import find_format
from sizegen.io._source import Options, Source


def read(
    path: str | os.PathLike[str],
    *,
    kind: str | None = None,
    directed: bool = False,
    header: bool | None = None,
    weighted: bool = True,
    columns: Sequence[str | int] | str | int | None = None,
    key: str | None = None,
) -> Mesh | PointCloud | GraphFile | GraphCollection:
    """Read a mesh, point cloud or graph file, gzipped or not, or a TU or OGB folder.

    Args:
        path: The file or folder.
        kind: "graph", "mesh" or "points", for a file that could be more than one.
        directed: Keep the direction of edges. This also says that the file is a graph.
        header: Whether a table starts with a header, where the file does not show it.
        weighted: False ignores edge weights, such as a third column that is really a time.
        columns: A table's coordinates, by name or counting from 1, as in `["east", "north"]` or `"1,2,3"`.
            For raw float32, the length of a row.
        key: The array in an NPZ or HDF5 file. `"data/7"` is cloud 7, from 0, of the stack `data`.

    Returns:
        The contents, whose `notes` say what was dropped or assumed.

    Raises:
        FileError: in one line that names the file, the cause and any flag that settles it.
    """
    path = user_path("the file name", path)
    listed = columns.split(",") if isinstance(columns, str) else () if columns is None else np.ravel(columns)
    chosen = tuple(str(column).strip() for column in listed)
    options = Options(kind or ("points" if chosen else None), directed, header, weighted, chosen, key)
    flags: dict[str, object] = {"columns": chosen and "--columns", "key": key and "--key"}
    flags[options.wanted or ""] = "--directed" if directed else kind and f"--kind {kind}"
    # Coordinates may overflow or be NaN, and each reader checks for that itself.
    with naming(path), np.errstate(all="ignore"):
        if kind not in (None, "graph", "mesh", "points"):
            raise ValueError(f"--kind must be graph, mesh or points, not {quoted(kind)}")
        if directed and kind not in (None, "graph"):
            raise ValueError(f"--directed says that the file is a graph, but --kind says {kind}")
        if columns is not None and (not chosen or options.wanted != "points"):
            raise ValueError("--columns picks one or more coordinates of points, and suits no graph or mesh")
        if path.is_dir():
            _require_suitable(flags, "a folder of undirected graphs", "" if directed else "graph")
            return read_folder(path)
        source = Source(path, options)
        refuse_part_of_folder(source)
        found = find_format(source)
        _require_suitable(flags, found.name, found.takes)
        content = found.read(source)
        held = {Mesh: "mesh", PointCloud: "points"}.get(type(content), "graph")
        if options.wanted not in (None, held):
            raise ValueError(f"the file holds {held}, where the flags ask for {options.wanted}")
        return content


def _require_suitable(flags: dict[str, object], format_name: str, takes: str) -> None:
    for word, flag in flags.items():
        if flag and word not in takes.split():
            raise ValueError(f"{flag} does not suit {format_name}")
