"""Transformers' attention interface: turns what a layer passes into one call of `sizegen.attention`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from sizegen._attention import attention
from sizegen.hf._masks import RuleMask
from sizegen.hf._models import NAME, WITH_OFFSET_BIAS
from sizegen.hf._rules import MaskFunction, Rule
from sizegen.rpe import Bias, Offset, Window

# A model passes its own arguments on to every layer. These ask nothing of attention.
_FOR_OTHER_PARTS = {
    "cache_position",
    "encoder_attention_mask",
    "encoder_hidden_states",
    "interpolate_pos_encoding",
    "labels",
    "logits_to_keep",
    "max_length_k",
    "max_length_q",
    "mm_token_type_ids",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "seq_idx",
    "shift_labels",
    "token_type_ids",
    "use_cache",
}


@torch.compiler.disable
def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The output `(B, L, H, Ev)`, and no attention weights. `s_aux` holds each head's sink."""
    _refuse(others)
    rows, keys = query.shape[2], key.shape[2]
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        rule, dense = _without_mask(causal, sliding_window, rows, keys), None
    else:  # as in eager attention, the mask alone then carries causality and the window
        rule, dense = _of_mask(attention_mask, rows, keys)
    functions = rule.functions
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        functions += (_same_document(_documents(cu_seq_lens_q, query), _documents(cu_seq_lens_k, key)),)

    biases: list[Bias] = []
    if position_bias is not None and position_bias.dim() == 2 and isinstance(module, WITH_OFFSET_BIAS):
        biases.append(Offset(position_bias))
    elif position_bias is not None:
        dense = position_bias if dense is None else _masked(position_bias, dense)

    real_keys = rule.real_keys
    if 0 < rows + rule.greatest < keys:  # the rest of a static cache is still empty
        keys = int(rows + rule.greatest)
        key, value = key[:, :, :keys], value[:, :, :keys]
        dense, real_keys = (None if x is None else x[..., :keys] for x in (dense, real_keys))
    left = int(-rule.least) if rule.least > 1 - rows else None
    right = int(rule.greatest) if rule.greatest < keys - 1 else None
    if left is not None or right not in (None, 0):
        biases.append(Window(left, right))

    options: dict[str, Any] = {"bias": sum(biases[1:], biases[0]) if biases else None}
    if real_keys is not None and dense is None:
        dense = real_keys.to(query.device)[:, None, None]
    elif real_keys is not None:  # joined to a bias, it would copy that for each sample
        options["key_weights"] = real_keys.to(query.device, torch.float32)
    if functions:
        options["mask_mod"] = masking_utils.and_masks(*functions)
    if softcap is not None:
        options["score_mod"] = lambda score, b, h, i, j: softcap * torch.tanh(score / softcap)

    run = functools.partial(
        attention, query, key, value, dense, dropout, right == 0, scale=scaling, enable_gqa=True, **options
    )
    if s_aux is None:
        output = run()
    else:  # a sink is one more logit, whose value is zero
        output, lse = run(return_lse=True)
        output = (output * torch.sigmoid(lse - s_aux.view(-1, 1))[..., None]).to(output.dtype)
    return output.transpose(1, 2).contiguous(), None


def _refuse(arguments: dict[str, Any]) -> None:
    for name, given in arguments.items():
        if given is None or given is False or name in _FOR_OTHER_PARTS:
            continue
        if name == "deterministic" and torch.are_deterministic_algorithms_enabled():
            continue
        remedy = {
            "output_attentions": "it never stores the attention weights. Use 'eager' to get them",
            "deterministic": "call torch.use_deterministic_algorithms(True) first",
        }.get(name, "leave it out, or use another implementation")
        raise ValueError(f"attn_implementation={NAME!r} cannot honour the argument {name!r}: {remedy}")


def _without_mask(causal: bool, window: int | None, rows: int, keys: int) -> Rule:
    """The queries are the last of the keys' tokens, and a window counts the query's own."""
    own, reach = keys - rows, math.inf if window is None else window - 1
    return Rule(own - reach, own if causal else own + reach)


def _of_mask(mask: Tensor, rows: int, keys: int) -> tuple[Rule, Tensor | None]:
    """A rule, or else entries."""
    if not isinstance(mask, RuleMask):
        return Rule(), mask
    if mask.entries is not None:
        return Rule(), mask.entries
    if mask.shape[2:] != (rows, keys):
        raise ValueError(
            f"attention_mask is for {mask.shape[2]} queries and {mask.shape[3]} keys, "
            f"but the layer has {rows} and {keys}"
        )
    return mask.rule, None


def _masked(bias: Tensor, mask: Tensor) -> Tensor:
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _documents(bounds: Tensor | None, tokens: Tensor) -> Tensor:
    """The document of each token of a packed batch, `(B, n)`. The bounds count through all its samples."""
    batch, _, length, _ = tokens.shape
    if bounds is None or bounds[0] != 0 or bounds[-1] != batch * length or (bounds.diff() < 0).any():
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k must both rise from 0 to the {batch * length} tokens"
        )
    return torch.repeat_interleave(bounds.diff()).to(tokens.device).view(batch, length)


def _same_document(of_queries: Tensor, of_keys: Tensor) -> MaskFunction:
    return lambda b, h, i, j: of_queries[b, i] == of_keys[b, j]
