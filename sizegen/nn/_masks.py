"""Turns the masks of torch's `MultiheadAttention`, in which True hides, into the op's, in which True is visible."""

import math

import torch
from torch import Tensor

from sizegen._checks import require_mask


def merged(attn_mask: Tensor | None, padding: Tensor | None, logits: tuple[int, ...]) -> Tensor | None:
    """The module's two masks as one. `logits` is `(..., H, L, S)`."""
    *batch, heads, rows, cols = logits
    if attn_mask is not None:
        _check_mask("attn_mask", attn_mask, [(rows, cols), (math.prod(batch) * heads, rows, cols)])
        attn_mask = attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (*batch, heads))
    if padding is not None:
        _check_mask("key_padding_mask", padding, [(*batch, cols)])
        padding = padding[..., None, None, :]
    masks = [~mask if mask.dtype == torch.bool else mask for mask in (attn_mask, padding) if mask is not None]
    return _intersection(*masks) if len(masks) == 2 else masks[0] if masks else None


def with_causality(mask: Tensor | None, is_causal: bool, query: Tensor, cols: int) -> Tensor | None:
    if not is_causal:
        return mask
    visible = query.new_ones(query.shape[-2], cols, dtype=torch.bool).tril()
    return visible if mask is None else _intersection(mask, visible)


def _check_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]]) -> None:
    require_mask(name, mask, "(L, S) or (N * num_heads, L, S)" if name == "attn_mask" else "(N, S)")
    if not any(mask.dim() == len(shape) and mask.shape == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(mask.shape)}")


def _intersection(first: Tensor, second: Tensor) -> Tensor:
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
    return first.where(second, -math.inf) if second.dtype == torch.bool else first + second
