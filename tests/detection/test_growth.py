"""The fit by which the benchmark calls a worker's memory level."""

import numpy as np
import pytest

from benchmarks.growth import trend

HOURS = 500 + np.arange(1000) / 3600  # the monotonic clock of a host that has been up for weeks


@pytest.mark.parametrize("per_hour", [0, 25, -12])
def test_the_slope_is_found_in_spite_of_dips(per_hour):
    held = 1700 + per_hour * (HOURS - HOURS.mean())
    held[500::25] -= 170  # memory is given back, and only in the second half
    level, slope, error = trend(HOURS, held)
    assert level == pytest.approx(1700, abs=0.1)
    assert slope == pytest.approx(per_hour, abs=0.2)
    assert error < 0.2


def test_the_error_covers_the_true_slope_19_times_in_20():
    rng = np.random.default_rng(0)
    fits = [trend(HOURS, 25 * HOURS + rng.normal(0, 5, HOURS.size)) for _ in range(1000)]
    covered = np.mean([abs(slope - 25) <= error for _, slope, error in fits])
    assert covered == pytest.approx(0.95, abs=0.015)
