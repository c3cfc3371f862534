"""Users' text, counts and install commands, as errors, notes, reports and figures give them."""

import shlex
from collections.abc import Mapping
from pathlib import Path


def printable(text: str) -> str:
    """Spell out line breaks and control codes, which would otherwise act on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: object) -> str:
    """A short excerpt of the user's text, for a message."""
    text = str(text)
    return f"'{printable(text[:60])}{'...' if len(text) > 60 else ''}'"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def install_command(extra: str) -> str:
    """By path, since the name on PyPI is not this project's."""
    checkout = Path(__file__).parents[1]
    folder = checkout if (checkout / "pyproject.toml").exists() else "PATH/TO/CHECKOUT"
    return f"pip install {shlex.quote(f'{folder}[{extra}]')}"


def describe_cell(cell: Mapping[str, object]) -> str:
    """An experiment's cell in words, without the keys that do not apply to it."""
    return ", ".join(f"{name} = {value}" for name, value in cell.items() if value is not None)
