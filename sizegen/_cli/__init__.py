"""The `sizegen` command. Each module here is one command, which imports what it runs only when called."""

from sizegen._cli.app import main

__all__ = ["main"]
