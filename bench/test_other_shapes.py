"""Shapes that are hard for the CPU kernels, with a distance bias. A speed-up under 1 means that torch wins."""

import functools
from typing import NamedTuple

import pytest
import torch
from cpu_peers import CHUNK_SIZES, chunked_sdpa, distance_bias
from cpu_problems import ours, step
from torch.nn.functional import scaled_dot_product_attention


class Shape(NamedTuple):
    batch: int = 1
    heads: int = 8
    rows: int = 1024
    keys: int = 1024
    size: int = 64
    coordinates: int = 3
    dtype: torch.dtype = torch.float32


SHAPES = {
    "16 tokens": Shape(rows=16, keys=16),
    "64 tokens": Shape(rows=64, keys=64),
    "256 tokens": Shape(rows=256, keys=256),
    "1024 tokens": Shape(),
    "1 query": Shape(rows=1, keys=16_384),
    "8 queries": Shape(rows=8, keys=16_384),
    "head size 256": Shape(size=256),
    "32 samples on the same points": Shape(batch=32, rows=256, keys=256),
    "16 coordinates": Shape(coordinates=16),
    "128 coordinates": Shape(coordinates=128),
    "bfloat16": Shape(dtype=torch.bfloat16),
}


@pytest.mark.parametrize("passes", ["forward", "training"])
@pytest.mark.parametrize("name", SHAPES)
def test_shape(race, best_time, report, name, passes):
    batch, heads, rows, keys, size, coordinates, dtype = SHAPES[name]
    training = passes == "training"
    torch.manual_seed(0)
    features = [
        torch.randn(batch, heads, n, size, dtype=dtype, requires_grad=training) for n in (rows, keys, keys)
    ]
    points, weight = torch.rand(keys, coordinates), -torch.rand(heads).requires_grad_(training)
    tensors = (*features, points, weight)

    run = functools.partial(step, ours, *tensors)
    exact = step(chunked_sdpa, *(x.double() for x in tensors), chunk=rows)
    for result, expected in zip(run(), exact, strict=True):
        assert (result - expected).norm() <= max(1e-4, 2 * torch.finfo(dtype).eps) * expected.norm()

    rounds = 200 if rows * keys <= 64 * 64 else 7
    peers = [
        best_time(functools.partial(step, chunked_sdpa, *tensors, chunk=chunk, recompute=False), rounds)
        for chunk in {min(chunk, rows) for chunk in CHUNK_SIZES}
    ]
    target = 1 if (name, passes) == ("64 tokens", "forward") else None
    seconds = race(run, {"SDPA at its best chunk size": min(peers)}, target, rounds=rounds)
    if not training:
        bias = distance_bias(points[:rows], points, weight).to(dtype)
        fixed = best_time(lambda: scaled_dot_product_attention(*features, bias), rounds)
        report("speed-up over SDPA with its bias made beforehand", fixed / seconds)
