"""One step of training on forces, on the CPU: the energy, its gradient in the points, and that one's gradients."""

import functools
import math

import pytest
import torch
from cpu_problems import assert_agree
from local_problems import NEIGHBOURS, empty_cache, features
from memory import megabytes_added

import sizegen
from sizegen import rpe

HEADS, KNOTS = 4, 16


def force_step(attend, points, *others):
    energy = attend(points, *others).square().sum()
    (forces,) = torch.autograd.grad(energy, points, create_graph=True)
    return [forces.detach(), *torch.autograd.grad(forces.square().sum(), (points, *others))]


def by_distance(points, weight, *qkv):
    return sizegen.attention(*qkv, bias=rpe.Distance(points, weight))


def dense_by_distance(points, weight, query, key, value):
    """Plain torch, with no more care than the diagonal needs."""
    squared = sum((axis[:, None] - axis).square() for axis in points.T)
    eye = torch.eye(len(points))
    bias = weight[:, None, None] * ((squared + eye).sqrt() - eye)
    return (query / math.sqrt(query.shape[-1]) @ key.mT + bias).softmax(-1) @ value


def cloud(tokens):
    qkv = features(tokens, HEADS, training=True)
    return [torch.rand(tokens, 3, requires_grad=True), -torch.linspace(1, 4, HEADS).requires_grad_(), *qkv]


def within_a_cutoff(points, table, *qkv):
    empty_cache()
    return sizegen.attention(*qkv, bias=rpe.Within(points, 1.0, smooth=True) + rpe.Radial(points, table, 1.0))


def in_a_crystal(points, table, *qkv):
    empty_cache()
    cell = side_for(len(points)) * torch.eye(3)
    radial = rpe.Radial(points, table, 1.0, cell=cell, interpolation="cubic")
    return sizegen.attention(*qkv, bias=rpe.Within(points, 1.0, smooth=True, cell=cell) + radial)


def by_a_function(points, table, *qkv):
    def score_mod(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) + table[h, 0] * (points[i] - points[j]).square().sum()

    empty_cache()
    return sizegen.attention(*qkv, bias=rpe.Within(points, 1.0, smooth=True), score_mod=score_mod)


def side_for(count):
    """Of a cube in which each atom has 64 neighbours."""
    return (count * 4 / 3 * math.pi / NEIGHBOURS) ** (1 / 3)


def atoms(count):
    points = (side_for(count) * torch.rand(count, 3)).requires_grad_()
    return [points, torch.randn(HEADS, KNOTS, requires_grad=True), *features(count, HEADS, training=True)]


def test_against_dense_torch(race, best_time, report):
    ours, dense = (
        functools.partial(force_step, own, *cloud(4096)) for own in (by_distance, dense_by_distance)
    )
    results = []
    report("MB, dense torch", megabytes_added(lambda: results.append(dense())))
    assert_agree(ours(), results[0])
    race(ours, {"dense torch": best_time(dense, 1)}, target=1, rounds=2)


def test_memory(measured, report):
    force_step(by_distance, *cloud(100))  # loads what a first call needs
    result, seconds, megabytes = measured(
        functools.partial(force_step, by_distance, *cloud(12_000)), rounds=1
    )
    assert all(gradient.isfinite().all() for gradient in result)
    report("seconds", seconds)
    report("MB", megabytes, at_most=500)


@pytest.mark.parametrize("attend", [within_a_cutoff, in_a_crystal, by_a_function])
def test_time_is_linear_under_a_cutoff(attend, timed, best_time, report):
    few, many = (functools.partial(force_step, attend, *atoms(count)) for count in (8_000, 64_000))
    seconds = best_time(few, 2), timed(many, 1)
    report("seconds, 8,000 atoms", seconds[0])
    report("seconds, 64,000 atoms", seconds[1])
    report("exponent of the time", math.log(seconds[1] / seconds[0], 8), at_most=1.15)
