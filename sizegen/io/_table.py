"""Read chosen columns of a text table, a block of lines at a time.

NumPy parses a block of plain rows. A block with anything else in it goes line by line, which is slower but
skips comments and can say which cell is wrong.
"""

import math
import re
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sizegen._messages import counted, quoted
from sizegen.io._cells import (
    filled,
    is_blank,
    is_comment,
    is_missing,
    is_number,
    role,
    split,
    to_float,
    used_width,
)
from sizegen.io._layout import Layout
from sizegen.io._names import pack_names
from sizegen.io._source import Source

CellType = Literal["id", "number", "name"]

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
# As a spreadsheet saves a long id, in 1.23457E+11. R's 1e+05 and NumPy's 18 decimals are exact.
_ROUNDED = re.compile(r"\.[0-9]{2,5}[eE]\+?0?(?:[6-9]|[1-9][0-9])")
_EXACT_IN_FLOAT = 2**53
_NOT_PLAIN = ("#", "{", "\ufeff")
_DTYPES = {"id": np.int64, "number": np.float64, "name": object}


class NameAmongIds(ValueError):
    """A column of whole numbers holds something else."""


def _to_id(cell: str) -> int | None:
    """A whole number within int64, also when written as 7.0 or 7e+00."""
    if _INTEGER.fullmatch(cell):
        return int(cell) if abs(int(cell)) < 2**63 else None
    if (
        "," not in cell
        and is_number(cell)
        and abs(value := to_float(cell)) < _EXACT_IN_FLOAT
        and value.is_integer()
    ):
        return int(value)
    return None


def is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell) is not None


