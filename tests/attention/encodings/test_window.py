import dense_oracle as oracle
import encoding_suites
import pytest
import torch
from dense_oracle import check, features

import sizegen
from sizegen import rpe


class TestWindow(encoding_suites.Cross):
    make = staticmethod(oracle.window)
    test_gradient_of_one_tensor_alone = test_an_error_of_a_thousandth_would_be_noticed = (
        None  # it has no tensor
    )

    def test_block_gives_the_dense_bias(self):
        bias = self.make(2, 30, 30)
        assert torch.equal(bias.make().block(slice(3, 11), slice(5, 29)), bias.dense()[:, 3:11, 5:29])


@pytest.mark.parametrize(
    ("left", "right", "start"),
    [
        (0, 0, 0),
        (None, 0, 70),
        (100, None, 0),
        (None, None, 0),
        (70, -1, 0),
        (-90, 130, 0),
        (5, 5, 220),
        (3, 3, -80),
    ],
)
@pytest.mark.parametrize("pool", [None, "mean"])
def test_shapes_of_window(fast, left, right, start, pool):
    """Several leave whole tiles of rows with no key."""
    check(fast, *features((), 1, 200, 270), oracle.window(1, 200, 270, left, right, start), pool=pool)


def test_whole_tiles_are_not_cut_by_the_window(fast):
    check(fast, *features((), 1, 256, 256), oracle.window(1, 256, 256, 70, 3), oracle.offset(1, 256, 256))


def test_pooled_inference_over_many_rows(native):
    q, k, v = features((), 4, 1100, 1100)
    for window in (oracle.window(4, 1100, 1100, 300, 0), oracle.window(4, 1100, 1100, None, -200)):
        check(native, q, k, v, window, pool="mean", wanted=[])


def test_windows_intersect(target):
    windows = oracle.window(1, 150, 150, 100, 10), oracle.window(1, 150, 150, 20, None)
    check(target, *features((), 2, 150, 150), *windows, is_causal=True, weights=torch.rand(150).round())
    apart = oracle.window(1, 150, 150, 100, -90), oracle.window(1, 150, 150, -80, None)
    assert not check(target, *features((), 2, 150, 150), *apart)["output"].any()


def test_huge_sides_are_no_bound(target):
    q, k, v = (x.to(target.device) for x in features((), 2, 20, 20))
    torch.testing.assert_close(
        target.attention(q, k, v, bias=rpe.Window(10**30, 2**63)), target.attention(q, k, v)
    )
    assert not target.attention(q, k, v, bias=rpe.Window(5, 5, query_start=2**63 - 1)).any()


def test_bad_sides():
    with pytest.raises(ValueError, match=r"is empty.*For a side with no bound, pass None"):
        rpe.Window(-1, -1)
    with pytest.raises(TypeError, match="left must be an integer, not float"):
        rpe.Window(2.0, 1)
    with pytest.warns(UserWarning, match="ignores Window's query_start"):
        sizegen.attention(*features((), 1, 1, 8), bias=rpe.Window(4, 0, query_start=7), is_causal=True)
