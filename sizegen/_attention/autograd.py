"""Differentiates and maps the fused ops.

One formula is attached twice. Compiled and exported graphs reach it through the op's registration. Eager calls
reach it through `_Attend`, which costs a fraction of that registration's handling of tensor lists, and which
`torch.func` can transform.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sizegen._attention import backends, op, passes, second
from sizegen._attention.call import Call, Softmax
from sizegen._attention.op import Arguments
from sizegen._modes import is_observed

_FIRST_TENSOR = 6  # where `Arguments.tensors` starts in `_spread`'s result


@dataclass
class _Opaque:
    """Keeps `torch.func` from taking a list of settings for a container of inputs."""

    settings: Sequence[Any]


def _spread(flat: Sequence[Any]) -> tuple[Any, ...]:
    """`Arguments` as a `Function` needs them: the settings, the five optional tensors, and each of the others."""
    return _Opaque(flat[_FIRST_TENSOR:]), *flat[1:_FIRST_TENSOR], *flat[0]


def _gathered(inputs: Sequence[Any]) -> Arguments:
    """The inverse of `_spread`."""
    return Arguments(list(inputs[_FIRST_TENSOR:]), *inputs[1:_FIRST_TENSOR], *inputs[0].settings)


def attend(call: Call, backend: str) -> Tensor:
    """The call's result, which is float32 if it is pooled, has `lse` or trains a term; differentiable."""
    if torch.compiler.is_compiling():
        output, _, result = op.attend(*Arguments.of(call, backend))
    elif is_plain(call.tensors()):
        state, result = passes.forward(backends.load(backend), call)
        return cast(Softmax, state).output if result is None else result
    else:
        output, _, result = _eager_forward(*Arguments.of(call, backend))
    return result if call.pool or call.lse else output


def gradients(call: Call, backend: str, upstream: Tensor, wanted: list[bool]) -> Sequence[Tensor]:
    """Of those of `call.tensors()` that are wanted, for a call whose forward pass ran elsewhere; differentiable."""
    absent = upstream.new_empty(0)
    return _eager_backward(upstream, absent, absent, wanted, *Arguments.of(call, backend))


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing differentiates, transforms or watches the call."""
    return not (_records_gradients(tensors) or _have_tangents(tensors) or is_observed(tensors))


def _records_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _eager_forward(*flat: Any) -> Sequence[Tensor]:
    tensors = flat[0]
    if _records_gradients(tensors):
        # The Python half of `apply` serves torch.func, and binds arguments at great cost.
        apply = _Attend.apply if is_observed(tensors) else super(torch.autograd.Function, _Attend).apply
        return apply(*_spread(flat))
    if _have_tangents(tensors):
        _refuse_forward_mode()
    return op.attend(*flat)


def _eager_backward(
    upstream: Tensor, rows: Tensor, statistics: Tensor, wanted: list[bool], *flat: Any
) -> Sequence[Tensor]:
    if torch.is_grad_enabled():
        return _AttendBackward.apply(upstream, rows.detach(), statistics, _Opaque(wanted), *_spread(flat))
    if _have_tangents([upstream]):
        _refuse_forward_mode()
    return op.backward(upstream, rows, statistics, wanted, Arguments(*flat))


def _have_tangents(tensors: Sequence[Tensor]) -> bool:
    """The bare op would drop those of forward-mode differentiation in silence."""
    if forward_ad._current_level < 0:
        return False
    try:
        return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    except RuntimeError:  # forward mode is on, and torch.vmap hides the answer
        return True


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor, Tensor]) -> None:
    rows, statistics, result = output
    arguments = Arguments(*inputs)
    ctx.has_result = arguments.pool or arguments.lse
    ctx.mark_non_differentiable(statistics, rows if ctx.has_result else result)
    ctx.set_materialize_grads(False)
    ctx.settings, *tensors = _spread(inputs)
    ctx.save_for_backward(rows, statistics, *tensors)


def _gradients(ctx: Any, wanted: Sequence[bool], of_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One for each of `Arguments.tensors`."""
    upstream = of_outputs[2 if ctx.has_result else 0]
    if upstream is None or not any(wanted):
        return [None] * len(wanted)
    rows, statistics, *saved = ctx.saved_tensors
    arguments = _gathered([ctx.settings, *saved])
    results = iter(_eager_backward(upstream, rows, statistics, list(wanted), *arguments))
    return [next(results) if needed else None for needed in wanted]


