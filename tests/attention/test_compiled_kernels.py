"""What Triton's compiler makes of the kernels: how many there are, whether they fit, and their machine code.

The `simulate` fixture looks for hazards in everything that these tests compile.
"""

import functools
import os
import random
import subprocess
import sys
import types
from pathlib import Path

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen.rpe import _shortest_path

gpu_sim = pytest.importorskip("gpu_sim")

from sizegen._attention.triton import tilings, trust  # noqa: E402

SIMULATED = types.SimpleNamespace(
    device="cpu", attention=functools.partial(sizegen.attention, backend="triton")
)
TERMS = [
    oracle.distance,
    oracle.radial,
    oracle.offset,
    oracle.low_rank,
    oracle.shortest_path,
    oracle.random_walk,
    oracle.custom,
]
PADDED_SIZES = [16, 32, 64, 128, 256]
exhaustive = pytest.mark.exhaustive


def name_of(value):
    return getattr(value, "__name__", str(value))


def train(tensors, encoding=None, **options):
    leaves = [x.requires_grad_() for x in tensors]
    bias = encoding and encoding.make(**{name: x.requires_grad_() for name, x in encoding.tensors.items()})
    SIMULATED.attention(*leaves, bias=bias, **options).sum().backward()


def main_kernels():
    kernels = [kernel for kernel in gpu_sim.compiled if kernel.name == "attend" or "gradients" in kernel.name]
    assert kernels
    return kernels


@pytest.mark.parametrize(
    ("size", "value_size", "encoding"),
    [(31, 5, None), (24, 8, None), (40, 24, None), (8, 8, oracle.low_rank)],
    ids=name_of,
)
def test_head_sizes_that_ptxas_once_miscompiled(simulate, size, value_size, encoding):
    simulate(90)
    encodings = [encoding(1, 70, 70)] if encoding else []
    check(SIMULATED, *features((), 1, 70, 70, size, value_size, dtype=torch.bfloat16), *encodings)
    assert any("wgmma" in kernel.asm["ptx"] for kernel in main_kernels())


@exhaustive
@pytest.mark.parametrize("value_size", PADDED_SIZES)
@pytest.mark.parametrize("size", PADDED_SIZES)
def test_every_head_size_runs_one_of_a_few_kernels(simulate, size, value_size):
    """So the 25 cases of this test scan all pairs of sizes from 1 to 256."""
    simulate(90, execute=False)
    train(features((), 2, 70, 70, size, value_size, dtype=torch.bfloat16))
    scanned = len(main_kernels())
    sizes, value_sizes = (
        [n for n in range(1, 257) if tilings.padded(n) == own] for own in (size, value_size)
    )
    for own in [*((n, value_size) for n in sizes), *((size, n) for n in value_sizes)]:
        misaligned = [
            x[..., 1:] for x in features((), 2, 70, 70, own[0] + 1, own[1] + 1, dtype=torch.bfloat16)
        ]
        train(misaligned)
    assert len(gpu_sim.compiled) == scanned + 1  # with prepare_rows


@exhaustive
@pytest.mark.parametrize("size", PADDED_SIZES)
@pytest.mark.parametrize("encoding", TERMS, ids=name_of)
def test_every_term_at_every_head_size(simulate, encoding, size):
    simulate(90, execute=False)
    dtype = oracle.HALF_DTYPES[TERMS.index(encoding) % 2]
    train(features((), 2, 70, 70, size, dtype=dtype), encoding(2, 70, 70))
    assert all("mma" in kernel.asm["ptx"] for kernel in main_kernels())


@exhaustive
@pytest.mark.parametrize("capability", [86, 120])
@pytest.mark.parametrize(("width", "size"), tilings.TILINGS)
def test_every_listed_tiling_fits_the_chips_with_least_memory(simulate, capability, width, size):
    simulate(capability, execute=False)
    train(features((), 1, 70, 70, size, dtype=torch.float32 if width == 4 else torch.float16))
    assert all("mma.sync" in kernel.asm["ptx"] for kernel in main_kernels())


@pytest.mark.parametrize(
    "encoding",
    [
        None,
        *(pytest.param(e, marks=exhaustive) for e in (oracle.distance, oracle.offset, oracle.shortest_path)),
    ],
    ids=name_of,
)
def test_the_main_configurations_spill_no_registers(simulate, encoding):
    simulate(90, execute=False)
    bias = encoding and encoding(2, 256, 256)
    if encoding is oracle.distance:
        points = bias.tensors.pop("points")
        bias = bias._replace(make=functools.partial(bias.make, points))
    train(features((), 2, 256, 256, 64, dtype=torch.bfloat16), bias)
    assert {gpu_sim.main_loop(kernel).stack_bytes for kernel in main_kernels()} == {0}


@pytest.mark.parametrize(
    "capability", [86, pytest.param(89, marks=exhaustive), pytest.param(120, marks=exhaustive)]
)
def test_tiles_shrink_until_they_fit(simulate, capability):
    simulate(capability)
    check(SIMULATED, *features((), 1, 70, 70, 64), oracle.low_rank(1, 70, 70, rank=64))


