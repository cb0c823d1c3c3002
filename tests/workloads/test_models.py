"""The workloads' inputs and expected answers, against their definitions."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stressd.workloads import atomics, device_flags, memset, thread_ids

intervals = st.tuples(st.integers(1, 30), st.integers(0, 8)).map(lambda p: (p[0], sum(p)))
seeds = st.integers(0, 2**32)


def fake_round(seed, **fields):
    return SimpleNamespace(rng=np.random.default_rng(seed), **fields)


@given(
    st.lists(st.tuples(st.sampled_from(device_flags.SCHEDULES), intervals), min_size=1, max_size=8),
    st.lists(intervals, min_size=1, max_size=5),
)
def test_the_race_allows_exactly_the_writes_that_were_not_overwritten(writes, reads):
    def allowed(read):
        return {
            value
            for value, (start, end) in writes
            if start <= read[1]
            and not any(other[0] > end and other[1] < read[0] for _, other in writes)
        }

    values, times = zip(*writes, strict=True)
    legal = device_flags.History(np.array(values), *np.array(times).T).legal(*np.array(reads).T)
    assert legal.tolist() == [sum(1 << value for value in allowed(read)) for read in reads]


@given(seeds, st.integers(0, 100))
def test_a_sequence_of_flags_has_all_16_and_never_repeats_a_schedule(seed, length):
    round = fake_round(seed, state=device_flags.State(0, device_flags.VALID))
    values, _ = device_flags.sequence(round, length)
    assert len(set(values.tolist())) == 16
    assert np.diff(values & 7).all()


def test_memset_values_span_their_type_and_never_repeat():
    values = memset.fresh_values(fake_round(1), (4, 5000), np.dtype(np.uint8))
    assert np.diff(values).all()
    assert len(np.unique(values)) == 256


@given(seeds, st.integers(1, 20000), st.integers(16, 5000), st.booleans())
def test_lifetimes_cover_every_memset_once(seed, count, every, shared):
    round = fake_round(seed, options=SimpleNamespace(remake_every=every))
    runs = [range(*pair) for pair in memset.lifetimes(round, count, shared)]
    assert all(runs)
    assert [n for run in runs for n in run] == list(range(count))
    every = max(every * (1 if shared else 4), count // memset.REMAKES_MAX)
    assert 0.9 * count / every - 2 < len(runs) - 1 < count / every + 1


@given(seeds, st.sampled_from(["f4", "f8"]))
def test_a_float_flood_never_stops_growing(seed, dtype):
    start, step = atomics.exact_progression(np.random.default_rng(seed), np.dtype(dtype))
    last = start + np.array(atomics.TICKETS_MAX - 1, dtype) * step
    assert int(last[0] / step[0]) == int(start[0] / step[0]) + atomics.TICKETS_MAX - 1
    assert (last + step) - last == step


def test_the_18_shapes():
    assert [
        *((x, 1, 1) for x in (32, 64, 128, 256, 512, 1024)),
        *((x, 2, 1) for x in (16, 32, 64, 128, 256, 512)),
        *((x, 2, 2) for x in (8, 16, 32, 64, 128, 256)),
    ] == thread_ids.SHAPES


@pytest.mark.parametrize("limits", [(1024, 1024, 64), (3, 2, 1)])
def test_random_shapes_stay_within_the_limits_and_include_odd_ones(limits):
    rng = np.random.default_rng(1)
    shapes = np.array([thread_ids.random_shape(rng, limits, 1024) for _ in range(500)])
    assert ((shapes >= 1) & (shapes <= limits)).all()
    assert shapes.prod(axis=1).max() <= 1024
    assert ((shapes % 2 == 1) & (shapes > 1)).any()
