"""Folders of many graphs, as TU Dortmund (Morris et al., 2020) and OGB (Hu et al., 2020) lay them out."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from sizegen._graph import Graph
from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphCollection
from sizegen.io._edges import node_indices, require_few_nodes
from sizegen.io._errors import naming
from sizegen.io._rows import Line, read_rows
from sizegen.io._source import Options, Source, require_within_limit

_TO_SPACES = str.maketrans(',;"', "   ")


def read_folder(path: Path) -> GraphCollection:
    # PyTorch Geometric and OGB keep the files under raw/. Of two copies, the later one here is read.
    found = [*sorted((path / "raw").glob("*"), reverse=True), *sorted(path.iterdir(), reverse=True)]
    files = {p.name.lower().removesuffix(".gz"): p for p in found if not p.name.startswith(".")}
    indicators = [name for name in files if name.endswith("_graph_indicator.txt")]
    if len(indicators) > 1:
        raise ValueError(f"the folder holds {len(indicators)} TU data sets; give each a folder of its own")
    if indicators:
        prefix = files[indicators[0]].name[: indicators[0].rindex("graph_indicator")]
        return _read_tu(_Parts(files, prefix, ".txt"))
    if "num-node-list.csv" not in files:
        raise ValueError("the folder has no NAME_graph_indicator.txt (TU) and no num-node-list.csv.gz (OGB)")
    return _read_ogb(_Parts(files, "", ".csv"))


def refuse_part_of_folder(source: Source) -> None:
    folder = source.path.absolute().parent
    counts = next(folder.glob("num-node-list.csv*"), None) if source.name == "edge.csv" else None
    if counts and len(list(islice(_lines(counts), 2))) > 1:
        data_set = folder.parent if folder.name == "raw" else folder
        raise ValueError(f"its ids restart in each graph of an OGB data set; pass the folder {data_set}")


def _lines(path: Path) -> Iterator[Line]:
    lines = ((number, text.translate(_TO_SPACES).strip()) for number, text in Source(path, Options()).lines())
    return (line for line in lines if line[1])


class _Parts:
    """The files of one data set, each a table of numbers."""

    def __init__(self, files: dict[str, Path], prefix: str, suffix: str) -> None:
        self._files, self._name = files, lambda part: f"{prefix}{part}{suffix}"
        self._unread = {p for name, p in files.items() if name.startswith(prefix.lower()) and p.is_file()}
        self.notes: list[str] = []

    def __contains__(self, part: str) -> bool:
        return self._name(part).lower() in self._files

    def path(self, part: str) -> Path:
        if part not in self:
            raise ValueError(f"{self._name(part)} is missing")
        return self._files[self._name(part).lower()]

    def read(self, part: str, count: int = 0, of: str = "", width: int = 0, whole: bool = True) -> np.ndarray:
        """`count` rows, if that is known, of int64 or else of float64."""
        self._unread.discard(path := self.path(part))
        with naming(path):
            values, starts, lengths, _ = read_rows(_lines(path), "a row", width, whole)
            if not len(lengths) or (of and len(lengths) != count):
                expected = f" for {count:,} {of}" if of else ""
                raise ValueError(f"{counted(len(lengths), 'row')}{expected}: truncated or mismatched")
            is_odd = lengths != (width := width or lengths[0])
            if part == "node_labels" and is_odd.any():
                require_within_limit(8 * len(lengths) * int(lengths.max()))
                padded = np.full((len(lengths), lengths.max()), filler := int(min(values.min(), 0)) - 1)
                padded[np.arange(lengths.max()) < lengths[:, None]] = values
                self.notes.append(f"Filled up the shorter rows of node labels with {filler}.")
                return padded
            is_odd |= np.logical_or.reduceat(~np.isfinite(values.astype(np.float32)), starts)
            if is_odd.any():
                number, text = next(islice(_lines(path), int(is_odd.argmax()), None))
                raise ValueError(f"line {number}, {quoted(text)}, is not {counted(width, 'finite number')}")
        return values.astype(np.int64 if whole else np.float64, copy=False).reshape(len(lengths), -1)

    def collect(
        self, ends: np.ndarray, sizes: np.ndarray, labels: np.ndarray | None, features: list[np.ndarray]
    ) -> GraphCollection:
        """Of the `features` of the nodes, integers are their labels and floats their attributes."""
        if labels is None:
            self.notes.append("Found no class for each graph, so all have the label 0.")
        label_values, classes = np.unique(0 * sizes if labels is None else labels[:, 0], return_inverse=True)
        by_kind = {array.dtype.kind: torch.from_numpy(array) for array in features}
        return GraphCollection(
            graph=Graph(torch.from_numpy(ends), int(sizes.sum())),
            ptr=torch.from_numpy(np.concatenate([[0], sizes.cumsum()])),
            labels=torch.from_numpy(classes),
            label_values=torch.from_numpy(label_values),
            node_labels=by_kind["i"].squeeze(1) if "i" in by_kind else None,
            node_attributes=by_kind["f"].float() if "f" in by_kind else None,
            notes=(*(f"Ignored {quoted(path.name)}." for path in sorted(self._unread)), *self.notes),
        )


def _read_tu(parts: _Parts) -> GraphCollection:
    graph_ids, ends = parts.read("graph_indicator", width=1)[:, 0], parts.read("A", width=2).T
    labels = parts.read("graph_labels", width=1) if "graph_labels" in parts else None
    with naming(parts.path("graph_indicator")):
        count = len(np.unique(graph_ids) if labels is None else labels)
        graph_of = node_indices(graph_ids, count, noun="graph")
        if not (sizes := np.bincount(graph_of, minlength=count)).all():
            raise ValueError(f"graph {sizes.argmin() + 1} of {count:,} has no nodes: is it truncated?")
    with naming(parts.path("A")):
        ends = node_indices(ends, len(graph_of))
        _check_tu_edges(ends[0], ends[1], graph_of, parts.notes)
    order = np.argsort(graph_of, kind="stable")
    if (np.diff(graph_of) < 0).any():
        ends = np.argsort(order)[ends]
        parts.notes.append("Renumbered the nodes so that each graph's are together.")
    present = [part for part in ("node_labels", "node_attributes") if part in parts]
    features = [parts.read(part, len(order), "nodes", whole=part == "node_labels")[order] for part in present]
    return parts.collect(ends, sizes, labels, features)


def _check_tu_edges(tails: np.ndarray, heads: np.ndarray, graph_of: np.ndarray, notes: list[str]) -> None:
    if (is_crossing := graph_of[tails] != graph_of[heads]).any():
        tail, head = tails[is_crossing][0], heads[is_crossing][0]
        graphs = f"graph {graph_of[tail] + 1} to graph {graph_of[head] + 1}"
        raise ValueError(f"the edge from {tail + 1} to {head + 1} joins {graphs}")
    # No file gives the number of edges, but a cut leaves later graphs bare and some edges one way only.
    bare = int(graph_of.max() - graph_of[tails].max())
    one_way = int((~np.isin(tails * len(graph_of) + heads, heads * len(graph_of) + tails)).sum())
    if bare and 0 < 2 * one_way < len(tails):
        raise ValueError(f"the file is truncated: it ends {counted(bare, 'graph')} before the last")
    if bare:
        notes.append(f"Found no edges for the last {counted(bare, 'graph')}: is the edge file complete?")
    if one_way:
        notes.append(f"Added the reverse of {counted(one_way, 'edge')} listed one way only.")


def _read_ogb(parts: _Parts) -> GraphCollection:
    sizes = parts.read("num-node-list", width=1)[:, 0]
    edges = parts.read("num-edge-list", len(sizes), "graphs", width=1)[:, 0]
    if sizes.min() < 1 or edges.min() < 0:
        raise ValueError("num-node-list gives a graph no nodes, or num-edge-list has a negative count")
    require_few_nodes(nodes := sum(sizes.tolist()))
    ends = parts.read("edge", sum(edges.tolist()), "edges", width=2).T
    if (is_outside := ((ends < 0) | (ends >= sizes.repeat(edges))).any(axis=0)).any():
        raise ValueError(f"row {is_outside.argmax() + 1:,} of edge.csv has a node out of its graph's range")
    labels, features = None, []
    if "graph-label" in parts:
        with naming(path := parts.path("graph-label")):  # several tasks, or a quantity, are no classes
            has_classes = all(text.removesuffix(".0").isdecimal() for _, text in _lines(path))
        labels = parts.read("graph-label", len(sizes), "graphs") if has_classes else None
    if "node-feat" in parts:
        values = parts.read("node-feat", nodes, "nodes", whole=False)
        features.append(values.astype(np.int64) if (values % 1 == 0).all() else values)
    return parts.collect(ends + (sizes.cumsum() - sizes).repeat(edges), sizes, labels, features)
