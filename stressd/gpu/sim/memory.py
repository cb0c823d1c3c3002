"""Simulated device and pinned memory, with every access checked against its allocation."""

import bisect
from collections.abc import Sequence

import numpy as np

from stressd.gpu.status import Status
from stressd.gpu.steps import Array, address_of, bytes_at

CAPACITY_BYTES = 4 << 30
POISON = 0xCD
"""New memory is not zero."""
_ALIGNMENT = 512


class Refusal(Exception):
    """Ends a simulated call with a status."""

    def __init__(self, status: int) -> None:
        self.status = status


def host_bytes(address: int, size: int) -> Array:
    if not address:
        raise Refusal(Status.INVALID_VALUE)
    return bytes_at(address, size)


class Memory:
    def __init__(self, *, on_host: bool) -> None:
        self.blocks: dict[int, Array] = {}
        self._starts: list[int] = []
        self._buffers: dict[int, Sequence[range]] = {}
        self._on_host = on_host
        self._next = 1 << 56  # no host address, so that mixing the two up cannot work

    @property
    def free_bytes(self) -> int:
        return CAPACITY_BYTES - sum(map(len, self.blocks.values()))

    def allocate(self, size: int) -> int:
        if size == 0:
            raise Refusal(Status.INVALID_VALUE)
        if size > self.free_bytes:
            raise Refusal(Status.OUT_OF_MEMORY)
        # Otherwise the alignments in a seeded round would depend on the state of the heap.
        room = np.full(size + _ALIGNMENT, POISON, np.uint8)
        block = room[-address_of(room) % _ALIGNMENT :][:size]
        start = address_of(block) if self._on_host else self._next
        self._next += size + -size % _ALIGNMENT + _ALIGNMENT
        self.blocks[start] = block
        bisect.insort(self._starts, start)
        return start

    def free(self, start: int) -> None:
        if self.blocks.pop(start, None) is None:
            raise Refusal(Status.INVALID_VALUE)
        self._starts.remove(start)
        self._buffers.pop(start, None)

    def divide(self, start: int, buffers: Sequence[range]) -> None:
        """If that block is here, allow only accesses that stay within one of its buffers."""
        if start in self.blocks:
            self._buffers[start] = buffers

    def holds(self, address: int) -> bool:
        start = self._start_before(address)
        return start is not None and address < start + len(self.blocks[start])

    def view(self, address: int, size: int, status: Status = Status.INVALID_VALUE) -> Array:
        start = self._start_before(address)
        if start is None or address + size > start + len(self.blocks[start]):
            raise Refusal(status)
        if (buffers := self._buffers.get(start)) is not None:
            index = bisect.bisect_right(buffers, address, key=lambda buffer: buffer.start)
            if not index or address + size > buffers[index - 1].stop:
                raise Refusal(status)
        return self.blocks[start][address - start : address - start + size]

    def _start_before(self, address: int) -> int | None:
        index = bisect.bisect_right(self._starts, address)
        return self._starts[index - 1] if index else None
