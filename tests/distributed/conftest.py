import contextlib

import pytest
from rank_processes import Processes


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """`ranks(count, function, *arguments)` runs a function on up to four processes, which all tests share."""
    with contextlib.closing(Processes(4, tmp_path_factory.mktemp("ranks"))) as processes:

        def run(count, function, *arguments):
            results = processes.run(count, function, *arguments)
            assert all(process.is_alive() for process in processes.processes)
            return results

        yield run
