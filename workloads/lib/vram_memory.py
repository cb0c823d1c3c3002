"""How much of the card's memory vram takes, and what each chunk of it holds."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stressd.api import OUT, Attribute, Gpu, Status, Unusable, format_size, parse_size

from .held import zero
from .vram_kernels import BLOCK_BYTES, Pattern

CHUNK_BYTES, CHUNK_BYTES_MIN = 1 << 30, 1 << 26
ROOM_BYTES, ROOM_FOR_A_PEER_BYTES = 2 << 30, 640 << 20
CONTEXT_BYTES, DESKTOP_BYTES = 1 << 30, 3 << 30
RETAINED_SHARE = 1 / 16
TIMED_BYTES_MIN = 1 << 29
"""A smaller chunk would be timed by its launch, or in the cache."""


def parse_amount(value: object) -> str:
    """`90%`, `0.9` or a size, as a percentage or a number of bytes."""
    text = str(value).strip()
    if text.endswith("%") or (text.replace(".", "", 1).isdecimal() and float(text) <= 1):
        percent = float(text[:-1]) if text.endswith("%") else 100 * float(text)
        if not 1 <= percent <= 100:
            raise ValueError("a share is from 1% to 100%")
        return f"{percent:g}%"
    if not 1 << 18 <= (size := parse_size(text)) <= 1 << 44:
        raise ValueError("expected a share such as 90%, or a size from 256 KiB to 16 TiB")
    return str(size)


class Region:
    def __init__(self, chunks: list[range]) -> None:
        self.chunks, self.size_bytes = chunks, sum(map(len, chunks))
        """No chunk is larger than the one before it."""
        self.held = np.full((len(chunks), 3), [Pattern.SOLID, 0, 0], np.uint64)
        """Each chunk's pattern, key and XOR. Lanes read and update it as they launch, so it is
        right however early a round was built, and wherever the one before it broke."""


@dataclass
class State:
    asked_bytes: int
    total_bytes: int
    swept: Region
    retained: Region
    covered: set[Region] = field(default_factory=set)


def take(gpu: Gpu, amount: str) -> State:
    sizes = np.zeros((2, 1), np.uint64)
    gpu.call("cuMemGetInfo", *sizes)
    free, total = map(int, sizes.ravel())
    if gpu.attribute(Attribute.INTEGRATED):  # its memory is the host's, which needs some too
        available = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        free = total = 1024 * int(available) // 2
    for_peers = ROOM_FOR_A_PEER_BYTES * len(gpu.peers)
    room = min(ROOM_BYTES, total // 6) + for_peers
    if amount.endswith("%"):
        # The share is of what would be free beside nothing but stressd and a desktop.
        desktop = max(min(DESKTOP_BYTES, total // 4), total // 20)
        whole = max(free, total - gpu.allocated_bytes - CONTEXT_BYTES - for_peers - desktop)
        asked = min(int(float(amount[:-1]) / 100 * whole), whole - room)
    else:
        asked = int(amount)
    wanted = min(asked, free - room) // BLOCK_BYTES * BLOCK_BYTES

    retained = allocate(gpu, int(wanted * RETAINED_SHARE))
    swept = allocate(gpu, wanted - sum(map(len, retained)))
    if not (swept and retained):
        for chunk in swept + retained:
            gpu.call("cuMemFree", chunk.start)
        raise Unusable(
            f"only {format_size(free)} of the card's {format_size(total)} is free, which leaves "
            "nothing to test; free its memory, or leave the workload out: --without vram"
        )
    if not (gpu.simulated or len(swept[0]) >= TIMED_BYTES_MIN):
        swept[:0] = allocate_one(gpu, TIMED_BYTES_MIN)
    zero(gpu, swept + retained)
    return State(asked, total, Region(swept), Region(retained))


def allocate(gpu: Gpu, size_bytes: int) -> list[range]:
    """In chunks, since one huge allocation can lock a machine up. At least two, for two lanes."""
    chunks, chunk_bytes = [], min(CHUNK_BYTES, size_bytes // 2 + BLOCK_BYTES - 1)
    while (size := min(chunk_bytes, size_bytes) // BLOCK_BYTES * BLOCK_BYTES) > 0:
        if chunk := allocate_one(gpu, size):
            chunks += chunk
            size_bytes -= size
        elif (chunk_bytes := size // 2) < CHUNK_BYTES_MIN:
            break
    return chunks


def allocate_one(gpu: Gpu, size_bytes: int) -> list[range]:
    call = gpu.call("cuMemAlloc", OUT, size_bytes, allow=(Status.SUCCESS, Status.OUT_OF_MEMORY))
    start = int(call.output[0])
    return [range(start, start + size_bytes)] if call.status[0] == Status.SUCCESS else []
