"""A folder in the format of the TU Dortmund graph classification data sets (Morris et al., 2020)."""

import warnings
from pathlib import Path

import numpy as np
import torch

from sizegen._graph import Graph
from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphCollection
from sizegen.io._errors import naming
from sizegen.io._source import Source

_PARTS = ("a", "graph_indicator", "graph_labels", "node_labels", "node_attributes")
_TO_SPACES = str.maketrans(',;"', "   ")


def read_tu(folder: Path) -> GraphCollection:
    """NAME_A.txt, NAME_graph_indicator.txt and NAME_graph_labels.txt, and any node labels and attributes."""
    with naming(folder):
        paths, notes = _find_parts(folder)
        labels = _read_numbers(paths["graph_labels"], np.int64, width=1)[:, 0]
        graph_of = _read_numbers(paths["graph_indicator"], np.int64, width=1)[:, 0] - 1
        ends = _read_numbers(paths["a"], np.int64, width=2).T - 1
        with naming(paths["graph_indicator"]):
            _require_range(graph_of, len(labels), "graph", paths["graph_labels"])
            sizes = np.bincount(graph_of, minlength=len(labels))
            if not sizes.all():
                raise ValueError(
                    f"graph {sizes.argmin() + 1} of {len(labels):,} has no nodes: is it truncated?"
                )
        with naming(paths["a"]):
            _require_range(ends, len(graph_of), "node", paths["graph_indicator"])
            _require_within_graphs(ends, graph_of)
            notes += _check_complete(ends, graph_of)

        order = np.argsort(graph_of, kind="stable")
        if (np.diff(graph_of) < 0).any():
            ends = np.argsort(order)[ends]
            notes.append("Renumbered the nodes so that each graph's are together.")

        def per_node(part: str, dtype: type) -> torch.Tensor | None:
            if part not in paths:
                return None
            values = _read_numbers(paths[part], dtype)
            with naming(paths[part]):
                if len(values) != len(order):
                    raise ValueError(
                        f"{counted(len(values), 'row')} for {len(order):,} nodes: truncated or mismatched"
                    )
            return torch.from_numpy(values[order])

        node_labels = per_node("node_labels", np.int64)
        label_values, classes = np.unique(labels, return_inverse=True)
        return GraphCollection(
            graph=Graph(torch.from_numpy(ends), len(order)),
            ptr=torch.from_numpy(np.concatenate([[0], np.cumsum(sizes)])),
            labels=torch.from_numpy(classes),
            label_values=torch.from_numpy(label_values),
            node_labels=None if node_labels is None else node_labels.squeeze(1),
            node_attributes=per_node("node_attributes", np.float32),
            notes=tuple(notes),
        )


def _find_parts(folder: Path) -> tuple[dict[str, Path], list[str]]:
    # PyTorch Geometric keeps the files under raw/. Of two copies, the later one here is read.
    raw = sorted((folder / "raw").glob("*"), reverse=True)
    paths_found = [*raw, *sorted(folder.iterdir(), reverse=True)]
    files = {p.name.lower().removesuffix(".gz"): p for p in paths_found if not p.name.startswith(".")}
    indicators = sorted(name for name in files if name.endswith("_graph_indicator.txt"))
    if not indicators:
        raise ValueError("a folder must hold a TU data set, but this one has no NAME_graph_indicator.txt")
    if len(indicators) > 1:
        raise ValueError(f"the folder holds {len(indicators)} TU data sets; give each a folder of its own")
    prefix = indicators[0].removesuffix("graph_indicator.txt")
    paths = {part: files.pop(f"{prefix}{part}.txt") for part in _PARTS if f"{prefix}{part}.txt" in files}
    for part in ("A", "graph_labels"):
        if part.lower() not in paths:
            raise ValueError(f"{paths['graph_indicator'].name[: len(prefix)]}{part}.txt is missing")
    return paths, [
        f"Ignored {quoted(files[name].name)}." for name in sorted(files) if name.startswith(prefix)
    ]


def _read_numbers(path: Path, dtype: type, width: int | None = None) -> np.ndarray:
    parts = []
    with naming(path):
        for first_line, block in Source(path).blocks():
            lines = block.translate(_TO_SPACES).split("\n")
            rows = _parse(lines, dtype, width)
            if rows is None:
                for number, line in enumerate(lines, first_line):
                    if (row := _parse([line], dtype, width)) is None:
                        wanted = "whole" if dtype is np.int64 else "finite"
                        raise ValueError(
                            f"line {number}, {quoted(line)}, is not a full row of {wanted} numbers"
                        )
                    width = row.shape[1] if row.size else width
            elif rows.size:
                width = rows.shape[1]
                parts.append(rows)
        if not parts:
            raise ValueError("the file is empty apart from blank lines and comments")
    return np.concatenate(parts)


def _parse(lines: list[str], dtype: type, width: int | None) -> np.ndarray | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            rows: np.ndarray = np.loadtxt(lines, dtype, ndmin=2)
    except ValueError:
        return None
    return rows if not rows.size or (width in (None, rows.shape[1]) and np.isfinite(rows).all()) else None


def _require_range(indices: np.ndarray, count: int, noun: str, listing: Path) -> None:
    bad = indices[(indices < 0) | (indices >= count)]
    if bad.size:
        raise ValueError(f"{noun} {bad[0] + 1} is out of range: {listing.name} has {noun}s 1 to {count}")


def _require_within_graphs(ends: np.ndarray, graph_of: np.ndarray) -> None:
    crossing = np.flatnonzero(graph_of[ends[0]] != graph_of[ends[1]])
    if crossing.size:
        source, target = ends[:, crossing[0]]
        raise ValueError(
            f"the edge from {source + 1} to {target + 1} joins graph {graph_of[source] + 1} "
            f"to graph {graph_of[target] + 1}"
        )


def _check_complete(ends: np.ndarray, graph_of: np.ndarray) -> list[str]:
    """No file gives the number of edges, but a cut leaves later graphs bare and some edges one way only."""
    bare = int(graph_of.max() - graph_of[ends[0]].max())
    forward, backward = ends[0] * len(graph_of) + ends[1], ends[1] * len(graph_of) + ends[0]
    one_way = len(forward) - int(np.isin(forward, backward).sum())
    notes = []
    if bare and 0 < 2 * one_way < len(forward):
        raise ValueError(f"the file is truncated: it ends {counted(bare, 'graph')} before the last")
    if bare:
        notes.append(f"Found no edges for the last {counted(bare, 'graph')}: is the edge file complete?")
    if one_way:
        notes.append(f"Added the reverse of {counted(one_way, 'edge')} listed one way only.")
    return notes
