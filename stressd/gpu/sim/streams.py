"""Simulated streams. Work runs as late as it legally can, so a missing wait gives stale data."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from stressd.gpu.batch import CaptureMode
from stressd.gpu.sim.memory import Refusal
from stressd.gpu.status import Status

Work = Callable[[], None]
_QUEUED_MAX = 4096


@dataclass
class Capture:
    thread: int
    mode: CaptureMode
    work: list[Work] = field(default_factory=list)
    invalidated: bool = False

    def forbids(self, thread: int, mode: int) -> bool:
        """Whether a thread in this mode may not make an unsafe call while the capture is open."""
        if mode == CaptureMode.RELAXED:
            return False
        if thread == self.thread:
            return self.mode != CaptureMode.RELAXED
        return mode == self.mode == CaptureMode.GLOBAL


class Stream:
    def __init__(self) -> None:
        self.capture: Capture | None = None
        self._queue: deque[Work] = deque()
        self._started = 0

    @property
    def submitted(self) -> int:
        return self._started + len(self._queue)

    def submit(self, work: Work) -> None:
        if self.capture is None:
            self._queue.append(work)
            self.run_to(self.submitted - _QUEUED_MAX)
        elif self.capture.invalidated:
            raise Refusal(Status.STREAM_CAPTURE_INVALIDATED)
        else:
            self.capture.work.append(work)

    def run_to(self, position: int) -> None:
        while self._started < position:
            self._started += 1
            self._queue.popleft()()

    def drain(self) -> None:
        self.run_to(self.submitted)


@dataclass
class Event:
    stream: Stream = field(default_factory=Stream)
    position: int = 0


@dataclass
class Graph:
    work: list[Work]


@dataclass
class Executable:
    work: list[Work]
