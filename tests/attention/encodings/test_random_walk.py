import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import sizegen
from sizegen import rpe


class TestRandomWalk(suites.BuiltIn):
    make = staticmethod(oracle.random_walk)

    @pytest.mark.parametrize(
        "settings", [{"steps": (0, 1, 2, 5, 2), "degree": 12}, {"steps": (1,), "degree": 1}], ids=str
    )
    def test_unusual_sizes(self, target, settings):
        check(target, *features((), 2, 150, 150), self.make(2, 150, 150, **settings))


def test_ragged_batch_of_weighted_graphs(target):
    edges, weights = torch.tensor([[0, 0, 2, 2, 3], [0, 1, 3, 4, 2]]), torch.tensor([1.0, 3, 1, 4, 9])
    graph = sizegen.Graph(edges, weight=weights, directed=True)
    walk = torch.zeros(5, 5).index_put((*edges,), torch.tensor([2 / 4, 6 / 4, 3 / 5, 12 / 5, 3]))
    bias = oracle.Encoding(
        {"weight": torch.randn(2, 1)},
        lambda weight: rpe.RandomWalk(graph.to(weight.device), weight, (1,)),
        lambda weight: weight[..., None] * walk,
    )
    check(target, *features((), 2, 5, 5), bias, ptr=torch.tensor([0, 2, 5]))


@pytest.mark.parametrize("streamed", [False, True])
def test_sparse_walks_on_one_back_end_after_another(fast, streamed, request):
    """The C++ kernels take walks this sparse as lists, which must not reach a back end that cannot read them."""
    if streamed:
        request.getfixturevalue("small_blocks")
    tensors, bias = features((), 1, 260, 260), oracle.random_walk(1, 260, 260, steps=(2,), degree=2)
    sizegen.attention(*tensors, bias=bias.make(**bias.tensors), backend="cpu")
    check(fast, *tensors, bias, wanted=[])


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("dtype", oracle.HALF_DTYPES, ids=str)
def test_large_entries_do_not_magnify_the_rounding_of_half_precision(target, dtype, pool):
    """Entries reach n, and the weight's gradient is float32, so it should err by far less than a half's rounding."""
    nodes = 256 if target.simulated else 1024
    bias = oracle.random_walk(2, nodes, nodes, steps=(3,), degree=2)
    tensors = features((), 2, nodes, nodes, dtype=dtype)
    weight = torch.ones(2, 1, requires_grad=True)
    output = target.attention(
        *(x.to(target.device) for x in tensors), bias=bias.make(weight.to(target.device)), pool=pool
    )
    upstream = torch.randn(output.shape).to(dtype)

    def by_sdpa(dtype):
        with sdpa_kernel(SDPBackend.MATH):
            rows = scaled_dot_product_attention(*(x.to(dtype) for x in tensors), bias.dense(weight.to(dtype)))
        return torch.autograd.grad(rows if pool is None else rows.mean(1), weight, upstream.to(dtype))[0]

    (gradient,) = torch.autograd.grad(output, weight, upstream.to(target.device))
    exact = by_sdpa(torch.float64)
    allowed = 4 * (by_sdpa(torch.float32) - exact).abs().max() + torch.finfo(dtype).eps * exact.abs().max()
    assert (gradient - exact).abs().max() <= allowed
