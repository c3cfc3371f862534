"""The `sizegen` command. Each command imports what it runs only when called, so that --help loads little."""

from sizegen._cli.app import main

__all__ = ["main"]
