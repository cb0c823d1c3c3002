import numpy as np
import pytest

from stressd.results.latency import Histogram


def histogram(durations):
    result = Histogram()
    for duration in durations:
        result.observe(int(duration))
    return result


@pytest.mark.parametrize("quantile", [0.5, 0.99])
def test_quantiles_are_near_the_true_ones(quantile):
    durations = np.random.default_rng(1).lognormal(9, 1.5, 5000)
    estimate = histogram(durations).quantile_seconds(quantile) * 1e9
    assert estimate == pytest.approx(np.quantile(durations, quantile), rel=0.1)


def test_the_edges():
    assert Histogram().quantile_seconds(0.5) is None
    assert histogram([10**12]).quantile_seconds(0.5) == pytest.approx(67.1, rel=0.01)
    assert histogram([1, 2000, 3000]).since(histogram([1])) == histogram([2000, 3000])
