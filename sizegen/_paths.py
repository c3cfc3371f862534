"""A path as users type it."""

import os
from pathlib import Path


def user_path(name: str, given: str | os.PathLike[str]) -> Path:
    """Shells leave the ~ of `--out=~/a` alone, and an unset variable would stand for the current folder."""
    if given == "":
        raise ValueError(f"{name} is empty; give a path")
    return Path(os.path.expanduser(given))


class NewFolderIn(str):
    """As `out`: the parent of a folder that is named after the arguments, so that the same command resumes."""
