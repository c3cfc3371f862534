"""Checks and broadcasts the arguments of `sizegen.attention`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sizegen._attention import backends, checked
from sizegen._attention.masses import Masses
from sizegen._attention.unfused import BroadcastMask, Unfused, UsersBias
from sizegen._bias import Bias, Dense, Encoding, Layout, OfGraph, Term, flatten_batch, summands
from sizegen._checks import (
    require_broadcast,
    require_device,
    require_mask,
    require_pool,
    require_rate,
    require_tensor,
)
from sizegen._modes import autocasts
from sizegen.rpe import Window

_LARGEST_HEAD_SIZE = 2**29  # the kernels' counts of bytes must not overflow


class Request(NamedTuple):
    """The arguments of `sizegen.attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    bias: Bias | None = None
    pool: str | None = None
    weights: Tensor | None = None
    ptr: Tensor | None = None
    backend: str = "auto"
    score_mod: Callable[..., Tensor] | None = None
    mask_mod: Callable[..., Tensor] | None = None
    key_ptr: Tensor | None = None
    key_weights: Tensor | None = None
    return_lse: bool = False


def has_own_options(request: Request) -> bool:
    """Whether it uses any argument that SDPA lacks, apart from `bias` and `backend`."""
    for option in (
        request.pool,
        request.weights,
        request.ptr,
        request.score_mod,
        request.mask_mod,
        request.key_ptr,
        request.key_weights,
    ):
        if option is not None:
            return True
    return bool(request.return_lse)


def normalised(request: Request) -> tuple[Request, bool]:
    """With SDPA's arguments checked and broadcast; and whether the user's tensors have an axis of heads."""
    query, key, value, attn_mask, dropout_p, is_causal, given_scale, enable_gqa, bias, *others = request
    require_pool(request.pool)
    require_rate("dropout_p", dropout_p)
    if request.ptr is not None and attn_mask is not None:
        raise ValueError("attn_mask cannot be combined with ptr; use weights, is_causal or a bias")
    if request.weights is not None and request.key_weights is not None:
        raise ValueError("weights and key_weights cannot be combined: weights already weighs the keys")
    if request.weights is not None and request.key_ptr is not None:
        raise ValueError("with key_ptr, the queries are not the keys: pass key_weights in place of weights")
    own = features(query, key, value, enable_gqa)
    has_heads = query.dim() > 2 or key.dim() > 2 or value.dim() > 2
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        attn_mask, bias = None, with_causal_bias(bias, attn_mask, own[0], own[1])
    attn_mask = None if attn_mask is None else mask(attn_mask, own[0], own[1])
    settings = (attn_mask, dropout_p, bool(is_causal), scale(given_scale), enable_gqa, bias)
    return Request(*own, *settings, *others), has_heads  # type: ignore[arg-type]


def features(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Query `(*batch, H, L, E)`, key `(*batch, Hk, S, E)` and value `(*batch, Hk, S, Ev)`, in one dtype."""
    require_tensor("query", query, "(..., H, L, E)", 2)
    require_tensor("key", key, "(..., H, S, E)", 2)
    require_tensor("value", value, "(..., H, S, Ev)", 2)
    device = query.device
    if key.device != device or value.device != device:
        require_device("key", key, query)
        require_device("value", value, query)
    device_type = device.type
    if autocasts(device_type):
        query, key, value = (_autocast(tensor, device_type) for tensor in (query, key, value))
    dtype = query.dtype
    if not dtype.is_floating_point:
        raise TypeError(f"query must be floating-point, not {dtype}")
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype != dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but query is {dtype}")
    *leading, _, size = query.shape
    *key_leading, keys, key_size = key.shape
    *value_leading, value_count, value_size = value.shape
    if key_size != size:
        raise ValueError(f"key has head size {key_size}, but query has {size}")
    if value_count != keys:
        raise ValueError(f"value has {value_count} tokens, but key has {keys}")
    if size > _LARGEST_HEAD_SIZE or value_size > _LARGEST_HEAD_SIZE:
        raise ValueError(f"head sizes may be at most {_LARGEST_HEAD_SIZE:,}, not {size:,} and {value_size:,}")

    if size == 0:
        query, key = (torch.nn.functional.pad(tensor, (0, 1)) for tensor in (query, key))
    if len(leading) == len(key_leading) == len(value_leading) > 0 and leading == key_leading == value_leading:
        return query, key, value
    query, key, value = (tensor[None] if tensor.dim() == 2 else tensor for tensor in (query, key, value))
    return _broadcast(query, key, value, enable_gqa)


def _autocast(tensor: Tensor, device_type: str) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device_type)) if eligible else tensor


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads = tuple(query.shape[:-3]), query.shape[-3]
    for name, tensor in (("key", key), ("value", value)):
        own = tuple(tensor.shape[:-3])
        padding = len(own) - len(batch)
        sizes = zip((1,) * padding + batch, (1,) * -padding + own, strict=True)
        batch = tuple(theirs if ours == 1 else ours for ours, theirs in sizes)
        require_broadcast(f"{name}'s batch dimensions", own, batch, "the query's")
        if heads == 1 and not enable_gqa:
            heads = tensor.shape[-3]
    for name, tensor in (("key", key), ("value", value)):
        own_heads = tensor.shape[-3]
        grouped = enable_gqa and own_heads != 0 and heads % own_heads == 0
        if own_heads != 1 and own_heads != heads and not grouped:
            remedy = "which must be a multiple of that" if enable_gqa else "and enable_gqa is False"
            raise ValueError(f"{name} has {own_heads} heads, but query has {heads}, {remedy}")

    key_heads = value.shape[-3] if key.shape[-3] == 1 else key.shape[-3]
    if value.shape[-3] != 1 and value.shape[-3] != key_heads:
        key, value = (tensor.repeat_interleave(heads // tensor.shape[-3], -3) for tensor in (key, value))
        key_heads = heads
    return (
        query.expand(*batch, heads, -1, -1),
        key.expand(*batch, key_heads, -1, -1),
        value.expand(*batch, key_heads, -1, -1),
    )


def scale(given: float | None) -> float | None:
    if isinstance(given, Tensor) and given.requires_grad:
        raise TypeError("scale must be a number: it gets no gradient. To learn it, multiply the query by it")
    return None if given is None else float(given)


def mask(attn_mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The mask with as many dimensions as the query, and not expanded."""
    require_mask("attn_mask", attn_mask, "(..., L, S)")
    require_device("attn_mask", attn_mask, query)
    require_broadcast("attn_mask", attn_mask.shape, (*query.shape[:-1], key.shape[-2]), "(..., H, L, S)")
    missing = query.dim() - attn_mask.dim()
    return attn_mask[(None,) * missing] if missing else attn_mask


def with_causal_bias(bias: Bias | None, causal: Any, query: Tensor, key: Tensor) -> Bias:
    """Adds a mask from `torch.nn.attention.bias`: a tensor in name only, whose entries are uninitialised."""
    rows, keys = query.shape[-2], key.shape[-2]
    if (causal.seq_len_q, causal.seq_len_kv) != (rows, keys):
        raise ValueError(
            f"attn_mask is for {causal.seq_len_q} queries and {causal.seq_len_kv} keys, "
            f"but there are {rows} and {keys}"
        )
    hide_later = Window(None, 0, query_start=keys - rows if causal.variant.name == "LOWER_RIGHT" else 0)
    return hide_later if bias is None else bias + hide_later


def logit_summands(
    bias: Bias | None,
    mask: Tensor | None,
    layout: Layout,
    real: tuple[Tensor | None, Tensor] | None,
    segments: Tensor | None,
    row_segments: Tensor | None,
    implied: list[Bias],
    backend: str,
) -> tuple[list[Term], list[Unfused]]:
    """Those that the back end computes itself, and the others. `real` flags the queries and keys that have mass."""
    if bias is not None and not isinstance(bias, Bias):
        hint = "; pass a tensor as attn_mask" if isinstance(bias, Tensor) else ""
        hint = "; call the module, and pass what it returns" if isinstance(bias, torch.nn.Module) else hint
        raise TypeError(f"bias must be a sizegen.rpe.Bias, not {type(bias).__name__}{hint}")
    dtype = layout.dtype
    terms: list[Term] = []
    unfused: list[Unfused] = []
    for part in ([] if bias is None else summands(bias)) + implied:
        if not isinstance(part, Encoding) or not part._keeps_formula():
            unfused.append(UsersBias(part, layout))
            continue
        term = part._term(layout)
        term = (term if real is None else term.cleared(*real)).cast(
            dtype, None if real is None else real[1], segments, row_segments
        )
        (terms if backends.fuses(backend, term) else unfused).append(term)
    if mask is not None and _would_expand(mask, layout.batch, dtype):
        unfused.append(BroadcastMask(mask, layout.batch))
    elif mask is not None:
        terms.append(Dense.term(flatten_batch(mask, layout.batch, 3)).cast(dtype))
    return terms, unfused


def _would_expand(mask: Tensor, batch: tuple[int, ...], dtype: torch.dtype) -> bool:
    if mask.dtype == torch.float64 and dtype != torch.float64 and 0 in mask.stride():
        return True
    shared = math.prod(mask.shape[:-3]) == 1
    return not (len(batch) <= 1 or shared or (mask.shape[:-3] == batch and mask.is_contiguous()))


def segments(
    ptr: Tensor | None, key_ptr: Tensor | None, bias: Bias | None, query: Tensor, layout: Layout
) -> tuple[Tensor | None, Tensor | None]:
    """`Call.segments` and `Call.row_segments`."""
    if ptr is None:
        if key_ptr is not None:
            raise ValueError("key_ptr needs ptr, which gives the queries' segments")
        return None, None
    _require_bounds("ptr", ptr, query)
    if len(layout.batch) > 0:
        raise ValueError(f"with ptr, query must have shape (H, total, E), not {tuple(query.shape)}")
    if key_ptr is None:
        if layout.queries != layout.keys:
            raise ValueError(
                f"with ptr, query and key must be equally long, not {layout.queries} and {layout.keys}; "
                "key_ptr gives the keys segments of their own"
            )
        return checked.segments(ptr, layout.keys), None
    _require_bounds("key_ptr", key_ptr, query)
    if key_ptr.shape[0] != ptr.shape[0]:
        raise ValueError(f"key_ptr has {key_ptr.shape[0] - 1} segments, but ptr has {ptr.shape[0] - 1}")
    of_graph = bias is not None and any(isinstance(part, OfGraph) for part in summands(bias))
    of_rows = checked.segments(ptr, layout.queries)
    of_keys = checked.key_segments(key_ptr, layout.keys, of_rows, of_graph, layout.causal)
    return of_keys, None if of_graph else of_rows


def _require_bounds(name: str, bounds: Tensor, query: Tensor) -> None:
    require_tensor(name, bounds, "(G + 1,)", 1, 1)
    require_device(name, bounds, query)
    if bounds.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {bounds.dtype}")
    if bounds.shape[0] == 0:
        raise ValueError(f"{name} must have shape (G + 1,), so it cannot be empty")


def masses(name: str, weights: Tensor, segments: Tensor | None, layout: Layout) -> Masses:
    require_tensor(name, weights, "(n,) or (*batch, n)", 1)
    require_device(name, weights, layout)
    if weights.shape[-1] != layout.keys:
        raise ValueError(f"{name} has {weights.shape[-1]} masses, but there are {layout.keys} keys")
    require_broadcast(name, weights.shape, (*layout.batch, layout.keys), "(*batch, n)")
    return Masses.of(weights, segments, layout.dtype)
