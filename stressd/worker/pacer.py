"""When a workload's next round may start: after its rest, and while a pulsed load is on."""

import threading
import time

from stressd.model.counts import Fact
from stressd.model.settings import SWEEP_FACT, SWEEP_PERIODS_MS
from stressd.worker.switching import Switching

_REST_SECONDS_MAX = 2
"""However long a round took, so that no workload starves."""
_RESTS_SPREAD = 8
"""A round's rest is spread over about this many, so one that was held up leaves no long gap."""


class Pacer:
    def __init__(self, duty: float, pulse: Switching | None) -> None:
        self._duty, self.pulse = duty, pulse
        self.sweeps = bool(pulse and pulse.near_burst)
        """A sweep holds up only pause points, and never the start of a round."""
        self._periods_ms: set[int] = set()
        self._rested_at = self._owed_seconds = 0.0

    def ran(self, seconds: float) -> None:
        owed = self._owed_seconds + seconds * (1 / self._duty - 1)
        rest = min(owed / _RESTS_SPREAD, _REST_SECONDS_MAX)
        self._owed_seconds = (_RESTS_SPREAD - 1) * rest
        self._rested_at = time.monotonic() + rest

    def must_wait(self) -> bool:
        return time.monotonic() < self._rested_at or self._is_off()

    def wait(self, stop: threading.Event) -> None:
        if (left := self._rested_at - time.monotonic()) > 0:
            stop.wait(left)
        if not self.sweeps:
            self.wait_for_pulse(stop)

    def wait_for_pulse(self, stop: threading.Event) -> bool:
        """Returns whether the load was off. After a stop it never is, as for speeds."""
        now = time.monotonic()
        wave = self.pulse.wave_at(now) if self.pulse and not stop.is_set() else None
        if not (wave and (left := wave.off_seconds(now))):
            return False
        self._periods_ms.add(round(1e3 * wave.period_seconds))
        stop.wait(left)
        return True

    def facts(self) -> dict[str, Fact]:
        """The periods of the sweep in which a lane has really paused."""
        periods = [f"{ms} ms" for ms in SWEEP_PERIODS_MS if ms in self._periods_ms]
        return {SWEEP_FACT: periods} if self.sweeps and periods else {}

    def _is_off(self) -> bool:
        now = time.monotonic()
        wave = self.pulse.wave_at(now) if self.pulse and not self.sweeps else None
        return bool(wave and wave.off_seconds(now))
