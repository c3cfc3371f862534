"""What each submodule puts out, summarised so that sizes can be compared."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sizegen.experiments._audit.vectors import rounding_share, sketched

_LENGTH = 16  # of a summary in a record: enough to see a shift, for hundreds of submodules


class Tracer:
    """Summarises an output by its mean and its RMS over the axes whose length changes with the input.

    The mean alone would miss a shrinking offset that points in every direction.
    """

    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
        # TorchScript takes no hooks.
        self._modules = {n: m for n, m in modules.items() if n and not isinstance(m, torch.jit.ScriptModule)}
        self._shapes: dict[str, set[torch.Size]] = {}

    def __bool__(self) -> bool:
        return bool(self._modules)

    @contextlib.contextmanager
    def surveying(self) -> Iterator[None]:
        """Notes the shapes of one forward pass. Passes at two sizes show which axes count tokens."""
        with self._hooked(lambda name, output: self._shapes.setdefault(name, set()).add(output.shape)):
            yield

    @contextlib.contextmanager
    def tracing(self, found: dict[str, list[tuple[Tensor, float]]]) -> Iterator[None]:
        """Adds one forward pass's summaries and their rounding to `found`, in the order that the calls end."""

        def keep(name: str, output: Tensor) -> None:
            if (summary := self._summary(name, output)) is not None:
                found.setdefault(name, []).append((summary, rounding_share(output.dtype)))

        with self._hooked(keep):
            yield

    def _summary(self, name: str, output: Tensor) -> Tensor | None:
        shapes = self._shapes.get(name, set())
        if {len(shape) for shape in shapes} != {output.dim()} or not output.numel():
            return None
        axes = [axis for axis, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]
        if any(n != output.shape[axis] for axis, n in enumerate(next(iter(shapes))) if axis not in axes):
            return None
        if not axes:
            return output.to("cpu", torch.float64, copy=True).flatten()
        variance, mean = torch.var_mean(
            output.to(torch.promote_types(output.dtype, torch.float32)), axes, correction=0
        )
        return torch.stack([mean, variance.sqrt().hypot(mean)]).to("cpu", torch.float64).flatten()

    @contextlib.contextmanager
    def _hooked(self, receive: Any) -> Iterator[None]:
        def hook(name: str, calls: Iterator[int], module: nn.Module, inputs: Any, output: Any) -> None:
            call = next(calls)
            if (tensor := _first_tensor(output)) is not None:
                receive(name if call == 1 else f"{name} (call {call})", tensor.detach())

        with contextlib.ExitStack() as stack:
            for name, module in self._modules.items():
                stack.enter_context(
                    module.register_forward_hook(functools.partial(hook, name, itertools.count(1)))
                )
            yield


def recorded(found: dict[str, list[tuple[Tensor, float]]]) -> dict[str, Any]:
    """Each submodule's summaries over all domains as one short vector; None if it is not finite."""
    record: dict[str, Any] = {}
    for name, parts in found.items():
        summaries, shares = zip(*parts, strict=True)
        vector = torch.cat(summaries)
        rounding = max(shares) * float(vector.norm())
        record[name] = (
            {"output": sketched(vector, _LENGTH), "rounding": rounding} if vector.norm().isfinite() else None
        )
    return record


def _first_tensor(output: Any) -> Tensor | None:
    """Indices are left out, since they grow with any input."""
    parts = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, tuple | list)
        else [output]
    )
    dense = (x for x in parts if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested)
    return next((x for x in dense if x.is_floating_point()), None)
