"""Cells on Dask. The experiment and its results travel over the network, so workers need no shared disk."""

import contextlib
import dataclasses
import logging
import signal
import uuid
from collections.abc import Generator, Sequence
from typing import Any

import torch

from sizegen._messages import install_command
from sizegen.experiments._results.folders import Cell
from sizegen.experiments._results.result import Failure
from sizegen.experiments._runner.execute import Outcome, execute
from sizegen.experiments._runner.experiment import Context, Experiment

try:
    import dask
    import distributed
except ImportError as error:
    raise ImportError(f"workers and schedulers need Dask; run: {install_command('dask')}") from error

_CONNECT_SECONDS = 10


@dataclasses.dataclass
class _Assignment(distributed.WorkerPlugin):
    """Holds the experiment on every worker. Unlike scattered data, a plugin reaches restarted workers too."""

    experiment: Experiment[Any]
    context: Context
    threads: int | None = None  # set for a local cluster only
    gpus: int = 0  # to deal out among the workers of a local cluster, which are named 0, 1, ...

    def setup(self, worker: distributed.Worker) -> None:
        if self.threads:
            # Ctrl-C reaches the whole process group. The caller closes the workers, without their tracebacks.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        if self.gpus:
            self.context = Context(self.context.seed, torch.device("cuda", int(str(worker.name)) % self.gpus))


def _execute(plugin: str, cell: Cell) -> Outcome:
    assignment = distributed.get_worker().plugins[plugin]
    assert isinstance(assignment, _Assignment)
    if assignment.threads:
        torch.set_num_threads(assignment.threads)
    return execute(assignment.experiment, cell, assignment.context)


def outcomes(
    experiment: Experiment[Any], cells: Sequence[Cell], context: Context, workers: int | None, scheduler: Any
) -> Generator[tuple[Cell, Outcome], None, None]:
    """Each cell's outcome as it finishes, from `workers` new local processes or an existing cluster."""
    assignment = _Assignment(experiment, context)
    with contextlib.ExitStack() as stack:
        # The client would log a traceback for each failure that is raised or reported here anyway.
        client_log = logging.getLogger("distributed.client")
        stack.callback(client_log.setLevel, client_log.level)
        client_log.setLevel(logging.CRITICAL)
        if workers:
            assignment.threads = max(1, torch.get_num_threads() // workers)
            assignment.gpus = torch.cuda.device_count() if context.device == torch.device("cuda") else 0
            scheduler = stack.enter_context(_local_cluster(workers))
        client = stack.enter_context(
            distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        )
        plugin = f"sizegen-{uuid.uuid4().hex}"
        client.register_plugin(assignment, name=plugin)
        try:
            suspects = yield from _gather(client, plugin, cells)
            # A cell that kills its worker takes down those queued behind it, so each is tried again alone.
            for cell in suspects:
                if (yield from _gather(client, plugin, [cell])):
                    yield cell, Failure(dict(cell), "its worker died repeatedly, perhaps for lack of memory")
        finally:
            if not workers and client.status == "running":
                client.unregister_worker_plugin(plugin)


def _local_cluster(workers: int) -> distributed.LocalCluster:
    # By default Dask would put OMP_NUM_THREADS=1 in this process's environment, and leave it there.
    with dask.config.set({"distributed.nanny.pre-spawn-environ": {}}):
        return distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,  # Dask would pause a worker whose one large cell needs more than an even share
            silence_logs=logging.CRITICAL,
        )


def _gather(
    client: distributed.Client, plugin: str, cells: Sequence[Cell]
) -> Generator[tuple[Cell, Outcome], None, list[Cell]]:
    """Yields outcomes, and returns the cells that were lost with their workers."""
    futures = {
        client.submit(_execute, plugin, cell, pure=False, priority=-index): cell
        for index, cell in enumerate(cells)
    }
    lost = []
    try:
        for future in distributed.as_completed(futures, loop=client.loop):
            if future.cancelled():
                raise ConnectionError("the connection to the Dask scheduler was lost")
            try:
                yield futures[future], future.result()
            except distributed.KilledWorker:
                lost.append(futures[future])
            future.release()
    finally:
        for future in futures:
            future.release()
    return lost
