"""`target_watts`: the controller against a model of a card, and then under the supervisor."""

import math
import random
import signal

import pytest
import trio

from stressd.supervisor.power_target import PowerTarget
from support.command import until
from support.virtual import Script


class Plant:
    """Its power reading is that of `lag` seconds ago, and its counter moves every 100 ms."""

    def __init__(self, watts, *, full=820, lag=1, without=()):
        self.target, self.full, self.lag, self.without = PowerTarget(watts), full, lag, without
        self.drawn, self.joules, self.breaches = [120] * 3, 1e6, []
        self._random = random.Random(1)

    def run(self, seconds, *, loaded=True):
        for _ in range(seconds):
            self.drawn.append(min(120 + (self.full - 120) * self.target.duty, 700))
            self.drawn[-1] = self.drawn[-1] if loaded else 700  # as while speeds are measured
            self.joules += self.drawn[-1]
            values = {
                "power_watts": self.drawn[-1 - self.lag],
                "energy_joules": self.joules - self._random.uniform(0, 0.1) * self.drawn[-1],
                "power_limit_watts": 700,
            }
            values = {key: it for key, it in values.items() if key not in self.without}
            breach = self.target.observe(values, len(self.drawn), loaded=loaded)
            self.breaches += [breach] * bool(breach)
        return self.drawn[-seconds:]


@pytest.mark.parametrize("watts", [200, 400, 650])
@pytest.mark.parametrize("full", [700, 900])
@pytest.mark.parametrize("without", [(), ["energy_joules"], ["energy_joules", "power_limit_watts"]])
def test_the_power_settles_on_the_target_though_its_reading_lags(watts, full, without):
    plant = Plant(watts, full=full, without=without)
    plant.run(2, loaded=False)
    plant.run(15)
    assert "power_limit_watts" in without or plant.target.conclude() is None
    assert plant.run(200)[10:] == pytest.approx([watts] * 190, rel=0.05)
    assert plant.breaches == []


def test_neither_a_speed_measurement_nor_a_paused_program_upsets_the_duty():
    plant = Plant(300)
    plant.run(30)
    plant.run(5, loaded=False)
    after = plant.run(10)
    plant.joules += 120 * 600
    assert after + plant.run(10) == pytest.approx([300] * 20, rel=0.05)
    assert (plant.breaches, plant.target.conclude()) == ([], None)


def test_a_spell_at_full_load_does_not_wind_it_up():
    plant = Plant(400, full=380)
    plant.run(300)
    plant.full = 820
    assert plant.run(20)[10:] == pytest.approx([400] * 10, rel=0.05)


@pytest.mark.parametrize(
    ("plant", "seconds", "words"),
    [
        (Plant(50), 70, "raise target_watts"),
        (Plant(650, full=500), 70, "lower target_watts"),
        (Plant(701), 1, "over the card's power limit of 700 W"),
        (Plant(400, without=["power_watts"]), 3, "no reading of the card's power"),
    ],
)
def test_a_target_that_is_not_held_is_told_during_the_run(plant, seconds, words):
    plant.run(seconds)
    assert words in f"{plant.breaches[0].message}; {plant.breaches[0].next_step}"


def test_too_short_a_load_proves_nothing():
    (plant := Plant(400)).run(6)
    assert "too little of the load" in plant.target.conclude().message


def following(run):
    """Each card's power follows the last duty that its worker heard."""

    async def follow():
        for card in run.cards:
            card.readings["energy_joules"] = None
        while trio.current_time() < 200:
            for number, card in enumerate(run.cards):
                duties = [float(it[5:]) for it in run.commands(number) if it.startswith("duty ")]
                card.readings["power_watts"] = 20 + (80 - 20 * number) * [1, *duties][-1]
            await trio.sleep(0.5)

    return follow


def test_each_card_is_held_by_itself_across_speed_measurements(trial):
    run = trial(2)
    run.go("target_watts = 50", "health.speed_interval_seconds = 20", during=following(run))
    assert (run.verdict, run.reasons) == ("pass", "")
    assert [card.readings["power_watts"] for card in run.cards] == pytest.approx([50, 50], rel=0.02)


def test_a_restarted_worker_is_told_its_duty(trial):
    run = trial()
    run.scripts["0"] = Script("killed", 20)
    run.go("target_watts = 50", duration=30, during=following(run))
    _, restarted_at = run.starts[run.gpus[0].uuid]
    at, command = next(each for each in run.cards[0].heard if each[0] > restarted_at)
    assert (at - restarted_at < 1.5, float(command[5:])) == (True, pytest.approx(0.375, abs=0.03))
    assert "target_missed" not in run.reasons


def test_a_reload_takes_a_new_target(trial):
    run = trial()

    async def during():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(following(run))
            for at, number in ((20, signal.SIGHUP), (60, signal.SIGINT)):
                await trio.sleep_until(at)
                run.signal(number)

    run.go(duration=None, during=during, reloaded=["target_watts = 80"])
    assert (run.verdict, round(run.cards[0].readings["power_watts"])) == ("pass", 80)


@pytest.mark.parametrize(
    ("watts", "readings", "words"),
    [
        (50, {}, "drew 100 W"),
        (150, {}, "over the card's power limit"),
        (50, {"power_watts": None}, "no reading"),
    ],
)
def test_a_missed_target_is_incomplete_and_can_be_accepted(trial, watts, readings, words):
    run = trial()
    run.cards[0].readings = {"energy_joules": None} | readings
    run.go(f"target_watts = {watts}")
    assert (run.reasons.count("target_missed:"), words in run.reasons) == (1, True)
    assert run.again_with_the_line().verdict == "pass"


def test_the_simulated_card_follows_a_target(stressd):
    run = stressd("--workloads=sm_check", "--set=target_watts=40")
    until(lambda: any(watts < 55 for watts in run.metric("stressd_gpu_power_watts")))
    run.under_load().process.terminate()
    assert (run.wait() in (0, 3), run.report["failures"]) == (True, [])


@pytest.mark.gpu
def test_a_real_card_is_held_at_its_target(stressd):
    run = stressd("--backend=cuda", "--profile=thermal", "--set=target_watts=350", "--duration=15s")
    watts = run.expect(0).report["gpus"][0]["timeline"]["readings"]["power_watts"]
    settled = watts[len(watts) // 2 :]  # the start-up runs at full power
    assert math.isclose(sum(settled) / len(settled), 350, rel_tol=0.1), watts
