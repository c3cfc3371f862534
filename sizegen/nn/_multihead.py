"""`torch.nn.MultiheadAttention`, computed by `sizegen.attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from sizegen._attention import attention, require_backend
from sizegen._checks import require_tensor
from sizegen.nn import _masks
from sizegen.nn._tokens import join_heads, split_heads, without_padding
from sizegen.rpe import Bias


class MultiheadAttention(nn.MultiheadAttention):
    """Torch's module, with its constructor, parameters and `state_dict`, plus the arguments of `sizegen.attention`.

    One default differs: `need_weights` is False, since the weights are the L x S array that this module avoids.

    Args:
        backend: As in `sizegen.attention`. It is an attribute too, which may be set later.
    """

    def __init__(self, *args: Any, backend: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = require_backend(backend)
        # While this is true, a TransformerEncoderLayer in eval mode skips `forward` for a kernel of its own.
        self._qkv_same_embed_dim = False

    def _reset_parameters(self) -> None:
        self._qkv_same_embed_dim = self.in_proj_weight is not None
        super()._reset_parameters()
        self._qkv_same_embed_dim = False

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        bias: Bias | None = None,
        weights: Tensor | None = None,
        ptr: Tensor | None = None,
        key_ptr: Tensor | None = None,
        key_weights: Tensor | None = None,
        score_mod: Callable[..., Tensor] | None = None,
        mask_mod: Callable[..., Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights if `need_weights`. As in torch's module, True in a mask hides.

        Args:
            query: `(L, N, embed_dim)`; `(N, L, embed_dim)` if `batch_first`; or `(L, embed_dim)`. So is the output.
            key: The same, with S tokens and `kdim` features.
            value: The same, with S tokens and `vdim` features.
            key_padding_mask: `(N, S)`.
            need_weights: Also returns the weights, `(N, L, S)`, at that cost in memory.
            attn_mask: `(L, S)` or `(N * num_heads, L, S)`.
            average_attn_weights: If false, the weights are `(N, num_heads, L, S)`.
            is_causal: Hides the keys j > i; it needs no `attn_mask`.
            bias: An encoding from `sizegen.rpe`. Its per-token tensors are batch-first, whatever `batch_first` is.
            weights: Token masses, `(S,)` or `(N, S)`. Where L = S, a token of mass 0 outputs zero.
            ptr: The bounds of a ragged batch, whose inputs are `(total, embed_dim)`.
            key_ptr: With `ptr`, the keys' own bounds, for ragged cross attention.
            key_weights: In place of `weights`, masses of the keys alone.
            score_mod: As in `sizegen.attention`.
            mask_mod: As in `sizegen.attention`: unlike in the masks, False hides.
        """
        if isinstance(query, Tensor) and query.is_nested:
            others = (key_padding_mask, attn_mask, weights, ptr, key_ptr, key_weights)
            if not (query is key is value) or need_weights or any(other is not None for other in others):
                raise ValueError("a nested tensor can only attend to itself, with no mask, weights or ptr")
            return self._attend_nested(
                query, is_causal=is_causal, bias=bias, score_mod=score_mod, mask_mod=mask_mod
            ), None
        self._check(query, key, value)
        if ptr is not None and (query.dim() != 2 or key_padding_mask is not None):
            raise ValueError(
                "with ptr, inputs must have shape (total, embed_dim), and there is no padding mask"
            )

        inputs = [query] if query is key is value and key_weights is None else [query, key, value]
        swap = query.dim() == 3 and not self.batch_first
        inputs = [tokens.transpose(0, 1) if swap else tokens for tokens in inputs]
        rows, cols = inputs[0].shape[-2], inputs[-1].shape[-2]
        query_weights = weights if weights is not None and rows == cols else None
        of_keys = weights if key_weights is None else key_weights
        masses = (query_weights, of_keys, of_keys)
        query, key, value = self._project(
            [without_padding(*pair) for pair in zip(inputs, masses, strict=False)]
        )
        mask = _masks.merged(attn_mask, key_padding_mask, (*query.shape[:-1], cols))
        if self.bias_k is not None or self.add_zero_attn:
            if any(other is not None for other in (bias, of_keys, ptr, score_mod, mask_mod)):
                raise ValueError(
                    "the keys of add_bias_kv and add_zero_attn have no place in a bias, weights or ptr, "
                    "nor in a score_mod or mask_mod"
                )
            key, value, mask = self._with_extra_keys(
                key, value, _masks.with_causality(mask, is_causal, query, cols)
            )
            is_causal = False
        if need_weights:  # they are the attention to an identity matrix, under the same dropout
            identity = torch.eye(key.shape[-2], dtype=value.dtype, device=value.device)
            value = torch.cat([value, identity.expand(*value.shape[:-1], -1)], -1)

        output = attention(
            query,
            key,
            value,
            mask,
            self.dropout if self.training else 0.0,
            is_causal,
            bias=bias,
            weights=weights,
            ptr=ptr,
            key_ptr=key_ptr,
            key_weights=key_weights,
            score_mod=score_mod,
            mask_mod=mask_mod,
            backend=self.backend,
        )
        shares = None
        if need_weights:
            output, shares = output[..., : self.head_dim], output[..., self.head_dim :]
            shares = shares.mean(-3) if average_attn_weights else shares
        output = without_padding(self.out_proj(join_heads(output)), query_weights)
        return output.transpose(0, 1).contiguous() if swap else output, shares

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for name, tokens, width in (
            ("query", query, self.embed_dim),
            ("key", key, self.kdim),
            ("value", value, self.vdim),
        ):
            require_tensor(name, tokens, "(N, L, E)" if self.batch_first else "(L, N, E)", 2, 3)
            if tokens.dim() != query.dim() or tokens.shape[-1] != width:
                raise ValueError(
                    f"{name} must have {query.dim()} dimensions and {width} features, not shape {tuple(tokens.shape)}"
                )

    def _project(self, inputs: list[Tensor]) -> list[Tensor]:
        """Query, key and value, in heads, from their three inputs or from one that they share."""
        if len(inputs) == 1 and self.in_proj_weight is not None:
            projected = list(linear(inputs[0], self.in_proj_weight, self.in_proj_bias).chunk(3, -1))
        else:
            separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
            matrices = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
            offsets = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
            projected = [linear(inputs[i % len(inputs)], matrices[i], offsets[i]) for i in range(3)]
        return [split_heads(tokens, self.num_heads) for tokens in projected]

    def _with_extra_keys(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        def extended(tokens: Tensor, learned: Tensor | None) -> Tensor:
            if learned is not None:
                extra = split_heads(learned[0], self.num_heads).to(tokens.dtype)
                tokens = torch.cat([tokens, extra.expand(*tokens.shape[:-2], -1, -1)], -2)
            return pad(tokens, (0, 0, 0, int(self.add_zero_attn)))

        key, value = extended(key, self.bias_k), extended(value, self.bias_v)
        if mask is not None:
            mask = pad(mask, (0, key.shape[-2] - mask.shape[-1]), value=mask.dtype == torch.bool)
        return key, value, mask

    def _attend_nested(self, nested: Tensor, **options: Any) -> Tensor:
        """`torch.nn.TransformerEncoder` turns a padded batch into one of these in eval mode."""
        sequences = nested.unbind()
        lengths = [len(sequence) for sequence in sequences]
        tokens, ptr = torch.cat(sequences), torch.tensor([0, *lengths], device=nested.device).cumsum(0)
        output, _ = MultiheadAttention.forward(self, tokens, tokens, tokens, ptr=ptr, **options)
        if nested.layout == torch.jagged:  # torch adds two of these only if they share their offsets
            return torch.nested.nested_tensor_from_jagged(output, nested.offsets())  # type: ignore[attr-defined]
        return torch.nested.as_nested_tensor(list(output.split(lengths)))
