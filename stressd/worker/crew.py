"""The threads that run one workload's lanes. Each keeps its stream from round to round."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from stressd.gpu.batch import OUT
from stressd.gpu.context import Context
from stressd.gpu.loop import Race, Seat

LANES_MAX = 256
_NON_BLOCKING = 1
_BLOCKING_SYNC_WITHOUT_TIMING = 3


class Issued(NamedTuple):
    calls: int
    overlapped_calls: int
    end_ns: int


class LaneThread:
    def __init__(self, context: Context, workload: str, index: int) -> None:
        self._context, self._workload, self._index = context, workload, index
        self._executor = ThreadPoolExecutor(1)
        self.seat, self.stream, self.event = self._executor.submit(self._set_up).result()

    def start(self, race: Race, case: str, round: int) -> Future[Issued]:
        return self._executor.submit(self._issue, race, case, round)

    def _set_up(self) -> tuple[Seat, int, int]:
        context = self._context
        context.seat.post(self._workload, lane=self._index)
        context.enter_thread()
        stream = context.get("cuStreamCreate", OUT, _NON_BLOCKING)
        event = context.get("cuEventCreate", OUT, _BLOCKING_SYNC_WITHOUT_TIMING)
        return context.seat, stream, event

    def _issue(self, race: Race, case: str, round: int) -> Issued:
        self.seat.post(self._workload, case, round, self._index)
        return Issued(*race.issue(self._index, self.seat), time.monotonic_ns())


class Crew:
    def __init__(self, context: Context, workload: str, on_hire: Callable[[Seat], None]) -> None:
        self._context, self._workload, self._on_hire = context, workload, on_hire
        self.threads: list[LaneThread] = []

    def hire(self, count: int) -> list[LaneThread]:
        if not 0 < count <= LANES_MAX:
            raise ValueError(f"a round has between 1 and {LANES_MAX} lanes, not {count}")
        while len(self.threads) < count:
            self.threads.append(LaneThread(self._context, self._workload, len(self.threads)))
            self._on_hire(self.threads[-1].seat)
        return self.threads[:count]
