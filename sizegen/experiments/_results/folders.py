"""A result folder on disk: an append-only results.jsonl, with one writer at a time. See docs/results.md."""

import contextlib
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from sizegen._messages import describe_cell

FORMAT = 1
RECORDS, SUMMARY, FIGURE = "results.jsonl", "summary.json", "figure.png"
IDENTITY = ("experiment", "seed", "settings")  # the same in every record of a folder
_PROVENANCE = ("versions", "hardware")
_LEAST = {"n": 1, "run": 0}  # of the counts that most cells have
_OPENING = b'{"format": '  # of every record

Cell = Mapping[str, Any]
Record = dict[str, Any]


class FolderError(ValueError):
    """A result folder that cannot be used as asked. Nothing in it has been changed."""


def cell_of(record: Record) -> dict[str, Any]:
    return {name: record[name] for name in record["cell"]}


def cell_key(cell: Cell) -> str:
    return json.dumps(cell, sort_keys=True)


def read(folder: Path) -> list[Record]:
    """The folder's complete records. It takes no lock, so it also reads a sweep in progress."""
    if folder.is_file():
        raise FolderError(f"{folder} is a file; give the folder that holds {RECORDS}")
    if not (folder / RECORDS).is_file():
        raise FolderError(f"{folder} is not a result folder: it has no {RECORDS}")
    return _parse(folder / RECORDS)[0]


def stored_settings(folder: Path, experiment: str) -> dict[str, Any] | None:
    """Those of the folder's first record, if that is a whole one of this experiment."""
    if not (folder / RECORDS).is_file():
        return None
    with open(folder / RECORDS, "rb") as file:
        record = _decode(next((line for line in file if line.strip()), b""))
    return (
        record["settings"] if record and _is_complete(record) and record["experiment"] == experiment else None
    )


@contextlib.contextmanager
def appending(folder: Path, identity: Record) -> Iterator[tuple[list[Record], Callable[[Record], None]]]:
    """Locks the folder, and yields its records with a function that adds one durably."""
    if folder.exists() and not folder.is_dir():
        raise FolderError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / RECORDS
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise FolderError(
                f"another process is writing to {folder}; wait, or choose another folder"
            ) from None
        records, intact = _parse(path) if path.exists() else ([], b"")
        if records and (differences := _differences(records[0], identity)):
            raise FolderError(f"{folder} holds other results ({differences}); choose another folder")
        for name in (SUMMARY, FIGURE):
            if not path.exists() and (folder / name).exists():
                raise FolderError(f"{folder} has a {name} but no {RECORDS}; choose another folder")
            if not records and (folder / name).exists() and not _is_summary(folder / SUMMARY):
                raise FolderError(f"{folder} has a {name} that sizegen did not write; choose another folder")

        file = stack.enter_context(open(path, "ab", buffering=0))

        def write(data: bytes) -> None:
            with _naming(path):
                while data:
                    data = data[file.write(data) :]
                os.fsync(file.fileno())

        if path.stat().st_size > len(intact):
            file.truncate(len(intact))
        if intact and not intact.endswith(b"\n"):
            write(b"\n")
        yield records, lambda record: write(json.dumps(record).encode() + b"\n")


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, also when the disk fills or the process dies."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with _naming(path):
            temporary.write_bytes(content)
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _parse(path: Path) -> tuple[list[Record], bytes]:
    """The records, and the file's content without a half-written last line."""
    content = path.read_bytes()
    tail = content.rpartition(b"\n")[2]
    # A power cut can leave zeros in place of the data.
    if _OPENING.startswith(tail[: len(_OPENING)].partition(b"\0")[0]) and _decode(tail) is None:
        content = content.removesuffix(tail)
    records: dict[str, Record] = {}
    lines: dict[str, int] = {}
    for number, line in enumerate(content.split(b"\n"), 1):
        if not line.strip():
            continue
        record, place = _decode(line), f"{path}, line {number}"
        if record and isinstance(record.get("format"), int) and record["format"] > FORMAT:
            raise FolderError(f"{place}: record format {record['format']} needs a newer sizegen")
        if record is None or not _is_complete(record):
            raise FolderError(f"{place}: not a sizegen record; if it is a damaged one, delete that line")
        if differences := _differences(next(iter(records.values()), record), record):
            raise FolderError(f"{place}: a record of another experiment ({differences})")
        cell = cell_of(record)
        if not all(type(cell[name]) is int and cell[name] >= _LEAST[name] for name in cell.keys() & _LEAST):
            raise FolderError(f"{place}: there is no cell {describe_cell(cell)}; delete that line")
        # Folders that were joined may share cells, and each counts once.
        key = cell_key(cell)
        lines.setdefault(key, number)
        if not _agree(records.setdefault(key, record), record):
            raise FolderError(
                f"{place}: {describe_cell(cell)} has other results on line {lines[key]}; delete one"
            )
    return list(records.values()), content


def _agree(first: Record, second: Record) -> bool:
    """A later release may measure more."""
    return all(first[name] == second[name] for name in first.keys() & second.keys() - {*_PROVENANCE})


def _decode(line: bytes) -> Record | None:
    try:
        value = json.loads(line, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not finite")
    return value


def _is_summary(path: Path) -> bool:
    summary = _decode(path.read_bytes()) if path.is_file() else None
    return summary is not None and {"format", "warnings", "failures"} <= summary.keys()


def _is_complete(record: Record) -> bool:
    names = record.get("cell")
    return (
        record.get("format") == FORMAT
        and isinstance(names, list)
        and all(isinstance(name, str) and name in record for name in (*IDENTITY, *names))
        and isinstance(record["settings"], dict)
    )


def _differences(stored: Record, wanted: Record) -> str:
    old, new = (_flatten({**r["settings"], "seed": r["seed"]}) for r in (stored, wanted))
    if stored["experiment"] != wanted["experiment"]:
        return f"they are of {stored['experiment']}, not {wanted['experiment']}"
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    if changed == ["domain.digest"]:
        return f"the content of {old.get('domain.name')} has changed since"
    return "; ".join(f"{name} is {old.get(name)!r} there and {new.get(name)!r} here" for name in changed[:3])


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
