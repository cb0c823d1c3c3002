"""When the load is switched off: for a pulsed load, a sweep of load steps, or a power target.

Every worker reads the same monotonic clock, which aligns the edges without a word.
"""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stressd.common.pipes import Commands
from stressd.gpu.steps import Call, Function, Kind
from stressd.model import protocol
from stressd.model.settings import SWEEP_PERIODS_MS

_BURST_INTERVAL_SECONDS = 6
_BURST_SECONDS = max(SWEEP_PERIODS_MS) / 1e3
_ARM_EARLY_SECONDS = 0.02
"""The timer may have to wait for a core and the GIL."""
_TARGET_PERIOD_SECONDS = 0.062
"""Some cards sample their power every 100 ms, and must not see the same phase each time."""


class Wave(NamedTuple):
    period_seconds: float
    duty: float
    start_seconds: float = 0

    def off_seconds(self, now: float) -> float:
        """Until the load is next on."""
        phase = (now - self.start_seconds) % self.period_seconds
        return self.period_seconds - phase if phase >= self.period_seconds * self.duty else 0


@dataclass(frozen=True)
class Switching:
    wave_at: Callable[[float], Wave | None]
    hardware_only: bool = False
    near_burst: Call | None = None
    """Only a sweep has one. Pause points are skipped unless its record shows success."""


def start(pulse: protocol.Pulse | None, commands: Commands) -> Switching | None:
    if pulse == "sweep":
        near_burst = Call.new(Kind.HOST_CALL, Function("near_burst", 0, 0), None)
        threading.Thread(target=arm_for_bursts, args=(near_burst,), daemon=True).start()
        return Switching(burst_at, hardware_only=True, near_burst=near_burst)
    if pulse == "target":
        # Out of step with the other GPUs, so that the host draws a steady power.
        offset = random.uniform(0, _TARGET_PERIOD_SECONDS)
        return Switching(
            lambda _: Wave(_TARGET_PERIOD_SECONDS, commands.duty, offset), hardware_only=True
        )
    return Switching(lambda _: Wave(pulse.period_seconds, pulse.duty)) if pulse else None


def burst_at(now: float) -> Wave | None:
    number, since = divmod(now, _BURST_INTERVAL_SECONDS)
    period = SWEEP_PERIODS_MS[int(number) % len(SWEEP_PERIODS_MS)] / 1e3
    return Wave(period, 0.5, now - since) if since < _BURST_SECONDS else None


def arm_for_bursts(near_burst: Call) -> None:
    armed_seconds = _ARM_EARLY_SECONDS + _BURST_SECONDS
    while True:
        since = (time.monotonic() + _ARM_EARLY_SECONDS) % _BURST_INTERVAL_SECONDS
        near_burst.end_ns[0] = armed = since < armed_seconds
        time.sleep((armed_seconds if armed else _BURST_INTERVAL_SECONDS) - since)
