"""One-line errors. Readers raise ValueError with the cause, and `naming` puts the file in front."""

import importlib.util
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sizegen._messages import install_command, printable


class FileError(ValueError):
    """A file cannot be read. The message is one line that names the file and the cause."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except (EOFError, zlib.error) as error:
        raise FileError(printable(f"{path}: the compressed data is truncated or damaged")) from error
    except MemoryError as error:
        raise FileError(printable(f"{path}: there is not enough memory to read it")) from error
    except (OSError, ValueError) as error:
        raise FileError(printable(f"{path}: {getattr(error, 'strerror', None) or error}")) from error


@contextmanager
def parsing(format_name: str) -> Iterator[None]:
    """Guard a library's parser: on bad input they raise anything from KeyError to RecursionError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        lack = "it lacks " if isinstance(error, KeyError) and " " not in reason else ""
        raise ValueError(f"not valid {format_name}, or truncated ({lack}{reason})") from error


def require_library(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ValueError(f"reading it needs {module}; run: {install_command('formats')}")
