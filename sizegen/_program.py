"""Which program this process runs."""

import os
import sys


def is_the_command() -> bool:
    """Whether it is `sizegen ...` or `python -m sizegen ...`. Both import the package before any of their own code."""
    program = sys.argv[:1]
    if program == ["-m"]:  # until Python has found the module, only the original arguments name it
        program = sys.orig_argv[-len(sys.argv) :][:1]
    return any(os.path.basename(name) in ("sizegen", "-msizegen") for name in program)
