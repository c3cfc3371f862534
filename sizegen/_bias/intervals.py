"""Interval arithmetic, with which an encoding bounds its values on tiles of pairs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Interval(NamedTuple):
    low: Tensor
    high: Tensor

    def minus(self, other: "Interval") -> "Interval":
        return Interval(self.low - other.high, self.high - other.low)

    def times(self, other: "Interval") -> "Interval":
        corners = torch.stack([ours * theirs for ours in self for theirs in other])
        return Interval(corners.amin(0), corners.amax(0))

    def magnitude(self) -> "Interval":
        return Interval(torch.maximum(self.low, -self.high).clamp(min=0), torch.maximum(-self.low, self.high))
