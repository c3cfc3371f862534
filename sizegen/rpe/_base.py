"""The base class of encodings, their sums, and what the built-in ones share."""

from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._checks import require_broadcast, require_device
from sizegen._modes import without_autocast


class Layout(NamedTuple):
    """The sizes of one attention call, after broadcasting."""

    batch: tuple[int, ...]
    heads: int
    queries: int
    keys: int


class Bias:
    """A summand of the attention logits. To add an encoding, subclass this and define `block`."""

    def block(self, rows: slice, cols: slice) -> Tensor:
        """The bias between queries `rows` and keys `cols`, broadcastable to `(..., H, rows, cols)`.

        Write it in plain torch, and deterministic: the backward pass calls it again. Indices are global, and
        a block never crosses the segments of a ragged batch. Gradients reach every tensor it reads.
        """
        raise NotImplementedError(f"{type(self).__name__} must define block(rows, cols)")

    def __add__(self, other: "Bias") -> "Bias":
        """The sum of two encodings, which the kernels compute in one pass."""
        if not isinstance(other, Bias):
            return NotImplemented
        return _Sum(_summands(self) + _summands(other))

    def __radd__(self, other: int) -> "Bias":
        # The built-in sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented


class _Sum(Bias):
    def __init__(self, parts: list[Bias]) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[object, ...]:
        return sum, (self._parts,)  # so that no pickle names this class

    def block(self, rows: slice, cols: slice) -> Tensor:
        first, *others = (part.block(rows, cols) for part in self._parts)
        return sum(others, first)


class BuiltIn(Bias):
    """An encoding that the kernels compute themselves. `_block` defines what they must give."""

    def block(self, rows: slice, cols: slice) -> Tensor:
        """The bias between queries `rows` and keys `cols`, broadcastable to `(..., H, rows, cols)`."""
        dtype = torch.float32
        for tensor in self._tensors().values():
            dtype = torch.promote_types(dtype, tensor.dtype)
        with without_autocast(tensor.device):
            return self._block(rows, cols, dtype)

    def _tensors(self) -> dict[str, Tensor]:
        """The tensors it reads, by argument name."""
        raise NotImplementedError

    def _block(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def _check(self, layout: Layout) -> None:
        """Raise unless its shapes fit this call."""
        raise NotImplementedError

    def _segment_block(self, rows: slice, segment: slice, dtype: torch.dtype) -> Tensor:
        """The block of `rows` against their whole segment, taken as a problem of its own."""
        return self._block(rows, segment, dtype)

    def _without_padding(self, real_queries: Tensor | None, real_keys: Tensor) -> "BuiltIn":
        """A copy with zeros, in place of possible NaNs, for the tokens that these `(*batch, n)` flags omit."""
        return self

    def _check_heads(self, name: str, per_head: Tensor, layout: Layout) -> None:
        if per_head.shape[0] != 1 and per_head.shape[0] != layout.heads:
            raise ValueError(
                f"{type(self).__name__}'s {name} is for {per_head.shape[0]} heads, "
                f"but query has {layout.heads}; it must be for 1 or {layout.heads}"
            )

    def _check_tokens(self, name: str, per_token: Tensor, tokens: int, leading: tuple[int, ...]) -> None:
        name = f"{type(self).__name__}'s {name}"
        if per_token.shape[-2] != tokens:
            raise ValueError(f"{name} has {per_token.shape[-2]} rows, but there are {tokens} tokens")
        require_broadcast(name, per_token.shape[:-2], leading, "the query's leading dimensions")


def bounds(name: str, span: slice, tokens: int | None = None) -> tuple[int, int]:
    """The start and stop of a slice given to `block`, by an encoding that may not know the number of tokens."""
    start, stop = span.start or 0, tokens if span.stop is None else span.stop
    if stop is None or not 0 <= start <= stop or span.step not in (None, 1):
        raise ValueError(f"{name} must be a slice(start, stop) with 0 <= start <= stop, not {span}")
    return (start, stop) if tokens is None else (min(start, tokens), min(stop, tokens))


def _summands(bias: Bias) -> list[Bias]:
    return bias._parts if isinstance(bias, _Sum) else [bias]


def split_summands(bias: Bias | None) -> tuple[list[BuiltIn], list[Bias]]:
    """The summands that the kernels know, and those that only their own `block` describes."""
    built_in, custom = [], []
    for part in [] if bias is None else _summands(bias):
        if isinstance(part, BuiltIn) and type(part).block is BuiltIn.block:
            built_in.append(part)
        else:
            custom.append(part)
    return built_in, custom


def checked_block(bias: Bias, rows: slice, cols: slice, query: Tensor) -> Tensor:
    """A user's block, once it is known to fit `query`, which is `(*batch, H, L, E)`."""
    block = bias.block(rows, cols)
    name = f"the result of {type(bias).__name__}.block"
    if not isinstance(block, Tensor) or block.dtype == torch.bool or block.is_complex():
        raise TypeError(f"{name} must be a tensor of real numbers; -inf hides a pair")
    require_device(name, block, query)
    shape = (*query.shape[:-2], rows.stop - rows.start, cols.stop - cols.start)
    require_broadcast(name, block.shape, shape, "(..., H, rows, cols)")
    return block
