"""Which pairs a model's mask leaves visible, read from the functions that transformers composes it of."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]  # of b, h, i and j

# Every closure that one factory makes has the same code.
_ALL_OF = masking_utils.and_masks().__code__
_LOOKS_BACK = masking_utils.sliding_window_overlay(1).__code__
_LOOKS_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__


class Rule(NamedTuple):
    """Query i sees key j if all of these allow it. Both count from 0 in the layer's tensors."""

    least: float = -math.inf  # j - i
    greatest: float = math.inf
    real_keys: Tensor | None = None  # (B, S) bool
    functions: tuple[MaskFunction, ...] = ()

    @classmethod
    def of(cls, function: MaskFunction, first_query: int, first_key: int, real_keys: Tensor | None) -> Self:
        """`function` counts tokens from the start of the text, of which a cache holds a part."""
        least, greatest, others = -math.inf, math.inf, []
        for factor in _factors(function):
            code = getattr(factor, "__code__", None)
            if factor is masking_utils.causal_mask_function:
                greatest = min(greatest, 0)
            elif code is _LOOKS_BACK:
                least = max(least, 1 - _captured(factor))
            elif code is _LOOKS_AROUND:
                least, greatest = max(least, -_captured(factor)), min(greatest, _captured(factor))
            elif factor is not masking_utils.bidirectional_mask_function:
                others.append(masking_utils.add_offsets_to_mask_function(factor, first_query, first_key))
        lead = first_query - first_key
        return cls(least + lead, greatest + lead, real_keys, tuple(others))


def _factors(function: MaskFunction) -> Iterator[MaskFunction]:
    if getattr(function, "__code__", None) is _ALL_OF:
        for part in _captured(function):
            yield from _factors(part)
    else:
        yield function


def _captured(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents
