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
    def __init__(self, bounds: list[int]) -> None:
        super().__init__()
        self.tokens = bounds[-1]
        self.lengths = [end - begin for begin, end in itertools.pairwise(bounds)]
        self.segment_at = {begin: segment for segment, begin in enumerate(bounds[:-1])}
        self.begin = 0
        self.first_seen = WeakIdKeyDictionary()
        self.parts: dict[tuple[int, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def within(self, begin: int) -> contextlib.AbstractContextManager[Any]:
        """For code that reads the segment which starts at this token, and is not empty."""
        self.begin = begin
        worthwhile = torch.is_grad_enabled() and len(self.lengths) >= _FEWEST_SEGMENTS
        return self if worthwhile else contextlib.nullcontext()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is Tensor.__getitem__ and arguments[0].requires_grad and torch.is_grad_enabled():
            tensor, index = arguments
            # A tensor that is made anew for each segment would be split each time.
            if self.first_seen.setdefault(tensor, self.begin) != self.begin:
                arguments = self._in_part(tensor, index if isinstance(index, tuple) else (index,))
        return function(*arguments, **keywords or {})

    def _in_part(self, tensor: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        """The same view, as an index into the segment's part of the tensor."""
        segment = self.segment_at[self.begin]
        counted = [type(entry) in (slice, int) for entry in index]
        if not all(
            counts or entry is None or entry is ... for counts, entry in zip(counted, index, strict=True)
        ):
            return tensor, index
        for place, entry in enumerate(index):
            if type(entry) is slice and type(entry.start) is type(entry.stop) is int:
                axis = -sum(counted[place:]) if ... in index[:place] else sum(counted[:place])
                start, stop = entry.start - self.begin, entry.stop - self.begin
                if tensor.shape[axis] == self.tokens and 0 <= start <= stop <= self.lengths[segment]:
                    if (id(tensor), axis) not in self.parts:
                        self.parts[id(tensor), axis] = tensor, tensor.split(self.lengths, axis)
                    local = (*index[:place], slice(start, stop, entry.step), *index[place + 1 :])
                    return self.parts[id(tensor), axis][1][segment], local
        return tensor, index