def _registered_gradients(ctx: Any, *of_outputs: Tensor | None) -> tuple[Any, ...]:
    return _gradients(ctx, ctx.needs_input_grad[0], of_outputs), *[None] * (len(Arguments._fields) - 1)


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """The second derivative makes the rows and their statistics again, as functions of the other inputs."""
    upstream, _, _, ctx.wanted, *flat = inputs
    ctx.set_materialize_grads(False)
    ctx.settings, *tensors = _spread(flat)
    ctx.save_for_backward(upstream, *tensors)


def _second_gradients(
    ctx: Any, wanted: Sequence[bool], of_gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """One for `upstream`, and one for each of `Arguments.tensors`."""
    if all(gradient is None for gradient in of_gradients):
        return [None] * (1 + len(wanted))
    given = iter(of_gradients)
    directions = [next(given) if needed else None for needed in ctx.wanted]
    upstream, *saved = ctx.saved_tensors
    results = iter(_SecondBackward.apply(upstream, _Opaque(wanted), *directions, ctx.settings, *saved))
    return [next(results) if needed else None for needed in (True, *wanted)]


def _registered_second_gradients(ctx: Any, of_gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    of_upstream, *others = _second_gradients(ctx, ctx.needs_input_grad[4], of_gradients)
    return of_upstream, None, None, None, others, *[None] * (len(Arguments._fields) - 1)


def _refuse_third_derivative(ctx: Any = None, *_: Any) -> NoReturn:
    raise RuntimeError(
        "sizegen's fused attention has no third derivative; pass backend='reference' for one. "
        "For a product with the Hessian, call torch.autograd.functional.vhp: hvp takes three"
    )


def _refuse_forward_mode(ctx: Any = None, *_: Any) -> NoReturn:
    raise RuntimeError(
        "sizegen's fused attention has no forward-mode derivative; pass backend='reference' for one"
    )


class _Attend(torch.autograd.Function):
    generate_vmap_rule = True
    jvp = staticmethod(_refuse_forward_mode)

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        return op.forward(_gathered(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        _save(ctx, _gathered(inputs), output)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return *[None] * _FIRST_TENSOR, *_gradients(ctx, ctx.needs_input_grad[_FIRST_TENSOR:], of_outputs)


class _AttendBackward(torch.autograd.Function):
    generate_vmap_rule = True
    jvp = staticmethod(_refuse_forward_mode)

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        upstream, rows, statistics, wanted, *rest = inputs
        return tuple(op.backward(upstream, rows, statistics, wanted.settings, _gathered(rest)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save_backward(ctx, (*inputs[:3], inputs[3].settings, *_gathered(inputs[4:])), output)

    @staticmethod
    def backward(ctx: Any, *of_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        of_upstream, *others = _second_gradients(ctx, ctx.needs_input_grad[4 + _FIRST_TENSOR :], of_gradients)
        return of_upstream, *[None] * (3 + _FIRST_TENSOR), *others


class _SecondBackward(torch.autograd.Function):
    """Stands in the graph of a second derivative, so that differentiating that is an error and not a zero."""

    backward = staticmethod(_refuse_third_derivative)
    jvp = staticmethod(_refuse_third_derivative)

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        upstream, wanted, *rest = inputs
        count = len(wanted.settings)
        arguments = _gathered([x.detach() if isinstance(x, Tensor) else x for x in rest[count:]])
        call = arguments.call(wanted.settings)
        directions = {address: x for address, x in zip(call.addresses(), rest, strict=False) if x is not None}
        return tuple(second.differentiate_backward(arguments.backend, call, upstream, directions))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Sequence[Tensor], Sequence[int]]:
        return _map_in_turn(_SecondBackward.apply, tuple, info, dims, *inputs)


def _map_in_turn(
    run: Callable[..., Sequence[Tensor]], container: type, info: Any, dims: tuple[Any, ...], *flat: Any
) -> tuple[Sequence[Tensor], Sequence[int]]:
    """The rule for `torch.vmap`: one call for each sample, since samples may differ in any tensor."""

    def sample(argument: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, list):
            return [sample(entry, own, index) for entry, own in zip(argument, dim, strict=True)]
        return argument if dim is None else argument.select(dim, index)

    results = [run(*sample(flat, list(dims), index)) for index in range(info.batch_size)]
    stacked = [torch.stack(samples) for samples in zip(*results, strict=True)]
    return container(stacked), container([0] * len(stacked))


torch.library.register_autograd("sizegen::attend", _registered_gradients, setup_context=_save)
torch.library.register_autograd(
    "sizegen::attend_backward", _registered_second_gradients, setup_context=_save_backward
)
torch.library.register_vmap("sizegen::attend", functools.partial(_map_in_turn, _eager_forward, tuple))
torch.library.register_vmap(
    "sizegen::attend_backward", functools.partial(_map_in_turn, _eager_backward, list)
)
