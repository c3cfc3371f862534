"""The function `audit`, and the two distances that each of its cells measures."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from sizegen import domains
from sizegen._checks import require_count, require_positive
from sizegen._digest import digest
from sizegen._graph import Graph
from sizegen.domains import Domain, LargeGraph, PointSet, Tokens
from sizegen.experiments._audit.result import AuditResult
from sizegen.experiments._model.reference import distance
from sizegen.experiments._model.rpe_choices import EDGE_BYTES
from sizegen.experiments._runner import (
    Cause,
    Cell,
    Context,
    Experiment,
    RunOptions,
    machine,
    run,
    size_cells,
    sorted_counts,
)
from sizegen.experiments._runner.execute import isolated
from sizegen.experiments._runner.loop import check_machine

_DEFAULT_SIZES = (32, 64, 128, 256, 512, 1024)
_REFERENCE_GROWTH = 4  # over the largest size
_REFERENCE_SAMPLES = 8  # their mean has under a fifth of the noise of the largest size
_FEATURE_BYTES = 16  # while a sample is drawn, in float64


def audit(
    model: Callable[..., Tensor],
    domain: Domain | Graph | Tensor | np.ndarray | str | os.PathLike[str],
    *,
    inputs: Callable[[Tokens], Any] | None = None,
    tolerance: float | None = None,
    sizes: Iterable[int] | None = None,
    runs: int = 16,
    reference_size: int | None = None,
    **options: Unpack[RunOptions],
) -> AuditResult:
    """Measures how a model's output on n sampled tokens approaches its output on a far larger input.

    A module runs in evaluation mode, without gradients and on its own device, and is left as it was.

    Args:
        model: A module or function that maps one sample to a tensor whose shape does not depend on n.
        domain: A `domains.Domain`, a built-in domain's name or a file, whose points are scaled to the unit
            ball; a `Graph`; or an `(N, c)` array, whose rows become `tokens.points` as they are.
        inputs: Makes the model's arguments from `domains.Tokens`: one value, a tuple, or a dict of keywords.
            By default the model is given the `Tokens`.
        tolerance: Estimates the n at which the mean Euclidean error falls to this.
        sizes: Numbers of tokens. By default they double from 32 to 1,024.
        runs: Independent samples of each size.
        reference_size: The reference is the mean output on 8 samples of this size. By default that is 4
            times the largest size; but a `Graph`, or a cloud no larger than that, is taken whole.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    if not callable(model) or not (inputs is None or callable(inputs)):
        raise TypeError("model must be a module or a function, and inputs a function of Tokens")
    space = _as_domain(domain)
    chosen = sorted_counts("sizes", _DEFAULT_SIZES if sizes is None else sizes, least=2)
    size = _REFERENCE_GROWTH * chosen[-1] if reference_size is None else reference_size
    size = require_count("reference_size", size)
    whole = False
    if reference_size is None and isinstance(space, LargeGraph | PointSet):
        whole = isinstance(space, LargeGraph) or len(space) <= size
        size = len(space) if whole else size
    if not whole and size <= chosen[-1]:
        raise ValueError(f"reference_size must be larger than every size, got {size} and {chosen[-1]}")
    options["device"] = device = _device_of(model, options.get("device"))
    tolerance = None if tolerance is None else require_positive("tolerance", tolerance)
    experiment = Audit(
        model, inputs, space, size, whole, tolerance, device, chosen[0], reference_size is not None
    )
    cells = size_cells(chosen, runs)
    # The settings try the model on large samples here, before the runner's own check and even for a cluster.
    if options.get("scheduler") is None:
        check_machine(experiment, cells, device)
    else:
        check_machine(replace(experiment, whole=True), [{"n": max(experiment.probe_sizes)}], device)
    result = run(experiment, cells, **options)
    if not result.records:
        raise RuntimeError(f"the model failed on every sample: {result.failures[0].reason}")
    return result


def _as_domain(given: Any) -> Domain:
    if isinstance(given, Graph):
        return LargeGraph(given)
    if isinstance(given, Tensor | np.ndarray):
        return PointSet(
            given.detach().cpu().double() if isinstance(given, Tensor) else given, normalise=False
        )
    if not isinstance(given, Domain | str | os.PathLike):
        raise TypeError(
            f"domain must be a Domain, a Graph, an array, a name or a file, not {type(given).__name__}"
        )
    return domains.load(given)


