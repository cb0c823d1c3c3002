"""Load steps, and the worker's side of a power target."""

import gc
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from stressd.api import OUT, Case, Workload
from stressd.common.pipes import Commands
from stressd.gpu.steps import Call, Function, Kind
from stressd.views import coverage
from stressd.worker import switching
from stressd.worker.pacer import Pacer
from stressd.worker.switching import Switching, Wave
from support.rig import Rig, open_context
from support.runs import fully_measured


def test_any_30_s_has_every_period_and_is_off_for_a_hundredth_of_the_time():
    times = 12345.0005 + np.arange(30_000) / 1e3
    waves = [(now, switching.burst_at(now)) for now in times]
    off = [wave.period_seconds for now, wave in waves if wave and wave.off_seconds(now)]
    assert {it: off.count(it) for it in off} == dict.fromkeys(
        (0.128, 0.064, 0.032, 0.016, 0.008), 64
    )


def test_pause_points_are_armed_from_just_before_each_burst_to_its_end(monkeypatch):
    record, now, spans = near_burst(), [1.0], []

    def sleep(seconds):
        spans.extend([now[0], now[0] + seconds] * int(record.end_ns[0]))
        now[0] += seconds + 1e-6
        if now[0] > 13:
            raise TimeoutError

    monkeypatch.setattr(switching, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    with pytest.raises(TimeoutError):
        switching.arm_for_bursts(record)
    assert spans == pytest.approx([5.98, 6.128, 11.98, 12.128], abs=1e-4)


def near_burst():
    return Call.new(Kind.HOST_CALL, Function("near_burst", 0, 0), None)


class Swept:
    """A burst that never ends, with the load always off."""

    def __init__(self, *, hardware=True):
        self.asked, self.record, self.stop = 0, near_burst(), threading.Event()
        workload = Workload(name="w", help="", cases=[Case("c", "", self._play)], hardware=hardware)
        pulse = Switching(self._wave_at, hardware_only=True, near_burst=self.record)
        self.rig = Rig(open_context(), workload, pulse=pulse)

    def _wave_at(self, now):
        self.asked += 1
        return Wave(0.008, 0, now - 0.007)

    def _play(self, round):
        (lane,) = round.lanes(1)
        with lane.repeat(3):
            lane.pause_point()
            call = lane.call("cudaGetDeviceFlags", OUT)
        lane.run_on_host(lambda _: self.stop.set())
        self.batch = weakref.ref(round.batches[0])
        yield
        lane.expect("statuses", call.status, 0)

    def soak_a_round(self):
        self.stop.clear()
        self.rig.runner.soak(self.stop)
        assert (self.rig.findings, self.rig.tally.total("checks") > 0) == ([], True)
        return self.rig.tally.facts


@pytest.mark.parametrize(("hardware", "armed"), [(True, False), (False, True)])
def test_a_sweep_runs_no_python_between_bursts_or_in_a_driver_workload(hardware, armed):
    swept = Swept(hardware=hardware)
    swept.record.end_ns[0] = armed
    assert (swept.soak_a_round(), swept.asked) == ({}, 0)


def test_a_sweep_pauses_the_load_and_says_so_but_leaves_later_measurements_alone():
    swept = Swept()
    swept.record.end_ns[0] = 1
    assert (swept.soak_a_round(), swept.asked) == ({"load_steps": ["8 ms"]}, 3)
    assert (swept.rig.play().batches[0].paused_ns, swept.asked) == (0, 3)


def test_a_pause_point_leaves_nothing_for_the_garbage_collector():
    swept = Swept()
    swept.soak_a_round()
    gc.disable()
    try:
        swept.rig.runner.build(swept.rig.case, 0)._play.close()
        assert swept.batch() is None
    finally:
        gc.enable()


def test_the_report_says_which_periods_were_reached():
    run = fully_measured()
    for name, periods in {"gemm": ["128 ms", "8 ms"], "vram": ["64 ms", "8 ms"]}.items():
        run.gpus[0].workloads[name].counts.facts["load_steps"] = periods
    assert "Load steps with a period of 128 ms, 64 ms, 8 ms" in coverage.covered(run.report())
    assert "Load steps with a period of 32 ms, 16 ms" in coverage.not_covered(run.report())


def test_under_a_target_the_load_is_on_for_the_latest_duty(monkeypatch):
    commands, now = Commands(), [0.0]
    pacer = Pacer(1, switching.start("target", commands))
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for duty in (1, 0.3, 0.8):
        commands.put(f"duty {duty}")
        on = [not pacer.must_wait() for now[0] in np.arange(6200) / 1e4]
        assert np.mean(on) == pytest.approx(duty, abs=0.01)
    assert commands.next(0) == ""
