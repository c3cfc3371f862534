"""What `sweep` and `worst-case` have in common: a domain's samples against its reference, through the model."""

from dataclasses import dataclass
from typing import Any

import torch

from sizegen._attention import resolve_backend
from sizegen.domains import Domain
from sizegen.experiments._model.reference import Reference
from sizegen.experiments._model.rpe_choices import Encoding
from sizegen.experiments._model.transformer import WIDTH, CappedTransformer
from sizegen.experiments._runner import Cause, Cell, Context, Experiment
from sizegen.experiments._runner.experiment import ResultType


@dataclass
class Comparison(Experiment[ResultType]):
    reference: Reference
    encoding: Encoding
    backend: str

    @property
    def domain(self) -> Domain:
        return self.reference.domain

    def settings(self) -> dict[str, Any]:
        return {
            "domain": self.domain.settings(),
            **self.encoding.settings(),
            **self.reference.settings(),
            "width": WIDTH,
            "backend": self.backend,
        }

    def check(self, device: torch.device) -> None:
        resolve_backend(self.backend, device, torch.float32)

    def memory_cause(self, cell: Cell) -> Cause:
        reference = self.reference
        if reference.kind == "quadrature" or reference.size < cell["n"]:
            return super().memory_cause(cell)
        return Cause(
            f"a reference of {reference.size:,} tokens", "use a smaller reference (--reference-size)"
        )

    def draw_model(self, generator: torch.Generator, context: Context, **shape: Any) -> CappedTransformer:
        model = CappedTransformer(
            self.domain.num_features, self.encoding, generator, backend=self.backend, **shape
        )
        return model.to(context.device)

    def record(self, error: float, reference_error: float, context: Context) -> dict[str, Any]:
        """The keys that `ConvergenceResult` reads."""
        return {
            "error": error,
            "reference_error": reference_error,
            "bound_exponent": self.encoding.bound_exponent(self.domain),
            "backend": resolve_backend(self.backend, context.device, torch.float32),
        }
