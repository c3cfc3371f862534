import os
from pathlib import Path

import pytest
import torch

import sizegen

# Triton reads this when a kernel is defined. The compile checks run in a process of their own, without it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_cache():
    """Graph encodings are made again by every pass."""
    budget = sizegen.set_cache_budget(0)
    yield
    sizegen.set_cache_budget(budget)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public meshes and graphs."""
    folder = os.environ.get("SIZEGEN_DATA")
    if not folder:
        pytest.skip("SIZEGEN_DATA is not set")
    return Path(folder)
