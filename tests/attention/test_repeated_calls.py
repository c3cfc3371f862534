"""A small call like an earlier one skips the checks, and must still behave as if it had not."""

import pytest
import torch

import sizegen
from sizegen import rpe
from sizegen._attention import public

BIASES = {
    "distance": lambda *leading: rpe.Distance(torch.rand(*leading[:-1], 3, 9).mT, torch.randn(4)),
    "radial": lambda *leading: rpe.Radial(torch.rand(9, 2), torch.randn(1, 5), 0.7),
    "offset": lambda *leading: rpe.Offset(torch.randn(7, 4).T, query_start=2),
    "low_rank": lambda *leading: rpe.LowRank(*torch.randn(2, *leading, 9, 3)),
}


def exact(query, key, value, bias):
    return (query @ key.mT / 8**0.5 + bias.block(slice(0, 9), slice(0, 9))).double().softmax(
        -1
    ) @ value.double()


@pytest.mark.parametrize("leading", [(4,), (1, 4), (3, 4)])
@pytest.mark.parametrize("name", BIASES)
def test_new_values_and_strides_give_new_results(name, leading, monkeypatch):
    for layout in (torch.clone, torch.clone, lambda x: x.mT.contiguous().mT):
        features, bias = [layout(x) for x in torch.randn(3, *leading, 9, 8)], BIASES[name](*leading)
        torch.testing.assert_close(sizegen.attention(*features, bias=bias), exact(*features, bias).float())
        monkeypatch.setattr(public, "prepare", None)  # so only a repeat can succeed


def test_any_other_change_is_noticed():
    features, bias = torch.randn(3, 4, 9, 8), BIASES["radial"]()
    for cutoff in (0.7, 0.7, 0.2):
        bias.cutoff = cutoff
        torch.testing.assert_close(sizegen.attention(*features, bias=bias), exact(*features, bias).float())
    for options in ({"scale": 2}, {"is_causal": True}, {"pool": "sum"}, {"weights": torch.rand(9)}):
        expected = sizegen.attention(*features, bias=bias, backend="reference", **options)
        torch.testing.assert_close(sizegen.attention(*features, bias=bias, **options), expected)
    with torch.autocast("cpu"):
        assert sizegen.attention(*features, bias=bias).dtype == torch.bfloat16
    bias.table.requires_grad_()
    assert sizegen.attention(*features, bias=bias).requires_grad
    with torch.no_grad():
        torch.testing.assert_close(sizegen.attention(*features, bias=bias), exact(*features, bias).float())
        bias.points = bias.points[:8]
        with pytest.raises(ValueError, match="8 rows"):
            sizegen.attention(*features, bias=bias)
