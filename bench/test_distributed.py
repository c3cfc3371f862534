"""One call across two processes of one thread each, on loopback, beside the same call in one of them."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from memory import megabytes_added

import sizegen

TOKENS, HEADS, HEAD_SIZE, ROUNDS = 32_768, 2, 32, 3


def on_each_rank(passes, store, rank):
    """Rank 0 prints the figures."""
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    trains = passes == "training"
    features = torch.randn(3, HEADS, TOKENS, HEAD_SIZE)
    # Too weak to decay, so that every pair is computed.
    points, slope = torch.rand(TOKENS, 3), torch.full((HEADS,), -1.0, requires_grad=trains)
    results = {}

    def step(name, attend, own):
        output = attend(*own.detach().requires_grad_(trains), bias=sizegen.rpe.Distance(points, slope))
        results[name] = output.detach()
        if trains:
            slope.grad = None
            output.square().sum().backward()
            results[f"gradient, {name}"] = slope.grad

    def measured(run):
        dist.barrier()
        start = time.perf_counter()
        megabytes = megabytes_added(run)
        dist.barrier()
        return time.perf_counter() - start, megabytes

    runs = {
        "one process": lambda: rank == 0 and step("one", sizegen.attention, features),
        "two processes": lambda: step("two", sizegen.distributed.attention, features.chunk(2, 2)[rank]),
    }
    rounds = [{name: measured(run) for name, run in runs.items()} for _ in range(ROUNDS)]
    tiny = features[:, :, :2]
    fixed = min(
        measured(lambda: [sizegen.distributed.attention(*tiny) for _ in range(100)])[0] for _ in range(3)
    )
    if rank == 0:
        torch.testing.assert_close(results["two"], results["one"][:, : TOKENS // 2])
        if trains:
            torch.testing.assert_close(results["gradient, two"], results["gradient, one"], rtol=1e-4, atol=0)
        figures = {f"seconds, {name}": min(own[name][0] for own in rounds) for name in runs}
        figures |= {f"MB added, {name}": rounds[-1][name][1] for name in runs}
        print(json.dumps(figures | {"milliseconds a forward call on four tokens": 10 * fixed}))
    dist.destroy_process_group()


def figures_of_two_ranks(passes, store):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, passes, store.as_uri()]
    with subprocess.Popen([*command, "1"], env=environment):
        return json.loads(subprocess.check_output([*command, "0"], env=environment).splitlines()[-1])


@pytest.mark.parametrize("passes", ["forward", "training"])
def test_two_processes(benchmark, report, tmp_path, passes):
    figures = benchmark.pedantic(figures_of_two_ranks, (passes, tmp_path / "store"))
    for what, value in figures.items():
        report(what, value)
    report("speed-up", figures["seconds, one process"] / figures["seconds, two processes"], at_least=1.7)


if __name__ == "__main__":
    on_each_rank(*sys.argv[1:3], int(sys.argv[3]))
