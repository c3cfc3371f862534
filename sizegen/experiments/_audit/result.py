"""What the records of `audit` say: whether the model converges, and whether it transfers."""

import functools
from typing import TYPE_CHECKING, Any

from sizegen._checks import require_positive
from sizegen.experiments._audit.convergence import Convergence, SizeEstimate
from sizegen.experiments._audit.transfer import Transfer
from sizegen.experiments._results import figures
from sizegen.experiments._results.convergence import CurveResult
from sizegen.experiments._results.curves import Curve
from sizegen.experiments._results.result import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AuditResult(CurveResult, name="audit"):
    """What `audit` returns: whether the model will `transfer`, a `verdict` on convergence, and the error's curve."""

    @functools.cached_property
    def _convergence(self) -> Convergence | None:
        records = [record for record in self.records if "at" not in record]
        return Convergence(records, self.settings) if records else None

    @functools.cached_property
    def _transfer(self) -> Transfer | None:
        records = [record for record in self.records if "at" in record]
        return Transfer(records, self.settings) if "train_size" in self.settings else None

    @functools.cached_property
    def _curve(self) -> Curve:
        return self._convergence.error if self._convergence else Curve({})

    @property
    def verdict(self) -> str:
        """One of "converges", "does not converge", "inconclusive" and "constant".

        A model may converge to an output far from that of its training size; `transfer` asks about that.
        """
        return self._convergence.verdict if self._convergence else "inconclusive"

    @property
    def transfer(self) -> str | None:
        """One of "transfers", "does not transfer" and "inconclusive"; None without a `train_size`."""
        return self._transfer.verdict if self._transfer else None

    @property
    def first_shift(self) -> str | None:
        """If a module does not transfer, the name of its first submodule whose output shifts with size."""
        return self._transfer.first_shift if self._transfer else None

    def size_for(self, tolerance: float | None = None) -> SizeEstimate | None:
        """The n at which the mean error is `tolerance`, by default the audit's.

        None unless the model converges, its limit can be told, and it gets there within 10^18 tokens.
        """
        tolerance = (
            self.settings["tolerance"] if tolerance is None else require_positive("tolerance", tolerance)
        )
        return self._convergence.size_for(tolerance) if self._convergence and tolerance else None

    @property
    def _parts(self) -> list[Transfer | Convergence]:
        return [part for part in (self._transfer, self._convergence) if part]

    def _summarise(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"verdict": self.verdict}
        for part in self._parts:
            summary |= part.summary()
        warnings = [warning for part in self._parts for warning in part.warnings()]
        if self.failures:
            warnings.insert(0, f"{len(self.failures)} cells failed; the first with {self.failures[0].reason}")
        return summary | {"warnings": warnings}

    def _title(self) -> str:
        answer = self.verdict
        if self.transfer:
            answer = "transfer is inconclusive" if self.transfer == "inconclusive" else self.transfer
        return f"{self.settings['model']['name']} on {self.settings['domain']['name']}: {answer}"

    def _report(self) -> Report:
        columns, rows = self._convergence.table() if self._convergence else ([], [])
        findings = [finding for part in self._parts for finding in part.findings()]
        if (self.transfer, self.verdict) == ("does not transfer", "converges"):
            findings[findings.index("The model converges.")] = (
                "The model converges, but not to what it puts out at the training size."
            )
        return Report(self._title(), columns, rows, findings)

    def _draw(self, figure: "Figure") -> None:
        widths = [2 if isinstance(part, Transfer) else 3 for part in self._parts]
        figure.set_size_inches(max(6, 1.9 * sum(widths)), 4.2)
        figure.suptitle(figures.plain(self._title()), fontsize="medium")
        [panels] = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)
        for part, axes in zip(self._parts, panels, strict=True):
            part.draw(axes)
