"""What the encodings of positions in a sequence share."""

import itertools
import operator
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sizegen._bias.base import span_of
from sizegen._bias.roles import Layout, Tokens
from sizegen._bias.term import Term

FARTHEST = 2**50  # no two tokens are this far apart, and a sum of a few such numbers is exact in float64


def require_position(name: str, value: Any) -> None:
    is_index = isinstance(value, Tensor) and value.ndim == 0 and not value.is_floating_point()
    if not is_index and not isinstance(value, (int, np.integer, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def position_of(value: Any) -> int:
    """A position or an offset, as an integer that the kernels can take."""
    number = int(value) if isinstance(value, (np.integer, Tensor)) else value
    return max(-FARTHEST, min(number, FARTHEST))


def positions_of(rows: Tokens, cols: Tokens, device: torch.device) -> tuple[Tensor, Tensor]:
    """i, `(..., rows, 1)`, and j, `(..., 1, cols)`: of two runs, or of the `(N, tokens)` positions in N tiles."""
    i, j = (
        torch.arange(*span_of(name, own), device=device) if isinstance(own, slice) else own
        for name, own in (("rows", rows), ("cols", cols))
    )
    return i.unsqueeze(-1), j.unsqueeze(-2)


def offsets_of(rows: Tokens, cols: Tokens, device: torch.device) -> Tensor:
    """j - i, `(..., rows, cols)`"""
    i, j = positions_of(rows, cols, device)
    return j - i


def shifted_in_runs(term: Term, names: tuple[str, ...], rows: list[int], keys: list[int]) -> list[Term]:
    """`Encoding._split` for a term of j - i alone, in which these numbers are measured as j - i is."""
    shifts = itertools.accumulate(map(operator.sub, rows[:-1], keys[:-1]), initial=0)
    return [
        term._replace(numbers=term.numbers | {name: term.numbers[name] + shift for name in names})
        for shift in shifts
    ]


def warn_if_causal_ignores_start(owner: str, query_start: int, layout: Layout) -> None:
    if (
        layout.causal
        and not torch.compiler.is_compiling()
        and query_start > 0
        and layout.queries < layout.keys
    ):
        warnings.warn(
            f"is_causal=True ignores {owner}'s query_start, so the first query sees the first key alone. "
            "To decode against cached keys, pass "
            "attn_mask=torch.nn.attention.bias.causal_lower_right(L, S) in place of is_causal",
            stacklevel=8,
        )
