"""Size-generalisation experiments. Each returns a `Result`, and takes the keywords of `RunOptions`."""

from sizegen.experiments._audit_result import AuditResult
from sizegen.experiments._encoding_stability import stability
from sizegen.experiments._factors import VaryResult, vary
from sizegen.experiments._length_plateau import PlateauResult, plateau
from sizegen.experiments._model_audit import audit
from sizegen.experiments._rank_bounds import RankResult, rank
from sizegen.experiments._records import FolderError
from sizegen.experiments._result import Result, load, plot
from sizegen.experiments._runner import RunOptions
from sizegen.experiments._size_sweep import SweepResult, sweep
from sizegen.experiments._size_transfer import transfer
from sizegen.experiments._stability_result import StabilityResult
from sizegen.experiments._transfer_result import TransferResult
from sizegen.experiments._worst_error import WorstCaseResult, worst_case

__all__ = [
    "AuditResult",
    "FolderError",
    "PlateauResult",
    "RankResult",
    "Result",
    "RunOptions",
    "StabilityResult",
    "SweepResult",
    "TransferResult",
    "VaryResult",
    "WorstCaseResult",
    "audit",
    "load",
    "plateau",
    "plot",
    "rank",
    "stability",
    "sweep",
    "transfer",
    "vary",
    "worst_case",
]
