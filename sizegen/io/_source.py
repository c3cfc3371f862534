"""A file that is being read, gzipped or not, and the limits on what it may hold."""

import gzip
import io
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO, cast

MIB = 1 << 20
MAX_BYTES = 1024 * MIB
MAX_DOCUMENT_BYTES = 256 * MIB  # for text that is held as Python objects, at up to 30 times its size
MAX_LINE_LENGTH = MIB

_BLOCK_LENGTH = MIB // 4


class Options(NamedTuple):
    """What the user has said about the file."""

    kind: str | None = None
    directed: bool = False
    header: bool | None = None
    weighted: bool = True
    columns: tuple[str, ...] = ()
    key: str | None = None

    @property
    def wanted(self) -> str | None:
        return "graph" if self.directed else self.kind


def require_within_limit(size: int, subject: str = "any file", limit: int | None = None) -> None:
    if size > (limit := limit or MAX_BYTES):
        raise ValueError(
            f"the file holds or unpacks to more than {limit // MIB:,} MiB, the limit for {subject}"
        )


class Source:
    """A file that is not empty, with its unpacked `size`. Readers add to `notes` what they drop or assume."""

    def __init__(self, path: Path, options: Options) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("not a regular file; save the data to one first")
        self.path, self.options, self.name = path, options, path.name.lower().removesuffix(".gz")
        self.suffix = Path(self.name).suffix
        self.notes: list[str] = []
        with path.open("rb") as stream:
            self._gzipped = stream.read(3) == b"\x1f\x8b\x08"
        with self.binary() as stream:
            self.start = stream.read(4096)
            self.size = stream.seek(MAX_BYTES + 1) if self._gzipped else path.stat().st_size
        if self.size == 0:
            raise ValueError("the file is empty")
        require_within_limit(self.size)

    def require_room(self, count: int, items: str, bytes_each: int = 2) -> None:
        """Refuse a header's claim before anything is allocated for it."""
        if count * bytes_each > self.size:
            claim = f"the header declares {count:,} {items}, too many for {self.size:,} bytes"
            raise ValueError(f"{claim}: the file is truncated or the header is wrong")

    def binary(self) -> BinaryIO:
        return cast(BinaryIO, gzip.open(self.path)) if self._gzipped else self.path.open("rb")

    def data(self) -> bytes:
        with self.binary() as stream:
            return stream.read()

    def text(self) -> TextIO:
        # UTF-16 has a NUL beside each digit. NULs further on in plain text are reported with their line.
        if b"\0" in self.start[:4] or (b"\0" in self.start and re.search(rb"[\x01-\x08]", self.start)):
            raise ValueError("the file is in a binary format that is not read, or UTF-16: save it as UTF-8")
        # Escapes keep names distinct, and a stray byte in a comment harmless.
        return io.TextIOWrapper(self.binary(), encoding="utf-8-sig", errors="backslashreplace")

    def document(self, format_name: str) -> str:
        """The whole text, for a parser that cannot stream."""
        require_within_limit(self.size, format_name, MAX_DOCUMENT_BYTES)
        return "\n".join(block for _, block in self.blocks(MAX_DOCUMENT_BYTES))

    def blocks(self, longest: int = MAX_LINE_LENGTH) -> Iterator[tuple[int, str]]:
        """Runs of whole lines, each with the number of its first line."""
        number = 1
        with self.text() as stream:
            while block := stream.read(_BLOCK_LENGTH):
                block = (block + stream.readline(longest + 1)).removesuffix("\n")
                if "\0" in block:
                    number += block.count("\n", 0, block.index("\0"))
                    raise ValueError(f"line {number} has a NUL byte: the file is damaged or not text")
                last = number + block.count("\n")
                if len(block) - block.rfind("\n") - 1 > longest:
                    raise ValueError(f"line {last} is over the limit of {longest:,} characters")
                yield number, block
                number = last + 1

    def lines(self, comment: str = "#", blank: bool = False) -> Iterator[tuple[int, str]]:
        """The lines, numbered and stripped, without comments and by default without the blank ones."""
        for first, block in self.blocks(MAX_DOCUMENT_BYTES):
            for number, line in enumerate(block.split("\n"), first):
                if (text := line.partition(comment)[0].strip()) or (blank and comment not in line):
                    yield number, text
