"""Covering numbers and Rademacher bounds of one attention layer, from its weights' ranks and norms.

The question is Truong's (arXiv 2410.11500). The formulas are this project's own, with explicit constants;
docs/theory/rank.md proves them. Nets hold for every input of bounded norm, so no sequence length enters.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from sizegen._checks import require_count, require_positive

__all__ = ["Bound", "log_covering_number", "rademacher_bounds"]

_SOURCES = {
    "spectral": "volumetric nets of two low-rank factors",
    "frobenius": "volumetric nets, after dropping small singular values",
    "2,1": "Maurey's sampling of columns, or volumetric nets",
    "1,1": "Maurey's sampling of entries, or volumetric nets",
}
_SCALES = np.geomspace(1, 1e-8, 400)  # the radii that a chain may use, relative to the largest output


class Bound(NamedTuple):
    """A bound's `value` and `source`, beside the `trivial` bound: the largest possible output."""

    value: float
    trivial: float
    source: str

    @property
    def vacuous(self) -> bool:
        """Whether it says no more than the trivial bound."""
        return self.value >= self.trivial


class _Matrix(NamedTuple):
    rows: int
    columns: int
    rank: int
    norms: dict[str, float]


def log_covering_number(
    matrix: ArrayLike, radius: float, norm: str = "spectral", *, input_norm: float = 1.0
) -> float:
    """Bounds the log of how many maps it takes to come within `radius` of every x -> W x, on all inputs.

    W is any matrix with the shape of `matrix`, and at most its rank and its `norm`: "spectral", "frobenius",
    "2,1" (the sum of its columns' lengths) or "1,1". Inputs and errors are measured in the Euclidean norm.
    """
    require_positive("radius", radius)
    require_positive("input_norm", input_norm)
    if norm not in _SOURCES:
        raise ValueError(f"norm must be one of {', '.join(map(repr, _SOURCES))}, got {norm!r}")
    return float(_log_cover(_measure("matrix", matrix), norm, np.array(radius / input_norm)))


def rademacher_bounds(
    query_key: ArrayLike, value: ArrayLike, readout: ArrayLike, samples: int, *, input_norm: float = 1.0
) -> dict[str, Bound]:
    """A bound for each norm, over all models whose ranks, spectral norms and that norm are at most these.

    The model is `readout . relu(value @ z)`, where z is the mean over i of attention to the tokens x_j with
    logits `x_i . query_key @ x_j`, plus any fixed bias or mask.

    Args:
        query_key: `(d, d)`, the product of the query and key matrices and the logits' scale.
        value: `(k, d)`.
        readout: `(k,)`.
        samples: The number of training sequences.
        input_norm: The largest Euclidean norm of a token.
    """
    require_count("samples", samples)
    require_positive("input_norm", input_norm)
    logits, values = _measure("query_key", query_key), _measure("value", value)
    output = _measure("readout", readout, vector=True)
    if not logits.rows == logits.columns == values.columns or values.rows != output.columns:
        raise ValueError("query_key, value and readout must have shapes (d, d), (k, d) and (k,)")
    largest = output.norms["spectral"] * values.norms["spectral"] * input_norm
    bounds = {}
    for norm, source in _SOURCES.items():
        # Each of the three weights may move the output by a third of the radius.
        log_cover = (
            _log_cover(logits, norm, _SCALES / 3 / input_norm**2)
            + _log_cover(values, norm, _SCALES / 3 * values.norms["spectral"])
            + output.columns * np.log1p(6 / _SCALES)
        )
        bound = largest * _best_chain(np.sqrt(2 * log_cover / samples))
        bounds[norm] = Bound(bound, largest, f"derived in sizegen: {source}; chaining with Massart's lemma")
    return bounds


def _measure(name: str, weights: ArrayLike, vector: bool = False) -> _Matrix:
    matrix = weights.detach().cpu() if isinstance(weights, torch.Tensor) else torch.tensor(np.array(weights))
    if matrix.dim() != (1 if vector else 2) or matrix.numel() == 0 or not matrix.isfinite().all():
        raise ValueError(f"{name} must be a non-empty {'vector' if vector else 'matrix'} of finite numbers")
    rounding = torch.finfo(torch.float32 if matrix.dtype == torch.float32 else torch.float64).eps
    matrix = torch.atleast_2d(matrix).double()
    singular = torch.linalg.svdvals(matrix)
    rank = int((singular > singular[0] * rounding * max(matrix.shape) ** 0.5).sum())
    norms = (singular[0], matrix.norm(), matrix.norm(dim=0).sum(), matrix.abs().sum())
    return _Matrix(len(matrix), matrix.shape[1], rank, dict(zip(_SOURCES, map(float, norms), strict=True)))


def _log_cover(matrix: _Matrix, norm: str, radius: np.ndarray) -> np.ndarray:
    """Of a net in the spectral norm. Each of the four norms bounds that one, so its nets serve them all."""
    rows, columns, rank, norms = matrix
    if rank == 0:
        return np.zeros_like(radius)
    ratio = norms[norm] / radius
    nets = [rank * (rows + columns) * np.log1p(4 * ratio), rows * columns * np.log1p(2 * ratio)]
    if norm == "frobenius":
        nets.append(np.floor(4 * ratio**2) * (rows + columns) * np.log1p(8 * ratio))
    if norm == "2,1":
        nets.append(np.ceil(4 * ratio**2) * (math.log(columns) + rows * np.log1p(4 * ratio)))
    if norm == "1,1":
        nets.append(np.ceil(ratio**2) * math.log(2 * rows * columns + 1))
    return np.where(ratio <= 1, 0.0, np.min(nets, axis=0))


def _best_chain(rates: np.ndarray) -> float:
    """The least e_J + sum over j of (e_j + e_(j-1)) rate_j, over falling radii from e_0 = 1: a shortest path."""
    cost = np.zeros(len(_SCALES))
    for j in range(1, len(_SCALES)):
        cost[j] = (cost[:j] + (_SCALES[:j] + _SCALES[j]) * rates[j]).min()
    return float((cost + _SCALES)[1:].min())
