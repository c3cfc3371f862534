"""Keeps a block of plain torch out of the graph of a gradient, where all blocks together would take L x S memory.

Under `create_graph=True`, a block's gradient is one node that keeps only its inputs, and runs the block again to be
differentiated; and so on, for every order. Those inputs include whatever tensors a user's bias was seen to read.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import get_device_states, set_device_states

from sizegen._attention.call import FEATURES, Call
from sizegen._attention.unfused import Unfused
from sizegen._modes import autocasts

Block = Callable[[Call, Sequence[Unfused]], Tensor]
_Function = Callable[..., Sequence[Tensor]]


def run(first: Block, again: Block, call: Call, unfused: Sequence[Unfused]) -> Tensor:
    """`first(call, unfused)`, whose own graph serves a backward pass that makes no graph."""
    read: dict[int, Tensor] = {}
    oldest, circumstances = torch.autograd._get_sequence_nr(), _circumstances(call)

    def note(tensor: Tensor) -> Tensor:
        if (
            watching
            and tensor.requires_grad
            and (tensor.grad_fn is None or tensor.grad_fn._sequence_nr() < oldest)
        ):
            read[id(tensor)] = tensor
        return tensor

    watching = True
    output = first(*mapped(note, call, unfused))
    watching, inputs = (
        False,
        list(read.values()),
    )  # a checkpoint runs it again, perhaps on another thread's count

    def with_inputs(*leaves: Tensor) -> list[Tensor]:
        stand_ins = dict(zip(map(id, inputs), leaves, strict=True))
        with circumstances():
            result = again(*mapped(lambda tensor: stand_ins.get(id(tensor), tensor), call, unfused))
        if not leaves_of(result) <= set(map(id, leaves)):
            raise _UnseenInputError
        return [result]

    return _Switch.apply(with_inputs, output, *inputs) if output.requires_grad else output


class _UnseenInputError(Exception):
    """A tensor reached the block other than through a torch function: through an autograd.Function, say."""


class _Switch(torch.autograd.Function):
    """Passes a gradient on to the block's own graph, or else around it."""

    @staticmethod
    def forward(ctx: Any, function: _Function, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.inputs = function, inputs
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            try:
                return None, None, *_differentiated(ctx.function, ctx.inputs, [upstream])
            except _UnseenInputError:
                warnings.warn(
                    "with create_graph=True, this bias takes memory for every pair, because it hands a tensor "
                    "straight to code that torch cannot watch. Hand over tensor.view_as(tensor) in its place",
                    stacklevel=2,
                )
        return None, upstream, *[None] * len(ctx.inputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: _Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        with torch.enable_grad():
            outputs = function(*(tensor.detach().requires_grad_() for tensor in inputs))
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_differentiated(ctx.function, ctx.saved_tensors, upstreams)


def _differentiated(
    function: _Function, inputs: Sequence[Tensor], upstreams: Sequence[Tensor]
) -> Sequence[Tensor]:
    return _Replayed.apply(functools.partial(_gradients, function, len(inputs)), *inputs, *upstreams)


def _gradients(function: _Function, count: int, *tensors: Tensor) -> Sequence[Tensor]:
    """Of the function's `count` inputs, which are followed by its outputs' gradients."""
    inputs, upstreams = tensors[:count], tensors[count:]
    roots = [pair for pair in zip(function(*inputs), upstreams, strict=True) if pair[0].requires_grad]
    if not roots:
        return [torch.zeros_like(tensor) for tensor in inputs]
    outputs, upstreams = zip(*roots, strict=True)
    return torch.autograd.grad(outputs, inputs, upstreams, create_graph=True, materialize_grads=True)


class _Mapping(TorchFunctionMode):
    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change = change

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(Tensor, self.change, (arguments, keywords or {}))
        return function(*arguments, **keywords)


class _Mapped(NamedTuple):
    summand: Unfused
    change: Callable[[Tensor], Tensor]

    def block(self, rows: slice, cols: slice) -> Tensor:
        with _Mapping(self.change):
            block = self.summand.block(rows, cols)
        return self.change(block)

    def tensors(self) -> list[Tensor]:
        return self.summand.tensors()


def mapped(
    change: Callable[[Tensor], Tensor], call: Call, unfused: Sequence[Unfused]
) -> tuple[Call, list[Unfused]]:
    """With `change` applied to every tensor that they read."""
    terms = [
        term._replace(operands={name: change(x) for name, x in term.operands.items()}) for term in call.terms
    ]
    features: dict[str, Any] = {name: change(getattr(call, name)) for name in FEATURES}
    return call._replace(terms=tuple(terms), **features), [_Mapped(summand, change) for summand in unfused]


def leaves_of(tensor: Tensor) -> set[int]:
    """The id of each tensor that a backward pass from here would end at."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _circumstances(call: Call) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Brings back the present autocast, and the random state behind the reference's dropout."""
    kind = call.query.device.type
    dtype = torch.get_autocast_dtype(kind) if autocasts(kind) else None
    states = (torch.get_rng_state(), *get_device_states(call.query)) if call.dropout > 0 else None

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if dtype is not None or autocasts(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            if states is not None:
                stack.enter_context(torch.random.fork_rng(states[1], device_type=kind))
                torch.set_rng_state(states[0])
                if states[1]:
                    set_device_states(*states[1:], device_type=kind)
            yield

    return restored
