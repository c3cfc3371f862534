"""What a search may spend. Searches check it at each step, and give libraries only input of bounded size."""

import time
from dataclasses import dataclass

from sizegen._checks import require_count, require_positive


class LimitError(RuntimeError):
    """A computation stopped at a stated limit."""


@dataclass(frozen=True)
class Limits:
    """The most seconds, and the most stored states, of one search."""

    seconds: float = 10.0
    states: int = 500_000

    def __post_init__(self) -> None:
        require_positive("the limit on seconds", self.seconds)
        require_count("the limit on states", self.states)


DEFAULT_LIMITS = Limits()


class Budget:
    """Limits whose clock is running."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._deadline = time.monotonic() + limits.seconds

    def check(self, states: int = 0) -> None:
        if states > self.limits.states:
            raise LimitError(f"stopped at the limit of {self.limits.states:,} states")
        if time.monotonic() >= self._deadline:
            raise LimitError(f"stopped at the limit of {self.limits.seconds:g} seconds")
