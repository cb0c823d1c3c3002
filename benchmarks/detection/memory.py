"""Which of the worker's device memory holds only data, and lasts for the whole run."""

import inspect
from typing import NamedTuple

from stressd.gpu.context import Context

PIECE_BYTES = 16 << 10
"""A held buffer's failure names the start of a piece of this size."""
_NAMES_WORDS = {"stressd.workloads.lib.vram_memory": True, "stressd.workloads.lib.held": False}
"""The modules that allocate such memory, and whether each failure in it names the word."""


class Buffer(NamedTuple):
    span: range
    workload: str
    names_words: bool


class Memory:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: dict[int, Buffer] = {}

    def note_allocation(self, address: int, size_bytes: int) -> None:
        """Call it from inside the allocation, so that the stack shows who asked."""
        self._buffers.pop(address, None)
        frame = inspect.currentframe()
        inner = ("benchmarks.", Context.__module__)
        while frame and frame.f_globals["__name__"].startswith(inner):
            frame = frame.f_back
        if frame and (module := frame.f_globals["__name__"]) in _NAMES_WORDS:
            workload = self._context.call_log._slot["workload"][0].decode()
            span = range(address, address + size_bytes)
            self._buffers[address] = Buffer(span, workload, _NAMES_WORDS[module])

    @property
    def buffers(self) -> list[Buffer]:
        live = self._context._allocations
        return [buffer for start, buffer in self._buffers.copy().items() if start in live]

    def holds(self, address: int | None) -> bool:
        return address is not None and any(address in buffer.span for buffer in self.buffers)
