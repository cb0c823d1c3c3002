"""Each test gives the simulator one bug of the kind that a case exists to find."""

import threading

import numpy as np
import pytest

from stressd.api import Attribute, CaptureMode, Status
from stressd.gpu.sim import SimBackend
from stressd.gpu.sim.device import ThreadState, write
from stressd.gpu.sim.driver import Driver
from stressd.gpu.sim.memory import Refusal
from stressd.gpu.steps import Block, Kind
from stressd.workloads import atomics
from support.bugs import caught, run, with_twin
from support.rig import EVERY_CASE, Rig, open_context

MEMSET_CASES = [case for workload, case in EVERY_CASE if workload == "memset"]
MEMSET_CASES.remove("copy_sizes")
FLOODS = {"flood_one": 1, "flood_few": 1, "flood_many": 5}  # rounds to cover every variant


@pytest.mark.parametrize("case", MEMSET_CASES)
@pytest.mark.parametrize("bug", ["dropped", "short", "stale"])
def test_memsets_that_are_dropped_cut_short_or_not_read_back(case, bug):
    class Buggy(Driver):
        calls = 0

        def memset(self, address, pitch, value, size, width, height, stream):
            self.calls += 1
            if bug != "dropped" or self.calls % 3:
                super().memset(
                    address, pitch, value, size, width - (bug == "short"), height, stream
                )

        def cuMemcpyDtoHAsync(self, host, device, size, stream):
            if bug != "stale":
                super().cuMemcpyDtoHAsync(host, device, size, stream)

    failure = caught(Buggy(), "memset", case, threads=1)
    assert failure.expected != failure.actual
    if bug == "short" and case not in ("odd", "pitched", "sizes"):
        assert failure.offset == 1023


@pytest.mark.parametrize("case", ["odd", "pitched"])
@pytest.mark.parametrize("before", [0, 1])
def test_a_memset_that_spills_into_a_guard(case, before):
    class Buggy(Driver):
        def memset(self, address, pitch, value, size, width, height, stream):
            spill = address % 512 != 0 or height > 1  # not the memset that lays the guards
            start = address - size * before * spill
            super().memset(start, pitch, value, size, width + spill, height, stream)

    assert len(run(Buggy(), "memset", case, rounds=4, threads=1).failures) == 4


def test_a_wait_that_returns_early():
    class Buggy(Driver):
        def cuStreamSynchronize(self, stream):
            pass

    caught(Buggy(), "memset", "d32_separate")


def test_buffers_and_events_are_remade():
    calls = run(Driver(), "memset", "d8_shared", per_round=256, remake_every=16).tally.call_latency
    calls = {name: sum(each.buckets.values()) for name, each in calls.items()}
    assert 12 <= calls["cuMemAlloc"] == calls["cuMemFree"] <= 16
    assert calls["cuEventDestroy"] == calls["cuMemFree"]


class FlagsForEachThread(Driver):
    def cudaSetDeviceFlags(self, flags):
        self.thread.flags = flags | 8

    def cudaGetDeviceFlags(self, out):
        write(out, getattr(self.thread, "flags", 8), 4)


@pytest.mark.parametrize("case", ["hand_over", "new_thread"])
def test_flags_that_are_kept_for_each_thread(case):
    caught(FlagsForEachThread(), "device_flags", case)


def test_a_racing_read_that_misses_another_threads_write():
    def interleave(round):
        """On any host, the second lane then sets between the first one's set and its reads."""
        first, second = (
            next(step for step in lane.steps if step.kind is Kind.REPEAT) for lane in round.batches
        )
        barrier = Block(Kind.BARRIER)
        first.steps[1:1] = barrier, barrier
        second.steps[:1] = barrier, second.steps[0], barrier

    for driver, kinds in ((Driver(), set()), (FlagsForEachThread(), {"mismatch"})):
        rig = Rig(open_context(SimBackend(driver)), "device_flags", "race", threads=2)
        assert rig.play(0, interleave).checked
        assert {failure.kind for failure in rig.failures} == kinds


