"""Keeps autograd away from values that are undefined and have no effect: on a hidden pair, or an unused branch.

Autograd would multiply their slopes by a gradient of 0 and get NaN, where the kernels get 0.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sizegen._formula import TRANSCENDENTAL

# The slopes of all other operations of a formula are constants.
_CURVED = TRANSCENDENTAL | {"mul", "div", "remainder", "sqrt", "square", "lerp"}


class ConstantWhereSingular(TorchFunctionMode):
    """An operation keeps its value, but has no derivative where that value, an input or a slope is not finite."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        if function.__name__ not in _CURVED or not result.requires_grad:
            return result
        tensors = [x for x in (result, *arguments) if isinstance(x, Tensor)]
        regular = functools.reduce(operator.and_, [x.isfinite() for x in tensors])
        if function.__name__ == "atan2":
            regular = regular & ((arguments[0] != 0) | (arguments[1] != 0))
        elif function.__name__ == "pow" and isinstance(arguments[1], Tensor):
            base, exponent = arguments
            regular = regular & ((base != 0) | (exponent == 1) | (exponent == 2))
            arguments = (
                base,
                exponent.where(base != 0, exponent.detach()) if exponent.requires_grad else exponent,
            )
        harmless = [x.where(regular, 1) if isinstance(x, Tensor) else x for x in arguments]
        return torch.where(regular, function(*harmless, **keywords or {}), result.detach())
