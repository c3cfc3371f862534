"""Training on a GPU with the further encodings and options, each beside `Distance`: bfloat16, 8 heads of size 64.

Each is first compared with the reference back end in float64, on few tokens.
"""

import functools

import pytest
import torch
from gpu_peers import HEADS, SIZE, assert_same, step
from local_problems import features

import sizegen
from sizegen import rpe

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
DEVICE, TOKENS, FEW_TOKENS = "cuda", 16_384, 512
SEGMENTS, LATENTS = 8, 16


def options_of(case, tokens):
    torch.manual_seed(0)

    def parameter(*shape):
        return torch.randn(shape, requires_grad=True)

    with torch.device(DEVICE):
        # No two are half a cell apart, where rounding would pick the image.
        points = torch.randint(10_001, (tokens, 3)) / 10_001
        coords, types = torch.randint(128, (tokens, 3)), torch.randint(8, (tokens,))
        return {
            "distance": lambda: {"bias": rpe.Distance(points, parameter(HEADS))},
            "periodic": lambda: {"bias": rpe.Distance(points, parameter(HEADS), cell=torch.eye(3))},
            "radial": lambda: {"bias": rpe.Radial(points, parameter(HEADS, 32), 1.0)},
            "cubic": lambda: {"bias": rpe.Radial(points, parameter(HEADS, 32), 1.0, interpolation="cubic")},
            "typed": lambda: {"bias": rpe.Radial(points, parameter(HEADS, 8, 8, 16), 1.0, types=types)},
            "grid": lambda: {"bias": rpe.Grid(coords, parameter(HEADS, 3, 65))},
            "joint-grid": lambda: {"bias": rpe.Grid(coords[:, :2], parameter(HEADS, 15, 15), joint=True)},
            "edges": lambda: {
                "bias": rpe.Edges(torch.randint(tokens, (2, 16 * tokens)), parameter(16 * tokens, HEADS))
            },
            "latent-queries": lambda: {
                "ptr": torch.arange(SEGMENTS + 1) * LATENTS,
                "key_ptr": torch.arange(SEGMENTS + 1) * (tokens // SEGMENTS),
                "key_weights": torch.rand(tokens).requires_grad_(),
            },
        }[case]()


def attention_of(case, tokens, backend, dtype=torch.bfloat16):
    query, key, value = (x[0] for x in features(tokens, HEADS, SIZE, device=DEVICE, dtype=torch.bfloat16))
    query = query[:, : SEGMENTS * LATENTS] if case == "latent-queries" else query
    leaves = [x.to(dtype).requires_grad_() for x in (query, key, value)]
    return functools.partial(sizegen.attention, *leaves, **options_of(case, tokens), backend=backend)


@pytest.mark.parametrize(
    "case", ["periodic", "radial", "cubic", "typed", "grid", "joint-grid", "edges", "latent-queries"]
)
def test_beside_distance(case, timed, best_time, report):
    few, exact = (
        attention_of(case, FEW_TOKENS, "triton"),
        attention_of(case, FEW_TOKENS, "reference", torch.float64),
    )
    assert_same(step(few, True)(), step(exact, True)())
    for leaf, other in zip(few.args, exact.args, strict=True):
        assert_same(leaf.grad, other.grad)
    run, plain = (step(attention_of(own, TOKENS, "triton"), True) for own in (case, "distance"))
    seconds = timed(run)
    report("seconds", seconds)
    report("time over Distance's", seconds / best_time(plain))


def test_training_on_forces(timed, report):
    """In float32: the energy, its gradient in the points, and that one's gradient in the table."""

    def table_gradient(tokens, backend, dtype=torch.float32):
        qkv = [x.to(dtype) for x in features(tokens, 4, device=DEVICE)]
        points = (torch.rand(tokens, 3, device=DEVICE) * (tokens / 16) ** (1 / 3)).to(dtype).requires_grad_()
        table = torch.randn(4, 16, device=DEVICE).to(dtype).requires_grad_()
        bias = rpe.Within(points, 1.0, smooth=True) + rpe.Radial(points, table, 1.0)
        energy = sizegen.attention(*qkv, bias=bias, backend=backend).square().sum()
        (forces,) = torch.autograd.grad(energy, points, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), table)[0].cpu()

    result, exact = (
        table_gradient(FEW_TOKENS, "triton"),
        table_gradient(FEW_TOKENS, "reference", torch.float64),
    )
    assert (result - exact).norm() < 1e-3 * exact.norm()
    report("seconds", timed(lambda: table_gradient(4 * TOKENS, "triton"), 3))
