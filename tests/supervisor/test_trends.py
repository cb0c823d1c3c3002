"""Leaks and drift: seeded histories through the real watch, then the real command."""

import math
from collections import Counter

import numpy as np
import pytest

from stressd.model.counts import STEPS_PER_DOUBLING, CaseCounts
from stressd.model.health.limits import HealthSettings
from stressd.model.health.trends import LeakDetector
from stressd.model.latency import BOUNDS_NS, Histogram
from stressd.model.settings import Settings
from stressd.supervisor.trends import TrendMonitor
from support.command import until
from support.runs import passing

MB, WINDOW = 1 << 20, 60
seeds = pytest.mark.parametrize("seed", range(4))


def new_watch(**limits):
    (gpu,) = passing(1, workloads=("work",)).gpus
    gpu.workloads["work"].counts.cases.clear()
    gpu.health.values["other_processes"] = 0
    return gpu, TrendMonitor(gpu, Settings(health=HealthSettings(**limits)))


def watch_memory(seed, curve, windows, resource="host_memory_bytes", each_window=None):
    """The curve's megabytes, with jitter, and bursts far larger than any threshold."""
    rng, (gpu, watch), found = np.random.default_rng(seed), new_watch(), []
    growth = gpu.trends.growth[resource] = LeakDetector()
    for window in range(1, windows + 1):
        for noise in (rng.normal(0, 4, 4) + 500 * rng.permutation([0, 0, 1, 1])).tolist():
            growth.observe(MB * (800 + curve(window) + noise))
        if each_window:
            each_window(gpu, window)
        found += [(window, breach.rule) for breach in watch.tick(window * WINDOW)]
    return found, growth


@seeds
@pytest.mark.parametrize(
    ("start", "mb_a_window", "by"), [(0, 20, 16), (3000, 20, 3016), (0, 1 / 60, 10080)]
)
def test_a_leak_is_caught_with_its_slope_be_it_fast_late_or_a_megabyte_an_hour(
    seed, start, mb_a_window, by
):
    found, growth = watch_memory(seed, lambda n: mb_a_window * max(n - start, 0), by)
    assert found[0][0] > start
    assert {rule for _, rule in found} == {"host_memory_leak"}
    assert growth.per_second == pytest.approx(mb_a_window * MB / WINDOW, rel=0.25)


