"""From an experiment's arguments to its list of cells."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from sizegen._checks import require_count

_MOST_RUNS = 100_000  # every cell is listed before the first one starts


def sorted_counts(name: str, values: Iterable[int], least: int = 1) -> list[int]:
    """The distinct values of a list argument, such as `sizes`, in rising order."""
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a list of whole numbers, got {values!r}")
    distinct = sorted({require_count(f"each of {name}", value, least) for value in values})
    if not distinct:
        raise ValueError(f"{name} is empty")
    return distinct


def several(name: str, given: Any) -> list[Any]:
    """An argument that is one number or a list of them, as a list."""
    values = [given] if isinstance(given, Real | str) else list(given)
    if not values:
        raise ValueError(f"{name} is empty")
    return values


def sorted_alphas(given: Any) -> list[float]:
    """A graphon's distinct sparsity exponents, densest first."""
    alphas = [float(value) for value in several("alpha", given)]
    if not all(0 <= value <= 1 for value in alphas):
        raise ValueError(f"alpha must lie in [0, 1], got {given}")
    return sorted(set(alphas), reverse=True)


def run_numbers(runs: int) -> range:
    return range(require_count("runs", runs, maximum=_MOST_RUNS))


def size_cells(sizes: Iterable[int], runs: int) -> list[dict[str, Any]]:
    """Every size for run 0, then for run 1, so that an interrupted experiment already has a whole curve."""
    distinct = sorted_counts("sizes", sizes)
    return [{"n": n, "run": run} for run in run_numbers(runs) for n in distinct]
