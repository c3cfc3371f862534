"""`Within` and `Window` as modules: inside a model, they hide what a mask would hide."""

import math
import pickle

import pytest
import torch

import sizegen
from sizegen import nn

TOKENS, WIDTH = 40, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def transformer(*encodings, **options):
    return nn.Transformer(3, WIDTH, 2, num_heads=2, encodings=encodings, **options)


def assert_same_as_torch(bias, mask, query, key):
    theirs = torch.nn.MultiheadAttention(WIDTH, 2).double()
    ours = nn.MultiheadAttention(WIDTH, 2)
    ours.load_state_dict(theirs.state_dict())
    output = ours(query, key, key, bias=bias)[0]
    expected = theirs(query.double(), key.double(), key.double(), attn_mask=mask)[0]
    torch.testing.assert_close(output, expected.float())
    gradients = (
        torch.autograd.grad(result.square().sum(), module.in_proj_weight)[0].float()
        for module, result in [(ours, output), (theirs, expected)]
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("smooth", [False, True])
def test_within_in_cross_attention_is_a_mask(smooth):
    key_points = torch.rand(TOKENS, 2)
    points = key_points[:15] + 0.05
    lengths = torch.cdist(points.double(), key_points.double())
    inside = 2 * (math.pi * lengths / 0.6).cos().log() if smooth else 0 * lengths
    assert_same_as_torch(
        nn.Within(0.3, smooth=smooth)(points, key_points),
        inside.where(lengths <= 0.3, -math.inf),
        torch.randn(15, WIDTH),
        torch.randn(TOKENS, WIDTH),
    )


@pytest.mark.parametrize("start", [0, 25])
def test_window_is_a_mask(start):
    x = torch.randn(TOKENS, WIDTH)
    offsets = torch.arange(TOKENS) - torch.arange(start, TOKENS)[:, None]
    assert_same_as_torch(nn.Window(5, 2)(start), (offsets < -5) | (offsets > 2), x[start:], x)


@pytest.mark.parametrize("encoding", [nn.Within(2.5), nn.Window(2, 2)], ids=repr)
def test_each_layer_widens_what_a_token_sees(encoding):
    x = torch.randn(TOKENS, 3, requires_grad=True)
    inputs = {"points": torch.arange(TOKENS).float()[:, None]} if isinstance(encoding, nn.Within) else {}
    output = transformer(encoding, depth=3, pool=None)(x, **inputs)
    (gradient,) = torch.autograd.grad(output[20].sum(), x)
    assert gradient.any(1).nonzero()[:, 0].tolist() == list(range(14, 27))


@pytest.mark.parametrize("pool", [None, "mean"])
def test_a_ragged_batch_is_its_clouds_one_by_one(pool):
    model = transformer(nn.Within(0.4, smooth=True), nn.Window(None, 6), pool=pool)
    x, points, lengths = torch.randn(TOKENS, 3), torch.rand(TOKENS, 2), [1, 24, 15]
    alone = [model(own, points=at) for own, at in zip(x.split(lengths), points.split(lengths), strict=True)]
    together = model(x, points=points, ptr=torch.tensor([0, *lengths]).cumsum(0))
    torch.testing.assert_close(together, torch.vstack(alone))


def test_a_large_cloud_is_ordered_once_for_all_layers(monkeypatch):
    trees, orders = sizegen._attention.skipping.trees, []
    monkeypatch.setattr(trees, "kd_order", lambda *x, run=trees.kd_order: orders.append(1) or run(*x))
    model = transformer(nn.Within(0.05), nn.Distance(2), depth=3, pool=None)
    x, points = torch.randn(3000, 3), torch.rand(3000, 2)
    output = model(x, points=points)
    output.sum().backward()
    assert orders == [1]
    reached = (points - points[0]).norm(dim=1) <= 0.16  # three layers reach three radii
    torch.testing.assert_close(output[0], model(x[reached], points=points[reached])[0])


def test_pickling_keeps_the_settings_and_the_state_dict_has_none():
    model = transformer(nn.Within(0.4, smooth=True), nn.Window(None, 6))
    x, points = torch.randn(TOKENS, 3), torch.rand(TOKENS, 2)
    copy = pickle.loads(pickle.dumps(model))
    assert torch.equal(copy(x, points=points), model(x, points=points))
    assert "Within(radius=0.4, smooth=True)" in repr(copy) and "Window(left=None, right=6)" in repr(copy)
    assert model.state_dict().keys() == transformer().state_dict().keys()


@pytest.mark.parametrize(
    ("module", "arguments", "error", "message"),
    [
        (nn.Within, [-1], ValueError, "at least 0"),
        (nn.Within, [math.nan], ValueError, "at least 0"),
        (nn.Within, [torch.tensor(1.0)], TypeError, "not a tensor"),
        (nn.Window, [-1, -1], ValueError, "is empty"),
        (nn.Window, [1.5, 0], TypeError, "left must be an integer"),
    ],
)
def test_bad_settings_are_refused_at_once(module, arguments, error, message):
    with pytest.raises(error, match=message):
        module(*arguments)
