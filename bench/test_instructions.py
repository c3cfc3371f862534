"""Machine instructions for each pair of tokens in the GPU kernels' main loops: sm_90, bfloat16, heads of 64.

It needs no GPU, since the kernels are only compiled. A count takes the shortest way round the loop, which is that
of a tile in the middle of a row. It bounds the time from below, and says nothing of waits for memory.
"""

import pytest
import torch

import sizegen
from sizegen import rpe

triton = pytest.importorskip("triton")
gpu_sim = pytest.importorskip("gpu_sim")

from sizegen._attention.triton import trust  # noqa: E402

HEADS, SIZE = 2, 64
TARGETS = {"shortest-path": 16, "distance": 16, "radial": 26}
PASSES = {"attend": "forward", "query_gradients": "queries", "key_gradients": "keys"}
COLUMNS_A_ROUND = 2  # of the loop that sums a table's gradient


def options_of(case, tokens, training):
    def parameter(*columns):
        return torch.zeros(HEADS, *columns, requires_grad=training)

    points, weight = torch.rand(tokens, 3), parameter()
    graph = sizegen.Graph(torch.randint(tokens, (2, tokens)), tokens)
    return {
        "no-bias": {},
        "offset": {"bias": rpe.Offset(parameter(257))},
        "distance": {"bias": rpe.Distance(points, weight)},
        "shortest-path": {"bias": rpe.ShortestPath(graph, parameter(18))},
        "radial": {"bias": rpe.Radial(points, parameter(32), 1.0)},
        "radial-of-128-knots": {"bias": rpe.Radial(points, parameter(128), 1.0)},
        "distance-as-score-mod": {
            "score_mod": lambda score, b, h, i, j: score + weight[h] * (points[i] - points[j]).norm()
        },
    }[case]


@pytest.fixture(autouse=True)
def compiled_only(monkeypatch, tmp_path):
    if (reason := gpu_sim.why_unavailable()) is not None:
        pytest.skip(reason)
    monkeypatch.setattr(triton.runtime.driver, "_active", None)  # and so again afterwards
    monkeypatch.setenv("SIZEGEN_SELF_CHECK", "0")
    monkeypatch.setenv("SIZEGEN_CACHE_DIR", str(tmp_path))  # with no tuned tiles
    gpu_sim.install(90, execute=False, assemble=True)
    gpu_sim.compiled.clear()


def main_loops(case, tokens, training):
    """For each pass: its main loop, and how many pairs a thread takes in one round of it."""
    features = [torch.zeros(1, HEADS, tokens, SIZE, dtype=torch.bfloat16) for _ in "qkv"]
    features = [tensor.requires_grad_(training) for tensor in features]
    with trust.on_trial(None) as trial:
        output = sizegen.attention(*features, **options_of(case, tokens, training), backend="triton")
        if training:
            output.sum().backward()
    tilings, loops = trial.last_job.tilings, {}
    for kernel in gpu_sim.compiled:
        assert gpu_sim.hazards(kernel) == []
        if (name := PASSES.get(kernel.name)) is not None:
            name = "both" if name == "keys" and tilings.both is not None else name
            outer, inner, warps, _ = getattr(tilings, name)
            loops[name] = gpu_sim.main_loop(kernel), outer * inner / (32 * warps)
    return loops


CASES = ["no-bias", "offset", *TARGETS, "radial-of-128-knots", "distance-as-score-mod"]


@pytest.mark.parametrize("tokens", [1024, 1001])
@pytest.mark.parametrize("case", CASES)
def test_inference(case, tokens, report):
    loop, pairs = main_loops(case, tokens, False)["forward"]
    report("instructions a pair", loop.instructions.total() / pairs, at_most=TARGETS.get(case))
    report("registers", loop.registers)
    report("bytes spilled", loop.stack_bytes, at_most=0)


@pytest.mark.parametrize("case", CASES)
def test_training(case, report):
    for name, (loop, pairs) in main_loops(case, 1001, True).items():
        report(f"{name}: instructions a pair", loop.instructions.total() / pairs)
        for inner in loop.inner_loops:
            report(f"{name}: and for each table column", inner.total() / pairs / COLUMNS_A_ROUND)
        report(f"{name}: bytes spilled", loop.stack_bytes, at_most=0)
