"""The public attention function: it checks its arguments and dispatches."""

import torch
from torch import Tensor

from sizegen._attention import arguments, backends, handover, streaming
from sizegen._attention.call import Call, KernelFailure, working_dtype
from sizegen._bias import Bias, Layout, flatten_batch
from sizegen._checks import require_pool, require_rate


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Bias | None = None,
    pool: str | None = None,
    weights: Tensor | None = None,
    ptr: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Exact attention in linear memory, with logits `scale * q_i.k_j + attn_mask_ij + bias_ij + log weights_j`.

    The first eight arguments are those of `torch.nn.functional.scaled_dot_product_attention`. A row with no
    visible key gives zeros.

    Args:
        query: `(..., H, L, E)`.
        key: `(..., H, S, E)`.
        value: `(..., H, S, Ev)`.
        attn_mask: Broadcastable to `(..., H, L, S)`. A bool mask marks the visible pairs; a float one is added.
        dropout_p: The probability of dropping an attention weight.
        is_causal: Hides the keys j > i, besides those that `attn_mask` hides.
        scale: By default `E ** -0.5`.
        enable_gqa: Lets key and value have fewer heads, each shared by a group of query heads.
        bias: An encoding from `sizegen.rpe`, or a sum of them.
        pool: `"mean"` returns the mean over queries.
        weights: Token masses, `(n,)` or `(*batch, n)`. They weigh the keys and, where L = S, the mean. A token
            of mass 0 is padding: it outputs zero, and its features and coordinates may be NaN.
        ptr: The `(G + 1,)` bounds of a ragged batch, whose inputs are `(H, total, E)`.
        backend: `"auto"`, `"cpu"`, `"triton"` or `"reference"`. A named one runs, or says why it cannot.
            `"auto"` gives a plain SDPA call to torch's flash kernel, where that is faster.

    Returns:
        `(..., H, L, Ev)`; pooled, `(..., H, Ev)`; pooled with `ptr`, `(G, H, Ev)`.
    """
    require_pool(pool)
    require_rate("dropout_p", dropout_p)
    if ptr is not None and attn_mask is not None:
        raise ValueError("attn_mask cannot be combined with ptr; use weights, is_causal or a bias")
    features = arguments.features(query, key, value, enable_gqa)
    has_heads = query.dim() > 2 or key.dim() > 2 or value.dim() > 2
    query, key, value = features
    scale, causal = arguments.scale(scale), bool(is_causal)
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        attn_mask, bias = None, arguments.with_causal_bias(bias, attn_mask, query, key)
    mask = None if attn_mask is None else arguments.mask(attn_mask, query, key)

    if backend == "auto" and bias is None and pool is None and weights is None and ptr is None:
        output = handover.attend(query, key, value, mask, dropout_p, causal, scale)
        if output is not None:
            return output if has_heads else output.squeeze(-3)

    shape = query.shape
    batch, queries, keys, dtype = tuple(shape[:-3]), shape[-2], key.shape[-2], working_dtype(query)
    layout = Layout(batch, shape[-3], queries, keys, causal, query.device, dtype)
    chosen = backends.choose(backend, query, value)
    segments = None if ptr is None else arguments.segments(ptr, query, layout)
    if len(batch) != 1:
        query, key, value = (flatten_batch(tensor, batch, 3) for tensor in (query, key, value))

    log_mass = row_weight = total_mass = real = None
    if weights is not None:
        mass, log_mass, total = arguments.masses(weights, segments, query, layout)
        if mass.dtype != dtype:  # rounding must not turn a small mass into padding
            mass, log_mass = (
                mass.clamp(min=torch.finfo(dtype).tiny).where(mass > 0, 0).to(dtype),
                log_mass.to(dtype),
            )
        mass, log_mass = flatten_batch(mass, batch, 1), flatten_batch(log_mass, batch, 1)
        real_keys = mass[:, None, :, None] > 0
        real = (real_keys if queries == keys else None), real_keys
        key, value = key.where(real_keys, 0), value.where(real_keys, 0)  # a hidden NaN would spoil a product
        if queries == keys:
            query, row_weight, total_mass = query.where(real_keys, 0), mass, total

    terms, unfused = arguments.logit_summands(bias, mask, layout, real, segments, chosen)
    dropout = 0.0 if dropout_p == 1 else float(dropout_p)
    call = Call(
        query=query,
        key=key,
        value=value,
        terms=tuple(terms),
        scale=shape[-1] ** -0.5 if scale is None else scale,
        causal=causal,
        pool=pool is not None,
        dropout=dropout,
        seed=torch.randint(2**62, (1,), device=query.device)
        if dropout > 0 and chosen != "reference"
        else None,
        log_mass=log_mass,
        row_weight=row_weight,
        segments=segments,
    )
    try:
        output = streaming.attend(call, unfused, chosen)
    except KernelFailure as failure:
        if backend != "auto":
            raise
        backends.warn_of_reference(str(failure))
        output = streaming.attend(call, unfused, "reference")

    if len(batch) != 1 and (pool is None or ptr is None):
        output = output.reshape(*batch, *output.shape[1:])
    if pool is not None:
        output = _mean(output, total_mass, ptr, queries)
    if dropout_p == 1:
        output = output * 0
    if not has_heads:
        output = output.squeeze(-3 if pool is None else -2)
    return output if output.dtype == query.dtype else output.to(query.dtype)


def _mean(weighted_sum: Tensor, total_mass: Tensor | None, ptr: Tensor | None, queries: int) -> Tensor:
    if total_mass is None:
        if ptr is None:
            return weighted_sum / max(queries, 1)
        total_mass = ptr.diff()
    # The largest mass is 1, so only a total of 0, whose sum is 0 too, is raised.
    return weighted_sum / total_mass.clamp(min=1).to(weighted_sum.dtype)[..., None, None]
