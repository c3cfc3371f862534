"""Remembers, on disk, what was learnt of a chip: the variants that passed their check, and tuned tilings.

Each entry is a small JSON file that repeats its own question. So processes need no lock, and an entry that is
damaged, or was made for other versions of the compiler or the kernels, is merely not found.
"""

import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from sizegen._attention.triton.chips import Chip


def folder() -> Path:
    if named := os.environ.get("SIZEGEN_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sizegen")


@functools.cache
def digest(file: str, *others: str) -> str:
    """Of the sources in this file's folder, and of the other files."""
    sources = sorted(path.read_bytes() for path in [*Path(file).parent.glob("*.py"), *map(Path, others)])
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def read(chip: Chip, question: str) -> Any:
    """None if there is no such entry."""
    question, path = _locate(chip, question)
    try:
        return json.loads(path.read_bytes())[question]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write(chip: Chip, question: str, answer: Any) -> Path:
    question, path = _locate(chip, question)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump({question: answer}, file)
    os.replace(file.name, path)
    return path


def _locate(chip: Chip, question: str) -> tuple[str, Path]:
    question = f"{chip.name}; {chip.compiler}; {question}"
    return question, folder() / f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.json"
