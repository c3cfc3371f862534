"""The public attention function: it checks its arguments and dispatches."""

from typing import Any

import torch
from torch import Tensor

from sizegen._attention import arguments, backends, handover, pooling, streaming
from sizegen._attention.call import Call, KernelFailure, working_dtype
from sizegen._bias import Bias, Layout, flatten_batch
from sizegen._checks import require_pool, require_rate
from sizegen.rpe import Window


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
    key_ptr: Tensor | None = None,
    key_weights: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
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
        pool: `"mean"` or `"sum"` returns that over the queries.
        weights: Token masses, `(n,)` or `(*batch, n)`. They weigh the keys and, where L = S, the pooling. A token
            of mass 0 is padding: it outputs zero, its mass gets a gradient of 0, and its features and coordinates
            may be NaN.
        ptr: The `(G + 1,)` bounds of a ragged batch, whose inputs are `(H, total, E)`.
        backend: `"auto"`, `"cpu"`, `"triton"` or `"reference"`. A named one runs, or says why it cannot.
            `"auto"` gives a plain SDPA call to torch's flash kernel, where that is faster.
        key_ptr: With `ptr`, the keys' own bounds: segment g of the queries sees segment g of the keys.
        key_weights: In place of `weights`, masses of the keys alone.
        return_lse: Also returns the natural logarithm of each row's sum of `exp(logit)`.

    Returns:
        `(..., H, L, Ev)`; pooled, `(..., H, Ev)`; pooled with `ptr`, `(G, H, Ev)`. With `return_lse`, the pair of
        that and `lse`, which is `(..., H, L)`, at least float32, and -inf for a row with no visible key.
    """
    require_pool(pool)
    require_rate("dropout_p", dropout_p)
    if ptr is not None and attn_mask is not None:
        raise ValueError("attn_mask cannot be combined with ptr; use weights, is_causal or a bias")
    if weights is not None and key_weights is not None:
        raise ValueError("weights and key_weights cannot be combined: weights already weighs the keys")
    if weights is not None and key_ptr is not None:
        raise ValueError("with key_ptr, the queries are not the keys: pass key_weights in place of weights")
    features = arguments.features(query, key, value, enable_gqa)
    has_heads = query.dim() > 2 or key.dim() > 2 or value.dim() > 2
    query, key, value = features
    scale, causal = arguments.scale(scale), bool(is_causal)
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        attn_mask, bias = None, arguments.with_causal_bias(bias, attn_mask, query, key)
    mask = None if attn_mask is None else arguments.mask(attn_mask, query, key)

    is_plain = bias is None and pool is None and weights is None and ptr is None
    if backend == "auto" and is_plain and key_ptr is None and key_weights is None and not return_lse:
        output = handover.attend(query, key, value, mask, dropout_p, causal, scale)
        if output is not None:
            return output if has_heads else output.squeeze(-3)

    shape = query.shape
    batch, queries, keys, dtype = tuple(shape[:-3]), shape[-2], key.shape[-2], working_dtype(query)
    layout = Layout(batch, shape[-3], queries, keys, causal, query.device, dtype)
    chosen = backends.choose(backend, query, value)
    segments, row_segments = arguments.segments(ptr, key_ptr, bias, query, layout)
    if len(batch) != 1:
        query, key, value = (flatten_batch(tensor, batch, 3) for tensor in (query, key, value))

    masses = row_masses = log_mass = row_weight = real = None
    if key_weights is not None:
        masses = arguments.masses("key_weights", key_weights, segments, layout)
    elif weights is not None:
        masses = arguments.masses("weights", weights, segments, layout)
        row_masses = masses if queries == keys else None
    if masses is not None:
        mass, log_mass = flatten_batch(masses.relative, batch, 1), flatten_batch(masses.logarithms, batch, 1)
        real_keys = mass[:, None, :, None] > 0
        real = (None if row_masses is None else real_keys), real_keys
        key, value = key.where(real_keys, 0), value.where(real_keys, 0)  # a hidden NaN would spoil a product
        if row_masses is not None:
            query, row_weight = query.where(real_keys, 0), mass
    value_size = value.shape[3]
    if return_lse and value_size == 0:  # the kernels take no empty call
        value = torch.nn.functional.pad(value, (0, 1))

    implied = [] if masses is None else masses.gradient_terms(queries)
    if (
        causal and row_segments is not None
    ):  # unlike the flag, a term keeps its meaning when the call is split
        causal, implied = False, [*implied, Window(None, 0)]
    terms, unfused = arguments.logit_summands(
        bias, mask, layout, real, segments, row_segments, implied, chosen
    )
    # The gradient of a row's mass needs that row's output.
    pools_inside = pool is not None and not return_lse and (row_masses is None or row_masses.ones is None)
    dropout = 0.0 if dropout_p == 1 else float(dropout_p)
    call = Call(
        query=query,
        key=key,
        value=value,
        terms=tuple(terms),
        scale=shape[-1] ** -0.5 if scale is None else scale,
        causal=causal,
        pool=pools_inside,
        dropout=dropout,
        seed=torch.randint(2**62, (1,), device=query.device)
        if dropout > 0 and chosen != "reference"
        else None,
        log_mass=log_mass,
        row_weight=row_weight,
        segments=segments,
        row_segments=row_segments,
        lse=bool(return_lse),
    )
    try:
        output = streaming.attend(call, unfused, chosen)
    except KernelFailure as failure:
        if backend != "auto":
            raise
        backends.warn_of_reference(str(failure))
        output = streaming.attend(call, unfused, "reference")

    if len(batch) != 1 and not (pools_inside and ptr is not None):
        output = output.reshape(*batch, *output.shape[1:])
    if return_lse:
        output, lse = output[..., :value_size].contiguous(), output[..., -1].contiguous()
        lse = lse if masses is None else masses.in_lse(lse, ptr)
    if pool is not None and pools_inside:
        output = pooling.of_sum(output, pool, row_masses, ptr, queries)
    elif pool is not None:
        output = pooling.of_rows(output, pool, row_masses, ptr)
    if dropout_p == 1:
        output = output * 0
    if not has_heads:
        output = output.squeeze(-3 if pool is None else -2)
    output = output if output.dtype == query.dtype else output.to(query.dtype)
    return (output, lse if has_heads else lse.squeeze(-2)) if return_lse else output
