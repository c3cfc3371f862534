"""Size-generalisation experiments. Each returns a `Result`, and takes the keywords of `RunOptions`."""

from sizegen.experiments._audit.convergence import SizeEstimate
from sizegen.experiments._audit.experiment import audit
from sizegen.experiments._audit.result import AuditResult
from sizegen.experiments._gap import gap
from sizegen.experiments._plateau import plateau
from sizegen.experiments._probe import probe
from sizegen.experiments._rank import rank
from sizegen.experiments._results.convergence import CurveResult
from sizegen.experiments._results.folders import FolderError
from sizegen.experiments._results.result import Failure, Result, load, plot
from sizegen.experiments._runner import RunOptions
from sizegen.experiments._stability.experiment import stability
from sizegen.experiments._stability.result import StabilityResult
from sizegen.experiments._sweep import SweepResult, sweep
from sizegen.experiments._transfer.experiment import transfer
from sizegen.experiments._transfer.result import TransferResult
from sizegen.experiments._vary.experiment import vary
from sizegen.experiments._worst_case import worst_case

__all__ = [
    "AuditResult",
    "CurveResult",
    "Failure",
    "FolderError",
    "Result",
    "RunOptions",
    "SizeEstimate",
    "StabilityResult",
    "SweepResult",
    "TransferResult",
    "audit",
    "gap",
    "load",
    "plateau",
    "plot",
    "probe",
    "rank",
    "stability",
    "sweep",
    "transfer",
    "vary",
    "worst_case",
]
