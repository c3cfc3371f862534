"""Real processes in one Gloo group on loopback, which run whatever functions they are sent."""

import datetime
import multiprocessing
import os
import sys
import traceback

import torch
import torch.distributed as dist

_PATIENCE = 240  # seconds. The group's own timeout is longer, so that a hang cannot pass for an error.


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=2 * _PATIENCE)
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout
    )
    # A smaller group takes the last processes, so that its ranks are not those of the whole.
    groups = {count: dist.new_group(range(size - count, size)) for count in range(1, size)} | {size: None}
    pipe.send(None)
    while True:
        function, count, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((function(groups[count], *arguments), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


class Processes:
    def __init__(self, size, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "sizegen.distributed"])
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, size, folder / "store", theirs)))
            self.processes[-1].start()
            theirs.close()
        for pipe in self.pipes:
            self._answer(pipe)

    def run(self, count, function, *arguments):
        """Each rank's `function(group, *arguments)`, in a group of `count`; None for a rank that has died."""
        pipes = self.pipes[-count:]
        for pipe in pipes:
            pipe.send((function, count, arguments))
        results, errors = zip(*[self._answer(pipe) or (None, None) for pipe in pipes], strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return list(results)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()

    def _answer(self, pipe):
        if not pipe.poll(_PATIENCE):
            self.close()
            raise TimeoutError("a rank hangs")
        try:
            return pipe.recv()
        except (EOFError, ConnectionResetError):
            return None
