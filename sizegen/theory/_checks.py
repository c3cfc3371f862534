"""The check of a count that has an upper limit too."""

import operator
from typing import Any

_MOST = 10**15  # past any machine, but estimates of its cost still fit a float


def whole_number(name: str, value: Any, least: int = 1, most: float = _MOST) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most:,}, got {number}")
    return number
