"""The `sizegen` command. Each command imports what it runs only when called, so that --help needs no torch."""

from sizegen._cli.app import main

__all__ = ["main"]
