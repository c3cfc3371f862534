"""The one-layer model that `rank` fits, held within a class of limited rank and norms."""

import torch
from torch import Tensor, nn

from sizegen._attention import attention
from sizegen.rpe import Distance

HIDDEN = 4
# A matrix's norm is the sum of these magnitudes, which broadcast against it.
_GROUPS = {
    "spectral": lambda matrix: torch.linalg.matrix_norm(matrix, 2, keepdim=True),
    "frobenius": lambda matrix: torch.linalg.matrix_norm(matrix, keepdim=True),
    "2,1": lambda matrix: matrix.norm(dim=0, keepdim=True),
    "1,1": torch.abs,
}
NORMS = tuple(_GROUPS)


class LowRankAttention(nn.Module):
    """The model of `rademacher_bounds`. All queries are pooled: with one fixed query, rank has no effect."""

    def __init__(
        self,
        rank: int,
        cap: float,
        rpe: str,
        generator: torch.Generator,
        width: int = 8,
        norm: str = "spectral",
    ) -> None:
        super().__init__()
        self.rank, self.cap, self.rpe, self.norm = rank, cap, rpe, norm
        self.direction, self.value, self.readout = (
            nn.Parameter(torch.randn(rows, columns, generator=generator, device=generator.device))
            for rows, columns in ((width, width), (HIDDEN, width), (1, HIDDEN))
        )
        self.project()

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.cap * self.direction, self.value, self.readout[0]

    def forward(self, tokens: Tensor) -> Tensor:
        query_key, value, readout = self.weights()
        tokens, bias = tokens[:, None], None
        if self.rpe == "distance":
            positions = torch.arange(tokens.shape[-2], dtype=tokens.dtype, device=tokens.device)
            bias = Distance(positions[:, None], tokens.new_tensor([-1.0]))
        pooled = attention(tokens @ query_key, tokens, tokens, scale=1.0, bias=bias, pool="mean")
        return (pooled[:, 0] @ value.T).relu() @ readout

    @torch.no_grad()
    def project(self) -> None:
        """Moves into the class. Under the spectral norm it is the nearest member; under the others, a near one."""
        value_limit = _norm(torch.eye(*self.value.shape), self.norm)
        for parameter, limit in ((self.direction, 1.0), (self.value, value_limit), (self.readout, None)):
            matrix = parameter.cpu().double()
            limit = None if self.norm == "spectral" else limit
            if limit is not None:
                matrix = _nearest_within(matrix, self.norm, limit)
            left, singular, right = torch.linalg.svd(matrix, full_matrices=False)
            if parameter is self.direction:
                singular[self.rank :] = 0
            matrix = left * singular.clamp(max=1) @ right
            if limit is not None:  # dropping singular values can raise a sum of entries
                matrix /= (_norm(matrix, self.norm) / limit).clamp(min=1)
            parameter.copy_(matrix)

    def fit(self, tokens: Tensor, signs: Tensor, steps: int) -> float:
        """Raises the mean of sign times output within the class, and returns its last value."""
        optimiser = torch.optim.Adam(self.parameters(), 0.2, eps=1e-12, maximize=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            optimiser.zero_grad()
            (signs * self(tokens)).mean().backward()
            optimiser.step()
            schedule.step()
            self.project()
        with torch.no_grad():
            return float((signs * self(tokens)).mean())


def extreme_weights(rank: int, cap: float, width: int, norm: str) -> tuple[Tensor, Tensor, Tensor]:
    """A member whose ranks and norms are all the class's limits."""
    diagonal = torch.diag((torch.arange(width) < rank).double())
    value = torch.eye(HIDDEN, width, dtype=torch.float64)
    return cap * diagonal / _norm(diagonal, norm), value, torch.eye(HIDDEN, dtype=torch.float64)[0]


def _norm(matrix: Tensor, norm: str) -> Tensor:
    return _GROUPS[norm](matrix).sum()


def _nearest_within(matrix: Tensor, norm: str, limit: Tensor | float) -> Tensor:
    """Shrinks each column or entry by one amount: the projection onto an l1 ball (Duchi et al., 2008)."""
    sizes = _GROUPS[norm](matrix)
    falling = sizes.flatten().sort(descending=True).values
    shrinkage = ((falling.cumsum(0) - limit) / torch.arange(1, len(falling) + 1)).max().clamp(min=0)
    return matrix * (1 - shrinkage / sizes).nan_to_num(0).clamp(min=0)
