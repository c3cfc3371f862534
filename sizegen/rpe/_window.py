"""The encoding that hides all but a window of a sequence."""

from typing import ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    FARTHEST,
    Encoding,
    Interval,
    Layout,
    Term,
    Tokens,
    offsets_of,
    position_of,
    require_position,
    shifted_in_runs,
    warn_if_causal_ignores_start,
    whole,
)


class Window(Encoding, name="window"):
    """0 where `-left <= j - i <= right`, and -inf elsewhere. The time follows the window's width.

    Args:
        left: How many earlier keys a query sees. None is no bound.
        right: How many later ones.
        query_start: The position of the first query, for decoding against cached keys.
    """

    _roles: ClassVar = {"like": whole()}  # empty; it gives the formula its device and dtype
    _number_types: ClassVar = {"least": int, "greatest": int}
    _typical_numbers: ClassVar = {"least": -100, "greatest": 40}

    def __init__(self, left: int | None, right: int | None, *, query_start: int = 0) -> None:
        self.left = left
        self.right = right
        self.query_start = query_start
        Window._validate(self)

    def _validate(self) -> None:
        require_position("query_start", self.query_start)
        for name, side in (("left", self.left), ("right", self.right)):
            if side is not None:
                require_position(name, side)
        if self.left is not None and self.right is not None and self.left < -self.right:
            raise ValueError(
                f"a window from {-self.left} to {self.right} is empty. For a side with no bound, pass None"
            )

    def _operands(self) -> dict[str, Tensor]:
        return {"like": torch.empty(0)}

    def _numbers(self) -> dict[str, int]:
        start = position_of(self.query_start)
        return {
            "least": -4 * FARTHEST if self.left is None else start - position_of(self.left),
            "greatest": 4 * FARTHEST if self.right is None else start + position_of(self.right),
        }

    def _term(self, layout: Layout) -> Term:
        Window._validate(self)
        self._check(layout)
        return self._on(layout.device)

    def _check(self, layout: Layout) -> None:
        warn_if_causal_ignores_start("Window", self.query_start, layout)

    def _on(self, device: torch.device) -> Term:
        return Term(
            Window, {"like": torch.empty(0, dtype=torch.float32, device=device)}, Window._numbers(self)
        )

    @staticmethod
    def _formula(rows: Tokens, cols: Tokens, like: Tensor, least: int, greatest: int) -> Tensor:
        offsets = offsets_of(rows, cols, like.device).unsqueeze(-3)
        return like.new_zeros(offsets.shape).masked_fill((offsets < least) | (offsets > greatest), -torch.inf)

    @staticmethod
    def _bound(offsets: Interval, like: Tensor, least: int, greatest: int) -> Tensor:
        return torch.where((offsets.high < least) | (offsets.low > greatest), -torch.inf, 0)

    @classmethod
    def _split(cls, term: Term, rows: list[int], keys: list[int]) -> list[Term]:
        return shifted_in_runs(term, ("least", "greatest"), rows, keys)

    @classmethod
    def _cutoff(cls, term: Term) -> Term:
        return term

    @classmethod
    def _band(cls, term: Term) -> tuple[int, int]:
        return term.numbers["least"], term.numbers["greatest"]
