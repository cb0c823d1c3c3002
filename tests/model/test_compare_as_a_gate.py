"""A comparison passes only where it could have seen a regression, and a user can rehearse one."""

import re
from collections import Counter

import msgspec
import pytest

from stressd.common.durations import parse_duration
from stressd.model import events
from stressd.model.comparison.changes import Limits, Status, compare
from stressd.model.fault import parse_fault
from stressd.supervisor.gpu_state import PlannedFault
from stressd.views import comparison as comparison_text
from support.reports import fail, fields_of, load, run, timed

RATE, P50 = "checks_per_second", "p50_seconds"


def compared(before, after, **limits):
    return compare(load(before).report, load(after).report, Limits(**limits))


def shown(found):
    return " ".join(comparison_text.render(found).decode().split())


def worse(found):
    return [(figure.subject, figure.measure) for figure in found.those(Status.WORSE)]


def series(fields, measure=RATE, workload="memset"):
    return fields["gpus"][0]["timeline"]["workloads"][workload][measure]


def scaled(fields, factor, measure=RATE, steps=slice(None), workload="memset"):
    values = series(fields, measure, workload)
    values[steps] = [value * factor for value in values[steps]]
    return fields


def noisy(seed, seconds=64, measure=RATE, spread=0.6):
    """Steady in all but one figure."""
    shape = (32, 2) if seconds == 64 else (75, seconds / 75)
    fields = timed(seed, *shape, spread=0.01)
    wild = timed(seed, *shape, spread=spread * (2 / shape[1]) ** 0.5, correlation=0)
    series(fields, measure)[:] = series(wild, measure)
    return fields


@pytest.mark.parametrize(("measure", "name"), [(RATE, "rate"), (P50, "p50")])
def test_one_figure_that_could_hide_a_regression_is_no_pass(measure, name):
    found = compared(*(noisy(seed, measure=measure, spread=0.9) for seed in (1, 2)))
    assert found.result.exit_status == 3
    assert f"GPU 0: too noisy to show a regression: memset {name} " in shown(found)


def test_a_large_fall_is_not_excused_by_noise_alone():
    pairs = ((noisy(seed, spread=0.3), noisy(seed + 1, spread=0.3)) for seed in range(0, 80, 2))
    assert "unchanged" not in {compared(old, scaled(new, 0.55)).result for old, new in pairs}


def test_a_noisy_p99_is_no_obstacle():
    assert compared(*(noisy(seed, measure="p99_seconds") for seed in (1, 2))).result == "unchanged"


def test_a_regression_that_was_seen_outranks_the_noise():
    found = compared(noisy(1), scaled(noisy(2), 0.8, workload="gemm"))
    assert found.those(Status.TOO_NOISY)
    assert (found.result, worse(found)) == ("regressed", [("gemm", "rate")])


def test_an_improvement_does_not_outrank_the_noise():
    assert compared(noisy(1), scaled(noisy(2), 2, workload="gemm")).result == "not comparable"


def test_noise_that_hides_only_changes_that_do_not_count_is_accepted():
    assert compared(noisy(1), noisy(2), min_change=0.8).result == "unchanged"


def test_runs_as_long_as_it_advises_can_be_compared():
    results = Counter()
    for seed in range(0, 80, 2):
        if advice := re.search(
            r"Runs of (\w+) each", shown(compared(noisy(seed), noisy(seed + 1)))
        ):
            seconds = parse_duration(advice[1])
            assert 120 <= seconds <= 7200
            results[compared(noisy(seed + 100, seconds), noisy(seed + 101, seconds)).result] += 1
    assert results.total() > 30
    assert results["unchanged"] >= 0.9 * results.total()


def test_it_asks_for_a_quieter_host_where_length_may_not_help():
    def with_spell(step_seconds):
        before = scaled(timed(1, 100, step_seconds), 0.3, steps=slice(30, 60))
        return shown(compared(before, timed(2, 100, step_seconds)))

    assert "long spells" in with_spell(2)
    assert "quieter host" in with_spell(2)
    assert "Runs of" not in with_spell(800)
    assert "quieter host" in with_spell(800)
    assert "quieter host" not in shown(compared(noisy(1), noisy(2)))


