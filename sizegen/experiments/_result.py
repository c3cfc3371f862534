"""What an experiment returns. Its summary, table and figure come from its records alone."""

import functools
import io
import json
import os
import pkgutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sizegen.experiments import _figures, _records
from sizegen.experiments._records import FolderError, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The class that reads each experiment's records. Names are stored in folders, so none may change or go.
RESULT_CLASSES = {
    "length plateau": "sizegen.experiments._length_plateau:PlateauResult",
    "rank": "sizegen.experiments._rank_bounds:RankResult",
    "sweep": "sizegen.experiments._size_sweep:SweepResult",
    "worst-case": "sizegen.experiments._worst_error:WorstCaseResult",
    "vary": "sizegen.experiments._factors:VaryResult",
    "stability": "sizegen.experiments._stability_result:StabilityResult",
    "transfer": "sizegen.experiments._transfer_result:TransferResult",
    "audit": "sizegen.experiments._audit_result:AuditResult",
}


class Failure(NamedTuple):
    cell: dict[str, Any]
    reason: str


class Report(NamedTuple):
    """A result in words: a table, and the findings to print under it."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    findings: list[str]


class Result(ABC):
    """The finished cells of one experiment. A subclass defines `summarise`, `report` and `draw`.

    Those three are called only when there are records, but any cell may be missing.
    """

    def __init__(
        self, finished: Iterable[Record], failures: Iterable[Failure] = (), folder: Path | None = None
    ) -> None:
        self.records = sorted(finished, key=_cell_order)
        self.failures = list(failures)
        self.folder = folder

    @abstractmethod
    def summarise(self) -> dict[str, Any]:
        """The experiment's own keys of `summary`. Cautions for the user go in a list under "warnings"."""

    @abstractmethod
    def report(self) -> Report: ...

    @abstractmethod
    def draw(self, figure: "Figure") -> None: ...

    @property
    def settings(self) -> dict[str, Any]:
        return self.records[0]["settings"]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        summary = {"format": _records.FORMAT, "warnings": []}
        if self.records:
            summary |= {name: self.records[0][name] for name in _records.IDENTITY} | self.summarise()
        return summary | {"failures": [failure._asdict() for failure in self.failures]}

    def check_stored(self) -> None:
        """Refuses records from a folder that are well-formed, but from which no summary follows."""
        try:
            with np.errstate(divide="ignore"):
                self.to_json()
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            cause = f"one has no {error}" if isinstance(error, KeyError) else "one has an impossible value"
            raise FolderError(
                f"{self.folder}: {_records.RECORDS} has damaged records ({cause}); delete their lines"
            ) from error

    def by(self, name: str, value: str, /, **where: Any) -> dict[Any, list[Any]]:
        """The records' `value`s, grouped by rising `name`: `by("n", "error", rpe="walk")`."""
        groups: dict[Any, list[Any]] = {}
        for record in self.records:
            if where.items() <= record.items():
                groups.setdefault(record[name], []).append(record[value])
        return dict(sorted(groups.items()))

    def figure(self) -> "Figure":
        with _figures.styled() as figure:
            self.draw(figure)
        return figure

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """The extension chooses the format: .png, .pdf, .svg and the others of Matplotlib."""
        if Path(path).is_dir():
            raise ValueError(f"{path} is a folder; name a file, such as figure.pdf")
        image = io.BytesIO()
        with _figures.styled() as figure, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a file name in another script
            self.draw(figure)
            figure.savefig(image, format=Path(path).suffix[1:] or "png")
        _records.replace_file(Path(path), image.getvalue())

    def to_json(self) -> str:
        return json.dumps(self.summary, indent=2, allow_nan=False)

    def __str__(self) -> str:
        """The report, as plain text."""
        if not self.records:
            return repr(self)
        title, columns, rows, findings = self.report()
        widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in (columns, *rows)]
        return "\n".join(
            [title, *table, *findings, *(f"Warning: {text}." for text in self.summary["warnings"])]
        )

    def __repr__(self) -> str:
        findings = "; ".join(self.report().findings) if self.records else "no findings"
        return f"<{type(self).__name__}: {len(self.records)} cells, {len(self.failures)} failed; {findings}>"


def _cell_order(record: Record) -> list[tuple[str, Any]]:
    values = _records.cell_of(record).values()
    return [("", value) if isinstance(value, int | float) else (str(value), 0) for value in values]


def load(folder: str | os.PathLike[str]) -> Result:
    """The result in a folder that this or any earlier release wrote, finished or not."""
    found = _records.read(Path(folder))
    if not found:
        raise FolderError(f"{folder} has no finished cells yet")
    name = str(found[0]["experiment"])
    if name not in RESULT_CLASSES:
        raise FolderError(f"{folder} holds the experiment {name!r}, which this release does not know")
    result: Result = pkgutil.resolve_name(RESULT_CLASSES[name])(found, folder=Path(folder))
    result.check_stored()
    return result


def plot(folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Result:
    """Redraws a folder's figure from its records, into `out` or else the folder's figure.png."""
    result = load(folder)
    result.save_figure(Path(folder) / _records.FIGURE if out is None else out)
    return result