@pytest.mark.parametrize("case", ["set_get", "race"])
def test_a_read_that_lags_one_write_behind(case):
    class Buggy(Driver):
        earlier = 8

        def cudaSetDeviceFlags(self, flags):
            self.earlier = self.current.flags
            super().cudaSetDeviceFlags(flags)

        def cudaGetDeviceFlags(self, out):
            write(out, self.earlier, 4)

    caught(Buggy(), "device_flags", case, rounds=20)


def test_a_bad_value_that_is_accepted():
    class Buggy(Driver):
        def cudaSetDeviceFlags(self, flags):
            super().cudaSetDeviceFlags(0 if flags == 6 else flags)

    failure = caught(Buggy(), "device_flags", "invalid", "api_error")
    assert (failure.call, failure.status) == ("cudaSetDeviceFlags", 0)


def test_a_refused_value_that_takes_effect():
    class Buggy(Driver):
        def cudaSetDeviceFlags(self, flags):
            self.current.flags = flags | 8
            super().cudaSetDeviceFlags(flags)

    caught(Buggy(), "device_flags", "invalid")


def test_a_context_that_ignores_its_flags():
    class Buggy(Driver):
        def cuCtxCreate(self, out, affinity, count, flags, device):
            super().cuCtxCreate(out, affinity, count, 0, device)

    rig = run(Buggy(), "device_flags", "context", rounds=16)
    assert len(rig.failures) == 12
    assert len(rig.tally.cases["context"].covered) == 16


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [(Attribute.COMPUTE_MODE, 3, "exclusive"), (Attribute.MPS_ENABLED, 1, "MPS")],
)
def test_a_second_context_is_skipped_where_there_can_be_none(attribute, value, reason):
    driver = Driver()
    driver.attributes[attribute] = value
    rig = Rig(open_context(SimBackend(driver)), "device_flags", "context")
    assert reason in rig.tally.cases["context"].skipped


@pytest.mark.parametrize("change", ["refuses", "forgets"])
def test_another_way_with_map_host_is_only_a_deviation(change):
    class Different(Driver):
        def cudaSetDeviceFlags(self, flags):
            if flags & 8 and change == "refuses":
                raise Refusal(Status.INVALID_VALUE)
            super().cudaSetDeviceFlags(flags)
            self.current.flags &= ~8 if change == "forgets" else ~0

    rig = run(Different(), "device_flags", "set_get")
    assert (len(rig.failures), len(rig.deviations)) == (0, 1)


@pytest.mark.parametrize("case", ["in_turn", "together"])
def test_a_graph_that_loses_a_node(case):
    class Buggy(Driver):
        def cuGraphLaunch(self, executable, stream):
            self.handles[executable].disabled.add(1)
            super().cuGraphLaunch(executable, stream)

    caught(Buggy(), "capture_modes", case)


@pytest.mark.parametrize("case", ["in_turn", "together"])
def test_captured_work_that_runs_at_once(case):
    class Buggy(Driver):
        def cuStreamEndCapture(self, stream, out):
            nodes = self.stream(stream).capture.nodes
            for index, node in enumerate(nodes):
                node.work()
                nodes[index] = node._replace(work=lambda: None)
            super().cuStreamEndCapture(stream, out)

    caught(Buggy(), "capture_modes", case)


def test_one_capture_mode_for_all_threads():
    class Buggy(Driver):
        shared = ThreadState(mode=CaptureMode.RELAXED, contexts=[0x1000])
        thread = property(lambda self: self.shared)

    caught(Buggy(), "capture_modes", "exchange")


class NeverRefuses(Driver):
    def unsafe_call(self):
        pass


class RefusesWithoutInvalidating(Driver):
    def _refuse_inside(self, captures):
        if captures:
            raise Refusal(Status.STREAM_CAPTURE_UNSUPPORTED)


class RefusesTooMuch(Driver):
    def unsafe_call(self):
        self._refuse_inside(self._captures())


@pytest.mark.parametrize("buggy", [NeverRefuses, RefusesWithoutInvalidating, RefusesTooMuch])
def test_a_wrong_table_fails_for_allocation_and_deviates_for_waits(buggy):
    caught(buggy(), "capture_modes", "race_alloc", "api_error")
    for case in ("race_stream_sync", "race_event_sync"):
        rig = run(buggy(), "capture_modes", case)
        assert rig.deviations
        assert rig.failures == []


