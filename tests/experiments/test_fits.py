import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sizegen.experiments._results.fits import fit_power_law, mean_interval

SIZES = [64, 128, 256, 512, 1024]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(-2, 2), st.floats(1e-6, 1e6))
def test_an_exact_power_law_is_recovered(slope, factor):
    fit = fit_power_law({n: [factor * n**slope] for n in SIZES})
    assert fit.slope == pytest.approx(slope, abs=1e-9)
    assert fit(5000) == pytest.approx(factor * 5000.0**slope)
    assert fit.slope_interval is None


def test_the_fit_is_least_squares_on_log_means():
    rng = np.random.default_rng(0)
    samples = {n: rng.random(3 + index) for index, n in enumerate(SIZES)}
    expected = stats.linregress(np.log(SIZES), [np.log(samples[n].mean()) for n in SIZES])
    fit = fit_power_law(samples)
    assert (fit.slope, fit.intercept) == pytest.approx((expected.slope, expected.intercept))


@pytest.mark.parametrize("runs", [2, 4, 16])
def test_intervals_cover_the_truth_95_times_in_100(runs):
    rng, trials = np.random.default_rng(runs), 300
    slopes = means = 0
    for _ in range(trials):
        # The norm of a Gaussian vector, as a sweep's errors are.
        samples = {n: np.linalg.norm(rng.normal(size=(runs, 3)), axis=1) * n**-0.4 for n in SIZES}
        low, high = fit_power_law(samples).slope_interval
        slopes += low < -0.4 < high
        low, high = mean_interval(samples[64])
        means += low < stats.chi(3).mean() * 64**-0.4 < high
    assert stats.binomtest(slopes, trials, 0.95).pvalue > 1e-3
    assert stats.binomtest(means, trials, 0.95).pvalue > 1e-3


def test_what_cannot_be_fitted_gives_none():
    assert fit_power_law({64: [1.0, 2.0]}) is None
    assert fit_power_law({64: [1.0, 2.0], 128: [0.0, 0.0]}) is None
    assert fit_power_law({64: [1.0, 2.0], 128: [0.0, 1.0]}).slope_interval is None
    assert mean_interval([1.0]) is None
