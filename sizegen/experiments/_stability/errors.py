"""How far one bias is from another, in linear memory."""

import math

import torch
from torch import Tensor

from sizegen._checks import require_broadcast
from sizegen.rpe import Bias

_BLOCK_PAIRS = 2**20


def compare(bias: Bias, target: Bias, n: int) -> dict[str, float]:
    """Errors between two biases on their first n tokens, over all heads, a block of rows at a time.

    Off the diagonal, `magnitude` is the bias's RMS, and `spread` the root of its covariance with the target:
    the standard deviation of what they have in common, without the noise of either.
    """
    totals, largest, heads = torch.zeros(6, dtype=torch.float64), 0.0, 1
    height = max(1, _BLOCK_PAIRS // n)
    for start in range(0, n, height):
        rows = slice(start, min(start + height, n))
        pair = torch.stack(torch.broadcast_tensors(_block(bias, rows, n), _block(target, rows, n)))
        diagonals, heads = pair.diagonal(start, 2, 3), pair.shape[1]
        diagonal_squares = (diagonals[0] - diagonals[1]).square().sum()
        diagonals.zero_()
        values, wanted = pair.flatten(1)
        errors = values - wanted
        largest = max(largest, float(errors.abs().max()))
        sums = (errors @ errors, values @ values, values @ wanted, values.sum(), wanted.sum())
        totals += torch.stack([diagonal_squares * (n - 1), *sums]).cpu()
    diagonal, error, square, product, mean, target_mean = (totals / (heads * n * (n - 1))).tolist()
    return {
        "error": math.sqrt(error),
        "sup_error": largest,
        "diagonal_error": math.sqrt(diagonal),
        "spread": math.sqrt(max(0.0, product - mean * target_mean)),
        "magnitude": math.sqrt(square),
    }


def _block(bias: Bias, rows: slice, n: int) -> Tensor:
    """float64 `(heads, rows, n)`."""
    if not isinstance(bias, Bias):
        raise TypeError(f"an encoding or limit must return a sizegen.rpe.Bias, not {type(bias).__name__}")
    values, shape = bias.block(rows, slice(0, n)), (rows.stop - rows.start, n)
    name = f"the result of {type(bias).__name__}.block"
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
    require_broadcast(name, values.shape[-2:], shape, "(rows, cols)")
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite for its error to be measured")
    return values.detach().double().expand(*values.shape[:-2], *shape).reshape(-1, *shape)


def norm(bias: Bias, n: int) -> float:
    return float(_block(bias, slice(0, n), n).norm())
