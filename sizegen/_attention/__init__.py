"""Everything between the public `attention` and a kernel. docs/architecture.md follows a call through it."""

from sizegen._attention.backends import (
    BACKENDS,
    require_backend,
    resolve_backend,
    tuner,
    usable_device,
    why_unavailable,
)
from sizegen._attention.cache import set_cache_budget
from sizegen._attention.checked import segments
from sizegen._attention.explanation import explain
from sizegen._attention.masses import Masses
from sizegen._attention.pooling import of_rows as pool_rows
from sizegen._attention.public import attention
from sizegen._attention.shares import Backward, Features, Forward, Problem, added, visible_keys

__all__ = [
    "BACKENDS",
    "Backward",
    "Features",
    "Forward",
    "Masses",
    "Problem",
    "added",
    "attention",
    "explain",
    "pool_rows",
    "require_backend",
    "resolve_backend",
    "segments",
    "set_cache_budget",
    "tuner",
    "usable_device",
    "visible_keys",
    "why_unavailable",
]

# Pickles then hold the public names, and outlive a move of the files.
attention.__module__ = explain.__module__ = set_cache_budget.__module__ = "sizegen"
