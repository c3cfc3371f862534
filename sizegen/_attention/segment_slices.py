"""Keeps the backward pass of a user's bias linear in the number of segments.

A bias is asked for each segment apart, and typically reads `points[rows]`. The gradient of that slice is as large
as `points`, so G segments would cost G times all tokens. One `split` gives the same views for the cost of one.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_FEWEST_SEGMENTS = 16


class SegmentSlices(TorchFunctionMode):
    def __init__(self, row_bounds: list[int], key_bounds: list[int]) -> None:
        super().__init__()
        self.row_bounds, self.key_bounds = row_bounds, key_bounds
        self.sides = [row_bounds] if row_bounds == key_bounds else [row_bounds, key_bounds]
        self.segment = 0
        self.first_seen = WeakIdKeyDictionary()
        self.parts: dict[tuple[int, int, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def within(self, segment: int) -> contextlib.AbstractContextManager[Any]:
        """For code that reads this segment."""
        self.segment = segment
        worthwhile = torch.is_grad_enabled() and len(self.row_bounds) > _FEWEST_SEGMENTS
        return self if worthwhile else contextlib.nullcontext()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is Tensor.__getitem__ and arguments[0].requires_grad and torch.is_grad_enabled():
            tensor, index = arguments
            # A tensor that is made anew for each segment would be split each time.
            if self.first_seen.setdefault(tensor, self.segment) != self.segment:
                arguments = self._in_part(tensor, index if isinstance(index, tuple) else (index,))
        return function(*arguments, **keywords or {})

    def _in_part(self, tensor: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        """The same view, as an index into the segment's part of the tensor."""
        counted = [type(entry) in (slice, int) for entry in index]
        if not all(
            counts or entry is None or entry is ... for counts, entry in zip(counted, index, strict=True)
        ):
            return tensor, index
        for place, entry in enumerate(index):
            if type(entry) is slice and type(entry.start) is type(entry.stop) is int:
                axis = -sum(counted[place:]) if ... in index[:place] else sum(counted[:place])
                for bounds in self.sides:
                    begin, end = bounds[self.segment : self.segment + 2]
                    if tensor.shape[axis] == bounds[-1] and begin <= entry.start <= entry.stop <= end:
                        local = slice(entry.start - begin, entry.stop - begin, entry.step)
                        return self._part(tensor, axis, bounds), (*index[:place], local, *index[place + 1 :])
        return tensor, index

    def _part(self, tensor: Tensor, axis: int, bounds: list[int]) -> Tensor:
        key = (id(tensor), axis, id(bounds))
        if key not in self.parts:
            self.parts[key] = (
                tensor,
                tensor.split([end - begin for begin, end in itertools.pairwise(bounds)], axis),
            )
        return self.parts[key][1][self.segment]
