"""No Python value crashes the C++ kernels: a call gives the reference's result, or an ordinary error."""

import contextlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sizegen
from sizegen import rpe

INTEGERS = st.sampled_from(
    [sign * (2**bits + step) for sign in (1, -1) for bits in (0, 31, 32, 63, 64) for step in (-1, 0)]
)
REALS = st.sampled_from([0.0, 5e-324, 1e-39, 0.5, 1e39, 1.7e308, -1.0, math.inf, math.nan])
SIZES = st.sampled_from([0, 1, 2, 3, 17, 65])
REFUSALS = (ValueError, TypeError, OverflowError, MemoryError)


def strided(data, *shape):
    """Any overlap, gap or order of the axes. One of size 1 may have any stride at all."""
    strides = [data.draw(st.sampled_from([0, 1, 3, 70] + [2**60] * (size == 1))) for size in shape]
    return (
        torch.randn(70 * sum(shape) + 8)
        .as_strided(shape, strides, data.draw(st.integers(0, 7)))
        .requires_grad_()
    )


def any_bias(data, rows, keys):
    heads, width = data.draw(st.sampled_from([1, 2])), data.draw(SIZES)
    table, left, right = strided(data, heads, width), strided(data, rows, width), strided(data, keys, width)
    graph = sizegen.Graph(torch.randint(max(keys, 1), (2, 2 * keys)), keys)
    makers = [
        lambda: rpe.Distance(left, strided(data, heads), key_points=right),
        lambda: rpe.Radial(left, table, data.draw(REALS), key_points=right),
        lambda: rpe.LowRank(left, right),
        lambda: rpe.Offset(table, query_start=data.draw(INTEGERS)),
        lambda: rpe.ShortestPath(graph, table),
        lambda: rpe.RandomWalk(graph, table / 100, range(width)),
    ]
    bias = data.draw(st.sampled_from(makers))()
    if data.draw(st.integers(0, 3)) == 0:  # an attribute is reassigned after the constructor has checked it
        others = [
            strided(data, *data.draw(st.lists(SIZES, max_size=3))),
            data.draw(INTEGERS),
            data.draw(REALS),
            (2**63,),
        ]
        setattr(bias, data.draw(st.sampled_from(sorted(vars(bias)))), data.draw(st.sampled_from(others)))
    return bias


@pytest.mark.filterwarnings("ignore:is_causal")
@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.data())
def test_extreme_arguments(data):
    torch.manual_seed(0)
    keys, size, value_size = (data.draw(SIZES) for _ in range(3))
    rows = data.draw(st.just(keys) | SIZES)
    q, k, v = strided(data, 2, rows, size), strided(data, 2, keys, size), strided(data, 2, keys, value_size)
    options = {"is_causal": data.draw(st.booleans()), "pool": data.draw(st.sampled_from([None, "mean"]))}
    unusual = data.draw(st.sampled_from(["nothing", "attn_mask", "ptr", "weights", "scale", "dropout_p"]))
    with contextlib.suppress(*REFUSALS):
        if unusual == "attn_mask":
            options[unusual] = strided(data, *(data.draw(st.sampled_from([1, n])) for n in (2, rows, keys)))
        elif unusual == "ptr":
            options[unusual] = torch.tensor(
                [0, data.draw(SIZES | INTEGERS.filter(lambda n: abs(n) < 2**63)), keys]
            )
        elif unusual == "weights":
            options[unusual] = torch.full((keys,), data.draw(REALS), dtype=torch.float64)
        elif unusual != "nothing":
            options[unusual] = data.draw(REALS)
        options["bias"] = any_bias(data, rows, keys)
        output = sizegen.attention(q, k, v, backend="cpu", **options)
        output.sum().backward()
        if unusual not in ("scale", "dropout_p"):
            expected = sizegen.attention(q, k, v, backend="reference", **options)
            torch.testing.assert_close(output, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("columns", [2**31 + 1, 2**61 + 1])
def test_extreme_widths_are_refused(columns):
    wide, x = torch.zeros(1, 1).expand(1, columns), torch.zeros(1, 1, 4)
    graph = sizegen.Graph(torch.zeros(2, 0, dtype=torch.int64), 1)
    for bias in (
        rpe.Offset(wide),
        rpe.Radial(x[0], wide, 1.0),
        rpe.ShortestPath(graph, wide),
        rpe.LowRank(wide, wide),
    ):
        with pytest.raises(ValueError, match="columns; the limit is"):
            sizegen.attention(x, x, x, bias=bias)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("size", [2**50, 2**58, 2**61])
def test_extreme_sizes_are_refused(axis, size):
    """Expanded, such a tensor takes no memory, and its pooled result hardly any."""
    shape = [size if own == axis else 1 for own in range(4)]
    huge = torch.zeros(1).expand(shape)
    with pytest.raises((*REFUSALS, RuntimeError)):
        sizegen.attention(huge, huge, huge[..., :1], pool="mean", backend="cpu")
