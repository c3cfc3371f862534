"""An operand's role says what its axes count. Checking, flattening, slicing and clearing it follow from that.

In a call, with B the flattened batch, an operand has one of these shapes. `B|1` may be 1, and is then broadcast.

    per head     (H|1, columns)
    per query    (B|1, H|1, L, columns)
    per key      (B|1, H|1, S, columns)
    per pair     (B|1, H|1, L|1, W|1)       W is S; or, with segments, at least the longest that the rows touch
    whole        anything: only its own encoding looks inside
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sizegen._checks import require_broadcast, require_device

Tokens = slice | Tensor  # a run of tokens, or their indices in any order
_MOST_COLUMNS = 2**29  # the kernels index them with 32 bits


class Layout(NamedTuple):
    """What an encoding may know of the call that it is checked against."""

    batch: tuple[int, ...]
    heads: int
    queries: int
    keys: int
    causal: bool
    device: torch.device
    dtype: torch.dtype  # of the logits
    segments: Tensor | None = (
        None  # in a ragged batch, the bounds of the queries' segments: int64, on the CPU
    )
    key_segments: Tensor | None = None


class Role(NamedTuple):
    per: Literal["head", "query", "key", "pair", "whole"]
    shape: str = ""  # as error messages describe it
    dims: int = 0  # of the user's tensor: exactly, if per head, or else at least
    heads: bool = False  # whether a per-token or per-pair operand has an axis of heads
    coordinates: bool = False  # only differences matter, so it must not be rounded before they are taken
    integer: bool = False  # it keeps its integer dtype

    def check(self, owner: str, name: str, tensor: Tensor, layout: Layout) -> None:
        """Raises unless the user's tensor fits the call."""
        if self.per == "whole":
            return
        if tensor.device != layout.device:
            require_device(f"{owner}'s {name}", tensor, layout)
        shape = tensor.shape
        if self.per == "head":
            if shape[0] != 1 and shape[0] != layout.heads:
                raise ValueError(
                    f"{owner}'s {name} is for {shape[0]} heads, but query has {layout.heads}; "
                    f"it must be for 1 or {layout.heads}"
                )
        else:
            tokens = layout.queries if self.per == "query" else layout.keys
            if shape[-2] != tokens:
                raise ValueError(f"{owner}'s {name} has {shape[-2]} rows, but there are {tokens} tokens")
            if len(shape) > 2:
                leading = (*layout.batch, layout.heads) if self.heads else layout.batch
                require_broadcast(f"{owner}'s {name}", shape[:-2], leading, "the query's leading dimensions")
        if shape[-1] > _MOST_COLUMNS:
            raise ValueError(f"{owner}'s {name} has {shape[-1]:,} columns; the limit is {_MOST_COLUMNS:,}")

    def shaped(self, tensor: Tensor, batch: tuple[int, ...] | None) -> Tensor:
        """The user's tensor with this role's axes. Without `batch`, its batch dimensions stay as they are."""
        if self.per == "head":
            return tensor.unsqueeze(1) if self.dims == 1 else tensor
        if self.per == "whole":
            return tensor
        if batch is not None and tensor.ndim == 2:
            return tensor.expand(1, 1, -1, -1)
        tensor = tensor if self.heads else tensor.unsqueeze(-3)
        return tensor if batch is None else flatten_batch(tensor, batch, 3)

    def take(self, tensor: Tensor, rows: Tokens, keys: Tokens | None = None) -> Tensor:
        """What belongs to these queries and keys; by default, to all keys."""
        if self.per == "query" or (self.per == "pair" and tensor.shape[-2] != 1):
            tensor = tensor[..., rows, :]
        if keys is None:
            return tensor
        if self.per == "pair" and tensor.shape[-1] != 1:
            return tensor[..., keys]
        return tensor[..., keys, :] if self.per == "key" else tensor

    def split(self, tensor: Tensor, rows: list[int], keys: list[int]) -> Sequence[Tensor]:
        """One part for each run of segments. Unlike slices, these cost the backward pass one copy in all."""
        if self.per in ("head", "whole"):
            return [tensor] * len(rows)
        parts = tensor.split(keys if self.per == "key" else rows, -2)
        return (
            [part[..., :width] for part, width in zip(parts, keys, strict=True)]
            if self.per == "pair"
            else parts
        )

    def cleared(self, tensor: Tensor, real_queries: Tensor | None, real_keys: Tensor) -> Tensor:
        """Zeros for the tokens that these `(B|1, 1, n, 1)` flags omit: even a hidden NaN spoils a product."""
        real = real_queries if self.per == "query" else real_keys if self.per == "key" else None
        return tensor if real is None else tensor.where(real, 0)


def per_head(shape: str, dims: int = 2, *, integer: bool = False) -> Role:
    return Role("head", shape, dims, integer=integer)


def per_query(
    shape: str = "", *, heads: bool = False, coordinates: bool = False, integer: bool = False
) -> Role:
    return Role("query", shape, 2, heads, coordinates, integer)


def per_key(
    shape: str = "", *, heads: bool = False, coordinates: bool = False, integer: bool = False
) -> Role:
    return Role("key", shape, 2, heads, coordinates, integer)


def per_pair(*, heads: bool = False) -> Role:
    """Without `heads`, the batch and the heads share the operand, whose first two axes are then its own."""
    return Role("pair", heads=heads)


def whole() -> Role:
    return Role("whole")


def flatten_batch(tensor: Tensor, batch: tuple[int, ...], trailing: int) -> Tensor:
    """Merge all but the `trailing` last dimensions into one, of size 1 if the tensor is shared by the batch."""
    missing = max(len(batch), 1) + trailing - tensor.dim()
    tensor = tensor[(None,) * missing] if missing else tensor
    if len(batch) <= 1:
        return tensor
    rest = tensor.shape[-trailing:]
    if math.prod(tensor.shape[:-trailing]) == 1:
        return tensor.reshape(1, *rest)
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)
