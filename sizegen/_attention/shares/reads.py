"""Finds what a user's code reads, so that the ranks can compare it, and sum its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Reads(TorchFunctionMode):
    """Notes torch's functions as they are called, and what they are given from outside."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.steps: list[str | float] = []  # the functions' names, and the numbers
        self._known: dict[int, Tensor] = {}  # held, so that no id comes again
        self._first_node = torch.autograd._get_sequence_nr()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        self.steps.append(getattr(function, "__name__", ""))
        for given in tree_leaves((arguments, keywords)):
            if isinstance(given, int | float):
                self.steps.append(given)
            elif isinstance(given, Tensor) and self._is_from_outside(given):
                self._known[id(given)] = given
                self.tensors.append(given)
        result = function(*arguments, **keywords or {})
        self._known.update((id(made), made) for made in tree_leaves(result) if isinstance(made, Tensor))
        return result

    def _is_from_outside(self, tensor: Tensor) -> bool:
        """`torch.vmap` and an `autograd.Function` make tensors unseen."""
        if id(tensor) in self._known or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return False
        made_here = range(self._first_node, torch.autograd._get_sequence_nr())
        return tensor.grad_fn is None or tensor.grad_fn._sequence_nr() not in made_here
