"""Computes some rows of a call against one share of its keys at a time. `sizegen.distributed` moves the shares."""

from sizegen._attention.shares.arguments import Features, Problem
from sizegen._attention.shares.passes import Backward, Forward, added
from sizegen._attention.shares.visible import visible_keys

__all__ = ["Backward", "Features", "Forward", "Problem", "added", "visible_keys"]
