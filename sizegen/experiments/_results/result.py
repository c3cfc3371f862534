"""What an experiment returns. Its summary, table and figure come from its records alone."""

import functools
import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sizegen._messages import describe_cell, printable
from sizegen._paths import user_path
from sizegen.experiments._results import figures, folders
from sizegen.experiments._results.folders import FolderError, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLASSES: dict[str, type["Result"]] = {}  # by the name in their records


class Failure(NamedTuple):
    """A cell that did not finish, such as `{"n": 256, "run": 0}`, and why."""

    cell: dict[str, Any]
    reason: str


class Report(NamedTuple):
    """A result in words: a table, and the findings to print under it."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    findings: list[str]


class Result(ABC):
    """The finished cells of an experiment, as its function or `load` returns them. Print it for a report.

    Attributes:
        records: One dict for each finished cell, as in results.jsonl.
        failures: The cells of this call that failed.
        folder: Where the records are kept, or None.
    """

    _name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None) -> None:
        # Folders store the name, so it may never change.
        if name is not None:
            cls._name, _CLASSES[name] = name, cls

    def __init__(
        self, finished: Iterable[Record], failures: Iterable[Failure] = (), folder: Path | None = None
    ) -> None:
        self.records = sorted(finished, key=_cell_order)
        self.failures = list(failures)
        self.folder = folder

    @property
    def settings(self) -> dict[str, Any]:
        """All that the records depend on, but for their cells and the seed. Empty without records."""
        return self.records[0]["settings"] if self.records else {}

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        summary = {"format": folders.FORMAT, "warnings": []}
        if self.records:
            summary |= {name: self.records[0][name] for name in folders.IDENTITY} | self._summarise()
        return summary | {"failures": [failure._asdict() for failure in self.failures]}

    def figure(self) -> "Figure":
        """A new Matplotlib figure of the records."""
        if not self.records:
            raise ValueError("no cell finished, so there is nothing to draw; see failures")
        with figures.styled() as figure:
            self._draw(figure)
        return figure

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """Writes the figure to a .png, .pdf or .svg file."""
        file = user_path("the figure's name", path)
        if file.is_dir():
            raise ValueError(f"{file} is a folder; name a file, such as figure.pdf")
        if file.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"{file}: a figure's name must end in .png, .pdf or .svg")
        folders.replace_file(file, figures.encode(self.figure(), file.suffix[1:]))

    def __str__(self) -> str:
        if not self.records:
            return repr(self)
        title, columns, rows, findings = self._report()
        table = Table(*(Column(Text(name), justify="right") for name in columns), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(Text, row))
        cautions = [f"Warning: {text}." for text in self.summary["warnings"]]
        lines = [title, *_lines(table), *findings, *cautions]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        findings = printable("; ".join(self._report().findings)) if self.records else "no findings"
        return f"<{type(self).__name__}: {len(self.records)} cells, {len(self.failures)} failed; {findings}>"

    # A subclass defines these three. They are called only when there are records, but any cell may be missing.

    @abstractmethod
    def _summarise(self) -> dict[str, Any]:
        """The experiment's own keys of `summary`. Cautions for the user go in a list under "warnings"."""

    @abstractmethod
    def _report(self) -> Report: ...

    @abstractmethod
    def _draw(self, figure: "Figure") -> None: ...

    def _by(self, name: str, value: str, /, **where: Any) -> dict[Any, list[Any]]:
        """The records' `value`s, grouped by rising `name`: `_by("n", "error", rpe="walk")`."""
        groups: dict[Any, list[Any]] = {}
        for record in self.records:
            if where.items() <= record.items():
                groups.setdefault(record[name], []).append(record[value])
        return dict(sorted(groups.items()))

    def _size_means(self, value: str, /, **where: Any) -> list[float]:
        """The mean of the records' `value`s at each size."""
        return [float(np.mean(values)) for values in self._by("n", value, **where).values()]

    def _all_have(self, key: str) -> bool:
        """False in a folder that was begun before the key existed, so no mean mixes different samples."""
        return all(key in record for record in self.records)

    @property
    def _backends(self) -> str:
        return "+".join(self._by("backend", "backend"))

    def _to_json(self) -> str:
        return json.dumps(self.summary, indent=2, allow_nan=False)

    def _save(self, folder: Path) -> None:
        folders.replace_file(folder / folders.SUMMARY, f"{self._to_json()}\n".encode())
        if self.records:
            self.save_figure(folder / folders.FIGURE)

    def _check_stored(self) -> None:
        """Refuses records from a folder that are well-formed, but from which no summary follows."""
        if (cause := self._damage()) is None:
            return
        alone = ((record, type(self)([record])._damage()) for record in self.records)
        record, cause = next(((record, own) for record, own in alone if own), (None, cause))
        which = f"the record of {describe_cell(folders.cell_of(record))}" if record else "a record"
        raise FolderError(
            f"{self.folder}: in {folders.RECORDS}, {which} {cause}; delete its line, and that cell runs again"
        )

    def _damage(self) -> str | None:
        try:
            with np.errstate(divide="raise", invalid="raise", over="raise"):
                self._to_json()
                self._report()
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            return f"has no {error}" if isinstance(error, KeyError) else "has an impossible value"
        return None


def _lines(table: Table) -> list[str]:
    """Wide enough that no number is cut."""
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().splitlines()


def _cell_order(record: Record) -> list[tuple[str, Any]]:
    values = folders.cell_of(record).values()
    return [("", value) if isinstance(value, int | float) else (str(value), 0) for value in values]


def load(folder: str | os.PathLike[str]) -> Result:
    """The result in a folder that this or any earlier release wrote, finished or not."""
    folder = user_path("folder", folder)
    found = folders.read(folder)
    if not found:
        raise FolderError(f"{folder} has no finished cells yet")
    name = str(found[0]["experiment"])
    if name not in _CLASSES:
        raise FolderError(f"{folder} holds the experiment {name!r}, which this release does not know")
    result = _CLASSES[name](found, folder=folder)
    result._check_stored()
    return result


def plot(folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Result:
    """Redraws a folder's figure from its records, into `out` or else the folder's figure.png."""
    folder = user_path("folder", folder)
    result = load(folder)
    result.save_figure(folder / folders.FIGURE if out is None else out)
    return result
