"""Rows of numbers of any lengths, as the text formats with a fixed syntax list them."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from sizegen._messages import quoted
from sizegen.io._source import Source

Line = tuple[int, str]


class Rows(NamedTuple):
    """Row r has `lengths[r]` of the `values`, `step` apart, from `starts[r]` on."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    step: int = 1

    def first(self, count: int) -> np.ndarray:
        return self.values[self.starts[:, None] + np.arange(count)]

    def by_length(self) -> list[np.ndarray]:
        """A matrix of the rows of each length, in the order that the lengths first come up."""
        lengths = self.lengths[np.sort(np.unique(self.lengths, return_index=True)[1])]
        return [self.values[self.starts[self.lengths == n, None] + self.step * np.arange(n)] for n in lengths]


def read_rows(lines: Iterable[Line], noun: str, least: int = 0, whole: bool = False) -> Rows:
    """Each line must have `least` numbers or more. `noun` is what an error calls a line."""

    def parse(batch: list[Line]) -> tuple[np.ndarray, np.ndarray]:
        texts = [text for _, text in batch]
        lengths = np.fromiter(map(len, map(str.split, texts)), np.int64)
        try:
            values = np.loadtxt([" ".join(["0", *texts])], comments=None, ndmin=1)[1:]
            is_valid = not whole or ((values == values.round()) & (np.abs(values) < 2**53)).all()
        except ValueError:
            is_valid = False
        if is_valid and (lengths >= least).all():
            return values, lengths
        number, text = batch[0]
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]) if len(batch) > 1 else ():
            parse(half)
        fault = f"fewer than {least} values" if is_valid else f"a value that is no {'whole ' * whole}number"
        raise ValueError(f"line {number}, {quoted(text)}, is {noun} with {fault}")

    rest = iter(lines)
    parts = [parse([]), *map(parse, iter(lambda: list(islice(rest, 8192)), []))]
    values, lengths = map(np.concatenate, zip(*parts, strict=True))
    return Rows(values, lengths.cumsum() - lengths, lengths)


def require_count(declared: int, found: int, items: str) -> None:
    if declared != found:
        cause = "the file is truncated or " * (found < declared) + "the header is wrong"
        raise ValueError(f"the header declares {declared:,} {items}, but the file has {found:,}: {cause}")


def take_rows(source: Source, lines: Iterator[Line], count: int, item: str, least: int) -> Rows:
    """The next `count` lines, which a header has declared."""
    source.require_room(count, f"{item} rows", bytes_each=1)
    rows = read_rows(islice(lines, count), f"a {item}", least)
    require_count(count, len(rows.starts), f"{item} rows")
    return rows


def require_end(source: Source, lines: Iterator[Line]) -> None:
    """Allows one stray line that is too short to be a vertex or a face."""
    for number, text in islice(lines, 1):
        if len(text.split()) > 2 or next(lines, None):
            raise ValueError(f"line {number}, {quoted(text)}, is past the declared rows: the header is wrong")
        source.notes.append(f"Ignored the stray last line {quoted(text)}.")
