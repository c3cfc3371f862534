"""The public attention function: it checks its arguments and dispatches."""

from torch import Tensor

from sizegen import _reference
from sizegen._checks import require_pool, require_rate
from sizegen._graph.panels import check_segments
from sizegen._modes import uncompiled
from sizegen._ops import arguments, backends, fused, handover
from sizegen._problem import Problem
from sizegen.rpe._base import Bias, Layout
from sizegen.rpe._graphs import OfGraph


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

    *batch, heads, queries, size = query.shape
    layout = Layout(tuple(batch), heads, queries, key.shape[-2])
    chosen = backends.choose(backend, query, value)
    built_in, custom = arguments.biases(bias, query, layout)
    segments = None if ptr is None else arguments.segments(ptr, query, layout)
    key_mass, total_mass = (
        (None, None) if weights is None else arguments.masses(weights, segments, query, layout)
    )
    problem = Problem(
        query=query,
        key=key,
        value=value,
        mask=mask,
        built_in=built_in,
        custom=custom,
        scale=size**-0.5 if scale is None else scale,
        causal=causal,
        dropout=0.0 if dropout_p == 1 else float(dropout_p),
        pool=pool is not None,
        key_mass=key_mass,
        query_mass=key_mass if layout.queries == layout.keys else None,
        segments=segments,
    )

    output = _attend(_without_padding(problem), chosen)
    if pool is not None:
        output = _mean(output, None if problem.query_mass is None else total_mass, ptr, layout)
    if dropout_p == 1:
        output = output * 0
    if not has_heads:
        output = output.squeeze(-2 if problem.pool else -3)
    return output if output.dtype == query.dtype else output.to(query.dtype)


def _without_padding(problem: Problem) -> Problem:
    """Zeros in place of the features of massless tokens, since even a hidden NaN spoils a matrix product."""
    if problem.key_mass is None:
        return problem
    real_keys = problem.key_mass > 0
    real_queries = None if problem.query_mass is None else real_keys
    real = real_keys[..., None, :, None]
    return problem._replace(
        query=problem.query if real_queries is None else problem.query.where(real, 0),
        key=problem.key.where(real, 0),
        value=problem.value.where(real, 0),
        built_in=[part._without_padding(real_queries, real_keys) for part in problem.built_in],
    )


def _attend(problem: Problem, backend: str) -> Tensor:
    if backend != "reference":
        return fused.attend(problem, backend)
    if problem.segments is not None:
        return uncompiled(_ragged_reference)(problem, problem.segments)
    return _reference.attend(problem)


def _ragged_reference(problem: Problem, segments: Tensor) -> Tensor:
    for part in problem.built_in:
        if isinstance(part, OfGraph):
            check_segments(part.graph._adjacency, segments)
    return _reference.attend(problem)


def _mean(weighted_sum: Tensor, total_mass: Tensor | None, ptr: Tensor | None, layout: Layout) -> Tensor:
    if total_mass is None:
        if ptr is None:
            return weighted_sum / max(layout.queries, 1)
        total_mass = ptr.diff()
    # The largest mass is 1, so only a total of 0, whose sum is 0 too, is raised.
    return weighted_sum / total_mass.clamp(min=1).to(weighted_sum.dtype)[..., None, None]
