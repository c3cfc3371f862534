"""Both ways of making the k-d order meet its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sizegen._attention.skipping.orders import kd_order


def assert_kd(points, ids):
    if len(ids) <= 64:
        assert (ids.diff() > 0).all()
        return
    half = 64 << ((len(ids) - 1) // 64).bit_length() - 1
    own = points[ids].where(points[ids].isfinite().all(1, keepdim=True), torch.inf)
    if len(finite := own[own[:, 0].isfinite()]):
        spans = finite.amax(0) - finite.amin(0)
        assert (own[:half].amax(0) <= own[half:].amin(0))[spans == spans.max()].any()
    assert_kd(points, ids[:half])
    assert_kd(points, ids[half:])


@pytest.mark.parametrize("on_host", [True, False])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 700), min_size=1, max_size=3).filter(sum),
    st.integers(1, 7),
    st.sampled_from([1, 3, 10**6]),
    st.booleans(),
)
def test_orders(on_host, lengths, axes, distinct, with_nan):
    points = (torch.randint(distinct, (2, sum(lengths), axes)) - distinct / 3) * torch.rand(axes)
    points[torch.rand(2, sum(lengths)) < 0.3 * with_nan, 0] = torch.nan
    bounds = np.cumsum([0, *lengths])
    for own, order in zip(points, kd_order(points, bounds, on_host), strict=True):
        for start, ids in zip(bounds, order.split(lengths), strict=False):
            assert ids.sort().values.tolist() == list(range(start, start + len(ids)))
            assert_kd(own, ids)


@pytest.mark.parametrize("kind", ["random", "sorted", "organ pipe"])
def test_a_cloud_that_several_threads_share(kind):
    line = torch.arange(70_001).float()
    points = {
        "random": torch.rand(70_001, 3),
        "sorted": line[:, None],
        "organ pipe": (line % 1111 - 555).abs()[:, None],
    }[kind]
    assert_kd(points, kd_order(points[None], np.array([0, 70_001]), True)[0])
