"""Finds the pairs that cannot matter, so that the kernels never visit them. docs/local.md explains the method."""

from sizegen._attention.skipping.hops import neighbourhoods
from sizegen._attention.skipping.planner import planned

__all__ = ["neighbourhoods", "planned"]
