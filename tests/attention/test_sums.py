"""Sums of encodings, in one block and in many, against float64 on every back end."""

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features, within_segments

OF_GRAPHS = [oracle.shortest_path, oracle.random_walk]
EVERY = [oracle.distance, oracle.radial, oracle.low_rank, oracle.offset, oracle.custom, *OF_GRAPHS]


@pytest.mark.parametrize("pool", [None, "mean"])
def test_sum_of_every_kind(target, pool):
    check(target, *features((2,), 2, 70, 70), *(encoding(2, 70, 70) for encoding in EVERY), pool=pool)


def test_sum_with_repeated_kinds(target):
    encodings = [oracle.distance(2, 70, 70, dims=dims) for dims in (1, 2)]
    encodings += [oracle.offset(2, 70, 70, reach=reach) for reach in (0, 3)]
    check(target, *features((), 2, 70, 70), *encodings, oracle.custom(2, 70, 70), oracle.custom(1, 70, 70))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    "encodings", [OF_GRAPHS, [oracle.custom, oracle.offset, oracle.radial, oracle.shortest_path]]
)
@pytest.mark.usefixtures("small_blocks")
def test_streamed_in_row_blocks(target, encodings, ragged):
    bounds = [0, 30, 30, 140, 150] if ragged else [0, 150]
    biases = [within_segments(encoding, 2, bounds) for encoding in encodings]
    options = {"ptr": torch.tensor(bounds), "pool": "mean"} if ragged else {"is_causal": True}
    weights = torch.rand(150) * (torch.rand(150) > 0.1)
    check(target, *features((), 2, 150, 150), *biases, weights=weights, **options)


def test_minus_infinity_in_a_table_hides_pairs(target):
    hops, window = oracle.shortest_path(2, 150, 150), oracle.offset(2, 150, 150)
    hops.tensors["table"][:, -1] = -torch.inf
    window.tensors["table"][0, [0, -1]] = -torch.inf
    window.tensors["table"][1, [0, -1]] = -1e30
    check(target, *features((), 2, 150, 150), hops, window)
