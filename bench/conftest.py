"""What the benchmarks share: a race against peers, and a closing table of each figure beside its target.

A missed target is shown, not failed, since it depends on the machine. A wrong answer fails.
"""

import pkgutil
from typing import Any, NamedTuple

import pytest
import torch
from memory import megabytes_added

from sizegen import _native

FIGURES = pytest.StashKey[list]()


def pytest_configure(config):
    config.stash[FIGURES] = []


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    machine_info["sizegen"] = setting()
    if torch.cuda.is_available():
        machine_info["gpu"] = torch.cuda.get_device_name()


def setting():
    return {
        "instruction_set": _native.instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def pytest_terminal_summary(terminalreporter, config):
    if not config.stash[FIGURES]:
        return
    terminalreporter.section(f"targets ({', '.join(f'{name} {value}' for name, value in setting().items())})")
    widths = [max(map(len, column)) for column in zip(*config.stash[FIGURES], strict=True)]
    for row in config.stash[FIGURES]:
        terminalreporter.line("  ".join(map(str.ljust, row, widths)).rstrip())


@pytest.fixture
def report(request):
    """`report(what, value, at_least=..., at_most=...)` adds a line to the closing table and the saved run."""

    def add(what, value, *, at_least=None, at_most=None):
        target = verdict = ""
        if at_least is not None:
            target, verdict = f">= {at_least:g}", "met" if value >= at_least else "MISSED"
        if at_most is not None:
            target, verdict = f"<= {at_most:g}", "met" if value <= at_most else "MISSED"
        request.config.stash[FIGURES].append((request.node.name, what, f"{value:.3g}", target, verdict))
        if "benchmark" in request.fixturenames:
            request.getfixturevalue("benchmark").extra_info[what] = {"value": value, "target": target}

    return add


@pytest.fixture(scope="session")
def best_time(pytestconfig):
    """`best_time(function, rounds=3)`: the shortest of that many calls, in seconds."""
    clock = pkgutil.resolve_name(pytestconfig.getoption("benchmark_timer"))

    def measure(function, rounds=3):
        times = []
        for _ in range(rounds):
            start = clock()
            function()
            times.append(clock() - start)
        return min(times)

    return measure


class Measurement(NamedTuple):
    result: Any
    seconds: float  # the shortest
    megabytes: float  # that the process's peak rose by


@pytest.fixture
def measured(benchmark, best_time):
    """`measured(function, rounds=5)`: a `Measurement`, which goes into the saved run too. Once a test."""

    def measure(function, rounds=5):
        results = []
        megabytes = megabytes_added(lambda: results.append(benchmark.pedantic(function, rounds=rounds)))
        benchmark.extra_info["megabytes"] = megabytes
        seconds = best_time(function, 1) if benchmark.disabled else benchmark.stats["min"]
        return Measurement(results[0], seconds, megabytes)

    return measure


@pytest.fixture
def timed(measured):
    """The same, for the seconds alone."""
    return lambda function, rounds=5: measured(function, rounds).seconds


@pytest.fixture
def time_over(timed, best_time):
    """`time_over(first, second)`: the ratio of their shortest times. They take turns, as the machine's speed drifts."""

    def measure(first, second, rounds=7):
        firsts, seconds = zip(
            *((best_time(first, 1), best_time(second, 1)) for _ in range(rounds)), strict=True
        )
        timed(first, 1)
        return min(firsts) / min(seconds)

    return measure


@pytest.fixture
def race(timed, report):
    """`race(ours, {peer: seconds}, target)` times `ours` and reports its speed-up over the fastest peer."""

    def run(ours, peer_seconds, target=None, rounds=5):
        seconds = timed(ours, rounds)
        report("seconds", seconds)
        for name, peer in peer_seconds.items():
            report(f"seconds, {name}", peer)
        report("speed-up over the fastest peer", min(peer_seconds.values()) / seconds, at_least=target)
        return seconds

    return run
