"""Exact attention with relative positional encodings, in linear memory."""

import importlib
from typing import TYPE_CHECKING, Any

from sizegen import nn, rpe
from sizegen._graph import Graph
from sizegen._ops.attention import attention
from sizegen._ops.cache import set_cache_budget

if TYPE_CHECKING:
    from sizegen import domains, experiments
    from sizegen.experiments import audit

__all__ = ["Graph", "attention", "audit", "domains", "experiments", "nn", "rpe", "set_cache_budget"]


def __getattr__(name: str) -> Any:
    """These need SciPy and more, so they load on first use."""
    if name == "audit":
        return importlib.import_module("sizegen.experiments").audit
    if name in ("domains", "experiments"):
        return importlib.import_module(f"sizegen.{name}")
    raise AttributeError(f"module 'sizegen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
