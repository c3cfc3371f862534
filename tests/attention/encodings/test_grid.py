import functools
import math

import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe


class TestByAxis(suites.PerToken):
    make = staticmethod(oracle.grid)


class TestJoint(suites.PerToken):
    make = staticmethod(functools.partial(oracle.grid, reaches=(2, 0, 4), joint=True))


@pytest.mark.parametrize(
    ("reaches", "joint"),
    [((0,), False), ((300,), False), ((0,), True), ((20, 25), True), ((90, 80), True), ((1, 2, 1, 2), True)],
    ids=str,
)
def test_tables_from_tiny_to_longer_than_the_pairs(native, reaches, joint):
    bias = oracle.grid(1, 70, 150, reaches=reaches, joint=joint, side=3 * max(reaches) + 2)
    check(native, *features((), 1, 70, 150), bias)


def test_point_transformer_v3(target):
    """It keeps the axes' rows one after another, heads last, and subtracts the key from the query."""
    patches, reach = torch.randint(40, (3, 48, 3)), 11
    side = 2 * reach + 1

    def theirs(rows):
        index = (patches[:, :, None] - patches[:, None]).clamp(-reach, reach) + reach + side * torch.arange(3)
        return rows[index].sum(3).permute(0, 3, 1, 2)

    def ours(rows):
        return rpe.Grid(patches.to(rows.device), rows.T.unflatten(1, (3, side)).flip(2))

    check(
        target, *features((3,), 2, 48, 48), oracle.Encoding({"rows": torch.randn(3 * side, 2)}, ours, theirs)
    )


def test_swin(target):
    """A window of 7 x 5 pixels. Its table has a row for each offset from the key to the query, heads last."""
    pixels = torch.cartesian_prod(torch.arange(7), torch.arange(5))
    down, across = (pixels[:, None] - pixels).unbind(-1)

    def theirs(rows):
        return rows[(down + 6) * 9 + across + 4].permute(2, 0, 1)

    def ours(rows):
        return rpe.Grid(pixels.to(rows.device), rows.T.unflatten(1, (13, 9)).flip(1, 2), joint=True)

    check(target, *features((4,), 2, 35, 35), oracle.Encoding({"rows": torch.randn(13 * 9, 2)}, ours, theirs))


@pytest.mark.parametrize(
    ("dtype", "places"),
    [
        (torch.uint8, [0, 1, 3, 254, 255]),
        (torch.int32, [-(2**31), 1 - 2**31, 0, 2**31 - 3, 2**31 - 1]),
        (torch.int64, [-(2**63), 2**32, 2**32 + 1, 2**33, 2**63 - 2, 2**63 - 1]),
    ],
    ids=str,
)
def test_no_offset_wraps_around(target, dtype, places):
    table = torch.randn(1, 1, 7, device=target.device)
    columns = torch.tensor([[max(-3, min(j - i, 3)) + 3 for j in places] for i in places])
    zeros, eye = table.new_zeros(1, len(places), 1), torch.eye(len(places), device=target.device)[None]
    bias = rpe.Grid(torch.tensor(places, dtype=dtype, device=target.device)[:, None], table)
    torch.testing.assert_close(
        target.attention(zeros, zeros, eye, bias=bias), table[:, 0, columns].softmax(-1)
    )


@pytest.mark.parametrize("joint", [False, True])
def test_a_table_with_a_border_of_minus_infinity_skips(fast, visited, joint):
    bias = oracle.grid(2, 530, 530, reaches=(4, 4), joint=joint, side=50)
    bias.tensors["table"][..., :2] = bias.tensors["table"][..., -1] = -math.inf
    if joint:
        bias.tensors["table"][:, [0, -1]] = -math.inf
    check(fast, *features((), 2, 530, 530), bias)
    assert max(visited) < 0.7


def test_a_border_that_is_open_on_one_side_hides_nothing_there(native, visited):
    bias = oracle.grid(1, 200, 200, reaches=(2, 2), side=50)
    bias.tensors["table"][:, 0, [0, -1]] = bias.tensors["table"][:, 1, 0] = -math.inf
    check(native, *features((), 1, 200, 200), bias)


@pytest.mark.parametrize(
    ("table", "options", "error", "message"),
    [
        ((2, 3, 5), {}, ValueError, r"\(H, c, 2R \+ 1\), with c = 2 axes"),
        ((2, 2, 4), {}, ValueError, r"\(H, c, 2R \+ 1\)"),
        ((2, 5, 4), {"joint": True}, ValueError, r"2R_c \+ 1\)"),
        ((2, 5), {"joint": True}, ValueError, "with c = 2 axes"),
        ((3, 2, 5), {}, ValueError, "table is for 3 heads"),
        ((2, 2, 5), {"key_coords": torch.zeros(4, 2)}, TypeError, "key_coords must hold integers"),
        ((2, 2, 5), {"key_coords": torch.zeros(4, 3).long()}, ValueError, "the same number of axes"),
        ((2, 2, 5), {"key_coords": torch.zeros(5, 2).long()}, ValueError, "key_coords has 5 rows"),
    ],
)
def test_bad_grids_are_refused(table, options, error, message):
    with pytest.raises(error, match=message):
        sizegen.attention(
            *features((), 2, 4, 4), bias=rpe.Grid(torch.zeros(4, 2).long(), torch.ones(table), **options)
        )