def _device_of(model: Any, asked: torch.device | str | None) -> torch.device:
    tensors = (
        itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())
    )
    own = next((tensor.device for tensor in tensors), None)
    device = machine.parse_device(asked or own or "cpu")
    if own is not None and (
        own.type != device.type or (own.type == "cuda" and device.index not in (None, own.index))
    ):
        raise ValueError(f"the model is on {own}, but device is {device}; move it with .to()")
    machine.require_device(device)
    return own or device


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Each submodule gets its own mode back: some may have been frozen in evaluation mode."""
    modes = {module: module.training for module in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        if modes:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@dataclass
class Audit(Experiment[AuditResult]):
    result = AuditResult

    model: Callable[..., Tensor]
    inputs: Callable[[Tokens], Any] | None
    domain: Domain
    reference_size: int
    whole: bool
    tolerance: float | None
    device: torch.device
    smallest_size: int
    reference_is_given: bool  # if not, it follows from the sizes
    _reference: tuple[Tensor, float] | Exception | None = None

    def settings(self) -> dict[str, Any]:
        model = {
            "name": getattr(self.model, "__name__", type(self.model).__name__),
            "fingerprint": self._probe(),
        }
        if isinstance(self.model, nn.Module):
            state = [t for t in self.model.state_dict().values() if isinstance(t, Tensor) and not t.is_sparse]
            model["digest"] = digest(
                *(t.cpu().contiguous().reshape(-1).view(torch.uint8).numpy() for t in state)
            )
        return {
            "domain": self.domain.settings(),
            "model": model,
            "reference": "whole" if self.whole else "samples",
            "reference_size": self.reference_size,
            "tolerance": self.tolerance,
        }

    @property
    def probe_sizes(self) -> tuple[int, int]:
        n = max(2, self.reference_size // _REFERENCE_GROWTH)  # fixed by the settings, unlike the sizes
        return n, self.smallest_size + (self.smallest_size == n)

    def _probe(self) -> str:
        """Raises the model's errors at once, with their traceback. The result tells changed code from the old."""
        context = Context(0, self.device)
        n, other = self.probe_sizes
        with isolated({}, context):
            first, second = (self._sampled(size, context.generator(size)) for size in (n, other))
        if first.shape != second.shape:
            raise ValueError(
                f"the model's output has shape {tuple(first.shape)} for {n} tokens and {tuple(second.shape)} for "
                f"{other}; pool it, so that sizes can be compared"
            )
        return f"{float(first.norm()):.4g}"

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        limit, reference_error = self._limit(context)
        output = self._sampled(cell["n"], context.generator("tokens", cell))
        halved = self._sampled(cell["n"] // 2, context.generator("half", cell))
        if not limit.shape == output.shape == halved.shape:
            raise ValueError("the shape of the model's output depends on its input")
        return {
            "error": distance(output, limit),
            "change": distance(output, halved),
            "reference_error": reference_error,
            "reference_norm": float(limit.norm()),
        }

    def _limit(self, context: Context) -> tuple[Tensor, float]:
        if self._reference is None:
            try:
                # A random model must get one reference, whichever cell comes first.
                with isolated({}, context):
                    self._reference = self._evaluate_reference(context)
            except Exception as error:  # kept, since the other cells would only meet it again, and slowly
                hint = f"on the reference of {self.reference_size:,} tokens (reference_size changes it): {error!r}"
                self._reference = RuntimeError(hint)
        if isinstance(self._reference, Exception):
            raise self._reference
        return self._reference

    def _evaluate_reference(self, context: Context) -> tuple[Tensor, float]:
        if self.whole:
            tokens = self.domain.quadrature(self.reference_size)
            assert tokens is not None
            return self._output(Tokens(tokens.features, tokens.points, tokens.graph).to(context.device)), 0.0
        generators = (context.generator("reference", index) for index in range(_REFERENCE_SAMPLES))
        outputs = torch.stack([self._sampled(self.reference_size, generator) for generator in generators])
        return outputs.mean(0), math.sqrt(float(outputs.var(0).sum()) / len(outputs))

    def _sampled(self, n: int, generator: torch.Generator) -> Tensor:
        return self._output(self.domain.sample(n, generator))

    def _output(self, tokens: Tokens) -> Tensor:
        with _evaluating(self.model):
            given = tokens if self.inputs is None else self.inputs(tokens)
            try:
                if isinstance(given, Mapping):
                    output = self.model(**given)
                else:
                    output = self.model(*given) if type(given) is tuple else self.model(given)
            except (TypeError, AttributeError) as error:
                if self.inputs is None:
                    error.add_note(
                        "audit gave the model a domains.Tokens; for tensors, pass inputs=lambda t: t.points"
                    )
                raise
        if not isinstance(output, Tensor) or output.is_complex():
            raise TypeError(f"the model must return one real tensor, not {type(output).__name__}")
        if not output.isfinite().all():
            raise FloatingPointError(f"the model's output on {len(tokens):,} tokens is not finite")
        return output.detach().to("cpu", torch.float64, copy=True)

    def memory(self, cell: Cell) -> float:
        """That of the samples' features and graphs; the model's own is unknown."""
        n = max(cell["n"], 0 if self.whole else self.reference_size)
        return EDGE_BYTES * self.domain._expected_edges(n) + _FEATURE_BYTES * self.domain.num_features * n

    def memory_cause(self, cell: Cell) -> Cause:
        if self.reference_is_given:
            return Cause(f"a reference of {self.reference_size:,} tokens", "use a smaller reference_size")
        return Cause(f"n = {cell['n']}", "use smaller sizes")

    def work(self, cell: Cell) -> float:
        return float(cell["n"] ** 2)

    def shared_work(self) -> float:
        return float(self.reference_size**2 * (1 if self.whole else _REFERENCE_SAMPLES))

    def rehearse(self, cell: Cell, context: Context) -> float:
        self._sampled(cell["n"], context.generator("tokens", cell))
        return self.work(cell)
