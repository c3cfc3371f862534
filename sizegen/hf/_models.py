"""Two things for which transformers has no interface, so that each wraps one of its methods."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

NAME = "sizegen"
# Their bias depends on the offset alone, and they only pass it on to the attention function.
WITH_OFFSET_BIAS = tuple(
    getattr(
        importlib.import_module(f"transformers.models.{name}.modeling_{name}"), f"{name.upper()}Attention"
    )
    for name in ("t5", "mt5", "umt5")
)


def adapt() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation
    PreTrainedModel.get_correct_attn_implementation = _refusing_own_attention(choose)  # type: ignore[method-assign]
    for layer in WITH_OFFSET_BIAS:
        layer.compute_bias = _as_table(layer.compute_bias)


def _refusing_own_attention(choose: Callable[..., str]) -> Callable[..., str]:
    """Transformers accepts any registered name, also for a model that will never call it."""

    @functools.wraps(choose)
    def checked(model: PreTrainedModel, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        published = [
            kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models")
        ]
        if chosen == NAME and published and not published[0]._can_set_attn_implementation():  # type: ignore[attr-defined]
            raise ValueError(
                f"{type(model).__name__} computes its attention itself, so it cannot take "
                f"attn_implementation={NAME!r}"
            )
        return chosen

    return checked


def _as_table(compute_bias: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The table of an `Offset`, `(H, 2R + 1)`, stands in for the bias `(1, H, L, S)`.

    It is a tensor, and not the encoding, because reentrant checkpointing differentiates only tensors.
    """

    @functools.wraps(compute_bias)
    def table(
        layer: Any,
        query_length: int,
        key_length: int,
        device: torch.device | None = None,
        past_seen_tokens: int | Tensor = 0,
    ) -> Tensor:
        if layer.config._attn_implementation != NAME or query_length == 1:
            return compute_bias(layer, query_length, key_length, device, past_seen_tokens)
        past = int(past_seen_tokens)
        reach = layer.relative_attention_max_distance + past
        return compute_bias(layer, 1, 2 * reach + 1, device, reach + past)[0, :, 0]

    return table
