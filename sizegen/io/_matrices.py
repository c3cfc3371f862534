"""Adjacency matrices, and Matrix Market through SciPy."""

import io
import re
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphFile
from sizegen.io._edges import build_graph, declared_nodes, require_few_nodes
from sizegen.io._errors import parsing
from sizegen.io._rows import require_count
from sizegen.io._source import Source

_BANNER = re.compile(r"\s*%*\s*matrixmarket\s+matrix\s+(coordinate|array)\s+(\w+)\s+([\w-]+).*", re.I)
_VALUE = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?+\d++)?+"


def require_square(shape: Any, subject: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(
            f"{subject} a {' x '.join(map(str, shape))} matrix, but an adjacency matrix is square"
        )
    require_few_nodes(shape[0])


def from_adjacency(source: Source, matrix: Any, first_id: int, is_triangle: bool = False) -> GraphFile:
    with parsing("as a matrix"):
        entries = coo_array(matrix)
    if source.options.weighted and entries.dtype.kind not in "biuf":
        raise ValueError("the entries are not real numbers; pass --unweighted to use only their positions")
    if zeros := int((entries.data == 0).sum()):
        source.notes.append(f"Dropped {counted(zeros, 'entry', 'entries')} of value 0.")
        entries.eliminate_zeros()
    ends, directed = np.stack(entries.coords).astype(np.int64), source.options.directed
    weights = entries.data.astype(np.float64) if source.options.weighted else np.ones(entries.nnz)
    if (weights != 1).any():
        source.notes.append("Read the values as edge weights; --unweighted ignores them.")
    if not is_triangle and not directed:
        summed = coo_array((weights, tuple(ends)), shape=entries.shape).tocsr()
        if directed := (summed != summed.T).nnz > 0:
            source.notes.append("The matrix is not symmetric, so the graph is directed, from row to column.")
        else:
            ends, weights = ends[:, ends[0] <= ends[1]], weights[ends[0] <= ends[1]]
    node_ids = declared_nodes(entries.shape[0], first_id)
    return build_graph(source, ends, weights, node_ids, directed and not is_triangle)


def read_matrix_market(source: Source) -> GraphFile:
    """SciPy is handed checked text: it reads 1,5 as 1, and fills a truncated triangle with zeros."""
    from scipy.io import mmread

    text = "\n".join(block for _, block in source.blocks())
    if not (banner := _BANNER.match(text)):
        example = "'%%MatrixMarket matrix coordinate pattern symmetric'"
        raise ValueError(f"the first line is not like {example}; pass --kind graph for a plain edge list")
    layout, field, symmetry = map(str.lower, banner.groups())
    size_line, _, text = re.sub("#.*", "", re.sub("%.*", "", text[banner.end() :])).lstrip().partition("\n")
    sizes, is_dense = size_line.split(), layout == "array"
    if len(sizes) != 3 - is_dense or not all(map(str.isdecimal, sizes)):
        expected = "rows columns" + " entries" * (not is_dense)
        raise ValueError(f"the size line is missing: expected '{expected}', but found {quoted(size_line)}")
    require_square(
        [int(size) for size in sizes[:2]], f"the size line, {quoted(size_line)}, is missing or gives"
    )
    source.require_room(int(sizes[0]) ** 2 if is_dense else int(sizes[2]), "entries", 2 - is_dense)
    position, repeats = (
        r"\d++[ \t]++\d++" * (not is_dense),
        {"pattern": "?+", "complex": "{2}"}.get(field, ""),
    )
    entry = rf"{position}(?:(?:[ \t]++|(?<!\S)){_VALUE}){repeats}"
    if rest := re.sub(rf"(?a)(?:[ \t]*+(?:{entry})?+[ \t]*+(?:\n|\Z))*+", "", text, count=1):
        raise ValueError(
            f"the entry {quoted(rest.splitlines()[0])} is truncated, or not of the declared kind"
        )
    if is_dense and symmetry == "symmetric" and field != "complex":
        require_count(int(sizes[0]) * (int(sizes[0]) + 1) // 2, len(text.split()), "values")
    if field == "pattern" and re.match(r"\s*\d+\s+\d+[ \t]+\S", text):
        source.notes.append("Ignored the values, as the first line says 'pattern'.")
    # Read as "general", the entries stay as listed, so that repeats can be counted.
    is_triangle = symmetry == "symmetric" and not is_dense
    kind = f"{layout} {field.replace('integer', 'real')} {'general' if is_triangle else symmetry}"
    with parsing("Matrix Market"):
        tidy = io.BytesIO(f"%%MatrixMarket matrix {kind}\n{' '.join(sizes)}\n{text}\n".encode())
        matrix = mmread(tidy, spmatrix=False)
    return from_adjacency(source, matrix, 1, is_triangle)
