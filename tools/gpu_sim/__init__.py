"""Runs GPU kernels without a GPU, by interpreting their PTX, and checks their machine code."""

from gpu_sim.driver import Finding, UnsupportedPTX, compiled, findings, install, notes
from gpu_sim.library import why_unavailable
from gpu_sim.ptxas_bugs import Hazard, hazards
from gpu_sim.sass import MainLoop, main_loop

__all__ = [
    "Finding",
    "Hazard",
    "MainLoop",
    "UnsupportedPTX",
    "compiled",
    "findings",
    "hazards",
    "install",
    "main_loop",
    "notes",
    "why_unavailable",
]
