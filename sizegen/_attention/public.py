"""The public attention function: it checks its arguments and dispatches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sizegen._attention import arguments, handover, repeats
from sizegen._attention.arguments import Request
from sizegen._attention.prepared import prepare
from sizegen._bias import Bias
from sizegen._modes import uncompiled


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
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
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
        score_mod: `score_mod(score, b, h, i, j)` gives a pair's new score from `scale * q_i.k_j`, as in
            FlexAttention. The masks, `bias` and the masses are added to it. Tensors that it reads get gradients.
        mask_mod: `mask_mod(b, h, i, j)` is False for a pair that is hidden. In both functions, b counts the
            flattened batch or the segments, and i and j count over all tokens.
        key_ptr: With `ptr`, the keys' own bounds: segment g of the queries sees segment g of the keys.
        key_weights: In place of `weights`, masses of the keys alone.
        return_lse: Also returns the natural logarithm of each row's sum of `exp(logit)`.

    Returns:
        `(..., H, L, Ev)`; pooled, `(..., H, Ev)`; pooled with `ptr`, `(G, H, Ev)`. With `return_lse`, the pair of
        that and `lse`, which is `(..., H, L)`, at least float32, and -inf for a row with no visible key.
    """
    request = Request(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, bias, pool, weights, ptr, backend,
        score_mod, mask_mod, key_ptr, key_weights, return_lse,
    )  # fmt: skip
    # A function is traced on stand-ins, which torch.compile cannot follow.
    return _answer(request) if score_mod is None and mask_mod is None else uncompiled(_answer)(request)


def _answer(request: Request) -> Any:
    known = repeats.signature(request)
    if known is not None and (output := repeats.repeated(*known)) is not None:
        return output
    request, has_heads = arguments.normalised(request)
    if handover.suits(request):
        output = handover.attend(request)
        return output if has_heads else output.squeeze(-3)
    prepared = prepare(request, has_heads)
    output = prepared.result(prepared.attend())
    if known is not None:
        repeats.remember(*known, prepared, output)
    return output
