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


def mean(tokens: Tensor, weights: Tensor | None, ptr: Tensor | None) -> Tensor:
    """The mean that the op's `pool` takes, for arguments that it has already checked."""
    count, dtype = tokens.shape[-2], torch.promote_types(tokens.dtype, torch.float32)
    summands = tokens.to(dtype)
    if weights is not None:
        wide = weights.to(torch.promote_types(weights.dtype, dtype))
        masses, _, total = _attention.masses(wide, None if ptr is None else _attention.segments(ptr, count))
        summands = summands * masses.to(dtype)[..., None]
    elif ptr is not None:
        total = ptr.diff()
    else:
        return (summands.sum(-2) / max(count, 1)).to(tokens.dtype)

    if ptr is None:
        sums = summands.sum(-2)
    else:
        segment = torch.repeat_interleave(ptr.diff(), output_size=count)
        sums = summands.new_zeros(ptr.shape[0] - 1, tokens.shape[-1]).index_add(0, segment, summands)
    return (sums / total.clamp(min=1).to(dtype)[..., None]).to(tokens.dtype)
