import itertools

import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features
from torch.nn.functional import scaled_dot_product_attention

from sizegen import rpe


class TestDistance(suites.OfPoints):
    make = staticmethod(oracle.distance)

    @pytest.mark.parametrize("settings", [{"dims": 11}], ids=str)
    def test_unusual_sizes(self, target, settings):
        check(target, *features((), 2, 150, 150), self.make(2, 150, 150, **settings))


def test_distances_256_and_257_differ_in_half_precision(target):
    for dtype in oracle.HALF_DTYPES:
        query, key = torch.zeros(1, 1, 16).to(dtype), torch.zeros(1, 2, 16).to(dtype)
        bias = oracle.distance(1, 1, 2, dims=1)
        bias.tensors.update(
            weight=torch.ones(1), points=torch.zeros(1, 1), key_points=torch.tensor([[256.0], [257.0]])
        )
        output = check(target, query, key, torch.eye(2, dtype=dtype)[None], bias, wanted=[])["output"]
        assert output[0, 0, 1].item() == pytest.approx(torch.e / (1 + torch.e), rel=torch.finfo(dtype).eps)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_every_subset_of_gradients(fast, pool):
    names = ["q", "k", "v", "weight0", "points0"]
    # On a GPU each subset is a compilation.
    sizes = range(len(names) + 1) if fast.backend == "cpu" else [0, 1]
    for wanted in itertools.chain.from_iterable(itertools.combinations(names, size) for size in sizes):
        check(fast, *features((), 2, 20, 20), oracle.distance(2, 20, 20), wanted=list(wanted), pool=pool)


@pytest.mark.parametrize("size", [1e-25, 1e25, 1e37])
def test_clouds_whose_squared_distances_leave_float32(target, size):
    bias = oracle.distance(2, 40, 40)
    tensors = features((), 2, 40, 40)
    points, weight = (bias.tensors[name].to(target.device) for name in ("points", "weight"))
    scaled = rpe.Distance(points * size, weight / size)
    output = target.attention(*(x.to(target.device) for x in tensors), bias=scaled)
    expected = scaled_dot_product_attention(*tensors, bias.dense(**bias.tensors))
    torch.testing.assert_close(output.cpu(), expected)
