"""What the modules do to a tensor of tokens, `(*batch, n, width)`, around the attention op."""

import torch
from torch import Tensor

from sizegen import _attention
from sizegen._checks import require_broadcast, require_device, require_tensor


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    return tokens.unflatten(-1, (heads, tokens.shape[-1] // heads)).transpose(-3, -2)


def join_heads(tokens: Tensor) -> Tensor:
    return tokens.transpose(-3, -2).flatten(-2)


def without_padding(tokens: Tensor, weights: Tensor | None) -> Tensor:
    """Zeros for tokens of mass 0, whose NaNs would reach the gradient of every matrix applied to them."""
    if weights is None:
        return tokens
    require_tensor("weights", weights, "(n,) or (*batch, n)", 1)
    require_device("weights", weights, tokens)
    require_broadcast("weights", weights.shape, tokens.shape[:-1], "(*batch, n)")
    return tokens.where(weights[..., None] > 0, 0)


def pooled(tokens: Tensor, pool: str, weights: Tensor | None, ptr: Tensor | None) -> Tensor:
    """The mean or the sum that the op's `pool` takes, for arguments that it has already checked."""
    masses = None
    if weights is not None:
        segments = None if ptr is None else _attention.segments(ptr, tokens.shape[-2])
        masses = _attention.Masses.of(weights, segments, torch.promote_types(tokens.dtype, torch.float32))
    return _attention.pool_rows(tokens.unsqueeze(-3), pool, masses, ptr).squeeze(-2).to(tokens.dtype)
