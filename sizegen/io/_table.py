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

from sizegen._messages import counted, quoted
from sizegen.io import _cells
from sizegen.io._bare_pairs import parse_bare_pairs
from sizegen.io._cells import GROUPED, filled, grouping_mark, is_comment, is_missing, is_number, to_float
from sizegen.io._layout import Layout, Row
from sizegen.io._names import LONGEST_SORTED_NAME, Names
from sizegen.io._source import Source

CellType = Literal["id", "number", "name"]

# As a spreadsheet saves a long id, in 1.23457E+11. R's 1e+05 and NumPy's 18 decimals are exact.
_ROUNDED = re.compile(r"\.[0-9]{2,5}[eE]\+?0?(?:[6-9]|[1-9][0-9])")
_EXACT_IN_FLOAT = 2**53


class NameAmongIds(ValueError):
    """A column of whole numbers holds something else."""


class TableReader:
    """A column of names comes back as their codes in `names`."""

    def __init__(self, source: Source, layout: Layout, types: dict[int, CellType]) -> None:
        self._source, self._layout, self._types, self.names = source, layout, types, Names()
        self._has_names, self._repeated_headers = "name" in types.values(), 0
        self._later_rows = 0  # that the counts of further scans declare
        ids = [column for column, kind in types.items() if kind == "id"]
        self._float_ids = [c for c in ids if not all(map(_cells.is_integer, layout.cells(c)))]
        cells = [cell for c in types if types[c] == "number" for cell in layout.cells(c) if is_number(cell)]
        grouped = next(filter(grouping_mark, cells), "")
        commas = [cell for cell in cells if "," in cell.replace(grouping_mark(grouped), "")]
        self._grouping, self._decimal_comma = grouping_mark(grouped), bool(commas)
        if commas and not grouped and (all(map(GROUPED.fullmatch, commas)) or "." in "".join(cells)):
            advice = "save the numbers with decimal points and no grouping"
            raise ValueError(f"the comma in {quoted(commas[0])} may mark decimals or thousands; {advice}")

    def read(self) -> list[list[np.ndarray]]:
        """Each column in pieces, so that the caller can join them with one copy."""
        parts: list[np.ndarray] = []
        for first_line, block in self._source.blocks():
            is_past_header = first_line >= self._layout.first_line
            parts += (is_past_header and self._parse_plain(block)) or self._parse_by_line(first_line, block)
        parts = self.names.encode_bytes(parts)
        columns = [parts[c :: len(self._types)] for c in range(len(self._types))]
        if self._decimal_comma:
            self._source.notes.append("Read commas in numbers as decimal marks.")
        if self._grouping:
            self._source.notes.append(f"Read {quoted(self._grouping)} in numbers as grouping thousands.")
        if self._repeated_headers:
            self._source.notes.append(f"Skipped {counted(self._repeated_headers, 'repeat')} of the header.")
        if count := self._layout.row_count:
            declared = int(count.cells[0]) + self._later_rows
            if declared != (found := sum(map(len, columns[0]))):
                raise ValueError(
                    f"line {count.number} is a lone number, so {declared:,} rows are due, not {found:,}: "
                    "the file is truncated, or that line lacks a value; pass --header if it is a header"
                )
        return columns

    def _parse_plain(self, block: str) -> list[np.ndarray] | None:
        layout = self._layout
        has_header = layout.header is not None and layout.header.text in block
        if layout.width == len(self._types) == 2 and "number" not in self._types.values() and not has_header:
            pairs = parse_bare_pairs(block, layout.separator or " ", self._has_names)
            if pairs is not None:
                return [pairs[column] for column in self._types]
        block = (block + "\n").replace("{}\n", "1\n") if "{" in block else block
        if self._decimal_comma and (self._has_names or layout.separator == "," or "." in block):
            return None
        lines = (block.replace(",", ".") if self._decimal_comma else block).split("\n")
        longest = max(map(len, lines)) if self._has_names else 1
        if (
            any(mark in block for mark in "#{\ufeff")
            or (has_header and layout.header and layout.header.text in lines)
            or (("%" in block or "/" in block) and any(map(is_comment, lines)))
            or (self._float_ids and _ROUNDED.search(block))
            or longest * len(lines) > 100 * len(block)  # each name would take the longest line's room
        ):
            return None
        text = f"{'S' if block.isascii() else 'U'}{longest}"
        dtypes = {"id": "i8", "number": "f8", "name": text, None: "U1"}
        width = len(layout.sample[0].cells)
        dtype = [("", "f8" if c in self._float_ids else dtypes[self._types.get(c)]) for c in range(width)]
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
        if any((rows[f"f{c}"] != "").any() for c in range(width) if c not in layout.columns):
            return None
        columns = [self._check_plain(rows[f"f{c}"], kind) for c, kind in self._types.items()]
        return None if any(column is None for column in columns) else columns

    def _check_plain(self, values: np.ndarray, kind: CellType) -> Any:
        if kind == "number":
            return values.copy() if np.isfinite(values).all() else None
        if kind == "id":
            is_whole = values.dtype.kind == "i" or ((values % 1 == 0) & (abs(values) < _EXACT_IN_FLOAT)).all()
            return values.astype(np.int64) if is_whole else None
        names = np.strings.strip(values)
        lengths = np.strings.str_len(names)
        # NumPy keeps the quotes of a cell that follows a space.
        if not lengths.all() or b'"' in names.tobytes():
            return None
        if names.dtype.kind == "S" and lengths.max() <= LONGEST_SORTED_NAME:
            return names.astype(f"S{lengths.max()}")
        return self.names.encode(names.astype(str).tolist())

    def _parse_by_line(self, first_line: int, block: str) -> list[np.ndarray]:
        rows = [[self._convert(row, c) for c in self._types] for row in self._rows(first_line, block)]
        columns = [([row[i] for row in rows], kind) for i, kind in enumerate(self._types.values())]
        return [
            self.names.encode(cells) if kind == "name" else np.array(cells, "i8" if kind == "id" else "f8")
            for cells, kind in columns
        ]

    def _rows(self, first_line: int, block: str) -> Iterator[Row]:
        layout = self._layout
        unused = [column for column in range(layout.width) if column not in layout.columns]
        for number, line in enumerate(block.split("\n"), first_line):
            line = line.lstrip("\ufeff")
            # Hand-edited files mix tabs with spaces.
            is_spaced = layout.separator == "\t" and not self._has_names and "\t" not in line.strip()
            row = Row(number, line, cells := _cells.split(line, None if is_spaced else layout.separator))
            if is_comment(line):
                # Among names, '#a,#b' may be an edge between hashtags.
                is_edge = self._has_names and re.match(r"\s*(#|%|//)\w", line) and layout.fits(cells)
                if is_edge and not {"source", "target"} <= set(map(_cells.role, cells)):
                    raise ValueError(f"{row}, may be a comment or an edge; quote a name, or add a space")
            elif number < layout.first_line or _cells.is_blank(line):
                continue
            elif layout.header and cells == layout.header.cells and not all(map(is_number, filled(cells))):
                self._repeated_headers += 1
            elif layout.row_count and self._source.suffix == ".pts" and line.strip().isdecimal():
                self._later_rows += int(line)
            elif not cells:
                raise ValueError(f"{row}, has a quote that does not close on that line")
            elif not _cells.used_width(cells) <= layout.width <= len(cells) or any(cells[c] for c in unused):
                widths = f"{counted(len(filled(cells)), 'column')} where others have {len(layout.columns)}"
                raise ValueError(f"{row}, has {widths}: it is truncated or separated differently")
            else:
                yield row

    def _convert(self, row: Row, column: int) -> Any:
        cell, kind = row.cells[column], self._types[column]
        if kind == "name" and cell and not (cell.startswith("#") and is_missing(cell)):
            return cell
        if kind == "id" and _cells.is_integer(cell) and abs(int(cell)) < 2**63:
            return int(cell)
        is_exact = kind == "id" and "," not in cell and is_number(cell) and not _ROUNDED.search(cell)
        if is_exact and abs(value := to_float(cell)) < _EXACT_IN_FLOAT and value.is_integer():
            return int(value)
        if kind == "number":
            grouped = GROUPED.fullmatch(cell)
            mark = grouped[1] if grouped and grouped[1] == self._grouping else grouping_mark(cell)
            plain = cell.replace(mark, "")
            is_odd = "." in plain if self._decimal_comma else "," in plain and (grouped or self._grouping)
            if is_number(plain) and not is_odd and math.isfinite(value := to_float(plain)):
                return value
        place = f"line {row.number}, {self._layout.describe([column])}"
        if not cell:
            raise ValueError(f"{place} is empty")
        place += f": {quoted(cell)}"
        if kind == "number":
            raise ValueError(f"{place} is not a finite number written like the others")
        if is_missing(cell):
            raise ValueError(f"{place} stands for a missing value, not a node")
        if _ROUNDED.search(cell):
            raise ValueError(f"{place} is an id that has lost digits; export the ids again, as text")
        or_points = ", or --kind points if the rows are points" * is_number(cell)
        raise NameAmongIds(f"{place} is not a whole number; pass --kind graph to read names{or_points}")
