"""Exact attention with relative positional encodings, in linear memory.

Whatever has a leading underscore is private, and so is `sizegen.kernels`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sizegen._program import is_the_command

# The command shows its help without torch, and loads these when it needs them. Any other program gets them at
# once: importing sizegen registers its torch ops, which `torch.export.load` expects to find.
if TYPE_CHECKING or not is_the_command():
    from sizegen import nn, rpe
    from sizegen._attention import attention, explain, set_cache_budget
    from sizegen._graph import Graph

if TYPE_CHECKING:
    from sizegen import distributed, domains, experiments, hf, io
    from sizegen.experiments import audit

__all__ = [
    "Graph",
    "attention",
    "audit",
    "distributed",
    "domains",
    "experiments",
    "explain",
    "hf",
    "io",
    "nn",
    "rpe",
    "set_cache_budget",
]

# Every other public name is a module.
_DEFINED_IN = {
    "Graph": "_graph",
    "attention": "_attention",
    "audit": "experiments",
    "explain": "_attention",
    "set_cache_budget": "_attention",
}


def __getattr__(name: str) -> Any:
    """The upper layers need SciPy and more, so they load on first use."""
    if name in _DEFINED_IN:
        return getattr(importlib.import_module(f"sizegen.{_DEFINED_IN[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"sizegen.{name}")
    raise AttributeError(f"module 'sizegen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
