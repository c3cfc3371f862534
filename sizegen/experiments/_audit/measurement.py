"""What each cell of an audit measures: distances at one of the rising sizes, or an output for the transfer."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sizegen.domains import Tokens
from sizegen.experiments._audit import calling, submodules
from sizegen.experiments._audit.result import AuditResult
from sizegen.experiments._audit.sampling import Sampler, token_count
from sizegen.experiments._audit.vectors import rounding_share, sketched
from sizegen.experiments._model.rpe_choices import EDGE_BYTES
from sizegen.experiments._runner import Cause, Cell, Context, Experiment
from sizegen.experiments._runner.execute import isolated

REFERENCE_GROWTH = 4  # over the largest size
_REFERENCE_SAMPLES = 8  # their mean has under a fifth of the noise of the largest size
_FEATURE_BYTES = 16  # while a sample is drawn, in float64
_LONGEST_VECTOR = 1024  # in a record


class _Reference(NamedTuple):
    output: Tensor
    error: float
    steps: list[Tensor]  # one a sample, if every domain is sampled


@dataclass
class Audit(Experiment[AuditResult]):
    """An output here is float64 `(rows, ...)`, with a row for each probe of each domain, or for each domain.

    Its length, and so every distance, is the RMS over rows.
    """

    result = AuditResult

    model: Callable[..., Tensor]
    inputs: calling.Inputs | None
    samplers: list[Sampler]
    device: torch.device
    tolerance: float | None
    by_predictions: bool
    transfer_sizes: dict[str, int]  # under "train" and "target", or empty
    smallest_size: int
    reference_is_given: bool  # if not, it follows from the sizes
    _token_axis: int = 0
    _shape: torch.Size | None = None  # of one domain's output
    _rounding_share: float = 0.0
    _reference: _Reference | Exception | None = None
    _tracer: submodules.Tracer | None = field(default=None, repr=False)

    @property
    def _probes(self) -> int:
        return self.samplers[0].probes

    @property
    def _reference_size(self) -> int:
        return max(sampler.reference_size for sampler in self.samplers)

    def settings(self) -> dict[str, Any]:
        shapes = [sampler.domain.settings() for sampler in self.samplers]
        optional = {
            "probes": self._probes,
            "metric": self.by_predictions and "predictions",
            "sampling": not self.samplers[0].replacement and "without replacement",
            **{f"{at}_size": n for at, n in self.transfer_sizes.items()},
        }
        return {
            "domain": shapes[0] if len(shapes) == 1 else {"name": f"{len(shapes)} domains", "shapes": shapes},
            "model": calling.identity(self.model) | {"fingerprint": self._try_model()},
            "reference": "whole" if all(sampler.whole for sampler in self.samplers) else "samples",
            "reference_size": self._reference_size,
            "tolerance": self.tolerance,
            **{name: value for name, value in optional.items() if value},
        }

    @property
    def trial_sizes(self) -> tuple[int, int]:
        """The first is fixed by the settings, unlike the sizes."""
        n = max(self._probes + 2, self.samplers[0].reference_size // REFERENCE_GROWTH)
        return n, self.smallest_size + (self.smallest_size == n)

    def _try_model(self) -> str:
        """Raises the model's errors at once, with their traceback. The result tells changed code from the old."""
        context, (n, other) = Context(0, self.device), self.trial_sizes
        with isolated({}, context):
            first, second = (
                calling.call(
                    self.model, self.inputs, self.samplers[0].sample(size, context.generator(size), context)
                )
                for size in (n, other)
            )
        shapes = f"shape {tuple(first.shape)} for {n} tokens and {tuple(second.shape)} for {other}"
        if self._probes:
            axes = [
                axis
                for axis, pair in enumerate(zip(first.shape, second.shape, strict=False))
                if pair == (n, other)
            ]
            if len(axes) != 1:
                raise ValueError(f"probes needs one output a token, but the model's output has {shapes}")
            self._token_axis = axes[0]
        elif first.shape != second.shape:
            raise ValueError(
                f"the model's output has {shapes}; pool it, or pass probes=8 to compare the rows of 8 fixed tokens"
            )
        if self.by_predictions and not first.is_floating_point():
            raise TypeError(f"to compare predictions the model must return scores, not {first.dtype}")
        self._rounding_share, self._shape = rounding_share(first.dtype), None
        rows, _ = _finite(self._rows(first), n), _finite(self._rows(second), other)
        return f"{_length(rows):.4g}"

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        return self._measure_transfer(cell, context) if "at" in cell else self._measure_size(cell, context)

    def _measure_size(self, cell: Cell, context: Context) -> dict[str, Any]:
        n, reference = cell["n"], self._limit(context)
        samples = self._samples(n, context, "tokens", cell)
        halves = list(self._split(samples, context, cell))  # before the model can change a sample in place
        output = self._output(samples)
        halved = self._output(self._samples((n + self._probes) // 2, context, "half", cell))
        first, second = self._half_outputs(halves)
        record = {
            "error": _length(output - reference.output),
            "change": _length(output - halved),
            "step": _vector(output - (first + second) / 2),
            "noise": _length(first - second) / math.sqrt(2),
            "rounding": self._rounding_share * _length(output),
            "reference_error": reference.error,
            "reference_norm": _length(reference.output),
        }
        if cell["run"] < len(reference.steps):
            record["reference_step"] = _vector(reference.steps[cell["run"]])
        record["reference_rounding"] = self._rounding_share * _length(reference.output)
        if self.by_predictions:
            record["changed"] = float(
                (_predictions(output) != _predictions(reference.output)).double().mean()
            )
        return record

    def _measure_transfer(self, cell: Cell, context: Context) -> dict[str, Any]:
        tracer, traced, outputs = self._surveyed(context), dict[str, Any](), []
        for sampler in self.samplers:
            with tracer.tracing(traced):
                tokens = self._sample(sampler, cell["n"], context, "tokens", cell)
                outputs.append(self._rows(calling.call(self.model, self.inputs, tokens)))
        output, record = torch.cat(outputs), dict[str, Any](submodules=submodules.recorded(traced))
        counts = filter(None, (token_count(sampler.domain) for sampler in self.samplers))
        if (fewest := min(counts, default=cell["n"])) < cell["n"]:
            record["domain_size"] = fewest
        if cell["at"] == "target" and not output.isfinite().all():
            return {"output": None, **record}
        own = {
            "output": _vector(_finite(output, cell["n"])),
            "rounding": self._rounding_share * _length(output),
        }
        return own | record | ({"predictions": _predictions(output).tolist()} if self.by_predictions else {})

    def _surveyed(self, context: Context) -> submodules.Tracer:
        if self._tracer is None:
            tracer = submodules.Tracer(self.model)
            for n in self.transfer_sizes.values() if tracer else ():
                with isolated({}, context), tracer.surveying():
                    calling.call(
                        self.model, self.inputs, self._sample(self.samplers[0], n, context, "survey")
                    )
            self._tracer = tracer
        return self._tracer

    def _limit(self, context: Context) -> _Reference:
        if self._reference is None:
            try:
                # A random model must get one reference, whichever cell comes first.
                with isolated({}, context):
                    self._reference = self._evaluate_reference(context)
            except Exception as error:  # kept, since the other cells would only meet it again, and slowly
                hint = f"on the reference of {self._reference_size:,} tokens (reference_size changes it): {error!r}"
                self._reference = RuntimeError(hint)
        if isinstance(self._reference, Exception):
            raise self._reference
        return self._reference

    def _evaluate_reference(self, context: Context) -> _Reference:
        def draw(index: int) -> Iterable[Tokens]:
            for s in self.samplers:
                yield (
                    s.everything(context)
                    if s.whole
                    else self._sample(s, s.reference_size, context, "reference", index)
                )

        wholes = [sampler.whole for sampler in self.samplers]
        if all(wholes):
            return _Reference(self._output(draw(0)), 0.0, [])
        outputs, steps = torch.stack([self._output(draw(index)) for index in range(_REFERENCE_SAMPLES)]), []
        for index, output in enumerate([] if any(wholes) else outputs):
            first, second = self._half_outputs(self._split(draw(index), context, index))
            steps.append(output - (first + second) / 2)
        return _Reference(outputs.mean(0), _length(outputs.std(0)) / math.sqrt(len(outputs)), steps)

    def _sample(self, sampler: Sampler, n: int, context: Context, *labels: Any) -> Tokens:
        own = (sampler.index,) if sampler.index else ()
        return sampler.sample(n, context.generator(*labels, *own), context)

    def _samples(self, n: int, context: Context, *labels: Any) -> list[Tokens]:
        return [self._sample(sampler, n, context, *labels) for sampler in self.samplers]

    def _split(self, samples: Iterable[Tokens], context: Context, label: Any) -> Iterator[list[Tokens]]:
        generator = context.generator("halves", label)
        for sampler, tokens in zip(self.samplers, samples, strict=True):
            yield sampler.halves(tokens, generator, context)

    def _half_outputs(self, halves: Iterable[list[Tokens]]) -> tuple[Tensor, Tensor]:
        pairs = [[self._output([half]) for half in pair] for pair in halves]
        first, second = map(torch.cat, zip(*pairs, strict=True))
        return first, second

    def _output(self, samples: Iterable[Tokens]) -> Tensor:
        return torch.cat(
            [_finite(self._rows(calling.call(self.model, self.inputs, t)), len(t)) for t in samples]
        )

    def _rows(self, output: Tensor) -> Tensor:
        rows = output.movedim(self._token_axis, 0)[: self._probes] if self._probes else output[None]
        self._shape = self._shape or rows.shape
        if rows.shape != self._shape:
            raise ValueError("the shape of the model's output depends on its input")
        return rows.to("cpu", torch.float64, copy=True)

    def memory(self, cell: Cell) -> float:
        """That of the samples' features and graphs; the model's own is unknown."""
        own = [_sample_bytes(sampler, cell["n"]) for sampler in self.samplers]
        if "at" in cell or "trial" in cell:
            return max(own)
        return max(2 * sum(own), *(_sample_bytes(s, s.reference_size) * (not s.whole) for s in self.samplers))

    def memory_cause(self, cell: Cell) -> Cause:
        if "at" in cell:
            return Cause(f"{cell['at']}_size = {cell['n']}", "use a smaller one")
        if self.reference_is_given:
            return Cause(f"a reference of {self._reference_size:,} tokens", "use a smaller reference_size")
        return Cause(f"n = {cell['n']}", "use smaller sizes")

    def work(self, cell: Cell) -> float:
        return len(self.samplers) * cell["n"] ** 2 * (1.0 if "at" in cell else 1.75)

    def shared_work(self) -> float:
        return sum(s.reference_size**2 * (1 if s.whole else 1.5 * _REFERENCE_SAMPLES) for s in self.samplers)

    def rehearse(self, cell: Cell, context: Context) -> float:
        n = max(cell["n"], self._probes + 1)
        self._output([self._sample(self.samplers[0], n, context, "tokens", cell)])
        return float(n**2)


def _sample_bytes(sampler: Sampler, n: int) -> float:
    return EDGE_BYTES * sampler.domain._expected_edges(n) + _FEATURE_BYTES * sampler.domain.num_features * n


def _finite(output: Tensor, n: int) -> Tensor:
    if not output.isfinite().all():
        raise FloatingPointError(f"the model's output on {n:,} tokens is not finite")
    return output


def _length(output: Tensor) -> float:
    return float(output.norm()) / math.sqrt(len(output))


def _vector(output: Tensor) -> list[float]:
    return sketched(output.flatten() / math.sqrt(len(output)), _LONGEST_VECTOR)


def _predictions(output: Tensor) -> Tensor:
    """The largest score along a row's last axis that has several; the sign, where there is one score."""
    classes = next((length for length in reversed(output.shape[1:]) if length > 1), 1)
    return output.reshape(-1, classes).argmax(1) if classes > 1 else (output.flatten() > 0).long()
