"""A trio clock that stands still while the program is paused.

Every deadline in the supervisor runs on it, so Ctrl-Z or a suspend neither adds soak time nor
makes a call look hung.
"""

import time
from collections.abc import Callable

import trio

_SAMPLE_SECONDS = 0.25
_PAUSE_SECONDS = 1.0


class AwakeClock(trio.abc.Clock):
    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source = source
        self._last = source()
        self._now = 0.0

    def start_clock(self) -> None:
        self._last = self._source()

    def current_time(self) -> float:
        reading = self._source()
        step, self._last = reading - self._last, reading
        # trio never sleeps for longer than a sample, so a longer step means that it could not run.
        self._now += step if step < _PAUSE_SECONDS else 0
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return min(deadline - self.current_time(), _SAMPLE_SECONDS)
