"""A linear layer whose spectral norm and rank are bounded at every step, under any optimiser."""

import math

import torch
from torch import Tensor, nn

from sizegen._modes import without_autocast


class _BoundedLinear(nn.Module):
    """Applies `_matrix()`: the stored `weight`, or `left @ right` under a rank limit, scaled down to the cap.

    The norm comes from an SVD, since power iteration underestimates it and lets it pass the cap.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        cap: float | None,
        *,
        rank: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self._cap, self._rank = in_features, out_features, cap, rank
        if rank is None:
            self.weight = nn.Parameter(torch.empty(out_features, in_features))
        else:
            self.left = nn.Parameter(torch.empty(out_features, rank))
            self.right = nn.Parameter(torch.empty(rank, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does; a product of factors gets the same variance."""
        bound = 1 / math.sqrt(self.in_features)
        for name, parameter in self.named_parameters():
            own = math.sqrt(3 / parameter.shape[1]) if name == "left" else bound
            nn.init.uniform_(parameter, -own, own)

    def _matrix(self) -> Tensor:
        stored = self.weight if self._rank is None else self.left
        with without_autocast(stored.device):
            matrix = stored if self._rank is None else stored @ self.right
            if self._cap is None:
                return matrix
            wide = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
            # An SVD raises on NaN, which should reach the loss as it would without a cap.
            norm = torch.linalg.svdvals(wide.nan_to_num(0, 0, 0))[0]
            return (wide / (norm / self._cap).clamp(min=1)).to(matrix.dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.linear(tokens, self._matrix(), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, cap={self._cap}, rank={self._rank}"
