import os
from pathlib import Path

import pytest
import torch

import sizegen


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as a failure")
    parser.addoption(
        "--simulate",
        choices=["none", "some", "all"],
        default="some",
        help="which tests run compiled GPU kernels on the simulator; by default a seeded part of them",
    )
    parser.addoption("--simulate-seed", default="0", help="picks that part")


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


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    """Tests neither see nor change the checks and tilings that the user has stored."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIZEGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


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
