"""One call across two processes of one thread each, on loopback, beside the same call in one of them."""

import json
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from memory import megabytes_added

import sizegen

TOKENS, HEADS, HEAD_SIZE, ROUNDS = 32_768, 1, 32, 3
PASSES = ("forward", "training")


def on_each_rank(store, rank):
    """Rank 0 prints the figures."""
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, HEADS, TOKENS, HEAD_SIZE)
    # Too weak to decay, so that every pair is computed.
    points, slope = torch.rand(TOKENS, 3), torch.full((HEADS,), -1.0, requires_grad=True)
    own, bias = slice(rank * TOKENS // 2, (rank + 1) * TOKENS // 2), sizegen.rpe.Distance(points, slope)
    runs = {
        "one process": (sizegen.attention, (query, key, value), bias) if rank == 0 else None,
        "two processes": (sizegen.distributed.attention, (query[:, own], key[:, own], value[:, own]), bias),
        # Each holds all keys and sends nothing. No sharing can beat this on the machine.
        "two unconnected": (
            sizegen.attention,
            (query[:, own], key, value),
            sizegen.rpe.Distance(points[own], slope, key_points=points),
        ),
    }
    results, figures = {}, {}

    def note(what, figure):
        figures[what] = min(figure, figures.get(what, figure))

    def step(name, run):
        dist.barrier()
        start = time.perf_counter()
        if run is not None:
            attend, features, bias = run
            output = attend(*[x.detach().requires_grad_() for x in features], bias=bias)
        dist.barrier()
        note(f"seconds, forward, {name}", time.perf_counter() - start)
        if run is not None:
            slope.grad = None
            output.square().sum().backward()
            results[name] = output.detach(), slope.grad
        dist.barrier()
        note(f"seconds, training, {name}", time.perf_counter() - start)

    for _ in range(ROUNDS):
        for name, run in runs.items():
            note(f"MB added, {name}", megabytes_added(lambda name=name, run=run: step(name, run)))
    for _ in range(100):
        start = time.perf_counter()
        sizegen.distributed.attention(query[:, :2], key[:, :2], value[:, :2])
        note("milliseconds a forward call on four tokens", 1000 * (time.perf_counter() - start))
    if rank == 0:
        (rows, gradient), (all_rows, expected) = results["two processes"], results["one process"]
        torch.testing.assert_close(rows, all_rows[:, own])
        torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=0)
        print(json.dumps(figures))
    dist.destroy_process_group()


def figures_of_two_ranks(store):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, store.as_uri()]
    with subprocess.Popen([*command, "1"], env=environment):
        return json.loads(subprocess.check_output([*command, "0"], env=environment).splitlines()[-1])


def test_two_processes(benchmark, report, tmp_path):
    figures = benchmark.pedantic(figures_of_two_ranks, (tmp_path / "store",))
    for what, value in figures.items():
        report(what, value)
    for passes in PASSES:
        one = figures[f"seconds, {passes}, one process"]
        report(f"speed-up, {passes}", one / figures[f"seconds, {passes}, two processes"], at_least=1.7)
        report(f"speed-up, {passes}, unconnected", one / figures[f"seconds, {passes}, two unconnected"])


if __name__ == "__main__":
    on_each_rank(sys.argv[1], int(sys.argv[2]))
