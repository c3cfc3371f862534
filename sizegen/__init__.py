"""Exact attention with relative positional encodings, in linear memory.

Whatever has a leading underscore is private, and so is `sizegen.kernels`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sizegen import nn, rpe
from sizegen._attention import attention, explain, set_cache_budget
from sizegen._graph import Graph

if TYPE_CHECKING:
    from sizegen import domains, experiments, io
    from sizegen.experiments import audit

__all__ = [
    "Graph",
    "attention",
    "audit",
    "domains",
    "experiments",
    "explain",
    "io",
    "nn",
    "rpe",
    "set_cache_budget",
]

# Pickles then hold the public names, and outlive a move of the files.
Graph.__module__ = attention.__module__ = explain.__module__ = set_cache_budget.__module__ = __name__


def __getattr__(name: str) -> Any:
    """The upper layers need SciPy and more, so they load on first use."""
    if name == "audit":
        return importlib.import_module("sizegen.experiments").audit
    if name in __all__:
        return importlib.import_module(f"sizegen.{name}")
    raise AttributeError(f"module 'sizegen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
