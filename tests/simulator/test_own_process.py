"""A process has Triton's compiler or its interpreter, and the simulator or NVIDIA's driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

import gpu_sim  # noqa: E402

if reason := gpu_sim.why_unavailable():
    pytest.skip(reason, allow_module_level=True)


def run_the_simulators_tests(**variables):
    command = [sys.executable, "-m", "pytest", "-q", "-rs", Path(__file__).with_name("test_gpu_sim.py")]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_they_skip_beside_another_driver(tmp_path):
    source, driver = tmp_path / "empty.cpp", tmp_path / "libcuda.so.1"
    source.touch()
    subprocess.run(["c++", "-shared", f"-Wl,-soname,{driver.name}", source, "-o", driver], check=True)
    printed = run_the_simulators_tests(LD_PRELOAD=str(driver)).stdout
    assert "has loaded NVIDIA's driver" in printed and "1 skipped in" in printed, printed


if triton.knobs.runtime.interpret:

    def test_they_pass_without_the_interpreter():
        done = run_the_simulators_tests()
        assert done.returncode == 0, done.stdout
