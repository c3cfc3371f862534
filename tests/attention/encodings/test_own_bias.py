import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features
from torch.nn.functional import scaled_dot_product_attention

import sizegen
from sizegen import rpe


class TestUsersBias(suites.Any):
    make = staticmethod(oracle.custom)


def test_cross_attention(target):
    check(target, *features((2,), 2, 43, 111), oracle.custom(1, 43, 111))


class DoubledBlock(rpe.Offset):
    def block(self, rows, cols):
        return 2 * super().block(rows, cols)


class DoubledInside(rpe.Offset):
    def _block(self, rows, cols, dtype):
        return 2 * super()._block(rows, cols, dtype)


class DoubledFormula(rpe.Offset):
    @staticmethod
    def _formula(*arguments, **operands):
        return 2 * rpe.Offset._formula(*arguments, **operands)


def doubled_instance(table):
    bias = rpe.Offset(table)
    bias.block = rpe.Offset(2 * table).block
    return bias


@pytest.mark.parametrize("make", [DoubledBlock, DoubledInside, DoubledFormula, doubled_instance])
def test_a_changed_formula_is_the_one_that_runs(target, make):
    *tensors, table = (x.to(target.device) for x in (*features((), 2, 9, 9), torch.randn(2, 5)))
    expected = target.attention(*tensors, bias=rpe.Offset(2 * table))
    torch.testing.assert_close(target.attention(*tensors, bias=make(table)), expected)


def test_a_subclass_that_keeps_the_formula_is_fused(monkeypatch):
    class Alibi(rpe.Distance):
        def __init__(self, tokens):
            super().__init__(torch.arange(tokens)[:, None], torch.tensor([-0.5]))

    tensors = features((), 1, 9, 9)
    expected = scaled_dot_product_attention(*tensors, Alibi(9).block(slice(None), slice(None)))
    monkeypatch.setattr(rpe.Distance, "_formula", None)
    torch.testing.assert_close(sizegen.attention(*tensors, bias=Alibi(9)), expected)


class WaveModule(torch.nn.Module, oracle.Wave):
    def __init__(self, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("make", [oracle.Wave, WaveModule])
def test_attributes_reassigned_between_the_passes(backend, ragged, make, request):
    """At a frequency of 0 the bias is the same for any phases, but its gradient is not."""
    tensors, own = features((), 1, 150, 150), oracle.custom(1, 150, 150).tensors
    options = {"backend": backend, "ptr": torch.tensor([0, 70, 150]) if ragged else None}
    own["frequency"] = torch.zeros(1, requires_grad=True)

    def gradient(later_phase):
        bias = make(**own)
        output = sizegen.attention(*tensors, bias=bias, **options)
        bias.col_phase = later_phase
        result = torch.autograd.grad(output.square().sum(), own["frequency"])
        assert bias.col_phase is later_phase
        return result

    expected = gradient(own["col_phase"])
    torch.testing.assert_close(gradient(torch.randn(150)), expected)
    request.getfixturevalue("small_blocks")
    torch.testing.assert_close(gradient(torch.randn(150)), expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_change_that_cannot_be_undone_is_an_error(backend):
    class Closure(rpe.Bias):
        def block(self, rows, cols):
            return scores[cols]

    q, k, v = features((), 1, 150, 150)
    scores = torch.randn(150)
    loss = sizegen.attention(q.requires_grad_(), k, v, bias=Closure(), backend=backend).sum()
    scores = scores.nextafter(scores + 1)  # as sums by atomics may differ
    loss.backward(retain_graph=True)
    scores = scores.flip(0)
    with pytest.raises(RuntimeError, match="other values in the backward pass"):
        loss.backward()


class Indexed(rpe.Bias):
    """Reads its tensors in the ways that users do."""

    def __init__(self, points, phases):
        self.points, self.phases = points, phases

    def block(self, rows, cols):
        gaps = (self.points[rows, None] - self.points[None, cols]).sum(-1)
        phases = self.phases[..., rows, None] * self.phases[:, None, cols.start : cols.stop]
        return gaps.sin() + phases + self.points[:, 0][cols] + self.points[rows, [1]] + self.phases[0, :1]


@pytest.mark.parametrize("pool", [None, "mean"])
def test_many_segments(target, pool):
    bounds = torch.cat([torch.tensor([0, 0]), torch.randint(90, (40,)).sort().values, torch.tensor([90])])
    tensors = {"points": torch.rand(90, 3), "phases": torch.randn(2, 90)}
    bias = oracle.Encoding(tensors, Indexed, lambda **t: Indexed(**t).block(slice(0, 90), slice(0, 90)))
    check(target, *features((), 2, 90, 90), bias, ptr=bounds, pool=pool)
