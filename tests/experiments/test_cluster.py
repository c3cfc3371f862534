"""Real Dask worker processes, on 127.0.0.1 only."""

from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest
import torch
from toy_experiment import Toy, cells

from sizegen import domains
from sizegen.experiments import sweep
from sizegen.experiments._runner.experiment import Context
from sizegen.experiments._runner.loop import run

pytestmark = pytest.mark.skipif(find_spec("distributed") is None, reason="needs the dask extra")


@pytest.fixture(scope="module")
def cluster():
    import dask

    from sizegen.experiments._runner.cluster import _local_cluster

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        _local_cluster(2) as made,
    ):
        yield made


def test_a_local_cluster_listens_on_loopback_only(cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert set(listening) == {"127.0.0.1"}


def test_workers_need_no_access_to_the_source_file(cluster, tmp_path):
    path = tmp_path / "triangle.off"
    path.write_text("OFF\n3 1 0\n0 0 0\n1 0 0\n0 2 1\n3 0 1 2\n")
    mesh = domains.load(path)
    path.unlink()
    arguments = {"sizes": [16, 300], "runs": 3, "reference_size": 500}
    assert (
        sweep(mesh, scheduler=cluster.scheduler_address, **arguments).records
        == sweep(mesh, **arguments).records
    )
    assert not any(name.startswith("sizegen") for name in cluster.scheduler.worker_plugins)


def test_a_users_function_reaches_the_workers(cluster):
    graphon, arguments = domains.Graphon(lambda x, y: (x + y) / 2), {"sizes": [16, 200], "runs": 2}
    assert sweep(graphon, scheduler=cluster, **arguments).records == sweep(graphon, **arguments).records


def test_a_cell_that_always_kills_its_worker_fails_alone(cluster):
    deadly = {"n": 4, "rpe": "walk"}
    result = run(
        Toy(kills=(4,), raises={5: ValueError("no")}), [deadly, *cells(1, 2, 3, 5)], scheduler=cluster
    )
    assert result.records == run(Toy(), cells(1, 2, 3)).records
    assert sorted(failure.cell["n"] for failure in result.failures) == [4, 5, 5]
    assert "worker died" in result.failures[-1].reason


def test_gpus_are_dealt_out_among_local_workers():
    from sizegen.experiments._runner.cluster import _Assignment

    assignments = [_Assignment(Toy(), Context(0, torch.device("cuda")), gpus=2) for _ in range(3)]
    for name, assignment in enumerate(assignments):
        assignment.setup(SimpleNamespace(name=name))
    assert [assignment.context.device.index for assignment in assignments] == [0, 1, 0]


def test_killing_a_worker_mid_run_changes_no_record(tmp_path):
    marker = tmp_path / "killed"
    result = run(Toy(kills=(3,), marker=marker), cells(*range(1, 9)), workers=2, out=tmp_path / "out")
    assert marker.exists() and not result.failures
    assert result.records == run(Toy(), cells(*range(1, 9))).records
