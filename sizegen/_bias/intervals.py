"""Interval arithmetic, with which an encoding bounds its values on tiles of pairs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Interval(NamedTuple):
    low: Tensor
    high: Tensor

    def times(self, other: "Interval") -> "Interval":
        corners = torch.stack([ours * theirs for ours in self for theirs in other])
        return Interval(corners.amin(0), corners.amax(0))
