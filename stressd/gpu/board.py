"""The board: shared memory on which each thread of a worker posts the call that it is in.

The supervisor reads it without the worker's help, so it still speaks for a worker that is
hung or dead. `Slot` in _loop.c mirrors the first three fields of SLOT.
"""

import mmap
import os
import threading
import time

import numpy as np

from stressd.results.failure import InFlight

SLOTS_MAX = 2048
NAMES_MAX = 256
SLOT = np.dtype(
    [
        ("start_ns", "u8"),  # 0 between calls
        ("name", "u8"),
        ("signal", "u8"),
        ("round", "i8"),
        ("lane", "i8"),
        ("workload", "S44"),
        ("case", "S44"),
    ]
)
_NAME = np.dtype("S64")
_BYTES = SLOTS_MAX * SLOT.itemsize + NAMES_MAX * _NAME.itemsize


class Board:
    def __init__(self, descriptor: int | None = None) -> None:
        """Make a new board, or open the one that a parent made."""
        if descriptor is None:
            descriptor = os.memfd_create("stressd-board")
            os.ftruncate(descriptor, _BYTES)
        self.descriptor = descriptor
        memory = mmap.mmap(descriptor, _BYTES)
        self.slots = np.frombuffer(memory, SLOT, SLOTS_MAX)
        self._names = np.frombuffer(memory, _NAME, NAMES_MAX, self.slots.nbytes)
        self._lock = threading.Lock()
        self._claimed = 0
        self.names: list[str] = []

    def close(self) -> None:
        os.close(self.descriptor)

    def claim_slot(self) -> int:
        with self._lock:
            if self._claimed == SLOTS_MAX:
                raise ValueError(f"a worker can have at most {SLOTS_MAX} threads")
            self._claimed += 1
            return self._claimed - 1

    def number_name(self, name: str) -> int:
        """The number under which a call is posted and tallied."""
        with self._lock:
            if name not in self.names:
                if len(self.names) == NAMES_MAX:
                    raise ValueError(f"a worker can use at most {NAMES_MAX} driver functions")
                self._names[len(self.names)] = name.encode()
                self.names.append(name)
            return self.names.index(name)

    def starts(self) -> dict[int, int]:
        """The start time of each call in flight, by slot."""
        column = self.slots["start_ns"].copy()
        return {int(slot): int(column[slot]) for slot in np.flatnonzero(column)}

    def in_flight(self) -> list[InFlight]:
        """The calls in flight, oldest first."""
        starts = self.starts()
        return [
            self.describe(slot, starts[slot]) for slot in sorted(starts, key=starts.__getitem__)
        ]

    def crashed(self) -> InFlight | None:
        """The call inside which a fault signal arrived, if one did."""
        for slot in np.flatnonzero(self.slots["signal"])[:1]:
            return self.describe(int(slot), int(self.slots["start_ns"][slot]))
        return None

    def describe(self, slot: int, start_ns: int) -> InFlight:
        _, name, _, number, lane, workload, case = self.slots[slot].item()
        return InFlight(
            call=self._names[name % NAMES_MAX].decode(errors="replace"),
            workload=workload.decode(errors="replace") or None,
            case=case.decode(errors="replace") or None,
            lane=lane if lane >= 0 else None,
            round=number if number >= 0 else None,
            seconds=round(max(0, time.monotonic_ns() - start_ns) / 1e9, 6),
        )
