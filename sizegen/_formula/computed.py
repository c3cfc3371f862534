"""Values that plain torch computes at once for many tokens, or for a block of pairs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from sizegen._formula.elementwise import ELEMENTWISE

LEADING = 4  # batch, head, query and key
NOTHING: frozenset[str] = frozenset()
OF_PAIRS = frozenset("ij")
_CONTAINERS = frozenset([list, tuple, dict])


class Computed(NamedTuple):
    """In a ragged batch, one that depends on b and on no token has the segments on its first axis."""

    tensor: Tensor  # the leading axes, each perhaps broadcast, and then the shape that the function sees
    depends: frozenset[str]  # on which of b, h, i and j
    below: int | None = None  # for one of those indices itself, the end of its range

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[LEADING:]

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def counts_up(self) -> bool:
        """Whether it is b, h, i or j itself, over all of its range."""
        return len(self.depends) == 1 and self.below == self.tensor.numel()

    def of_rank(self, rank: int) -> Tensor:
        missing = rank - len(self.shape)
        return self.tensor[(slice(None),) * LEADING + (None,) * missing] if missing else self.tensor


class Segments(NamedTuple):
    """The segment of each query, and of each key."""

    queries: Tensor
    keys: Tensor

    def aligned(self, value: Computed, depends: frozenset[str]) -> Computed:
        """A pair's two tokens share their segment, so b can follow either."""
        if "b" not in value.depends or value.depends & OF_PAIRS or not depends & OF_PAIRS:
            return value
        side, axis, segments = ("i", 2, self.queries) if "i" in depends else ("j", 3, self.keys)
        tensor = value.tensor if len(value.tensor) == 1 else value.tensor[segments].transpose(0, axis)
        return Computed(tensor, value.depends | {side}, value.below)


def widened(tensor: Tensor) -> Tensor:
    """A bias is never computed in half precision."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def storable(tensor: Tensor) -> Tensor:
    """In a dtype that the kernels read."""
    tensor = widened(tensor)
    is_read = tensor.is_floating_point() or tensor.dtype in (torch.bool, torch.uint8, torch.int32)
    return tensor if is_read else tensor.long()


def lifted(tensor: Tensor, device: torch.device) -> Computed:
    return Computed(widened(tensor if tensor.ndim else tensor.to(device))[(None,) * LEADING], NOTHING)


def replaced(arguments: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """In nested lists, tuples and dicts. It is several times faster than torch's own walk."""
    container = type(arguments)
    if container is dict:
        return arguments and {name: replaced(x, kind, replace) for name, x in arguments.items()}
    if container is not tuple and container is not list:
        return replace(arguments) if issubclass(container, kind) else arguments
    entries = []
    for x in arguments:
        own = type(x)
        entries.append(
            replaced(x, kind, replace) if own in _CONTAINERS else replace(x) if issubclass(own, kind) else x
        )
    return container(entries)


def found(arguments: Any, kind: Any) -> list[Any]:
    matches: list[Any] = []
    for x in arguments.values() if type(arguments) is dict else arguments:
        if type(x) in _CONTAINERS:
            matches += found(x, kind) if x else ()
        elif issubclass(type(x), kind):
            matches.append(x)
    return matches


def call(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function` for each token or pair, where `Computed` values stand in place of some tensors."""
    values = found((args, kwargs), Computed)
    depends = NOTHING.union(*[value.depends for value in values])
    if name in ELEMENTWISE or name == "where":
        device = values[0].tensor.device
        arguments = replaced((args, kwargs), Tensor, lambda x: lifted(x, device))
        rank = max(len(value.shape) for value in found(arguments, Computed))
        args, kwargs = replaced(arguments, Computed, lambda x: x.of_rank(rank))
        return Computed(function(*args, **kwargs), depends)

    arguments = replaced((args, kwargs), Tensor, widened)

    def on_one(*tensors: Tensor) -> Any:
        supply = iter(tensors)
        own_args, own_kwargs = replaced(arguments, Computed, lambda _: next(supply))
        return function(*own_args, **own_kwargs)

    mapped = functools.reduce(
        lambda inner, _: functools.partial(_over_first_axis, inner), range(LEADING), on_one
    )
    return tree_map_only(Tensor, lambda x: Computed(x, depends), mapped(*[value.tensor for value in values]))


def _over_first_axis(function: Callable[..., Any], *tensors: Tensor) -> Any:
    axes = [None if len(tensor) == 1 else 0 for tensor in tensors]
    own = [tensor[0] if axis is None else tensor for tensor, axis in zip(tensors, axes, strict=True)]
    if 0 in axes:
        return torch.vmap(function, tuple(axes))(*own)
    results, structure = tree_flatten(function(*own))
    return structure.unflatten([result[None] for result in results])
