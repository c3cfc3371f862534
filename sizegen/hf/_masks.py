"""The mask that a model hands to its layers: a rule, in the guise of eager attention's `(B, 1, L, S)` tensor."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from sizegen.hf._rules import MaskFunction, Rule

_aten = torch.ops.aten


class RuleMask(Tensor):
    """It has no entries until a model computes with it. It then gets those of eager attention's mask."""

    rule: Rule
    build: Callable[[], Tensor]
    entries: Tensor | None  # once they exist, the model may have changed them, and the rule no longer counts
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        rule: Rule,
        build: Callable[[], Tensor],
        shape: Any,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> Self:
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        mask.rule, mask.build, mask.entries = rule, build, None
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RuleMask({self.rule}, shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        mask, options = arguments[0], options or {}
        if isinstance(mask, cls) and mask.entries is None:
            # Checkpointing detaches a layer's inputs, and a model on several devices moves them.
            dtype, device = options.get("dtype", mask.dtype), options.get("device", mask.device)
            if (
                op in (_aten.detach.default, _aten.alias.default, _aten._to_copy.default)
                and dtype == mask.dtype
            ):
                return cls(mask.rule, mask.build, mask.shape, dtype, device)
        arguments, options = tree_map_only(cls, cls._stored, (arguments, options))
        return op(*arguments, **options)

    def _stored(self) -> Tensor:
        if self.entries is None:
            warnings.warn(
                "this model computes with its attention mask, so the mask is built whole, "
                "in memory that is quadratic in the tokens",
                stacklevel=1,
            )
            self.entries = self.build().to(self.device)
        return self.entries


@torch.compiler.disable
def make(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> RuleMask | None:
    """Transformers' mask interface. It returns None exactly where that of eager attention does."""
    q_offset, kv_offset = int(q_offset), int(kv_offset)  # a static cache advances its tensors in place
    real_keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real_keys is not None:
        real_keys = None if real_keys.all() else real_keys[:, kv_offset : kv_offset + kv_length].bool()
    if real_keys is None and hints.get("allow_is_bidirectional_skip"):
        local_size = hints.get("local_size")
        if local_size is None or kv_length < local_size:
            return None
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    hints["allow_is_bidirectional_skip"] = False
    build = functools.partial(
        masking_utils.eager_mask, *sizes, mask_function, attention_mask, dtype, device=device, **hints
    )
    rule = Rule.of(mask_function, q_offset, kv_offset, real_keys)
    return RuleMask(rule, build, (batch_size, 1, q_length, kv_length), dtype, device)
