"""Opening a file, gzipped or not, and the limits on what it may hold."""

import gzip
import io
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from sizegen._messages import counted

MIB = 1 << 20
MAX_BYTES = 1024 * MIB
# trimesh and NetworkX hold a text file as Python objects, at up to 30 times its size.
MAX_DOCUMENT_BYTES = 256 * MIB
MAX_LINE_LENGTH = MIB
# A matrix declares its nodes without listing them, so the size of the file does not bound them.
MAX_DECLARED_NODES = 20_000_000

_BLOCK_LENGTH = MIB // 4


class Source:
    """A file that is not empty and whose `size`, once unpacked, is within the limit."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("not a regular file; save the data to one first")
        self.path = path
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        with path.open("rb") as stream:
            self._gzipped = stream.read(2) == b"\x1f\x8b"
        self.size = self._unpacked_size() if self._gzipped else status.st_size
        if self.size == 0:
            raise ValueError("the file is empty")
        self.require_at_most(MAX_BYTES, "any file")
        with self.binary() as stream:
            self.start = stream.read(4096)

    def _unpacked_size(self) -> int:
        size = 0
        with self.binary() as stream:
            while size <= MAX_BYTES and (block := stream.read(MIB)):
                size += len(block)
        return size

    def require_at_most(self, limit: int, subject: str) -> None:
        if self.size > limit:
            verb = "unpacks to" if self._gzipped else "holds"
            raise ValueError(f"the file {verb} more than {limit // MIB:,} MiB, the limit for {subject}")

    def require_room(self, count: int, items: str, bytes_each: int = 2) -> None:
        """Refuse a header's claim before anything is allocated for it."""
        if count * bytes_each > self.size:
            raise ValueError(
                f"the header declares {count:,} {items}, too many for {counted(self.size, 'byte')}: "
                "the file is truncated or the header is wrong"
            )

    def binary(self) -> BinaryIO:
        return cast(BinaryIO, gzip.open(self.path)) if self._gzipped else self.path.open("rb")

    def text(self) -> TextIO:
        if b"\0" in self.start:
            raise ValueError(
                "the file is in a binary format that is not read, or is UTF-16 text: then save it as UTF-8"
            )
        # Escapes keep names distinct, and a stray byte in a comment harmless.
        return io.TextIOWrapper(self.binary(), encoding="utf-8-sig", errors="backslashreplace")

    def document(self, format_name: str) -> str:
        """The whole text, for a parser that cannot stream."""
        self.require_at_most(MAX_DOCUMENT_BYTES, format_name)
        with self.text() as stream:
            return stream.read()

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Runs of whole lines, each with the number of its first line."""
        number = 1
        with self.text() as stream:
            while block := stream.read(_BLOCK_LENGTH):
                block = (block + stream.readline(MAX_LINE_LENGTH + 1)).removesuffix("\n")
                last = number + block.count("\n")
                if len(block) - block.rfind("\n") - 1 > MAX_LINE_LENGTH:
                    raise ValueError(f"line {last} is over the limit of {MAX_LINE_LENGTH:,} characters")
                if "\0" in block:
                    raise ValueError(f"NUL bytes after line {number}: the file is damaged or not text")
                if not block.isspace():
                    yield number, block
                number = last + 1
