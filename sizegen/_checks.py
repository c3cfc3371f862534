"""Argument checks whose errors name the argument."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

_LARGEST_COUNT = 10**15  # past any machine, but estimates of its cost still fit a float


def require_tensor(name: str, value: object, layout: str, min_dims: int, max_dims: int | None = None) -> None:
    """`value` is a real tensor of `min_dims` to `max_dims` dimensions; `layout` describes them to the user."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {layout}, not {type(value).__name__}")
    if value.is_nested or value.layout is not torch.strided or value.dtype.is_complex:
        raise TypeError(f"{name} must be a real, strided tensor of shape {layout}")
    dims = value.ndim
    if dims < min_dims or (max_dims is not None and dims > max_dims):
        raise ValueError(f"{name} must have shape {layout}, not {tuple(value.shape)}")


def require_count(name: str, value: Any, minimum: int = 1, maximum: float = _LARGEST_COUNT) -> int:
    """`value` as an int. It may be anything that can index a list, such as a NumPy integer."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {count}")
    if count > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {count}")
    if isinstance(value, bool):
        warnings.warn(f"{name} is an integer, not a flag: {value} counts as {count}", stacklevel=3)
    return count


def require_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def require_rate(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}")


def require_pool(pool: str | None) -> None:
    if pool is not None and pool != "mean" and pool != "sum":
        raise ValueError(f"pool must be None, 'mean' or 'sum', not {pool!r}")


def require_mask(name: str, value: Tensor, layout: str) -> None:
    require_tensor(name, value, layout, 0)
    if value.dtype != torch.bool and not value.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point, not {value.dtype}")


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


def require_device(name: str, value: Tensor, query: _OnDevice) -> None:
    if value.device != query.device:
        raise ValueError(f"{name} is on {value.device}, but query is on {query.device}; move it with .to()")


def require_broadcast(name: str, shape: Sequence[int], target: Sequence[int], meaning: str) -> None:
    """`shape` expands to `target`, which `meaning` describes."""
    fits = len(shape) <= len(target)
    for size, wanted in zip(shape[::-1], target[::-1], strict=False):
        fits = fits and (size == 1 or size == wanted)
    if not fits:
        raise ValueError(f"{name}: {tuple(shape)} does not broadcast to {meaning} = {tuple(target)}")
