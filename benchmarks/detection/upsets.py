"""One bit of device memory flips, or stays stuck, at a random place and time."""

import ctypes
import random
import threading
import time
from collections import defaultdict
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from benchmarks.detection.failures import Failures
from benchmarks.detection.memory import PIECE_BYTES, Buffer, Memory
from benchmarks.detection.messages import Order, Seen, Trial
from stressd.common.sizes import format_size
from stressd.gpu.backend import Kernel, Launch
from stressd.gpu.builder import OUT
from stressd.gpu.constants import StreamFlag
from stressd.gpu.context import Context
from stressd.gpu.steps import address_of

KINDS = ("flipped_bit", "stuck_bit")
FLIP, CLEAR, SET = range(3)
_FORCE_INTERVAL_SECONDS = 0.005
_PER_SECOND = 4
"""They come at random times, and not as each is caught, which would be just after a check."""
_SETTLE_ROUNDS = 3
_DRAWS_MAX = 1000
_GREATEST_PRIORITY = -100  # the driver clamps it


def _upset_twin(launch: Launch, at: int, mask: int, how: int) -> None:
    word = launch.array(at, np.uint64, 1)
    old = int(word[0])
    word[0] = (old ^ mask, old & ~mask, old | mask)[how]


UPSET = Kernel(Path(__file__).with_suffix(".cu"), "upset", _upset_twin)


class BitChanger:
    """Uses a stream of its own, and calls the driver directly. Keep it on one thread."""

    def __init__(self, context: Context) -> None:
        self._backend, self._kernel = context.backend, context.load([UPSET])[UPSET]
        flags = StreamFlag.NON_BLOCKING
        self._stream = context.get("cuStreamCreateWithPriority", OUT, flags, _GREATEST_PRIORITY)
        self._addresses = {
            name: context.backend.address(name)
            for name in ("cuLaunchKernel", "cuStreamSynchronize")
        }

    def change(self, word: int, mask: int, how: int) -> None:
        values = np.array([word, mask, how], np.uint64)
        pointers = address_of(values) + 8 * np.arange(len(values), dtype=np.uint64)
        shape = 1, 1, 1, 1, 1, 1, 0
        self._call("cuLaunchKernel", self._kernel, *shape, self._stream, address_of(pointers), 0)
        self._call("cuStreamSynchronize", self._stream)

    def _call(self, name: str, *arguments: int) -> None:
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * len(arguments))
        if status := signature(self._addresses[name])(*arguments):
            raise RuntimeError(f"{name} returned {status}")


def points_at(seen: Seen, buffer: Buffer, word: int) -> bool:
    """Whether a failure is this word's doing, given no other fault in its buffer.

    Where failures need not name the word, there must be no other in its whole workload.
    """
    if seen.kind != "mismatch" or seen.workload != buffer.workload:
        return False
    if seen.address is None:
        return not buffer.names_words
    return seen.address == _named_address(buffer, word)


def _named_address(buffer: Buffer, word: int) -> int:
    return word if buffer.names_words else word - (word - buffer.span.start) % PIECE_BYTES


class Upsets:
    def __init__(
        self, order: Order, context: Context, memory: Memory, failures: Failures, device: Executor
    ) -> None:
        self._patience, self._failures, self._device = order.patience("upsets"), failures, device
        self._memory, self._buffers = memory, memory.buffers
        if not self._buffers:
            raise RuntimeError("upsets need a workload that holds memory, such as vram")
        self._sizes = [len(buffer.span) for buffer in self._buffers]
        self._held_bytes = context.allocated_bytes
        self._rng, self._drawing = random.Random(order.seed), threading.Lock()
        self._used: set[int] = set()
        self._last_due = 0.0
        self._turns = defaultdict[object, threading.Lock](threading.Lock)
        self._changer = device.submit(BitChanger, context).result()
        self._change(self._buffers[0].span.start, 0, FLIP)  # the first launch loads the kernel

    def note(self, trials: list[Trial]) -> str:
        share = sum(self._sizes) / self._held_bytes
        return f"Anywhere in {share:.1%} of the {format_size(self._held_bytes)} held"

    def trial(self, kind: str) -> Trial:
        with self._drawing:
            buffer, word = self._draw()
            bit = self._rng.randrange(64)
            how = FLIP if kind == "flipped_bit" else self._rng.choice([CLEAR, SET])
            turn = self._turns[buffer if buffer.names_words else buffer.workload]
        with turn:
            self._await_time()
            with self._failures.watch(lambda seen: points_at(seen, buffer, word)) as watch:
                self._change(word, 1 << bit, how)
                landed = self._failures.now() - watch.at_seconds
                while (left := watch.at_seconds + self._patience - self._failures.now()) > 0:
                    if watch.caught.wait(left if how == FLIP else _FORCE_INTERVAL_SECONDS):
                        break
                    if how != FLIP:
                        self._change(word, 1 << bit, how)
            # The rounds that are under way may yet fail by this fault, and name no address.
            if not buffer.names_words:
                self._failures.await_rounds(buffer.workload, _SETTLE_ROUNDS, 30)
        stuck = {} if how == FLIP else {"stuck_at": int(how == SET)}
        place = {"workload": buffer.workload, "address": f"{word:#x}", "bit": bit}
        return watch.trial(**place, **stuck, landed_seconds=landed)

    def _await_time(self) -> None:
        with self._drawing:
            now = time.monotonic()
            due = self._last_due = max(self._last_due, now) + self._rng.expovariate(_PER_SECOND)
        time.sleep(due - now)

    def _draw(self) -> tuple[Buffer, int]:
        """No place comes twice, so that a late report of one trial cannot end another."""
        for _ in range(_DRAWS_MAX):
            (buffer,) = self._rng.choices(self._buffers, self._sizes)
            word = buffer.span.start + 8 * self._rng.randrange(len(buffer.span) // 8)
            if (named := _named_address(buffer, word)) not in self._used:
                self._used.add(named)
                return buffer, word
        raise RuntimeError("there are more trials than places in memory")

    def _change(self, word: int, mask: int, how: int) -> None:
        if not self._memory.holds(word):
            raise RuntimeError(f"the buffer at {word:#x} has been freed")
        self._device.submit(self._changer.change, word, mask, how).result()
