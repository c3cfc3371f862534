"""One line of a text table: its cells, its comment, and what a header calls a column."""

import csv
import re

_COMMENT_MARKS = ("#", "%", "//")

_NUMBER = re.compile(r"(?ai)[+\u2212-]?((\d+(\.\d*|,\d+)?|\.\d+)(e[+\u2212-]?\d+)?|nan|inf|infinity)")
# The groups are the mark between thousands, and any decimals.
GROUPED = re.compile(r"(?a)[+\u2212-]?[1-9]\d{0,2}([,.' \u2019\xa0\u202f])\d{3}(?:\1\d{3})*((?!\1)[.,]\d+)?")
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_MISSING = re.compile(rf"|na|n/a|nan|null|none|\?|-|{_SPREADSHEET_ERROR.pattern}", re.I)
_COMMENT_AFTER_NUMBERS = re.compile(r"([-+\d\s.,;|eE]*\d[\s,;|]*)((?:#|\s%|\s//).*)")
_COMMENT_AFTER_NAMES = re.compile(r"\s#\s.*")
_QUOTED_OR_SPACE = re.compile(r'("[^"]*")|\s+')
# NetworkX ends each edge with a dict of attributes by default.
_ATTRIBUTES = re.compile(r"\{(?:'.*)?\}$")
_WEIGHT_ATTRIBUTE = re.compile(r"'weight': (?:np\.\w+\()?([^,)}]+)")

_NODE = r"(node|vertex|id|nodeid|numericid|user|name|protein|gene)"
_ROLES = {
    "source": rf"(source|src|from|origin)(node|vertex)?(id|name)?|{_NODE}(1|a|from)",
    "target": rf"(target|tgt|dst|dest|destination|to)(node|vertex)?(id|name)?|{_NODE}(2|b|to)",
    "weight": r"(edge)?weights?",
    "label": r"|unnamed0|(edge|point|row)?(id|index|label|class|type)|time(stamp)?|ts|unixts|date|year|sign",
    **{axis: rf"(pos|position|coord|point|points)?{axis}(pos|coord|coordinate)?" for axis in "xyz"},
}


def is_number(cell: str) -> bool:
    """True also with a decimal comma or grouped thousands, and for NaN and infinity."""
    return bool(_NUMBER.fullmatch(cell) or grouping_mark(cell))


def is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not is_number(cell) and not is_missing(cell)


def grouping_mark(cell: str) -> str:
    """The mark between thousands, if the cell leaves no doubt: 1,250 does, and 10.100.200.255 is an address."""
    found = GROUPED.fullmatch(cell)
    return found[1] if found and (found[2] or cell.count(",") > 1) else ""


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def to_float(cell: str) -> float:
    return float(cell.replace(grouping_mark(cell), "").replace(",", ".").replace("\u2212", "-"))


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(_COMMENT_MARKS) and not _SPREADSHEET_ERROR.match(line.lstrip())


def is_blank(line: str) -> bool:
    return not line.strip(' \t,;|"\xa0\f\x1a')


def role(name: str) -> str | None:
    """Which of source, target, weight, label, x, y and z a column of this name holds, if any."""
    plain = re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name[:100].lower())
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, plain)), None)


def split(line: str, separator: str | None) -> list[str]:
    """The stripped cells, where None separates at blank space. An unclosed quote gives no cells."""
    numbers = ("#" in line or "%" in line or "/" in line) and _COMMENT_AFTER_NUMBERS.fullmatch(line)
    if numbers and is_comment(numbers[2]):
        line = numbers[1]
    if line.endswith("}") and (attributes := _ATTRIBUTES.search(line)):
        weight = _WEIGHT_ATTRIBUTE.search(attributes[0])
        line = line[: attributes.start()] + (weight[1] if weight else "1")
    if '"' not in line:
        if separator is None:
            return _COMMENT_AFTER_NAMES.sub("", line).split()
        return [cell.strip() for cell in line.split(separator)]
    if separator is None:
        line = _QUOTED_OR_SPACE.sub(lambda found: found[1] or " ", line.strip())
    reader = csv.reader([line, ""], delimiter=separator or " ", skipinitialspace=True)
    try:
        cells = next(reader)
    except csv.Error:
        return []
    return [cell.strip() for cell in cells] if reader.line_num == 1 else []


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def used_width(cells: list[str]) -> int:
    """The number of cells without the empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1]:
        width -= 1
    return width
