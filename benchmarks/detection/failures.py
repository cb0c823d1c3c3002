"""Sees each failure in the worker, since the supervisor keeps only the first few of a kind."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.detection.messages import Seen, Trial

_QUIET_SECONDS, _QUIET_WAIT_SECONDS_MAX = 0.25, 5


class Watch:
    """Waits for the first failure that one trial caused."""

    def __init__(self, caused: Callable[[Seen], bool], at_seconds: float) -> None:
        self._caused, self.at_seconds = caused, at_seconds
        self.caught = threading.Event()
        self._by: Seen | None = None
        self._first_other: Seen | None = None
        self._others = 0

    def offer(self, seen: Seen) -> None:
        if self._by:
            return
        if self._caused(seen):
            self._by = seen
            self.caught.set()
        else:
            self._others += 1
            self._first_other = self._first_other or seen

    def trial(self, **detail: object) -> Trial:
        seconds = self._by.at_seconds - self.at_seconds if self._by else None
        return Trial(detail, self.at_seconds, seconds, self._by, self._others, self._first_other)


class Failures:
    def __init__(self) -> None:
        self.count = 0
        self.first: Seen | None = None
        self._changed = threading.Condition()
        self._watches: set[Watch] = set()
        self._rounds = Counter[str]()
        self._origin = self._last = time.monotonic()

    def start_clock(self) -> None:
        self._origin = time.monotonic()

    def now(self) -> float:
        return time.monotonic() - self._origin

    def add(self, seen: Seen) -> None:
        with self._changed:
            self.count += 1
            self.first, self._last = self.first or seen, time.monotonic()
            for watch in self._watches:
                watch.offer(seen)

    def count_round(self, workload: str) -> None:
        with self._changed:
            self._rounds[workload] += 1
            self._changed.notify_all()

    @contextmanager
    def watch(self, caused: Callable[[Seen], bool]) -> Iterator[Watch]:
        with self._changed:
            self._watches.add(watch := Watch(caused, self.now()))
        try:
            yield watch
        finally:
            with self._changed:
                self._watches.remove(watch)

    def await_rounds(self, workload: str, count: int, seconds_max: float) -> bool:
        with self._changed:
            wanted = self._rounds[workload] + count
            return self._changed.wait_for(lambda: self._rounds[workload] >= wanted, seconds_max)

    def await_quiet(self) -> None:
        deadline = time.monotonic() + _QUIET_WAIT_SECONDS_MAX
        while (left := min(self._last + _QUIET_SECONDS, deadline) - time.monotonic()) > 0:
            time.sleep(left)
