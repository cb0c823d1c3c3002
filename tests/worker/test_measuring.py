"""Speeds are timed by the card, and what was timed is checked."""

import pytest

from stressd.api import Status
from stressd.gpu.sim import SimBackend
from stressd.gpu.sim.driver import Driver
from stressd.gpu.sim.memory import Refusal
from stressd.model.fault import Fault
from stressd.model.health.speeds import MEASURES
from stressd.worker import measuring
from stressd.worker.faults import FaultQueue
from support.rig import BUILT_IN, CATALOG, Rig, open_context

OWNERS = {speed: name for name in BUILT_IN for speed in CATALOG.load(name).speeds}
every_speed = pytest.mark.parametrize("speed", MEASURES)


@every_speed
def test_the_simulator_gives_the_speed_that_was_set_for_its_gpu(monkeypatch, speed):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    rig = Rig(open_context(SimBackend(Driver(3, speeds={speed: (1, 37.5, 3)}))), OWNERS[speed])
    assert measuring.measure(rig.runner, speed) / MEASURES[speed].scale == pytest.approx(37.5)
    assert (rig.findings, rig.tally.total("rounds")) == ([], 0)


@every_speed
def test_an_injected_slowdown_shows_on_the_cards_own_clock(context, speed):
    rig = Rig(context, OWNERS[speed])
    healthy = measuring.measure(rig.runner, speed)
    rig.runner.faults = FaultQueue({0: Fault("slow")}, context, rig.reporter)
    rig.runner.faults.start()
    assert measuring.measure(rig.runner, speed) < healthy / 2
    assert rig.findings == []


@every_speed
def test_work_that_is_fast_because_it_was_not_done_fails(speed):
    class Idle(Driver):
        idle = False

        def cuEventRecord(self, event, stream):
            super().cuEventRecord(event, stream)
            if not self.handles[event].timing:
                return
            queue, self.idle = self.stream(stream), not self.idle
            vars(queue).pop("submit", None)
            if self.idle:
                queue.submit = lambda work: (
                    "Record" in work.__qualname__ and type(queue).submit(queue, work)
                )

    rig = Rig(open_context(SimBackend(Idle())), OWNERS[speed])
    measuring.measure(rig.runner, speed)
    assert {(each.kind, each.case, each.round) for each in rig.failures} == {
        ("mismatch", speed, None)
    }


def test_a_measurement_that_breaks_gives_no_figure_and_leaves_no_event():
    class Broken(Driver):
        def cuEventElapsedTime(self, out, start, end):
            raise Refusal(Status.UNKNOWN)

    rig = Rig(open_context(SimBackend(driver := Broken())), "vram")
    before = len(driver.handles)
    assert measuring.measure(rig.runner, "vram_gbps") is None
    assert ([each.kind for each in rig.failures], len(driver.handles)) == (["api_error"], before)