@seeds
@pytest.mark.parametrize(
    "curve",
    [
        lambda n: 0,
        lambda n: 2000 * (1 - math.exp(-n / 3)),
        lambda n: 100 * min(n, 8),
        lambda n: 500 * (n > 40) + 500 * (n > 44),
        lambda n: 300 * (n // 7 % 2),
        lambda n: 30 * (n % 6),
    ],
    ids=["noise", "warm-up", "a cache that fills", "two steps", "rotation", "collected garbage"],
)
def test_what_is_no_leak(seed, curve):
    assert watch_memory(seed, curve, 2000)[0] == []


def test_noise_does_not_make_a_leak_of_a_warm_up():
    def warm_up(window):
        return 2000 * (1 - math.exp(-window / 3))

    assert [seed for seed in range(200) if watch_memory(seed, warm_up, 40)[0]] == []


def test_another_process_and_a_restart_are_not_the_workers_growth():
    def share(gpu, window):
        gpu.health.values["other_processes"] = window % 3 == 0

    def restart(gpu, window):
        gpu.restarts = window // 10

    assert watch_memory(0, lambda n: 20 * n, 100, "device_memory_bytes", share)[0] == []
    assert watch_memory(0, lambda n: 20 * n, 100, "device_memory_bytes")[0]
    assert watch_memory(0, lambda n: 200 * (n // 10), 100, each_window=restart)[0] == []


def histogram(durations_ns):
    indices, counts = np.unique(np.searchsorted(BOUNDS_NS, durations_ns), return_counts=True)
    return Histogram(dict(zip(indices.tolist(), counts.tolist(), strict=True)))


def steps(durations_ns):
    return Counter(np.round(STEPS_PER_DOUBLING * np.log2(durations_ns)).astype(int).tolist())


def watch_pace(seed, slowdown, windows, turn_windows=1, **settings):
    """Two cases take turns, and one's calls are 100 times the other's. Some rounds stall."""
    rng, (gpu, watch), found = np.random.default_rng(seed), new_watch(**settings), []
    counts = gpu.workloads["work"].counts
    cases = [(counts.case("quick"), 1e4), (counts.case("slow"), 1e6)]
    for window in range(1, windows + 1):
        case, call_ns = cases[window // turn_windows % 2]
        call_ns *= slowdown(window) * rng.uniform(0.85, 1.15)
        rounds = 1000 * call_ns * rng.lognormal(0, 0.7, 30) + 2e9 * (rng.random(30) < 0.05)
        case.rounds += len(rounds)
        case.add(CaseCounts(durations=steps(rounds)))
        calls = histogram(call_ns * rng.lognormal(0, 1, 300))
        counts.call_latency.setdefault("cuCall", Histogram()).add(calls)
        found += [(window, breach) for breach in watch.tick(window * WINDOW)]
    return found, gpu.trends


@seeds
@pytest.mark.parametrize("slowdown", [lambda n: 3 if n > 100 else 1, lambda n: 1 + n / 70])
def test_a_slowdown_is_caught_be_it_sudden_or_creeping(seed, slowdown):
    found, trends = watch_pace(seed, slowdown, 200)
    assert {breach.rule for _, breach in found} == {"latency_drift", "throughput_drift"}
    latency, throughput = (trends.drift["work"][measure] for measure in ("latency", "throughput"))
    assert latency.ratio == pytest.approx(3.1, rel=0.25)
    assert throughput.ratio == pytest.approx(1 / 3.1, rel=0.35)
    assert latency.per_hour == pytest.approx(2.1 / (186 / 60), rel=0.35)
    assert throughput.per_hour < 0


@seeds
@pytest.mark.parametrize(
    ("slowdown", "turn_windows"),
    [
        (lambda n: 1, 1),
        (lambda n: 1, 12),
        (lambda n: 0.2 if n <= 4 else 1, 1),
        (lambda n: 5 if n <= 4 else 1, 1),
        (lambda n: 10 if n % 100 in (50, 51, 52) else 1, 1),
    ],
    ids=["noise", "slow rotation", "a cold card", "a slow start", "passing trouble"],
)
def test_what_is_no_drift(seed, slowdown, turn_windows):
    found, trends = watch_pace(seed, slowdown, 600, turn_windows)
    assert found == []
    assert trends.drift["work"].keys() == {"latency", "throughput"}
    assert "latency_drift in idle" in trends.summary(["work", "idle"]).not_judged


def watch_waiting_rounds(seed, slowdown, windows):
    """As in an H200's burn-in: 25 rounds a minute of 2 ms, of which 45% wait for about 100 ms."""
    rng, (gpu, watch), found = np.random.default_rng(seed), new_watch(), []
    case = gpu.workloads["work"].counts.case("only")
    for window in range(1, windows + 1):
        rounds = np.where(rng.random(25) < 0.45, 1e8, 2e6) * rng.lognormal(0, 0.4, 25)
        case.add(CaseCounts(durations=steps(rounds * slowdown(window))))
        found += watch.tick(window * WINDOW)
    return found


def test_rounds_that_wait_for_other_workloads_by_chance_are_no_drift():
    assert [seed for seed in range(30) if watch_waiting_rounds(seed, lambda n: 1, 1000)] == []


@seeds
def test_even_those_rounds_show_a_large_slowdown(seed):
    assert watch_waiting_rounds(seed, lambda n: 30 if n > 20 else 1, 100)


@seeds
@pytest.mark.parametrize(("slowdown", "stalls"), [(2, 6), (3, 6), (1, 12)])
def test_stalls_do_not_hide_a_slowdown_and_a_steady_case_does_not_stand_in(seed, slowdown, stalls):
    rng, (gpu, watch), found = np.random.default_rng(seed), new_watch(), []
    for window in range(1, 15):
        for case in ("steady", "erratic"):
            rounds = 2e6 * rng.lognormal(0, 0.03, 20)
            if case == "erratic" and window > 9:
                rounds *= slowdown * np.where(np.arange(20) < stalls, 100, 1)
            gpu.workloads["work"].counts.case(case).add(CaseCounts(durations=steps(rounds)))
        found += watch.tick(window * WINDOW)
    assert [breach.rule for breach in found] == ["throughput_drift"]
    assert gpu.trends.drift["work"]["throughput"].subject == "erratic"


@pytest.mark.parametrize(
    ("slowdown", "factor", "drifts"), [(1.6, 1.5, True), (1.42, 1.5, False), (1.05, 1.2, False)]
)
def test_steady_rounds_are_judged_finely(slowdown, factor, drifts):
    for round_ns in np.geomspace(1e7, 2e7, 20):
        (gpu, watch), found = new_watch(drift_factor=factor), []
        for window in range(1, 20):
            rounds = [round_ns * (slowdown if window > 10 else 1)] * 30
            gpu.workloads["work"].counts.case("only").add(CaseCounts(durations=steps(rounds)))
            found += watch.tick(window * WINDOW)
        assert bool(found) == drifts


def test_the_ceiling_holds_for_each_window_and_its_excuse_ends_with_the_other_process():
    (gpu, watch), found = new_watch(latency_ceiling_seconds=0.1), []
    case = gpu.workloads["work"].counts.case("only")
    for window, (slow, others) in enumerate([(11, 0), (10, 0), (11, 1), (11, 1), (11, 0)], 1):
        case.add(CaseCounts(calls=1000, slow_calls=slow))
        gpu.health.values["other_processes"] = others
        watch.tick(window * WINDOW - 30)
        gpu.health.values["other_processes"] = 0
        found += [(window, breach.excused) for breach in watch.tick(window * WINDOW)]
    assert found == [(1, False), (3, True), (5, False)]


QUICK = "--workloads=memset", "--set=memset.cases=dense", "--set=health.window_seconds=0.5"
QUICK += ("--set=memset.duty=1",)  # a window needs enough rounds to be judged


@pytest.mark.long
def test_injected_leaks_fail_or_warn_with_their_slope(stressd):
    run = stressd(*QUICK, "--inject=leak")
    until(lambda: "descriptors grew" in run.err and "device memory grew" in run.err)
    run.until_metric("stressd_warnings_total", rule="host_memory_leak")
    assert run.metric("stressd_worker_descriptors_slope")[0] > 0
    (gpu,) = run.stop(1).report["gpus"]
    failed = {failure["details"]["rule"] for failure in run.report["failures"]}
    assert failed == {"descriptor_leak", "device_memory_leak"}
    assert gpu["trends"]["growth"]["device_memory_bytes"]["per_hour"] > 0
    assert "an hour" in gpu["warnings"]["host_memory_leak"]["first_message"]


@pytest.mark.long
def test_an_injected_slowdown_fails_the_run_if_the_settings_say_so(stressd):
    run = stressd(*QUICK, "--inject=slow:after=8s", "--set=health.fail=throughput_drift")
    run.until_metric("stressd_warnings_total", rule="latency_drift")
    run.until_metric("stressd_failures_total", kind="slow")
    assert run.metric("stressd_drift_ratio", measure="throughput")[0] < 1 / 1.5
    assert run.stop(1).report["failures"][0]["details"] == {"rule": "throughput_drift"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("argument", "status", "text"),
    [
        ("--set=health.latency_ceiling_seconds=1us", 1, "over the ceiling of 1 us"),
        ("--set=health.latency_ceiling_seconds=30s", 0, "the run was too short to judge them"),
        ("--set=health.fail=host_memory_leak", 3, "too little to judge it by"),
        ("--inject=leak", 3, "it takes a run of over 1m10s"),
    ],
)
def test_a_short_run(stressd, argument, status, text):
    assert text in stressd("--workloads=memset", "--duration=1s", argument).expect(status).out


def test_a_groups_drift_is_neither_judged_nor_missed():
    (gpu,) = passing(1, workloads=("memset", "collectives")).gpus
    watch, found = TrendMonitor(gpu, Settings()), []
    for window in range(1, 60):
        for workload in gpu.workloads.values():
            durations = workload.counts.cases["dense"].durations
            step = (20 + 2 * (window > 30)) * STEPS_PER_DOUBLING
            durations[step] = durations.get(step, 0) + 100
        found += [breach.message for breach in watch.tick(window * WINDOW)]
    (message,) = found
    assert "in memset has drifted" in message
    assert "collectives" not in repr(gpu.summary().trends)