def test_a_capture_that_any_thread_can_end():
    class Buggy(Driver):
        def cuStreamEndCapture(self, stream, out):
            if capture := self.stream(stream).capture:
                capture.thread = threading.get_native_id()
            super().cuStreamEndCapture(stream, out)

    failure = caught(Buggy(), "capture_modes", "wrong_thread", "api_error")
    assert "expected 908" in failure.message


def test_a_capture_that_survives_the_wrong_thread_is_only_a_deviation():
    class Different(Driver):
        def cuStreamEndCapture(self, stream, out):
            capture = self.stream(stream).capture
            if capture and capture.mode != 2 and capture.thread != threading.get_native_id():
                raise Refusal(Status.STREAM_CAPTURE_WRONG_THREAD)
            super().cuStreamEndCapture(stream, out)

    rig = run(Different(), "capture_modes", "wrong_thread")
    assert (len(rig.failures), len(rig.deviations)) == (0, 2)


@pytest.mark.parametrize("case", FLOODS)
def test_one_lost_add_in_every_variant(case):
    def lose(twin, launch, variant, cells, mask, adds, step, key, sum):
        twin(launch, variant, cells, mask, adds, step, key, sum)
        dtype = atomics.VARIANTS[variant].dtype
        launch.array(cells, dtype, mask + 1)[-1:] -= atomics.from_bits(step, dtype)

    rig = run(with_twin("flood", lose), "atomics", case, rounds=FLOODS[case])
    totals = [failure for failure in rig.failures if "totals" in failure.message]
    assert [failure.differing for failure in totals] == [1] * 10


@pytest.mark.parametrize("case", FLOODS)
def test_one_doubled_ticket_under_a_right_total(case):
    def double(twin, launch, variant, cells, mask, adds, step, key, sum):
        dtype, _, returned = atomics.VARIANTS[variant]
        ticket = launch.array(cells, dtype, 1).copy()
        twin(launch, variant, cells, mask, adds, step, key, sum)
        following = ticket + atomics.from_bits(step, dtype)
        change = atomics.hashes(ticket, key) - atomics.hashes(following, key)
        launch.array(sum, np.uint64, 1)[:] += change * returned

    rig = run(with_twin("flood", double), "atomics", case, rounds=FLOODS[case])
    assert sum("hash-sum" in failure.message for failure in rig.failures) == len(rig.failures) >= 5


@pytest.mark.parametrize("case", ["simple", "divergent", "tickets"])
@pytest.mark.parametrize("bug", ["total", "tickets", "branches"])
def test_a_small_case_checks_totals_tickets_and_branches(case, bug):
    def spoil(twin, launch, variant, branches, cell, slots):
        twin(launch, variant, branches, cell, slots)
        at = {"total": cell, "tickets": slots, "branches": slots + 8}[bug]
        launch.array(at, np.uint8, 1)[:] ^= 1  # the last place of a float, too

    assert bug in caught(with_twin("add_ten", spoil), "atomics", case).message


@pytest.mark.parametrize("case", ["threads", "blocks", "random", "limits"])
@pytest.mark.parametrize("bug", ["no id 0", "doubled", "stray", "swapped"])
def test_wrong_ids(case, bug):
    def spoil(twin, launch, address, count, key, per_block):
        records = launch.array(address, np.uint32, 8 * (count + 1)).reshape(-1, 8)
        untouched = records[0].copy()
        twin(launch, address, count, key, per_block)
        if bug == "no id 0":
            records[0] = untouched
        elif bug == "swapped":
            records[:, [2, 3, 5, 6]] = records[:, [3, 2, 6, 5]]
        else:
            records[count - (bug == "doubled"), 0] += 1

    caught(with_twin("visit", spoil), "thread_ids", case)


@pytest.mark.parametrize("limit", range(1, 8))
def test_a_shape_past_a_limit_that_is_accepted(limit):
    class Buggy(Driver):
        def cuLaunchKernel(self, f, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra):
            if (bx * by * bz, bx, by, bz, gx, gy, gz)[limit - 1] <= self.attributes[limit]:
                super().cuLaunchKernel(f, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra)

    assert caught(Buggy(), "thread_ids", "limits", "api_error").call == "cuLaunchKernel"
