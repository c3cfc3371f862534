"""Values and gradients across two and three processes are those of one."""

import contextlib
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from rank_processes import Processes
from rank_scenes import HEADS, SCENES, TOKENS, Scene, compare, share
from torch.utils.checkpoint import checkpoint

import sizegen
from sizegen import rpe
from sizegen._attention import blocks
from sizegen._attention.skipping import limits


def as_if_large(group, *arguments):
    """In many pieces, with no cache, and with every search for tiles."""
    with (
        mock.patch.dict(blocks.PAIRS, cpu=1),
        mock.patch.dict(blocks.BYTES, cpu=1),
        mock.patch.dict(limits.LEAST_PAIRS, cpu=0),
        mock.patch.multiple(limits, LEAST_KEYS=0, FEW_KEYS=0, LEAST_SAVING=0, MOST_KEPT=1),
    ):
        budget = sizegen.set_cache_budget(0)
        try:
            compare(group, *arguments)
        finally:
            sizegen.set_cache_budget(budget)


# What each rank runs, with the proportions of the ranks' rows and of their keys.
WAYS = {
    "two": (compare, (2, 1), (2, 1), torch.float32, "cpu"),
    "three": (compare, (1, 3, 2), (1, 3, 2), torch.float32, "cpu"),
    "empty-and-unaligned": (compare, (3, 0, 2), (0, 1, 2), torch.float32, "cpu"),
    "reference": (compare, (1, 3, 2), (2, 1, 2), torch.float64, "reference"),
    "as-if-large": (as_if_large, (4, 1), (1, 2), torch.float32, "cpu"),
}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=() if row % len(WAYS) == column else pytest.mark.exhaustive)
        for row, name in enumerate(SCENES)
        for column, way in enumerate(WAYS)
    ],
)
def test_values_and_gradients(ranks, name, way):
    function, rows, *others = WAYS[way]
    ranks(len(rows), function, name, rows, *others)


@pytest.mark.parametrize("name", ["causal-grouped", "offset-causal", "masses-lse", "unfused-function"])
def test_in_half_precision(ranks, name):
    ranks(3, compare, name, (1, 3, 2), (1, 3, 2), torch.bfloat16)


def sparse_traffic(group):
    """Rank 0 sends rank 3 both keys and gradients. In between, one has an idle step and the other has work."""
    shares = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [1, 1, 0, 1]])
    visible = shares.bool().repeat_interleave(3, 0).repeat_interleave(3, 1)
    features, rows = torch.randn(3, 2, 12, 4, requires_grad=True), share(12, (1, 1, 1, 1), group)
    outputs = (
        sizegen.distributed.attention(*features[:, :, rows], attn_mask=visible, group=group),
        torch.nn.functional.scaled_dot_product_attention(*features.double(), visible).float(),
    )
    ours, theirs = (torch.autograd.grad(x.square().sum(), features)[0][:, :, rows] for x in outputs)
    torch.testing.assert_close(outputs[0], outputs[1][:, rows])
    torch.testing.assert_close(ours, theirs)


def test_keys_and_gradients_keep_their_order_among_idle_steps(ranks):
    ranks(4, sparse_traffic)


def test_a_group_of_one(ranks):
    ranks(1, compare, "masses-mean", (1,), (1,))


def nothing_anywhere(group):
    for rows, keys in ((0, 0), (0, 3), (3, 0)):
        features = [torch.randn(2, tokens, 4, requires_grad=True) for tokens in (rows, keys, keys)]
        output, lse = sizegen.distributed.attention(*features, group=group, return_lse=True)
        assert torch.equal(output, torch.zeros(2, rows, 4))
        assert torch.equal(lse, torch.full((2, rows), -torch.inf))
        assert not any(gradient.any() for gradient in torch.autograd.grad(output.sum(), features))


def test_no_rows_or_no_keys_on_any_rank(ranks):
    ranks(2, nothing_anywhere)


