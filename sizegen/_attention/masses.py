"""Token masses: what the kernels take of them, what those leave out, and the way of their gradient."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from sizegen._attention import checked
from sizegen._modes import may_be_differentiated
from sizegen.rpe import Bias, LowRank


class Masses(NamedTuple):
    """The kernels see constants, relative to the largest mass of each group: a sequence, or else a segment."""

    relative: Tensor  # (..., n), in [0, 1]
    logarithms: Tensor  # of those
    total: Tensor  # of those, for each group
    largest: Tensor  # as given, for each group
    ones: Tensor | None  # each mass over a constant copy of itself. These alone carry a gradient.

    @classmethod
    def of(cls, weights: Tensor, segments: Tensor | None, dtype: torch.dtype) -> Self:
        """`dtype` is that of the logits."""
        weights = weights.to(torch.float64 if torch.float64 in (weights.dtype, dtype) else torch.float32)
        relative, logarithms, total, largest = checked.masses(weights.detach(), segments)
        if relative.dtype != dtype:  # rounding must not turn a small mass into padding
            relative = relative.clamp(min=torch.finfo(dtype).tiny).where(relative > 0, 0).to(dtype)
        ones = None
        if may_be_differentiated(weights):
            positive = weights.where(weights > 0, 1)
            ones = (positive / positive.detach()).to(dtype)
        return cls(relative, logarithms.to(dtype), total, largest, ones)

    def gradient_terms(self, queries: int) -> list[Bias]:
        """Adds 0 to every logit, and gives each mass the gradient of its key's logits."""
        if self.ones is None:
            return []
        return [LowRank(self.ones.new_ones(queries, 1), self.ones.log()[..., None, :, None])]

    def in_lse(self, lse: Tensor, ptr: Tensor | None) -> Tensor:
        """The log-sum-exp `(..., H, L)` under the masses as given, from that under the relative ones."""
        shift = self.largest.log().to(lse.dtype)
        if ptr is None:
            return lse + shift[..., None, None]
        return lse + shift.repeat_interleave(ptr.diff(), output_size=lse.shape[-1])
