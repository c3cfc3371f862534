"""Find a text table's separator, title and header from its first rows."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple

from sizegen._messages import counted, quoted
from sizegen.io._cells import (
    filled,
    is_blank,
    is_comment,
    is_missing,
    is_number,
    is_word,
    role,
    split,
    used_width,
)
from sizegen.io._source import MIB, Source

MAX_COLUMNS = 4096

_SAMPLE_ROWS = 1000
_MAX_TITLE_ROWS = 30
_MAX_COMMENTS_KEPT = 100
# Rarer inside a cell comes first.
_SEPARATORS = ("\t", ";", "|", ",", None)
_SPACED_WITH_DECIMAL_COMMA = re.compile(r"\s*([^\s,]++\s++){2}\d++(,\d++)?\s*")
_UNIT = re.compile(
    r"(?i)|-|[(\[].*[)\]]|[kcm\xb5un]?(m|s|g|met(er|re)s?)|f(ee)?t|in|deg(rees?)?|\xb0|px|id|name"
)


class Row(NamedTuple):
    number: int
    text: str
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.number}, {quoted(self.text)}"


@dataclass
class Layout:
    """`sample` is the first data rows that fit, and `columns` the positions that they or the header use."""

    separator: str | None
    width: int
    comments: list[str]
    first_line: int = 1
    sample: list[Row] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)
    header: Row | None = None
    names: list[str] = field(default_factory=list)
    row_count: Row | None = None  # a line above the table that gives its length

    def fits(self, cells: list[str]) -> bool:
        return used_width(cells) <= self.width <= len(cells) and len(filled(cells)) >= 2

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.sample]

    def is_numeric(self, column: int) -> bool:
        return _mostly([is_number(cell) for cell in filled(self.cells(column))])

    def is_label(self, column: int) -> bool:
        return bool(self.names) and role(self.names[column]) == "label"

    def find(self, *roles: str) -> list[int]:
        """The columns that the header gives these roles, or none unless it gives them all."""
        found = [role(name) for name in self.names]
        if not set(roles) <= set(found):
            return []
        for wanted in roles:
            if found.count(wanted) > 1:
                rivals = [column for column, name in enumerate(found) if name == wanted]
                raise ValueError(f"{self.describe(rivals)} could each be the {wanted}; rename all but one")
        return [found.index(wanted) for wanted in roles]

    def describe(self, columns: list[int]) -> str:
        labels = [quoted(self.names[c]) if self.names and self.names[c] else str(c + 1) for c in columns[:12]]
        return f"column{'s' * (len(columns) > 1)} {', '.join(labels)}{', ...' * (len(columns) > 12)}"


def header_or_data(row: Row) -> ValueError:
    return ValueError(f"{row}, may be a header or data; pass --header or --no-header")


def find_layout(source: Source) -> Layout:
    (lines, comments), header = _first_lines(source), source.options.header
    separator = _find_separator([text for _, text in lines])
    rows = [Row(number, text, split(text, separator)) for number, text in lines]
    typical = _typical_rows([row.cells for row in rows])
    layout = Layout(separator, max(map(used_width, typical)), comments)
    if layout.width > MAX_COLUMNS:
        raise ValueError(f"the table has {layout.width:,} columns, over the limit of {MAX_COLUMNS:,}")
    numeric = [c for c in range(layout.width) if _mostly([is_number(cells[c]) for cells in typical])]
    # Where ids mix names with numbers, a name in the first row is no sign of a header.
    below = dropwhile(lambda cells: not _all_numbers(cells), (row.cells for row in rows))
    if len({tuple(cells) for cells in below if any(map(is_word, cells[:2])) and layout.fits(cells)}) > 1:
        numeric = [column for column in numeric if column > 1]

    start, has_header = _find_start(rows, layout, numeric, header)
    for row in rows[:start]:
        source.notes.append(_skip_title(row, layout, header))
    if has_header:
        layout.header = rows[start]
        source.notes.append(f"Read {layout.header}, as the header.")
        start += 1
        if numeric and start < len(rows) and _gives_units(rows[start].cells, layout.header.cells):
            source.notes.append(f"Skipped {rows[start]}, as units.")
            start += 1
    if start == len(rows):
        raise ValueError("the file has a header but no data")
    layout.first_line = rows[start].number
    _name_columns(layout, len(typical[0]))
    repeat = layout.names if has_header else None
    layout.sample = [row for row in rows[start:] if layout.fits(row.cells) and row.cells != repeat]
    if not layout.sample:
        raise ValueError(f"{rows[start]}, does not match the header")
    layout.columns = [c for c in range(layout.width) if any(layout.cells(c)) or any(layout.names[c : c + 1])]
    return layout


def _mostly(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _all_numbers(cells: list[str]) -> bool:
    return len(filled(cells)) >= 2 and all(map(is_number, filled(cells)))


def _is_known_header(cells: list[str], numeric: bool = True) -> bool:
    roles = {role(cell) for cell in cells[:MAX_COLUMNS]}
    return roles >= {"source", "target"} or roles >= ({"x", "y"} if numeric else {"x", "y", "z"})


def _gives_units(cells: list[str], names: list[str]) -> bool:
    """Under x and y any words are units. Under other names they might be nodes."""
    is_gap = all(map(is_missing, cells)) and set(cells) != {"-"}  # a dash stands for "no unit"
    if any(map(is_number, cells)) or is_gap or cells == names:
        return False
    return all(map(_UNIT.fullmatch, cells[:2])) or {"x", "y"} <= set(map(role, names))


def _first_lines(source: Source) -> tuple[list[tuple[int, str]], list[str]]:
    """The first lines that hold anything, numbered, and the comments before them."""
    lines: list[tuple[int, str]] = []
    comments: list[str] = []
    length = 0
    for first, block in source.blocks():
        for number, line in enumerate(block.split("\n"), first):
            if is_comment(line):
                if len(lines) < _MAX_TITLE_ROWS and len(comments) < _MAX_COMMENTS_KEPT:
                    comments.append(line.strip()[:1000])
            elif not is_blank(line):
                lines.append((number, line))
                length += len(line)
                if len(lines) == _SAMPLE_ROWS or length > MIB:
                    return lines, comments
    if not lines:
        raise ValueError("the file is empty apart from blank lines and comments (from #, % or //)")
    return lines, comments


def _find_separator(lines: list[str]) -> str | None:
    titles = min(len(lines) // 2, _MAX_TITLE_ROWS)
    evidence = {}
    for separator in _SEPARATORS:
        rows = [split(line, separator) for line in lines[: titles + 100]]
        splitting = [len(filled(cells)) >= 2 for cells in rows]
        if 2 * sum(splitting[titles:]) >= len(rows) - titles or _mostly(splitting):
            evidence[separator] = (
                _mostly([_all_numbers(cells) for cells in rows[titles:]]),
                any(_is_known_header(cells) for cells in rows[: titles + 1]),
                # The comma in 'a b 1,5' marks decimals.
                separator != "," or not all(map(_SPACED_WITH_DECIMAL_COMMA.fullmatch, lines[titles:])),
            )
    if not evidence:
        need = "edges and points need two or more, separated by commas, tabs, semicolons or spaces"
        raise ValueError(f"rows such as {quoted(lines[titles])} have one column, but {need}")
    return max(evidence, key=evidence.__getitem__)


def _typical_rows(rows: list[list[str]]) -> list[list[str]]:
    """Rows that show what the data looks like, even where titles outnumber them."""
    rows = [cells for cells in rows if len(filled(cells)) >= 2]
    later = rows[min(len(rows) // 2, _MAX_TITLE_ROWS) :]
    numbers = [cells for cells in rows if _all_numbers(cells)]
    typical = numbers if 2 * sum(map(_all_numbers, later)) >= len(later) else later
    length = Counter(map(len, typical)).most_common(1)[0][0]
    return [cells for cells in typical if len(cells) == length]


def _find_start(rows: list[Row], layout: Layout, numeric: list[int], header: bool | None) -> tuple[int, bool]:
    """The index of the first row under any title, and whether that row is a header."""
    top = rows[: _MAX_TITLE_ROWS + 1]
    if header is not False:
        for index, row in enumerate(top):
            if _all_numbers(row.cells) and layout.fits(row.cells):
                break
            is_narrow = len(row.cells) <= layout.width + 1 + row.cells.count("")
            if is_narrow and _is_known_header(row.cells, bool(numeric) or len(rows) == 1):
                return index, True

    fitting = [index for index, row in enumerate(top) if layout.fits(row.cells)]
    first_data = next((i for i in fitting if all(is_number(top[i].cells[c]) for c in numeric)), None)
    if first_data is None:
        raise ValueError(f"no table starts within the first {_MAX_TITLE_ROWS} rows")
    if header is False:
        return fitting[0], False
    if first_data - 1 in fitting:
        above = top[first_data - 1]
        if first_data - 2 in fitting and all(map(_UNIT.fullmatch, above.cells)):
            return first_data - 2, True
        has_values = any(is_number(c) or is_missing(c) for c in filled(above.cells))
        if not header and (has_values or not any(above.cells[c] for c in numeric)):
            raise header_or_data(above)
        return first_data - 1, True
    if header and first_data and _all_numbers(top[first_data - 1].cells):
        return first_data - 1, True
    return first_data, bool(header)


def _skip_title(row: Row, layout: Layout, header: bool | None) -> str:
    """Returns the note."""
    cells = filled(row.cells)
    is_count = len(cells) == 1 and re.fullmatch(r"[0-9]{1,30}", row.cells[0])
    if is_count and layout.row_count is None and not header:
        # XYZ and PTS files may open with their length.
        layout.row_count = row
        return f"Read line {row.number}, {quoted(cells[0])}, as the number of rows."
    if _mostly([is_number(cell) for cell in cells]) and not header:
        widths = f"{counted(len(cells), 'column')} where the rows below have {layout.width}"
        raise ValueError(f"{row}, has {widths}; pass --header if it is a header")
    return f"Skipped {row}, as a title."


def _name_columns(layout: Layout, row_length: int) -> None:
    if layout.header is None:
        for comment in layout.comments:
            cells = split(comment.lstrip("#%/ "), layout.separator)
            if layout.fits(cells) and _is_known_header(cells):
                layout.names = cells[: layout.width]
    elif not _all_numbers(layout.header.cells):
        names = layout.header.cells[: used_width(layout.header.cells)]
        if len(names) == layout.width - 1 and layout.separator is None and '"' in layout.header.text:
            # R's write.table leaves the row numbers without a name.
            names = ["", *names]
        layout.width = max(layout.width, min(len(names), row_length))
        if len(names) != layout.width and not layout.fits(layout.header.cells):
            widths = f"{counted(len(names), 'column')} but the rows have {layout.width}"
            raise ValueError(f"the header, {quoted(layout.header.text)}, has {widths}")
        layout.names = names + [""] * (layout.width - len(names))
