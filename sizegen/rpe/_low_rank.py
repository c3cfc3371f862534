"""The encoding that is an inner product of per-token factors."""

from typing import ClassVar

from torch import Tensor

from sizegen._bias import Encoding, Interval, per_key, per_query


class LowRank(Encoding, name="low_rank"):
    """`left_i . right_j`: squared distances, displacements, eigenvector products, graphon limits.

    Args:
        left: `(L, r)`, `(H, L, r)` or `(*batch, H, L, r)`; it broadcasts as the query does.
        right: The same, with S rows.
    """

    _roles: ClassVar = {
        "left": per_query("(..., L, r)", heads=True),
        "right": per_key("(..., S, r)", heads=True),
    }

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left = left
        self.right = right
        LowRank._validate(self)

    def _validate(self) -> None:
        super()._validate()
        left, right = self.left.shape[-1], self.right.shape[-1]
        if left == 0 or left != right:
            raise ValueError(f"left and right must have the same rank, at least 1, not {left} and {right}")

    @staticmethod
    def _formula(rows: slice, cols: slice, left: Tensor, right: Tensor) -> Tensor:
        return left @ right.mT

    @staticmethod
    def _bound(offsets: Interval, left: Interval, right: Interval) -> Tensor:
        return left.times(right).high.sum(-1)