@pytest.mark.parametrize(
    ("measure", "values", "words"),
    [
        (P50, [None] * 100, "memset p50"),
        (P50, [1e-5, *[None] * 24] * 4, "memset p50"),
        (RATE, [0] * 100, "memset rate"),
        (RATE, [], "memset rate"),
    ],
)
def test_a_figure_that_the_baseline_lacks_is_named(measure, values, words):
    before = timed(1)
    series(before, measure)[:] = values
    found = compared(before, timed(2))
    assert found.result == "not comparable"
    assert words in shown(found).partition("What cannot be compared:")[2]


def test_a_workload_that_ends_a_round_in_only_some_steps_still_has_its_p50_judged():
    before, after = timed(1, 32, 2), scaled(timed(2, 32, 2), 3, P50)
    for fields in (before, after):
        series(fields, P50)[::2] = [None] * 16
    assert worse(compared(before, after)) == [("memset", "p50")]


@pytest.mark.parametrize(("measure", "factor"), [(RATE, 0.2), (P50, 5)])
@pytest.mark.parametrize("start", [10, 16, 26])
def test_a_slowdown_that_comes_late_and_lasts_is_a_regression(measure, factor, start):
    for seed in range(0, 10, 2):
        before, after = (timed(each, 32, 2, spread=0.12) for each in (seed, seed + 1))
        found = compared(before, scaled(after, factor, measure, slice(start, None)))
        assert [workload for workload, _ in worse(found)] == ["memset"]


def test_a_slow_end_is_noise_if_either_run_had_such_a_spell_before():
    def ending_slow(seed):
        return scaled(timed(seed, spread=0.15), 0.2, steps=slice(85, None))

    spell = slice(30, 50)
    assert "in the last 1m" in shown(compared(timed(1, spread=0.15), ending_slow(2)))
    assert not worse(compared(scaled(timed(1, spread=0.15), 0.2, steps=spell), ending_slow(2)))
    assert not worse(compared(timed(1, spread=0.15), scaled(ending_slow(2), 0.2, steps=spell)))


def injected(fields, *faults, fired=1, fails=False):
    """As the verdict sees a run in which no rule caught the faults, or else a floor did."""
    staged = run(1, ("gemm", "memset"), 400)
    staged.gpus[0].injections = [PlannedFault(parse_fault(fault), fired) for fault in faults]
    staged.log.add(events.Reloaded({"inject": msgspec.to_builtins(list(map(parse_fault, faults)))}))
    judged = fields_of(fail(staged, kind="slow", workload=None) if fails else staged)
    judged["gpus"][0]["timeline"] = fields["gpus"][0]["timeline"]
    return judged | {"run_id": fields["run_id"]}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("fault", ["slow", "slow:workload=memset,after=1s"])
def test_an_injected_slowdown_rehearses_a_regression(fault, fails):
    after = injected(scaled(timed(2), 0.2), fault, fails=fails)
    assert after["verdict"] == ("fail" if fails else "incomplete")
    found = compared(timed(1), after)
    assert (found.result, worse(found), found.obstacles) == ("regressed", [("memset", "rate")], [])
    assert "the slowdown was injected" in shown(found).partition("Result:")[2]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (timed(1), injected(timed(2), "slow"), "the injected slowdown did not show"),
        (timed(1), injected(timed(2), "slow", fired=0), "never fired"),
        (timed(1), injected(scaled(timed(2), 0.2), "slow", "leak"), "inject was"),
        (injected(scaled(timed(1), 0.2), "slow"), timed(2), "inject was"),
        (injected(timed(1), "slow"), injected(scaled(timed(2), 0.2), "slow"), "incomplete"),
    ],
    ids=["unseen", "never fired", "another fault", "the baseline", "both"],
)
def test_what_is_no_rehearsal_is_not_comparable(before, after, words):
    found = compared(before, after)
    assert found.result == "not comparable"
    assert words in shown(found)
    assert "the slowdown was injected" not in shown(found)


def of_version(version, seed, workloads, **settings):
    fields = timed(seed, workloads=workloads)
    fields["versions"]["stressd"] = version
    fields["settings"] |= settings
    return fields


