"""What an experiment needs in order to run, resume and scale out. docs/experiments.md shows how to add one."""

from sizegen import _machine as machine
from sizegen.experiments._results.folders import Cell
from sizegen.experiments._runner.cells import run_numbers, several, size_cells, sorted_alphas, sorted_counts
from sizegen.experiments._runner.experiment import Cause, Context, Experiment
from sizegen.experiments._runner.loop import RunOptions, run

__all__ = [
    "Cause",
    "Cell",
    "Context",
    "Experiment",
    "RunOptions",
    "machine",
    "run",
    "run_numbers",
    "several",
    "size_cells",
    "sorted_alphas",
    "sorted_counts",
]
