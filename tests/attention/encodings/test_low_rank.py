import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features


class TestLowRank(suites.PerToken):
    make = staticmethod(oracle.low_rank)

    @pytest.mark.parametrize("settings", [{"rank": 20}, {"rank": 70}], ids=str)
    def test_unusual_sizes(self, target, settings):
        check(target, *features((), 2, 150, 150), self.make(2, 150, 150, **settings))


def test_factors_too_wide_for_a_kernel_in_a_padded_ragged_batch(target):
    weights = torch.rand(70) * (torch.rand(70) > 0.2)
    bias = oracle.low_rank(2, 70, 70, rank=70)
    check(target, *features((), 2, 70, 70), bias, weights=weights, ptr=torch.arange(0, 71, 2))
