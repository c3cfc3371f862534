"""Each recipe of docs/cookbook.md against its model's formula in float64, in values and gradients."""

import itertools
import math
from pathlib import Path

import networkx
import pytest
import torch
from manual import python_blocks

COOKBOOK = (Path(__file__).parents[1] / "docs" / "cookbook.md").read_text()


def recipe(heading):
    """The names that its code defines."""
    opening, *sections = COOKBOOK.split("\n## ")
    (section,) = [section for section in sections if section.startswith(heading)]
    names = {}
    exec("\n".join(python_blocks(opening + section)), names)
    return names


def check(ours, dense, names, inputs):
    """Both functions take the recipe's tensors of these names."""
    results = []
    for function, dtype in ((ours, torch.float32), (dense, torch.float64)):
        leaves = [names[name].detach().to(dtype).requires_grad_() for name in inputs.split()]
        output = function(*leaves)
        upstream = torch.arange(output.numel()).view(output.shape).to(dtype).cos()
        results.append([output, *torch.autograd.grad(output, leaves, upstream)])
    for result, expected in zip(*results, strict=True):
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def attend(q, k, v, bias, visible=True, scale=None):
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias
    return logits.where(torch.as_tensor(visible), -math.inf).softmax(-1) @ v


def test_graphormer():
    names = recipe("Graphormer")
    edges, types, ptr = names["edge_index"], names["bond_type"], names["ptr"]
    hops = torch.tensor(networkx.floyd_warshall_numpy(networkx.Graph(edges.T.tolist()), range(7)))

    def dense(q, k, v, hop_table, bond_table):
        bonds = torch.zeros(7, 7, 8, dtype=q.dtype).index_put(tuple(edges), bond_table[types])
        return attend(q, k, v, hop_table[:, hops.clamp(max=20).long()] + bonds.movedim(2, 0), hops.isfinite())

    def ours(q, k, v, *tables):
        return names["graphormer"](q, k, v, edges, types, ptr, *tables)

    check(ours, dense, names, "q k v hop_table bond_table")


def test_point_transformer():
    names = recipe("Point Transformer V3")
    voxels, patch = names["voxels"], torch.arange(300) // 128

    def dense(q, k, v, table):
        offsets = (voxels[:, None] - voxels).clamp(-16, 16)
        bias = sum(table[33 * axis + 16 + offsets[..., axis]] for axis in range(3))
        return attend(q, k, v, bias.movedim(2, 0), patch[:, None] == patch)

    def ours(q, k, v, table):
        return names["point_transformer"](q, k, v, voxels, table, 128)

    check(ours, dense, names, "q k v rpe_table")


def test_swin():
    names = recipe("Swin")
    rows, columns, regions = torch.arange(49) // 7, torch.arange(49) % 7, names["regions"].repeat(2, 1)

    def dense(q, k, v, table):
        index = 13 * (rows[:, None] - rows + 6) + (columns[:, None] - columns + 6)
        apart = regions[:, None, :, None] != regions[:, None, None, :]
        return attend(q, k, v, table[index].movedim(2, 0) - 100 * apart)

    check(lambda *tensors: names["swin"](*tensors, names["regions"], 7), dense, names, "q k v bias_table")


def test_t5():
    def bucket(offset):
        """Past 8, a bucket begins at each power of the root of two."""
        apart = abs(offset)
        return min(apart, 8) + sum(apart**2 >= 64 * 2**step for step in range(1, 8)) + 16 * (offset > 0)

    names, positions = recipe("T5"), torch.arange(300)
    buckets = torch.tensor([bucket(offset) for offset in range(-299, 300)])[
        positions - positions[:, None] + 299
    ]

    def dense(q, k, v, table):
        return attend(q, k, v, table[buckets].movedim(2, 0), scale=1)

    check(names["t5_encoder"], dense, names, "q k v bucket_table")


def test_alibi():
    names, ahead = recipe("ALiBi"), torch.arange(300) - torch.arange(300)[:, None]
    slopes = torch.tensor([1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64, 1 / 128, 1 / 256])
    check(
        names["alibi"], lambda *qkv: attend(*qkv, slopes[:, None, None] * ahead, ahead <= 0), names, "q k v"
    )


@pytest.mark.parametrize("part", [0, 1], ids=["energy", "forces"])
def test_periodic_potential(part):
    names = recipe("A periodic potential")
    elements, cell = names["elements"], names["cell"]
    images = torch.tensor(list(itertools.product((-1.0, 0, 1), repeat=3))).double() @ cell.double()

    def dense(q, k, v, table):
        x = names["positions"].double().requires_grad_()
        squared = (x[:, None, None] - x[:, None] + images).square().sum(-1).amin(-1)
        apart = (squared + torch.eye(100)).sqrt() * (1 - torch.eye(100))
        visible, apart = apart < 4, apart.clamp(max=3.9999999)
        knot, t = (apart * 7 / 4).long(), (apart * 7 / 4).frac()
        slopes = torch.nn.functional.pad((table[..., 2:] - table[..., :-2]) / 2, (1, 1))
        y0, y1, m0, m1 = (
            own[:, elements[:, None], elements, knot + side] for own in (table, slopes) for side in (0, 1)
        )
        spline = y0 + t * m0 + t**2 * (3 * (y1 - y0) - 2 * m0 - m1) + t**3 * (2 * (y0 - y1) + m0 + m1)
        energy = attend(q, k, v, spline + 2 * torch.cos(math.pi * apart / 8).log(), visible).sum()
        return (energy, -torch.autograd.grad(energy, x, create_graph=True)[0])[part]

    def ours(q, k, v, table):
        return names["energy_and_forces"](q, k, v, names["positions"], elements, cell, table, 4.0)[part]

    check(ours, dense, names, "q k v table")


def test_latent_queries():
    names = recipe("Latent queries")

    def dense(latents, k, v):
        pieces = zip(k.split([700, 30, 270], 1), v.split([700, 30, 270], 1), strict=True)
        return torch.stack([attend(latents, *piece, 0) for piece in pieces])

    check(lambda *tensors: names["summarise"](*tensors, names["key_ptr"]), dense, names, "latents k v")


def test_functions_of_flex_attention():
    names = recipe("Moving over from FlexAttention")
    visible = torch.ones(300, 300, dtype=torch.bool).tril().triu(-64)

    def dense(q, k, v):
        return (20 * torch.tanh(q @ k.mT / 4 / 20)).where(visible, -math.inf).softmax(-1) @ v

    def ours(q, k, v):
        return names["sizegen"].attention(q, k, v, score_mod=names["soft_cap"], mask_mod=names["recent"])

    check(ours, dense, names, "q k v")
    torch.testing.assert_close(names["output"], dense(names["q"], names["k"], names["v"]))