@pytest.mark.parametrize(
    "encoding",
    [oracle.distance, *(pytest.param(e, marks=exhaustive) for e in (oracle.offset, oracle.shortest_path))],
    ids=name_of,
)
def test_400_lengths_compile_at_most_12_kernels(simulate, encoding):
    simulate(80, multiprocessors=108, execute=False)
    draw = random.Random(0)
    for index, length in enumerate([1, 16, 64, 1024, *draw.choices(range(1, 1100), k=396)]):
        tensors = [torch.zeros(1 + index % 3, 2, length, 16, dtype=torch.bfloat16) for _ in "qkv"]
        if encoding is oracle.shortest_path:  # its oracle would take all the time
            graph = sizegen.Graph(torch.randint(length, (2, length)), length)
            bias = oracle.Encoding(
                {"table": torch.zeros(2, 7)}, functools.partial(sizegen.rpe.ShortestPath, graph), None
            )
        else:
            bias = encoding(2, length, length)
        train(tensors, bias, weights=torch.ones(length), pool="mean")
    assert len(gpu_sim.compiled) <= 12


@exhaustive
@pytest.mark.parametrize(
    ("encoding", "rows", "keys", "options"),
    [(oracle.distance, 128, 512, {"is_causal": True}), (oracle.radial, 70, 600, {"pool": "mean"})],
    ids=["whole", "cut"],
)
def test_inference_on_long_rows_takes_wide_tiles(simulate, encoding, rows, keys, options):
    simulate(90)
    tensors = features((), 1, rows, keys, 64, dtype=torch.bfloat16)
    check(SIMULATED, *tensors, encoding(1, rows, keys), wanted=[], **options)
    assert all("m64n128k16" in kernel.asm["ptx"] for kernel in main_kernels())


@pytest.mark.parametrize("cap", [5, pytest.param(40, marks=exhaustive)])
def test_what_pads_the_rows_of_a_gpu_s_hops_is_harmless(simulate, monkeypatch, cap):
    """The window's first visible key is at no multiple of 16."""

    def as_on_a_gpu(*arguments):
        hops = hop_panel(*arguments)
        return torch.nn.functional.pad(hops.contiguous(), (0, -hops.shape[1] % 16), value=255)[:, :70]

    hop_panel = _shortest_path.hop_panel
    monkeypatch.setattr(_shortest_path, "hop_panel", as_on_a_gpu)
    simulate(80)
    encodings = oracle.shortest_path(1, 70, 70, cap), oracle.window(1, 70, 70, 21, 50)
    check(SIMULATED, *features((), 1, 70, 70, dtype=torch.float16), *encodings, wanted=["k", "table0"])


@exhaustive
@pytest.mark.parametrize("encoding", [oracle.shortest_path, oracle.radial], ids=name_of)
def test_table_gradients_in_tiles_that_warps_share(simulate, monkeypatch, encoding):
    simulate(80)
    monkeypatch.setattr(
        trust, "tuned_or_listed", lambda *_: tilings.Tilings(*[tilings.Tiling(32, 16, 4, 1)] * 3)
    )
    check(SIMULATED, *features((), 1, 70, 70), encoding(1, 70, 70), wanted=["table0"])


def test_float32_follows_the_matmul_precision_of_torch(simulate):
    simulate(80)
    tensors, errors = features((), 1, 70, 70), {}
    exact = sizegen.attention(*(x.double() for x in tensors))
    try:
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            errors[precision] = (SIMULATED.attention(*tensors) - exact).abs().max() / exact.abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert errors["highest"] < 2**-19 < 2**-13 < errors["high"] < 2**-7
    assert all(kernel.metadata.enable_fp_fusion for kernel in gpu_sim.compiled)


@pytest.mark.parametrize("order", [{}, {"reverse_order": True}], ids=["forwards", "backwards"])
def test_split_loops(simulate, order):
    """Few rows against many keys, and the reverse, on a large chip. The first split of the keys is hidden."""
    simulate(80, multiprocessors=108, **order)
    check(SIMULATED, *features((), 1, 20, 800), mask=torch.arange(800) > 300)
    check(SIMULATED, *features((), 1, 800, 20), mask=torch.arange(20) > 3)
    assert "merge_splits" in [kernel.name for kernel in gpu_sim.compiled]


def test_the_interpreter_still_runs_the_kernels():
    pytest.importorskip("triton", "3.7")  # the interpreter of 3.6 fails with NumPy 2.4
    program = """
import dense_oracle as oracle, torch, sizegen
torch.manual_seed(0)
encodings = [make(1, 20, 20) for make in (oracle.distance, oracle.offset, oracle.shortest_path, oracle.radial)]
tensors, gains, results = oracle.features((), 1, 20, 20), torch.rand(5), []
leaves = [x.requires_grad_() for x in (*tensors, gains, *[e.tensors["table"] for e in encodings[1:]])]
functions = {
    "score_mod": lambda score, b, h, i, j: gains[(i * j) % 5] * score.tanh(),
    "mask_mod": lambda b, h, i, j: (i + j) % 3 > 0,
}
for backend in ("triton", "reference"):
    bias = sum(e.make(**e.tensors) for e in encodings)
    output = sizegen.attention(*tensors, bias=bias, backend=backend, **functions)
    results.append([output, *torch.autograd.grad(output.square().sum(), leaves)])
torch.testing.assert_close(*results)
"""
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run(
        [sys.executable, "-c", program],
        check=True,
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths},
    )