class TableReader:
    """A column of names comes back packed, as by `pack_names`."""

    def __init__(self, source: Source, layout: Layout, types: dict[int, CellType]) -> None:
        self._source, self._layout, self._types = source, layout, types
        self._unused = [column for column in range(layout.width) if column not in layout.columns]
        self._has_names = "name" in types.values()
        self._decimal_comma = self._uses_decimal_comma()
        self._parsed_as = {
            column: np.float64
            if kind == "id" and not all(map(is_integer, layout.cells(column)))
            else _DTYPES[kind]
            for column, kind in types.items()
        }
        self._has_float_ids = any(
            types[c] == "id" and dtype is np.float64 for c, dtype in self._parsed_as.items()
        )
        self._repeated_headers = 0
        self.notes = ["Read commas in numbers as decimal marks."] if self._decimal_comma else []

    def read(self) -> list[NDArray[Any]]:
        parts: list[list[NDArray[Any]]] = [[] for _ in self._types]
        rows = 0
        for first_line, block in self._source.blocks():
            lines = block.split("\n")
            is_past_header = first_line >= self._layout.first_line
            columns = self._parse_plain(block, lines) if is_past_header else None
            columns = columns or self._parse_by_line(first_line, lines)
            rows += len(columns[0])
            for part, kind, values in zip(parts, self._types.values(), columns, strict=True):
                part.append(pack_names(values) if kind == "name" else values)
        if self._repeated_headers:
            self.notes.append(f"Skipped {counted(self._repeated_headers, 'repeat')} of the header.")
        self._require_declared_rows(rows)
        return [np.concatenate(parts.pop(0)) for _ in self._types]

    def _require_declared_rows(self, rows: int) -> None:
        if (count := self._layout.row_count) and (declared := int(filled(count.cells)[0])) != rows:
            raise ValueError(
                f"line {count.number} has only the number {declared:,}, but {counted(rows, 'row')} follow: "
                "the file is truncated, or that line lacks a value; pass --header if it is a header"
            )

    def _uses_decimal_comma(self) -> bool:
        numeric = [column for column, kind in self._types.items() if kind == "number"]
        cells = [cell for column in numeric for cell in self._layout.cells(column) if is_number(cell)]
        commas = [cell for cell in cells if "," in cell]
        if commas and (all(map(_THOUSANDS.fullmatch, commas)) or any("." in cell for cell in cells)):
            raise ValueError(
                f"the comma in {quoted(commas[0])} may mark decimals or thousands; "
                "save the numbers with decimal points and no grouping"
            )
        return bool(commas)

    def _parse_plain(self, block: str, lines: list[str]) -> list[Any] | None:
        layout = self._layout
        if "{}" in block:
            block = (block + "\n").replace("{}\n", "1\n")[:-1]
            lines = block.split("\n")
        if any(mark in block for mark in _NOT_PLAIN) or (layout.header and layout.header.text in lines):
            return None
        if ("%" in block or "//" in block) and any(map(is_comment, lines)):
            return None
        if self._has_float_ids and _ROUNDED.search(block):
            return None
        if self._decimal_comma:
            if self._has_names or layout.separator == "," or "." in block:
                return None
            lines = block.replace(",", ".").split("\n")
        width = len(layout.sample[0].cells)
        dtype = [(f"f{column}", self._parsed_as.get(column, "U1")) for column in range(width)]
        try:
            with warnings.catch_warnings(action="error"):
                rows = np.loadtxt(
                    lines, dtype, delimiter=layout.separator, comments=None, quotechar='"', ndmin=1
                )
        except (ValueError, Warning):
            return None
        # An unclosed quote swallows the lines after it.
        if '"' in block and (len(rows) != len(lines) - lines.count("") or block.count('"') % 2):
            return None
        if any((rows[f"f{column}"] != "").any() for column in (*self._unused, *range(layout.width, width))):
            return None

        columns: list[Any] = []
        for column, kind in self._types.items():
            values = rows[f"f{column}"]
            if kind == "name":
                columns.append(list(map(str.strip, values)))
                # NumPy keeps the quotes of a cell that follows a space.
                if not all(columns[-1]) or ('"' in block and '"' in "".join(columns[-1])):
                    return None
                continue
            if values.dtype.kind == "f":
                is_whole = (values == np.floor(values)) & (np.abs(values) < _EXACT_IN_FLOAT)
                if not (is_whole if kind == "id" else np.isfinite(values)).all():
                    return None
            columns.append(values.astype(_DTYPES[kind]))
        return columns

    def _parse_by_line(self, first_line: int, lines: list[str]) -> list[Any]:
        columns: list[list[Any]] = [[] for _ in self._types]
        for number, cells in self._rows(first_line, lines):
            for values, (column, kind) in zip(columns, self._types.items(), strict=True):
                values.append(self._convert(cells[column], kind, number, column))
        return [np.array(v, _DTYPES[kind]) for v, kind in zip(columns, self._types.values(), strict=True)]

    def _rows(self, first_line: int, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
        layout = self._layout
        for number, line in enumerate(lines, first_line):
            line = line.lstrip("\ufeff")
            if is_comment(line):
                if self._has_names:
                    self._require_plain_comment(number, line.strip())
                continue
            if number < layout.first_line or is_blank(line):
                continue
            # Hand-edited files mix tabs with spaces.
            is_spaced = layout.separator == "\t" and not self._has_names and "\t" not in line.strip()
            cells = split(line, None if is_spaced else layout.separator)
            if (
                layout.header
                and cells == layout.header.cells
                and not all(map(is_number, filter(None, cells)))
            ):
                self._repeated_headers += 1
            elif not cells:
                raise ValueError(
                    f"line {number}, {quoted(line)}, has a quote that does not close on that line"
                )
            elif not used_width(cells) <= layout.width <= len(cells) or any(cells[c] for c in self._unused):
                count = sum(map(bool, cells))
                raise ValueError(
                    f"line {number}, {quoted(line)}, has {counted(count, 'column')} where the other "
                    f"rows have {len(layout.columns)}: it is truncated or separated differently"
                )
            else:
                yield number, cells

    def _require_plain_comment(self, number: int, line: str) -> None:
        """Among names, '#a,#b' may be an edge between hashtags."""
        cells = split(line, self._layout.separator)
        is_header = {"source", "target"} <= {role(cell) for cell in cells}
        if re.match(r"(#|%|//)\w", line) and self._layout.fits(cells) and not is_header:
            raise ValueError(
                f"line {number}, {quoted(line)}, may be a comment or an edge; "
                "put a space after the comment mark, or quotes round the name"
            )

    def _convert(self, cell: str, kind: CellType, line: int, column: int) -> str | int | float:
        if kind == "name" and cell and not (cell.startswith("#") and is_missing(cell)):
            return cell
        if kind == "id" and (value := _to_id(cell)) is not None and not _ROUNDED.search(cell):
            return value
        if kind == "number" and is_number(cell) and math.isfinite(number := to_float(cell)):
            is_grouped = "." in cell if self._decimal_comma else _THOUSANDS.fullmatch(cell)
            if not is_grouped:
                return number
        place = f"line {line}, {self._layout.describe([column])}"
        if not cell:
            raise ValueError(f"{place} is empty")
        if kind == "number":
            raise ValueError(f"{place}: {quoted(cell)} is not a finite number written like the others")
        if is_missing(cell):
            raise ValueError(f"{place}: {quoted(cell)} stands for a missing value, not a node")
        if _ROUNDED.search(cell):
            raise ValueError(
                f"{place}: {quoted(cell)} is an id that has lost digits, so nodes may have merged; "
                "export the ids again, as text"
            )
        or_points = ", or --kind points if the rows are points" if is_number(cell) else ""
        raise NameAmongIds(
            f"{place}: {quoted(cell)} is not a whole number, so not a node id; "
            f"pass --kind graph to read all ids as names{or_points}"
        )
