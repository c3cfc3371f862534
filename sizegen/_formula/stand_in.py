"""The tensors that a traced function is given. They hold no data, and pass each torch call on to their trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sizegen._formula.computed import found, replaced
from sizegen._formula.elementwise import ELEMENTWISE
from sizegen._formula.tracing import Call, Node, Trace

_OF_THE_SHAPE = frozenset(
    """shape dtype device ndim dim ndimension size numel nelement len is_floating_point is_complex is_cuda is_cpu
    is_meta is_sparse is_nested layout requires_grad element_size itemsize hash result_type""".split()  # noqa: SIM905
)
_FACTORIES = frozenset(
    ["new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like", "full_like"]
)
_CASTS = frozenset(
    ["to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "byte", "bool"]
)
_NEED_THE_VALUE = frozenset(
    ["__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__", "__setitem__"]
)


class StandIn(Tensor):
    record: Trace
    node: Node
    may_have_gradient = False

    @staticmethod
    def __new__(cls, trace: Trace, node: Node) -> "StandIn":
        self = Tensor._make_wrapper_subclass(
            cls, node.value.shape, dtype=node.value.dtype, device=trace.device
        )
        self.record, self.node = trace, node
        self.may_have_gradient = node.value.dtype.is_floating_point and torch.is_grad_enabled()
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)} for each pair>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"a function of a pair cannot use {func} in this way; call torch's own functions")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, function, in_place, reflected = _understood(func)
        kwargs = dict(kwargs or {})
        if func.__name__ in _NEED_THE_VALUE:
            raise RuntimeError(
                f"a function of a pair runs for all pairs at once, so it cannot use {func.__name__}, as `if`, `and`, "
                "`or`, `min`, `max`, `math` and assignments to an index do. Use torch.where, &, | and torch's functions"
            )
        if name in _OF_THE_SHAPE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        trace = found((args, kwargs), StandIn)[0].record
        if name in _FACTORIES or name in _CASTS:
            example = func(*replaced(args, StandIn, _example), **kwargs)
            if name in _FACTORIES:
                trace.blanks[id(example)] = example
            if name in _FACTORIES or not isinstance(args[0], StandIn):
                return example
            return _cast(args[0], example.dtype)
        if func is Tensor.where:
            args = (args[1], args[0], *args[2:])
            function = torch.where
        elif name == "embedding":
            name, function, args, kwargs = "getitem", Tensor.__getitem__, (args[1], args[0]), {}
        in_place = kwargs.pop("inplace", False) or in_place
        target = args[0] if in_place else None
        if trace.records_gradients and not torch.is_grad_enabled():
            if isinstance(target, StandIn) and target.may_have_gradient:
                raise RuntimeError(
                    f"under no_grad, a function of a pair cannot use {func.__name__} on a value from outside that "
                    "block; assign a new value instead"
                )
            args, kwargs = replaced((tuple(args), kwargs), Tensor, _detached)
        result = _recorded(trace, name, function, args[::-1] if reflected else args, kwargs)
        return result if target is None else _changed(target, result, func.__name__)


def _changed(tensor: Tensor, result: StandIn, method: str) -> Tensor:
    """Makes `tensor` stand for the result of a method that works in place."""
    if not torch.can_cast(result.dtype, tensor.dtype):
        raise RuntimeError(f"{method} gives {result.dtype}, which a tensor of {tensor.dtype} cannot hold")
    if isinstance(tensor, StandIn) or result.record.blanks.pop(id(tensor), None) is not None:
        vars(tensor).update(vars(_cast(result, tensor.dtype)))
        tensor.__class__ = StandIn
    elif method.endswith("__"):  # as in `+=`, where Python binds the name to the result
        return result
    else:
        raise RuntimeError(
            f"a function of a pair cannot use {method} on a tensor that all pairs share; "
            f"assign the result of {method[:-1]} instead"
        )
    return tensor


def _recorded(trace: Trace, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = replaced((tuple(args), kwargs), StandIn, lambda x: x.node)
    if trace.blanks:  # the function may yet change them
        args, kwargs = replaced((args, kwargs), Tensor, lambda x: x.clone() if id(x) in trace.blanks else x)
    result = trace.record(Call(name, function, args, kwargs))
    if isinstance(result, Node):
        return StandIn(trace, result)
    return type(result)([StandIn(trace, node) for node in result])


def _detached(tensor: Tensor) -> Tensor:
    """For the record of a call under `no_grad`."""
    if not torch._C._is_fwd_grad_enabled():
        raise RuntimeError(
            "a function of a pair cannot use a torch.autograd.Function; write it in plain torch"
        )
    if isinstance(tensor, StandIn):
        with torch.enable_grad():  # a read that was put off happens now, and later uses share it
            return _recorded(tensor.record, "detach", Tensor.detach, (tensor,), {})
    return tensor.detach()


def _example(value: StandIn) -> Tensor:
    """A scalar on the CPU combines with tensors on any device, and can be read with no wait."""
    return torch.zeros(value.shape, dtype=value.dtype, device=value.device if value.ndim else "cpu")


def _cast(value: StandIn, dtype: torch.dtype) -> StandIn:
    dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return value if dtype == value.dtype else _recorded(value.record, "to", Tensor.to, (value, dtype), {})


@functools.cache
def _understood(func: Any) -> tuple[str, Callable[..., Any], bool, bool]:
    """Its name, a form that changes nothing, whether it does change its first argument, and whether to swap two."""
    name = func.__name__
    if name == "__get__":
        return getattr(func.__self__, "fget", func.__self__).__name__, func, False, False
    bare = name.strip("_")
    if (
        name.startswith("__")
        and bare not in ELEMENTWISE
        and (bare[1:] in ELEMENTWISE or bare[1:] == "matmul")
    ):
        plain = getattr(Tensor, f"__{bare[1:]}__")
        if bare[0] == "i":
            return bare[1:], plain, True, False
        return (
            bare[1:],
            lambda left, right: plain(left, right) if isinstance(left, Tensor) else func(right, left),
            False,
            True,
        )
    if name.endswith("_") and not name.endswith("__"):
        return bare, getattr(Tensor, bare), True, False
    return bare, func, False, False