def test_settings_that_a_later_release_added_are_no_obstacle():
    before = of_version("0.1.0", 1, ["atomics"], health={"slow_share": 0.7, "fail": []})
    added = {"with": [], "expect": {"gpus": 1}, "sim": {"nvml": "simulated"}, "profile": None}
    health = {"slow_share": 0.9, "fail": [], "speed_interval_seconds": 600.0}
    after = of_version("0.2.0", 2, ["atomics"], health=health, **added)
    assert compared(before, after).result == "unchanged"
    assert "health.slow_share: 0.7 -> 0.9" in shown(compared(before, after))
    assert compared(before, scaled(after, 0.5, workload="atomics")).result == "regressed"


@pytest.mark.parametrize("factor", [0.8, 1, 1.3])
@pytest.mark.parametrize("workload", ["gemm", "vram", "transfers", "memset", "capture_modes"])
def test_rounds_that_changed_between_releases_neither_pass_nor_regress(workload, factor):
    def between(*versions):
        before, after = (of_version(each, n, [workload]) for n, each in enumerate(versions))
        return compared(before, scaled(after, factor, workload=workload))

    for found in (between("0.1.0", "0.2.0"), between("0.10.1", "0.1.0")):
        assert found.result == "not comparable"
        assert f"stressd 0.2.0 changed the rounds of {workload}" in shown(found)
    assert not between("0.2.0", "0.10.1").obstacles


def test_a_failure_under_another_release_regresses_with_a_caution():
    before, after = fields_of(run(1)), fields_of(fail(run(1), kind="board", workload=None))
    before["versions"]["stressd"], after["versions"]["stressd"] = "0.1.0", "0.2.0"
    assert compared(before, after).result == "regressed"
    assert "may not have looked for" in shown(compared(before, after))


@pytest.mark.parametrize("min_change", [0, 0.1])
def test_the_rests_in_which_speeds_are_measured_are_no_regression(min_change):
    for steps, step_seconds, rests in ((75, 8, slice(74, None)), (112, 32, slice(18, None, 19))):
        before, after = (timed(seed, steps, step_seconds, spread=0.002) for seed in (1, 2))
        scaled(after, 1 - 8 / step_seconds, steps=rests, workload="gemm")
        assert compared(before, after, min_change=min_change).result == "unchanged"


def test_resting_more_often_is_another_load():
    after = timed(2)
    after["settings"]["health"]["speed_interval_seconds"] = 20
    assert "health.speed_interval_seconds" in compared(timed(1), after).obstacles[0]


def measured(seed, name, value, doubt=None):
    fields = timed(seed)
    unit = "TFLOP/s" if name == "gemm_tflops" else "GB/s"
    fields["gpus"][0]["speeds"] = {name: {"value": value, "unit": unit, "doubt": doubt}}
    return fields


@pytest.mark.parametrize(
    ("name", "value", "limits", "result"),
    [
        ("gemm_tflops", 93, {"min_change": 0}, "unchanged"),
        ("gemm_tflops", 88, {}, "regressed"),
        ("gemm_tflops", 88, {"min_change": 0.15}, "unchanged"),
        ("vram_gbps", 0, {}, "regressed"),
        ("vram_gbps", 115, {}, "improved"),
        ("to_host_gbps", 80, {}, "unchanged"),
        ("to_host_gbps", 80, {"host_noise": 0.1}, "regressed"),
        ("to_host_gbps", 50, {}, "regressed"),
        ("not_yet_invented_gbps", 50, {}, "regressed"),
    ],
)
def test_measured_speeds_are_figures(name, value, limits, result):
    found = compared(measured(1, name, 100), measured(2, name, value), **limits)
    assert found.result == result
    assert re.search(rf"{name} speed 100 \S+/s {value} \S+/s", shown(found))


def test_a_speed_that_is_in_doubt_or_in_one_report_is_named_and_not_judged():
    fast, doubted = measured(1, "vram_gbps", 100), measured(2, "vram_gbps", 50, "it was shared")
    for before, after, why in (
        (fast, doubted, "it was shared"),
        (doubted, fast, "it was shared"),
        (fast, timed(2), "only one run measured it"),
    ):
        found = compared(before, after)
        assert found.result == "unchanged"
        assert f"vram_gbps is not compared: {why}" in shown(found)
