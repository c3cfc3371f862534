"""Ctrl-C stops the C++ kernels in the middle of a call."""

import signal
import subprocess
import sys
import time

import pytest

# Each pass would take hours, so ending at all shows that it was stopped.
PROGRAM = """
import torch
from sizegen._attention import cpu
from sizegen._attention.call import Call, Softmax

def call_of(x):
    return Call(x, x, x, (), 1.0, pool=True)

x = torch.zeros(1, 1, 1, 16).expand(1, 1, 10**7, 16)
statistics = torch.ones(1).expand(2, 1, 1, 10**7)
pooled, gradient = torch.zeros(1, 1, 16), torch.empty(x.shape)
passes = [
    lambda: cpu.forward(call_of(x), None, pooled),
    lambda: cpu.backward(call_of(x), Softmax(x, statistics), pooled, {"query": gradient}),
]
for threads in (1, 2):
    torch.set_num_threads(threads)
    for long_pass in passes:
        try:
            print("started", flush=True)
            long_pass()
        except KeyboardInterrupt:
            print("stopped", flush=True)
pooled.zero_()
cpu.forward(call_of(torch.ones(1, 1, 3, 16)), None, pooled)
print(pooled.mean().item())
"""


@pytest.fixture
def child():
    def restore_ctrl_c():  # background jobs start with it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.alarm(120)  # ends a child that never answers

    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_ctrl_c) as process:
        yield process
        process.kill()


def test_ctrl_c_stops_both_passes_and_later_calls_work(child):
    for _ in range(4):
        assert child.stdout.readline() == "started\n"
        time.sleep(0.3)
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "stopped\n"
    assert child.stdout.readline() == "3.0\n"
