"""Large buffers that outlast a round. Each is read before it is overwritten, and at the end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from stressd.api import OUT, Array, Attribute, Gpu, Kernel, Lane, Launch, Play, Round, StreamFlag

BLOCK, PIECE_BYTES, DIGEST_BYTES = 256, 8 * 2048, 16


def grid_for(round: Round[Any]) -> int:
    """Enough blocks to fill the card, for a kernel that strides over a large buffer."""
    return 8 * round.gpu.attribute(Attribute.MULTIPROCESSOR_COUNT)


def zero(gpu: Gpu, spans: Iterable[range]) -> None:
    stream = gpu.get("cuStreamCreate", OUT, StreamFlag.NON_BLOCKING)
    for span in spans:
        gpu.call("cuMemsetD8Async", span.start, 0, len(span), stream)
    gpu.call("cuStreamSynchronize", stream)
    gpu.call("cuStreamDestroy", stream)


def fail_spoiled_report(lane: Lane, address: int) -> None:
    """The driver clears and fetches it. With no address, only its count is wrong, as by a flip."""
    lane.fail(
        "the report of wrong words",
        expected="an address in the memory that was read",
        actual=f"{address:#x}",
        details={"part": "driver"} if address else {},
    )


class Buffer:
    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        self.pieces = -(-size_bytes // PIECE_BYTES)
        size_bytes = self.pieces * (PIECE_BYTES + DIGEST_BYTES)
        self.address = gpu.get("cuMemAlloc", OUT, size_bytes)
        self.digests = self.address + self.pieces * PIECE_BYTES
        zero(gpu, [range(self.address, self.address + size_bytes)])


class Watch:
    """What one lane finds changed in one round."""

    def __init__(self, round: Round[Any], lane: Lane) -> None:
        self._lane, self._report_at = lane, round.findings(lane, 2, self._explain).address
        self._buffers: set[Buffer] = set()

    @contextmanager
    def overwriting(self, buffer: Buffer, size_bytes: int) -> Iterator[None]:
        """Inside, this lane's stream may write the start of the buffer."""
        self._read(buffer, -(-size_bytes // PIECE_BYTES), seal=False)
        yield
        self._read(buffer, -(-size_bytes // PIECE_BYTES), seal=True)

    def read(self, buffer: Buffer) -> None:
        self._read(buffer, buffer.pieces, seal=True)

    def _read(self, buffer: Buffer, pieces: int, *, seal: bool) -> None:
        where = buffer.address, buffer.digests
        self._buffers.add(buffer)
        self._lane.launch(DIGEST, pieces, BLOCK, *where, seal, self._report_at)

    def _explain(self, report: Array) -> None:
        changed, address = map(int, report)
        if changed and not any(it.address <= address < it.digests for it in self._buffers):
            fail_spoiled_report(self._lane, address)
        elif changed:
            self._lane.fail(
                f"the 16 KiB at {address:#x}",
                expected="what was last written there",
                actual="something else",
                differing=changed % (1 << 63),
                details={"address": f"{address:#x}"},
            )


def read_all(round: Round[Any]) -> Play:
    """The final check of a workload whose state lists its `buffers`."""
    (lane,) = round.lanes(1)
    watch = Watch(round, lane)
    for buffer in round.state.buffers:
        watch.read(buffer)
    yield


def digest_twin(launch: Launch, at: int, digests: int, seal: int, out: int) -> None:
    pieces = launch.grid[0]
    words = launch.array(at, np.uint64, pieces * PIECE_BYTES // 8).reshape(pieces, -1)
    kept, report = launch.array(digests, np.uint64, 2 * pieces), launch.array(out, np.uint64, 2)
    sums = (words ^ words >> 32) @ np.arange(1, PIECE_BYTES // 4, 2, dtype=np.uint64)
    changed = np.flatnonzero((kept[1::2] == 0) & (kept[::2] != sums))
    if changed.size and not report[0]:
        report[1] = at + PIECE_BYTES * int(changed[0])
    report[0] += changed.size
    kept[::2], kept[1::2] = sums, not seal


DIGEST = Kernel(Path(__file__).with_suffix(".cu"), "digest", digest_twin)
