"""Matrix Market through SciPy, which is handed checked text: it reads some damaged files without a word."""

import io
import itertools
import re

from sizegen._messages import counted, quoted
from sizegen.io._contents import GraphFile
from sizegen.io._errors import parsing
from sizegen.io._matrices import from_adjacency, require_square
from sizegen.io._options import Options
from sizegen.io._source import Source

_BANNER = re.compile(r"%*\s*matrixmarket\s+matrix\s+(coordinate|array)\s+(\w+)\s+([\w-]+)", re.IGNORECASE)
_COMMENT = re.compile(r"[%#].*")
_VALUE = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?+\d++)?+"


def read_matrix_market(source: Source, options: Options) -> GraphFile:
    from scipy.io import mmread

    blocks = (block for _, block in source.blocks())
    first = next(blocks, "").lstrip()
    banner = _BANNER.match(first)
    if not banner:
        raise ValueError(
            "the first line is not like '%%MatrixMarket matrix coordinate pattern symmetric'; "
            "pass --kind graph if the file is a plain edge list"
        )
    layout, field, symmetry = (word.lower() for word in banner.groups())
    # SciPy allows comments only at the top.
    body = _COMMENT.sub("", first.partition("\n")[2]).strip()
    while not body and (block := next(blocks, None)) is not None:
        body = _COMMENT.sub("", block).strip()
    size_line, _, body = body.partition("\n")
    sizes = _read_sizes(source, size_line, is_dense=layout == "array")

    # Read as "general", the entries stay as listed, so that repeats can be counted.
    is_triangle = symmetry == "symmetric" and layout == "coordinate"
    tidy = io.BytesIO()
    tidy.write(f"%%MatrixMarket matrix {layout} {'real' if field == 'integer' else field} ".encode())
    tidy.write(f"{'general' if is_triangle else symmetry}\n{' '.join(map(str, sizes))}\n".encode())
    # SciPy stops at the first character that is not a number's, and would read 1,5 as 1.
    valid_lines = _valid_lines(layout, field)
    values = 0
    for block in itertools.chain([body], blocks):
        entries = (_COMMENT.sub("", block) if "%" in block or "#" in block else block) + "\n"
        if rest := valid_lines.sub("", entries, count=1):
            line = rest.partition("\n")[0]
            raise ValueError(f"the entry {quoted(line)} is truncated, or not numbers of the declared kind")
        tidy.write(entries.encode())
        if layout == "array":
            values += len(entries.split())
    # SciPy would fill the rest of a truncated triangle with zeros.
    if layout == "array" and symmetry == "symmetric" and values < sizes[0] * (sizes[0] + 1) // 2:
        raise ValueError(f"the file is truncated: {counted(values, 'value')} for {sizes[0]:,} rows")
    tidy.seek(0)
    with parsing("Matrix Market"):
        matrix = mmread(tidy, spmatrix=False)
    del tidy
    notes = []
    if field == "pattern" and len(body.lstrip().partition("\n")[0].split()) > 2:
        notes.append("Ignored the values, as the first line says 'pattern'.")
    return from_adjacency(matrix, options, notes, first_id=1, is_triangle=is_triangle)


def _valid_lines(layout: str, field: str) -> re.Pattern[str]:
    position = r"\d++[ \t]++\d++" if layout == "coordinate" else ""
    repeats = {"pattern": "?+", "complex": "{2}"}.get(field, "")
    entry = rf"{position}(?:(?:[ \t]++|(?<!\S)){_VALUE}){repeats}"
    return re.compile(rf"(?:[ \t]*+(?:{entry})?+[ \t]*+\n)*+", re.ASCII)


def _read_sizes(source: Source, line: str, is_dense: bool) -> list[int]:
    expected = ["rows", "columns"] if is_dense else ["rows", "columns", "entries"]
    words = line.split()
    if len(words) != len(expected) or not all(word.isdecimal() for word in words):
        found = f"found {quoted(line)}" if line else "the file ends"
        raise ValueError(f"the size line is missing: expected '{' '.join(expected)}', but {found}")
    sizes = [int(word) for word in words]
    require_square(sizes[:2], f"the size line, {quoted(line)}, is missing or gives")
    if is_dense:
        # A symmetric matrix lists only a triangle.
        source.require_room(sizes[0] ** 2, "entries", bytes_each=1)
    else:
        source.require_room(sizes[2], "entries")
    return sizes