def every_subset(group, wrap):
    """Without an axis of heads, too."""
    scene, rows = Scene(torch.float32), share(40, (1, 2), group)
    inputs = [scene.fixed(40, 8), scene.fixed(40, 8), scene.fixed(40, 8), scene.fixed(1, 9)]

    def across_ranks(query, key, value, table):
        return sizegen.distributed.attention(
            query[rows], key[rows], value[rows], group=group, bias=rpe.Offset(table)
        )

    for flags in list(itertools.product([False, True], repeat=4))[1:]:
        wanted = [x for x, flag in zip(inputs, flags, strict=True) if x.requires_grad_(flag).requires_grad]
        output = checkpoint(across_ranks, *inputs, use_reentrant=False) if wrap else across_ranks(*inputs)
        expected = sizegen.attention(*inputs[:3], bias=rpe.Offset(inputs[3]), backend="reference")
        gradients = (torch.autograd.grad(x.square().sum(), wanted) for x in (output, expected))
        for leaf, ours, theirs in zip(wanted, *gradients, strict=True):
            own = slice(None) if leaf is inputs[3] else rows
            torch.testing.assert_close(ours[own], theirs[own])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_every_subset_of_gradients(ranks, checkpointed):
    ranks(2, every_subset, checkpointed)


def dropped(group, backend):
    """With equal logits and one-hot values, the output is the mask itself."""
    tokens, rate = 192, 0.25
    rows = share(tokens, (1, 1, 1), group)
    zeros, value = torch.zeros(1, 64, 4), torch.eye(tokens)[None, rows].requires_grad_()
    output = sizegen.distributed.attention(zeros, zeros, value, group=group, dropout_p=rate, backend=backend)
    output.backward(torch.eye(tokens)[None, rows])
    return [(x[0].detach() * tokens * (1 - rate)).numpy() for x in (output, value.grad)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_dropout_is_independent_and_the_same_in_both_passes(ranks, backend):
    kept, in_backward = (
        torch.cat([*map(torch.from_numpy, x)]) for x in zip(*ranks(3, dropped, backend), strict=True)
    )
    torch.testing.assert_close(kept, kept.round())
    torch.testing.assert_close(in_backward.T, kept)
    tiles = kept.view(3, 64, 3, 64).transpose(1, 2).reshape(9, -1)
    assert (tiles.mean(1) - 0.75).abs().max() < 5 * (0.75 * 0.25) ** 0.5 / 64
    assert (tiles.corrcoef() - torch.eye(9)).abs().max() < 5 / 64


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.head = torch.nn.Linear(3, 3 * HEADS * 4), torch.nn.Linear(4, 1)
        self.slope = torch.nn.Parameter(-torch.rand(HEADS))

    def forward(self, points, own, attend, **options):
        query, key, value = self.project(points[own]).view(-1, 3, HEADS, 4).permute(1, 2, 0, 3)
        return self.head(attend(query, key, value, bias=rpe.Distance(points, self.slope), **options))


def with_ddp(group, pool):
    """The manual's recipe."""
    model, points, size = Model(), torch.rand(TOKENS, 3), dist.get_world_size(group)
    loss = model(points, slice(None), sizegen.attention, pool=pool).square().sum()
    expected = torch.autograd.grad(loss, list(model.parameters()))

    for parameter in [model.slope, *(model.head.parameters() if pool else ())]:
        parameter.register_hook(lambda gradient: gradient / size)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    output = wrapped(
        points, share(TOKENS, (1, 3, 2), group), sizegen.distributed.attention, pool=pool, group=group
    )
    (size * output.square().sum()).backward()
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(
            parameter.grad, gradient, rtol=1e-4, atol=1e-5 * float(gradient.abs().max())
        )


@pytest.mark.parametrize("pool", [None, "mean"])
def test_with_distributed_data_parallel(ranks, pool):
    ranks(3, with_ddp, pool)


def on_a_simulated_gpu(group, name):
    import gpu_sim

    with mock.patch.dict(os.environ, SIZEGEN_SELF_CHECK="0"):
        gpu_sim.install(80, assemble=False)
        compare(group, name, (2, 1), (2, 1), torch.float32, "triton")
    return gpu_sim.findings() == []


@pytest.mark.exhaustive
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="a process has either NVIDIA's driver or the simulator's"
)
@pytest.mark.parametrize("name", ["offset-causal", "ragged-few-hops", "functions"])
def test_on_simulated_gpus(tmp_path, name):
    """The simulator replaces a process's driver, so these have processes of their own."""
    pytest.importorskip("triton")
    with contextlib.closing(Processes(2, tmp_path)) as processes:
        assert processes.run(2, on_a_simulated_gpu, name) == [True, True]
