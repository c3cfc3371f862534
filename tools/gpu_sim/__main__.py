"""`python -m gpu_sim MODULE [ARGUMENTS]` runs a module with its Triton kernels on a simulated H100."""

import runpy
import sys

import gpu_sim

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
gpu_sim.install(90)
try:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
finally:
    if found := gpu_sim.findings():
        sys.exit("\n".join(map(str, found)))
