"""The driver tells one kind of lie now and then, until a round that was lied to fails."""

import itertools
import random
import threading
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from weakref import WeakKeyDictionary

from benchmarks.detection import safety
from benchmarks.detection.failures import Failures
from benchmarks.detection.memory import Memory
from benchmarks.detection.messages import Order, Seen, Trial
from benchmarks.detection.shim import RoundOfLies, Shim
from stressd.gpu.backend import Backend
from stressd.gpu.loop import BatchGroup
from stressd.worker.rounds import LiveRound

Place = tuple[str | None, str | None, int | None]
"""A workload, a case and a round's number."""
_SETTLE_ROUNDS = 2
"""Work that a round leaves behind can spoil the next that has its memory, which is two later."""


class Lies:
    """A round belongs to the trial in which it starts, so no round hears two kinds of lie."""

    def __init__(self, order: Order, backend: Backend, memory: Memory, failures: Failures) -> None:
        self._order, self._memory, self._failures = order, memory, failures
        self._shim = Shim(Path(order.folder), backend)
        self._rng, self._serials = random.Random(order.seed), itertools.count()
        self._lock = threading.Lock()
        self._kind: str | None = None
        self._rounds: dict[Place, RoundOfLies] = {}
        self._spared: set[str] = set()
        self._started = Counter[str]()
        self._numbers: dict[int, int] = {}
        """For each of this trial's rounds, by serial: how many its workload had started."""
        self._unsettled_until = Counter[str | None]()
        self._groups = WeakKeyDictionary[BatchGroup, RoundOfLies]()

    def before_round(self, round: LiveRound) -> None:
        workload, case = round.workload, round.case
        with self._lock:
            self._started[workload.name] += 1
            number = self._started[workload.name]
            if not (self._kind and round.counted) or number <= self._unsettled_until[workload.name]:
                return
            if not safety.may_lie(self._kind, workload.kernels, round.batches):
                self._spared.add(f"{workload.name}/{case.name}")
                return
            lies = RoundOfLies.of(self._kind, self._order.lie_one_in, next(self._serials))
            self._groups[round._group] = self._rounds[workload.name, case.name, round.number] = lies
            self._numbers[lies.serial] = number

    def around_lane(self, group: BatchGroup) -> AbstractContextManager[None]:
        lies = self._groups.get(group)
        return self._shim.lying(lies, self._rng.getrandbits(64)) if lies else nullcontext()

    def note(self, trials: list[Trial]) -> str:
        chances, lies = (sum(trial.detail[key] for trial in trials) for key in ("calls", "lies"))
        note = f"{lies:,} lies in {chances:,} calls"
        for missed in [trial for trial in trials if not trial.caught_by][:1]:
            note += "; fired and unseen" if missed.detail["lies"] else "; never reached"
        return note

    def trial(self, kind: str) -> Trial:
        self._failures.await_quiet()
        with self._failures.watch(self._caused) as watch:
            with self._lock:
                self._kind = kind
            watch.caught.wait(self._order.patience("lies"))
        told = Counter[str]()
        with self._lock:
            rounds, spared = self._rounds, self._spared
            for (workload, case, _), round in rounds.items():
                round.lie = 0
                told[f"{workload}/{case}"] += round.lies
                if round.lies and kind in safety.LEAVE_WORK_BEHIND:
                    self._unsettled_until[workload] = self._numbers[round.serial] + _SETTLE_ROUNDS
            self._kind, self._rounds, self._spared, self._numbers = None, {}, set(), {}
        calls = sum(round.chances for round in rounds.values())
        return watch.trial(
            calls=calls, lies=told.total(), lied_to=dict(+told), spared=sorted(spared)
        )

    def _caused(self, seen: Seen) -> bool:
        """Damage to memory that outlasts a round may be an earlier trial's, and never counts."""
        round = self._rounds.get((seen.workload, seen.case, seen.round))
        return bool(round and round.lies) and not self._memory.holds(seen.address)
