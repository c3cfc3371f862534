"""Coordinates and settings far from the usual: the result is right, or the refusal names the cause."""

import numpy as np
import pytest

from sizegen import domains
from sizegen.experiments import audit, plateau, rank, sweep, transfer, vary, worst_case

POINTS = np.random.default_rng(0).normal(size=(40, 3))
FACES = np.arange(39).reshape(13, 3)
SHAPES = {
    "cloud": domains.PointSet,
    "mesh": lambda points, **more: domains.MeshSurface(points, FACES, **more),
}
HUGE = 10**12


def errors(domain):
    return sweep(domain, sizes=[8, 32], runs=2, reference_size=128).mean_error


@pytest.mark.parametrize("scale", [1e-300, 1e-100, 1e100, 1e300, 5e307])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_scale_of_a_shape_changes_nothing(shape, scale):
    assert errors(SHAPES[shape](POINTS * scale)) == pytest.approx(errors(SHAPES[shape](POINTS)), rel=1e-5)


@pytest.mark.parametrize("height", [1e17 / 3, 1e300])
def test_a_flat_cloud_may_lie_anywhere(height):
    far, near = (domains.PointSet(np.c_[POINTS, np.full(len(POINTS), z)]) for z in (height, 0))
    assert errors(far) == pytest.approx(errors(near), rel=1e-5)


@pytest.mark.parametrize(
    ("points", "message"),
    [(POINTS * 1e300, "overflow float32"), (POINTS * 1e-300, "coincide"), (POINTS + 1e12, "coincide")],
    ids=["large", "small", "far"],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_coordinates_that_are_kept_must_survive_float32(shape, points, message):
    with pytest.raises(ValueError, match=message):
        SHAPES[shape](points, normalise=False)


def test_a_cap_under_which_the_output_vanishes_is_refused():
    with pytest.raises(ValueError, match=r"cap must be at least 2\.3e-13"):
        sweep(cap=1e-16)
    with pytest.raises(ValueError, match=r"cap must be at least 0\.0078 at depth 16"):
        worst_case(cap=1e-3, depth=16)


def pooled(tokens):
    return tokens.features.mean(0)


@pytest.mark.parametrize(
    ("call", "cause", "option"),
    [
        (lambda: rank(lengths=[10**9]), "length = 1000000000", "--lengths"),
        (lambda: rank(sizes=[HUGE]), f"samples = {HUGE}", "--sizes"),
        (lambda: sweep(reference_size=HUGE), f"a reference of {HUGE:,} tokens", "--reference-size"),
        (lambda: sweep(sizes=[HUGE], reference_size=512), f"n = {HUGE}", "--sizes"),
        (lambda: worst_case(reference_size=HUGE), f"a reference of {HUGE:,} tokens", "--reference-size"),
        (lambda: worst_case(restarts=HUGE), f"restarts = {HUGE}", "restarts"),
        (lambda: worst_case(sizes=[HUGE], restarts=9), f"n = {HUGE}", "--sizes"),
        (lambda: vary("depth", restarts=HUGE), f"restarts = {HUGE}", "restarts"),
        (lambda: plateau(test_length=HUGE), f"test_length = {HUGE}", "--test-length"),
        (lambda: audit(pooled, "torus", reference_size=HUGE), f"{HUGE:,} tokens", "reference_size"),
        (lambda: transfer(sizes=[8, 10**7]), "n = 10000000", "--sizes"),
    ],
)
def test_a_lack_of_memory_blames_the_right_option(call, cause, option):
    with pytest.raises(MemoryError, match=f"{cause} needs about .* free; .*{option}"):
        call()
