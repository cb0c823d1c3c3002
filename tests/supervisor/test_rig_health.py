"""The rules that need no sensor, in virtual time, and a few of them under the real command."""

import pytest
import trio

from stressd.model import protocol
from stressd.model.failure import InFlight
from support.virtual import Script

GIB = 1 << 30
DRIVER = 'workloads = "memset"'


@pytest.mark.parametrize(("stated", "verdict"), [(1, "fail"), (2, "pass"), (3, "fail")])
def test_the_count_of_gpus_is_the_rigs_failure_and_no_cards(trial, stated, verdict):
    run = trial(2).go(f"expect.gpus = {stated}")
    assert (run.verdict, run.verdicts) == (verdict, ["pass", "pass"])
    assert run.failures == [(None, "expect_gpus")] * (stated != 2)
    assert (f"GPUs is 2, where {stated} is expected" in run.messages) == (stated != 2)


def test_the_count_is_of_the_gpus_that_there_are_whichever_are_tested(trial):
    assert trial(2).go("expect.gpus = 2", "gpus = [1]").verdict == "pass"


def test_a_wrong_count_fails_fast_or_warns_as_the_settings_say(trial):
    run = trial().go("expect.gpus = 8", "fail_fast = true")
    assert (run.verdict, run.ended_at < 5) == ("fail", True)
    run = trial().go("expect.gpus = 8", 'health.warn = ["expect_gpus"]')
    assert (run.verdict, run.warnings) == ("pass", [["expect_gpus"]])


@pytest.mark.parametrize(
    ("held", "verdict"), [(18, "incomplete"), (66, "incomplete"), (70, "pass")]
)
def test_a_memory_test_needs_nearly_all_that_it_asks(trial, held, verdict):
    run = trial(2)
    run.cards[1].facts["vram"] = {"asked_bytes": 72 * GIB, "held_bytes": held * GIB}
    run.cards[1].processes = ["python (pid 77, 60 GiB)"]
    assert run.go(duration=0.1).verdicts == ["pass", verdict]
    assert ("the rest is held by python (pid 77" in run.reasons) == (verdict != "pass")
    assert run.reasons.count("memory_untested") == (verdict != "pass")


def test_memory_that_another_process_holds_is_accepted_by_the_line_given(stressd, patched):
    patched(
        """
        from stressd.workloads.lib import vram_memory as vram
        allocate, left = vram.allocate, [3 << 20]
        def scarce(gpu, size):
            chunks = allocate(gpu, min(size, left[0]))
            left[0] -= sum(map(len, chunks))
            return chunks
        vram.allocate = scarce
        """
    )
    arguments = "--workloads=vram", "--duration=0.2s"
    (reason,) = stressd(*arguments, "--set=vram.amount=8MiB").expect(3).report["reasons"]
    assert "memory_untested: vram got 3 MiB of the 8 MiB" in reason
    stressd(*arguments, f"--set={reason.split('`')[-2]}").expect(0)


@pytest.mark.parametrize(
    ("tally", "verdict"),
    [
        ({"races": True, "calls": 9}, "incomplete"),
        ({"races": True, "calls": 9, "overlapped_calls": 1}, "pass"),
        ({"calls": 9}, "pass"),
    ],
)
def test_a_race_that_never_overlapped_has_proved_nothing(trial, tally, verdict):
    run = trial(2)
    run.cards[1].tally = tally
    assert run.go(DRIVER, 'memset.cases = "dense"').verdicts == ["pass", verdict]
    if verdict != "pass":
        assert "no two calls ever overlapped in memset/dense" in run.reasons
        assert run.again_with_the_line().verdict == "pass"


def test_a_worker_that_died_is_not_also_said_to_lack_cores(trial):
    run = trial()
    run.cards[0].tally, run.scripts["0"] = {"races": True}, Script("crash", 2)
    assert run.go(DRIVER).reasons == "GPU 0: 1 crash failure outside any workload"


@pytest.mark.parametrize(
    ("seconds", "hang_timeout", "others", "verdict", "warned"),
    [(25, 60, 0, "fail", False), (25, 240, 0, "pass", False), (25, 60, 1, "pass", True)],
)
def test_a_stalled_call_fails_a_card_that_is_not_shared(
    trial, seconds, hang_timeout, others, verdict, warned
):
    run, call = trial(2), InFlight("cuMemsetD8Async", "memset", "dense", 1, 7, seconds)
    run.cards[1].says.append(protocol.Stalled(call))
    run.cards[1].readings["other_processes"] = others
    assert run.go(DRIVER, f"hang_timeout_seconds = {hang_timeout}").verdicts == ["pass", verdict]
    assert ("cuMemsetD8Async (memset/dense lane 1, 25 s)" in run.messages) == (verdict == "fail")
    assert ("stalled_call" in run.warnings[1]) == warned


def test_a_void_round_is_incomplete_until_accepted(trial):
    async def during():
        run.cards[1].says += [protocol.Voided("memset", "dense")] * 3

    run = trial(2)
    assert run.go(DRIVER, during=during).verdicts == ["pass", "incomplete"]
    assert run.reasons.count("a round of memset/dense went unchecked") == 1
    assert run.again_with_the_line().verdict == "pass"


def test_the_line_that_accepts_a_rule_keeps_those_already_ignored(trial):
    run = trial(vram_gbps=[None])
    run.cards[0].tally = {"races": True}
    assert '["no_overlap", "speed_unproven"]' in run.go('health.ignore = ["no_overlap"]').reasons


def using(run, resource, amount):
    """Has the first card's worker say what it uses, by the time and by whether it rests."""

    async def during():
        while True:
            commands = run.commands(0)
            resting = commands.count("rest") > commands.count("resume")
            for worker in run.workers:
                if worker.uuid == run.gpus[0].uuid:
                    worker._say(protocol.Usage({resource: amount(trio.current_time(), resting)}))
            await trio.sleep(1)

    return during


@pytest.mark.parametrize(
    ("resource", "line", "failures", "warnings"),
    [
        ("device_memory_bytes", "", ["device_memory_leak"], []),
        ("descriptors", "", ["descriptor_leak"], []),
        ("host_memory_bytes", "", [], ["host_memory_leak"]),
        ("descriptors", 'health.warn = ["descriptor_leak"]', [], ["descriptor_leak"]),
    ],
)
def test_which_leaks_fail(trial, resource, line, failures, warnings):
    run = trial()
    run.go(DRIVER, line, duration=80, during=using(run, resource, lambda now, _: now * 1e7))
    assert (run.failures, run.warnings) == ([(0, rule) for rule in failures], [warnings])
    assert run.verdict == ("fail" if failures else "pass")


@pytest.mark.parametrize(("per_second", "verdict"), [(0, "pass"), (1e7, "fail")])
def test_a_rest_neither_makes_a_leak_nor_hides_one(trial, per_second, verdict):
    run = trial()
    during = using(run, "device_memory_bytes", lambda now, rests: 0 if rests else now * per_second)
    run.go("health.speed_interval_seconds = 25", duration=100, during=during)
    assert (run.verdict, run.commands(0).count("resume")) == (verdict, 3)


def test_a_rest_is_no_drift(trial):
    run = trial()
    run.cards[0].tally = {"durations": {400: 30}}
    lines = "health.speed_interval_seconds = 1", "health.window_seconds = 1"
    run.go(*lines, 'health.fail = ["throughput_drift"]', duration=60)
    assert (run.verdict, run.commands(0).count("resume") > 1) == ("pass", True)
