"""An instant experiment whose cells can be told to misbehave. Workers import it by this name."""

import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sizegen.experiments._results.result import Report, Result
from sizegen.experiments._runner.experiment import Experiment


class ToyResult(Result, name="toy"):
    def _summarise(self):
        return {"count": len(self.records)}

    def _report(self):
        return Report("toy", [], [], [])

    def _draw(self, figure):
        figure.set_size_inches(0.1, 0.1)


@dataclass
class Toy(Experiment):
    result = ToyResult

    level: int = 1
    raises: dict = field(default_factory=dict)  # by n
    kills: tuple = ()  # the n that kill their process: every time, or until `marker` exists
    marker: Path | None = None
    measured: list = field(default_factory=list)

    def settings(self):
        return {"level": self.level, "shape": (1, 2)}

    def measure(self, cell, context):
        if cell["n"] in self.raises:
            raise self.raises[cell["n"]]
        if cell["n"] in self.kills and not (self.marker and self.marker.exists()):
            if self.marker:
                self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        self.measured.append(cell)
        own = torch.rand((), generator=context.generator(cell))
        return {
            "own": float(own),
            "global": float(torch.rand(())),
            "inverse": float(1 / torch.tensor(cell["n"])),
        }


def cells(*sizes):
    return [{"n": n, "rpe": rpe} for n in sizes for rpe in ("walk", "none")]
