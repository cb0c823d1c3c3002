"""Decides which round gets each injected fault."""

import os
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from stressd.api import Case
from stressd.gpu.builder import OUT
from stressd.gpu.context import Context
from stressd.gpu.inject import plant
from stressd.model import protocol
from stressd.model.fault import Fault
from stressd.worker.reporter import Reporter
from stressd.worker.rounds import LiveRound

_DRAG = 4
_DELAY_NS_MAX = 10**9
_LEAK_BYTES, _LEAKS_PER_WINDOW, _LEAKS_MAX = 4 << 20, 4, 128


@dataclass
class _Planted:
    fault: int
    fired: bool = False


class FaultQueue:
    def __init__(self, faults: Mapping[int, Fault], context: Context, reporter: Reporter) -> None:
        self._faults, self._context, self._reporter = faults, context, reporter
        self._left = {key: fault.count for key, fault in faults.items()}
        self._planted: dict[LiveRound, _Planted] = {}
        self._lock = threading.Lock()
        self._started = float("inf")
        self._healthy_call_ns = defaultdict[Case, deque[float]](lambda: deque(maxlen=5))
        self._leaked: list[object] = []

    def start(self) -> None:
        self._started = time.monotonic()

    def offer(self, round: LiveRound) -> None:
        """Plant a fault that is due in a round that has been built, if one fits it."""
        with self._lock:
            for key, fault in self._faults.items():
                if not self._is_due(fault, round):
                    continue
                if fault.kind == "slow":  # it lasts, and leaves room for another fault
                    if healthy := self._healthy_call_ns[round.case]:
                        round.delay_ns = min(int(_DRAG * statistics.median(healthy)), _DELAY_NS_MAX)
                        self._begin(key)
                elif fault.kind != "leak" and self._left[key] and self._plant(key, round):
                    return

    def slow_down(self, round: LiveRound) -> None:
        """The card's own clock does not see a delay on the host, so its work is done over."""
        for key, fault in self._faults.items():
            if fault.kind == "slow" and self._is_due(fault, round):
                for timing in (timing for lane in round.batches for timing in lane.timings):
                    timing.steps[1:-1] *= 1 + _DRAG
                with self._lock:
                    self._begin(key)
                return

    def _is_due(self, fault: Fault, round: LiveRound) -> bool:
        return (
            time.monotonic() - self._started >= fault.after_seconds
            and fault.workload in (None, round.workload.name)
            and fault.case in (None, round.case.name)
        )

    def leak(self, window_seconds: float) -> None:
        """Really take memory and descriptors, up to 512 MiB, at a rate that suits the window."""
        for key, fault in self._faults.items():
            seconds = time.monotonic() - self._started - max(fault.after_seconds, 0)
            due = min(_LEAKS_PER_WINDOW * seconds / window_seconds, _LEAKS_MAX)
            if fault.kind != "leak" or due <= 0:
                continue
            self._begin(key)
            while len(self._leaked) < due:
                self._context.call("cuMemAlloc", OUT, _LEAK_BYTES)
                self._leaked.append((b"?" * _LEAK_BYTES, os.open(os.devnull, os.O_RDONLY)))

    def _begin(self, key: int) -> None:
        if self._left[key]:
            self._left[key] = 0
            self._reporter.send(protocol.Injected(key))

    def settle(self, round: LiveRound) -> None:
        """Take back a fault that its round ended too soon to reach."""
        with self._lock:
            if self._faults and round.clean and round.duration_ns and not round.delay_ns:
                call_ns = round.duration_ns * len(round.batches) / max(round.tally.calls, 1)
                self._healthy_call_ns[round.case].append(call_ns)
            planted = self._planted.pop(round, None)
            if planted and not planted.fired:
                self._left[planted.fault] += 1

    def _plant(self, key: int, round: LiveRound) -> bool:
        planted = _Planted(key)

        def on_fire() -> None:
            planted.fired = True
            self._reporter.send(protocol.Injected(key))

        rng = round.rng.spawn(1)[0]  # leaves the round's own inputs as they would have been
        if not plant(self._faults[key].kind, self._context, round.batches, rng, on_fire):
            return False
        self._left[key] -= 1
        self._planted[round] = planted
        return True
