"""Bad arguments get an error that names them, and named back ends never fall back."""

import pytest
import torch
from dense_oracle import features

import sizegen
from sizegen import Graph, rpe

ONE, POINTS = torch.ones(1), torch.zeros(5, 3)
WHOLE = torch.tensor([0, 5])
PATH = Graph(torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]]))


class Returns(rpe.Bias):
    def __init__(self, result):
        self.result = result

    def block(self, rows, cols):
        return self.result


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": [1.0]}, "query must be a tensor"),
        ({"query": torch.ones(16)}, "query must have shape"),
        ({"query": torch.ones(2, 5, 16, dtype=torch.int64)}, "query must be floating-point"),
        ({"key": torch.ones(2, 5, 16).half()}, "key is torch.float16"),
        ({"key": torch.ones(2, 5, 8)}, "key has head size 8"),
        ({"key": torch.ones(3, 5, 16)}, "key has 3 heads.*enable_gqa"),
        ({"key": torch.ones(3, 5, 16), "enable_gqa": True}, "key has 3 heads.*multiple"),
        ({"query": torch.ones(2, 2, 5, 16), "value": torch.ones(3, 2, 5, 16)}, "value's batch dimensions"),
        ({"value": torch.ones(2, 4, 16)}, "value has 4 tokens"),
        ({"value": torch.ones(2, 5, 16, device="meta")}, "value is on meta"),
        ({"attn_mask": torch.ones(5, 4)}, "attn_mask.*does not broadcast"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, "attn_mask must be bool or floating"),
        (
            {"attn_mask": torch.ones(5, 5), "ptr": torch.tensor([0, 5])},
            "attn_mask cannot be combined with ptr",
        ),
        ({"dropout_p": 1.5}, "dropout_p"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale must be a number: it gets no gradient"),
        ({"bias": sizegen.nn.Offset(2)}, "call the module"),
        ({"pool": "max"}, "pool must be"),
        ({"weights": torch.ones(4)}, "weights has 4 masses"),
        ({"weights": torch.ones(3, 5)}, "weights.*does not broadcast"),
        ({"weights": -torch.ones(5)}, "weights must be finite and not negative"),
        ({"weights": torch.full((5,), torch.nan)}, "weights must be finite"),
        ({"key_weights": torch.ones(4)}, "key_weights has 4 masses"),
        ({"key_weights": torch.ones(5), "weights": torch.ones(5)}, "cannot be combined"),
        ({"key_ptr": WHOLE}, "key_ptr needs ptr"),
        ({"key_ptr": WHOLE, "ptr": WHOLE, "weights": torch.ones(5)}, "pass key_weights"),
        ({"key_ptr": torch.tensor([0, 4]), "ptr": WHOLE}, "key_ptr must run from 0 to the 5 tokens"),
        ({"key_ptr": torch.tensor([0, 2, 5]), "ptr": WHOLE}, "key_ptr has 2 segments, but ptr has 1"),
        ({"key_ptr": WHOLE.float(), "ptr": WHOLE}, "key_ptr must be int32 or int64"),
        (
            {
                "key_ptr": torch.tensor([0, 0, 5]),
                "ptr": torch.tensor([0, 5, 5]),
                "bias": rpe.ShortestPath(PATH, torch.ones(1, 4)),
            },
            "key_ptr must equal ptr",
        ),
        ({"ptr": torch.tensor([0, 4])}, "ptr must run from 0 to the 5 tokens"),
        ({"ptr": torch.tensor([0, 4, 3, 5])}, r"ptr must not decrease.*ptr\[1\]"),
        ({"ptr": torch.tensor([0.0, 5.0])}, "ptr must be int32 or int64"),
        ({"ptr": torch.tensor([0, 5]), "query": torch.ones(3, 2, 5, 16)}, "with ptr, query must have shape"),
        ({"bias": torch.ones(5, 5)}, "pass a tensor as attn_mask"),
        ({"bias": rpe.Distance(POINTS, torch.ones(3))}, "Distance's weight is for 3 heads"),
        ({"bias": rpe.Distance(POINTS[:4], ONE)}, "Distance's points has 4 rows"),
        ({"bias": rpe.Distance(POINTS, ONE, key_points=POINTS[:4])}, "key_points.*has 4 rows"),
        ({"bias": rpe.Distance(POINTS.to("meta"), ONE)}, "Distance's points is on meta"),
        ({"bias": rpe.LowRank(torch.ones(3, 5, 2), torch.ones(5, 2))}, "LowRank's left.*does not broadcast"),
        ({"bias": rpe.ShortestPath(Graph(torch.tensor([[0], [1]])), torch.ones(1, 4))}, "graph has 2 nodes"),
        ({"bias": rpe.ShortestPath(PATH, torch.ones(1, 4)), "ptr": torch.tensor([0, 2, 5])}, "segment"),
        ({"bias": rpe.RandomWalk(PATH, torch.ones(1, 1)), "ptr": torch.tensor([0, 2, 5])}, "segment"),
        ({"bias": rpe.Bias()}, "must define block"),
        ({"bias": Returns(torch.ones(4, 5))}, "Returns.block.*does not broadcast"),
        (
            {"bias": Returns(torch.ones(5, 5, dtype=torch.bool))},
            "Returns.block must be a tensor of real numbers",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_call_is_refused(backend, arguments, message):
    good = dict(zip(["query", "key", "value"], features((), 2, 5, 5), strict=True))
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        sizegen.attention(**good | arguments, backend=backend)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rpe.Distance(torch.ones(5), ONE), "points must have shape"),
        (lambda: rpe.Distance(POINTS, 1.0), "weight must be a tensor"),
        (lambda: rpe.Distance(POINTS, ONE, key_points=torch.ones(5, 2)), "same number of coordinates"),
        (lambda: rpe.Radial(POINTS, torch.ones(1, 1), 1.0), "at least 2 knots"),
        (lambda: rpe.Radial(POINTS, torch.ones(1, 4), 0.0), "cutoff must be positive"),
        (lambda: rpe.LowRank(torch.ones(5, 2), torch.ones(5, 3)), "same rank"),
        (lambda: rpe.Offset(torch.ones(1, 4)), "odd number of columns"),
        (lambda: rpe.Offset(torch.ones(1, 3), query_start=1.5), "query_start must be an integer"),
        (lambda: rpe.Offset(torch.ones(1, 3)).block(slice(0, 2), slice(None)), "cols must be a slice"),
        (lambda: rpe.Offset(torch.ones(1, 3)).block(slice(0, 6, 2), slice(0, 2)), "rows must be a slice"),
        (
            lambda: rpe.RandomWalk(PATH, torch.ones(1, 1)).block(slice(-2, 5), slice(0, 2)),
            "rows must be a slice",
        ),
        (lambda: rpe.RandomWalk(PATH, torch.ones(1, 2)), "weight has 2 columns"),
        (lambda: rpe.RandomWalk(PATH, torch.ones(1, 1), 3), "steps must be a sequence"),
        (lambda: rpe.RandomWalk(PATH, torch.ones(1, 1), (-1,)), "none below 0"),
        (lambda: rpe.ShortestPath(torch.ones(2, 4), torch.ones(1, 4)), "graph must be a sizegen.Graph"),
        (lambda: rpe.ShortestPath(PATH, torch.ones(1, 1)), "at least 2 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_encoding_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_mask_is_refused(layout):
    with pytest.raises(TypeError, match="attn_mask must be a real, strided tensor"):
        sizegen.attention(*features((), 2, 5, 5), torch.eye(5).to_sparse(layout=layout))


def test_named_back_end_says_why_it_cannot_run():
    tensors = features((), 1, 5, 5, dtype=torch.float64)
    for backend in ("cpu", "triton"):
        with pytest.raises(RuntimeError, match=f"backend='{backend}' cannot run.*float64"):
            sizegen.attention(*tensors, backend=backend)
    with pytest.raises(ValueError, match="backend must be"):
        sizegen.attention(*tensors, backend="cuda")
    assert sizegen.attention(*tensors).dtype == torch.float64


def test_second_derivative_of_the_reference_is_right():
    def attend(q, k, v, points, weight):
        return sizegen.attention(q, k, v, bias=rpe.Distance(points, weight), pool="mean")

    tensors = (*features((), 1, 4, 4, 2), torch.rand(4, 2), torch.randn(1))
    assert torch.autograd.gradgradcheck(attend, [x.double().requires_grad_() for x in tensors])
