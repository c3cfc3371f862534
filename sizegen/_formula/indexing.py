"""`tensor[indices]`, where some indices depend on the pair. A negative one wraps, and one out of range is a fault."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._formula.computed import LEADING, NOTHING, Computed, storable, widened
from sizegen._formula.symbols import MOST_SYMBOLS, Symbols, kernel_dtype
from sizegen._formula.values import Unfusable, Value, where

Index = Computed | Symbols
_MOST_ENTRIES = 2**29  # of a table: the kernels index it with 32 bits


class Operand:
    """A tensor that the kernels read, in the shape of its role."""

    def __init__(self, role: str, tensor: Tensor) -> None:
        self.role, self.tensor = role, _savable(storable(tensor))


def _savable(tensor: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was made in inference mode, nor a view of one."""
    return tensor.clone() if torch.is_grad_enabled() and tensor.is_inference() else tensor


class Reading(NamedTuple):
    """`source[indices]`, not yet read: in `mask[i][j]`, the rows alone would take n^2 memory."""

    source: Tensor
    indices: tuple[Index, ...]  # of its first axes
    place: int = 0  # of the indices' own axes, among the source's others

    @property
    def index_shape(self) -> tuple[int, ...]:
        shapes = [index.shape for index in self.indices if index.shape]
        return np.broadcast_shapes(*shapes) if shapes else ()

    @property
    def shape(self) -> tuple[int, ...]:
        rest = self.source.shape[len(self.indices) :]
        return (*rest[: self.place], *self.index_shape, *rest[self.place :])

    @property
    def dtype(self) -> torch.dtype:
        return (
            torch.promote_types(self.source.dtype, torch.float32)
            if self.source.is_floating_point()
            else self.source.dtype
        )

    def indexed(self, key: Sequence[Any]) -> "Reading":
        """With further indices, which needs those so far to be scalars."""
        first = len(self.indices)
        if first + len(key) <= self.source.ndim and all(
            isinstance(x, Computed) and x.below is not None for x in key
        ):
            return Reading(self.source, (*self.indices, *key))
        if Ellipsis in [entry for entry in key if not isinstance(entry, Index)]:
            at = next(place for place, entry in enumerate(key) if entry is Ellipsis)
            named = sum(entry is not None for entry in key) - 1
            key = [*key[:at], *[slice(None)] * (self.source.ndim - first - named), *key[at + 1 :]]
        basic = [slice(None) if isinstance(entry, Index) else entry for entry in key]
        source = self.source[(*[slice(None)] * first, *basic)]
        kept: list[Any] = [entry for entry in key if entry is None or isinstance(entry, Index | slice)]
        axes = [axis for axis, entry in enumerate(kept) if isinstance(entry, Index)]
        indices = [kept[axis] for axis in axes]
        for index in indices:
            if index.dtype.is_floating_point or index.dtype == torch.bool:
                raise IndexError(f"an index must be an integer, not {index.dtype}")
        if axes != list(range(len(axes))):
            source = source.movedim([first + axis for axis in axes], list(range(first, first + len(axes))))
        # Arrays of indices leave their axes in place, unless a slice stands between them.
        arrays = [axis - rank for rank, axis in enumerate(axes) if indices[rank].shape]
        return Reading(source, (*self.indices, *indices), arrays[0] if len(set(arrays)) == 1 else 0)

    def sizes(self) -> list[int]:
        sizes = list(self.source.shape[: len(self.indices)])
        if 0 in sizes:
            raise IndexError(f"a function indexes an empty tensor, of shape {tuple(self.source.shape)}")
        return sizes

    def _placed(self, leading: int) -> tuple[list[int], list[int]]:
        own = range(leading, leading + len(self.index_shape))
        return list(own), [axis + self.place for axis in own]


def in_range(index: Computed, size: int) -> tuple[Computed, Computed | None]:
    """The nearest valid index; and where it was not one, unless that cannot happen."""
    if index.below is not None and index.below <= size:
        return index, None
    tensor = index.tensor.long()
    valid = tensor.clamp(-size, size - 1)
    return Computed(valid.remainder(size), index.depends), Computed(valid != tensor, index.depends)


def value_in_range(index: Value, size: Value) -> tuple[Value, Value]:
    valid = where(index < 0, index + size, index).at_least(0).at_most(size - 1)
    return valid, (index < -size) | (index >= size)


def gathered(reading: Reading, indices: Sequence[Computed]) -> Computed:
    """Given the reading's indices, all in range."""
    source, rank = reading.source, len(reading.index_shape)
    if len(indices) == 1 and indices[0].counts_up:  # a view is much cheaper, most of all in the backward pass
        index = indices[0]
        source = _savable(source if len(source) == index.below else source[: index.below])
        return Computed(widened(source.view(*index.tensor.shape, *source.shape[1:])), index.depends)
    if source.requires_grad and source.numel() < math.prod(
        np.broadcast_shapes(*[x.tensor.shape[:LEADING] for x in indices])
    ):
        source = (
            source.float() if source.is_mps else source.double()
        )  # many pairs add to each entry's gradient
    tensor = source[tuple([index.of_rank(rank) for index in indices])].to(reading.dtype)
    tensor = tensor.movedim(*reading._placed(LEADING)) if reading.place else tensor
    return Computed(tensor, NOTHING.union(*[index.depends for index in indices]))


def as_table(source: Tensor, heads: int | None) -> tuple[Operand, list[int]]:
    """A per-head operand, and the stride of each axis in a row of it. With `heads`, the first axis counts those."""
    source = source[None] if heads is None else source[:heads]
    if not (source.is_leaf and source.requires_grad):  # or else each expanded entry has a gradient of its own
        source = source[(slice(None), *[slice(None if stride else 1) for stride in source.stride()[1:]])]
    shape = source.shape[1:]
    if math.prod(shape) > _MOST_ENTRIES:
        raise Unfusable(f"a table of more than {_MOST_ENTRIES:,} entries")
    strides = [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
    return Operand("head", source.reshape(len(source), -1)), strides


def looked_up(reading: Reading, table: Operand, starts: np.ndarray, strides: Sequence[int]) -> Symbols:
    """`starts` holds the column at which each index's entries begin, and `strides` are those of the other axes."""
    rest = reading.source.shape[len(reading.indices) :]
    if starts.size * math.prod(rest) > MOST_SYMBOLS:
        raise Unfusable(f"reading {starts.size * math.prod(rest):,} numbers for each pair")
    steps = np.tensordot(strides, np.indices(rest), 1) if rest else np.array(0)
    dtype = kernel_dtype(reading.dtype)

    def read(start: Value, step: int) -> Value:
        return Value("look_up", dtype, (start + step if step else start,), table)

    values = np.asarray(
        np.frompyfunc(read, 2, 1).outer(np.broadcast_to(starts, reading.index_shape), steps), object
    )
    return Symbols.of(np.moveaxis(values, *reading._placed(0)), reading.dtype)
