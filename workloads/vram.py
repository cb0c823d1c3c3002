"""Most of the card's memory, written with patterns and read back. A round covers all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stressd.api import (
    OUT,
    Array,
    Attribute,
    Case,
    Gpu,
    Kernel,
    Lane,
    Launch,
    Play,
    Round,
    Status,
    Unusable,
    Workload,
    each,
    format_size,
    option,
    parse_size,
)

BLOCK, BLOCK_BYTES = 256, 8 * 2048
CHUNK_BYTES, CHUNK_BYTES_MIN = 1 << 30, 1 << 26
ROOM_BYTES, ROOM_FOR_A_PEER_BYTES = 2 << 30, 640 << 20
RETAINED_SHARE = 1 / 16


class Pattern(IntEnum):
    COUNTING, SOLID, WALKING, RANDOM = range(4)


SKIP, PLAIN, INVERTED = range(3)


class Pass(NamedTuple):
    check: int = SKIP
    write: int = SKIP
    descending: bool = False


BOTH_WAYS = [Pass(write=PLAIN), Pass(check=PLAIN), Pass(write=INVERTED), Pass(check=INVERTED)]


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


@dataclass(frozen=True)
class Options:
    amount: str = option(
        "90%",
        "How much memory to test: a share of what is free, or a size.",
        parse=parse_amount,
        simulated=str(1 << 20),
    )


@dataclass
class State:
    asked_bytes: int
    total_bytes: int
    swept: list[range]
    retained: list[range]
    covered: set[range] = field(default_factory=set)
    retaining: bool = False
    """Whether the retained region has been written."""


def set_up(gpu: Gpu, options: Options) -> State:
    sizes = np.zeros((2, 1), np.uint64)
    gpu.call("cuMemGetInfo", *sizes)
    free, total = map(int, sizes.ravel())
    if gpu.attribute(Attribute.INTEGRATED):  # its memory is the host's, which needs some too
        available = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        free = total = 1024 * int(available) // 2
    share = float(options.amount[:-1]) / 100 if options.amount.endswith("%") else 0
    asked = int(share * free) if share else int(options.amount)
    room = min(ROOM_BYTES, total // 6) + ROOM_FOR_A_PEER_BYTES * len(gpu.peers)
    wanted = min(asked, free - room) // BLOCK_BYTES * BLOCK_BYTES

    retained = allocate(gpu, int(wanted * RETAINED_SHARE))
    swept = allocate(gpu, wanted - sum(map(len, retained)))
    got = sum(map(len, swept + retained))
    # A share of very little, because another process has the rest, proves as little.
    if got < max(asked / 2, share * total / 4) or not (swept and retained):
        for chunk in swept + retained:
            gpu.call("cuMemFree", chunk.start)
        raise Unusable(
            f"only {format_size(got)} of the card's {format_size(total)} could be had, far too "
            "little of what vram.amount asks for; free its memory, or ask for a smaller size"
        )
    return State(asked, total, swept, retained)


def allocate(gpu: Gpu, size_bytes: int) -> list[range]:
    """In chunks, since one huge allocation can lock a machine up. At least two, for two lanes."""
    chunks, chunk_bytes = [], min(CHUNK_BYTES, size_bytes // 2 + BLOCK_BYTES - 1)
    while (size := min(chunk_bytes, size_bytes) // BLOCK_BYTES * BLOCK_BYTES) > 0:
        call = gpu.call("cuMemAlloc", OUT, size, allow=(Status.SUCCESS, Status.OUT_OF_MEMORY))
        if call.status[0] == Status.SUCCESS:
            chunks.append(range(start := int(call.output[0]), start + size))
            size_bytes -= size
        elif (chunk_bytes := size // 2) < CHUNK_BYTES_MIN:
            break
    return chunks


def own_address(round: Round[Options]) -> Play:
    yield from sweep(round, round.state.swept, Pattern.COUNTING, lambda at: at, BOTH_WAYS)


def moving_inversions(round: Round[Options]) -> Play:
    classics = [0, 0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F]
    word = [*classics, int(round.rng.integers(1 << 63))][round.cover(len(classics) + 1)]
    passes = [Pass(write=PLAIN), Pass(PLAIN, INVERTED), Pass(INVERTED, PLAIN, True), Pass(PLAIN)]
    yield from sweep(round, round.state.swept, Pattern.SOLID, lambda _: word, passes)


def walking_bits(round: Round[Options]) -> Play:
    shift = round.cover(64)
    yield from sweep(round, round.state.swept, Pattern.WALKING, lambda _: shift, BOTH_WAYS)


def random(round: Round[Options]) -> Play:
    key = int(round.rng.integers(1 << 62))
    yield from sweep(round, round.state.swept, Pattern.RANDOM, lambda at: key + at // 8, BOTH_WAYS)


def retention(round: Round[Options]) -> Play:
    state, passes = round.state, [Pass(check=PLAIN)]
    # The key is not the round's: two rounds can be built before either has written the region.
    key = state.retained[0].start * 0x9E3779B1 % (1 << 62)
    if not state.retaining:
        passes = [Pass(write=INVERTED), Pass(check=INVERTED), Pass(write=PLAIN), *passes]
    # A barrier that timed out would leave the region half written. None is needed: later rounds
    # see whatever one lane wrote over the other's.
    yield from sweep(
        round, state.retained, Pattern.RANDOM, lambda at: key + at // 8, passes, in_step=False
    )
    state.retaining = True


def sweep(
    round: Round[Options],
    chunks: Sequence[range],
    pattern: Pattern,
    key_at: Callable[[int], int],
    passes: Sequence[Pass],
    *,
    in_step: bool = True,
) -> Play:
    """Each pass ends before the next begins, so what it reads has long left the caches."""
    results = []
    for lane in round.lanes(min(2, len(chunks))):
        own = chunks[lane.index :: 2]
        table = np.array([(c.start, len(c) // BLOCK_BYTES, key_at(c.start)) for c in own], "u8")
        report = round.pinned((len(passes), len(own), 6), np.uint64, 0)
        report_at = round.device(report.nbytes)
        places = report_at + 48 * np.arange(len(passes) * len(own)).reshape(len(passes), -1)

        clear = lane.call("cuMemsetD8Async", report_at, 0, report.nbytes, lane.stream)
        for step, place in zip(passes, places, strict=True):
            if step.check:
                chunk = own[int(round.rng.integers(len(own)))]
                lane.mark_device(chunk.start, len(chunk))
            order = slice(None, None, -1 if step.descending else 1)
            with lane.repeat(len(own)):
                start, blocks, key = map(each, table[order].T)
                lane.launch(SWEEP, blocks, BLOCK, start, pattern, key, *step, each(place[order]))
                # A long queue would hold up every other workload's frees.
                lane.wait()
                lane.pause_point()
            if step.check and not step.write:
                lane.launch(REREAD, len(own), 1, place[0])
            if in_step:
                lane.barrier()  # or two addresses that reach one cell could miss each other
        # A sweep repairs what it finds, so this must be read even if the round breaks.
        lane.call("cuMemcpyDtoHAsync", report, report_at, report.nbytes, lane.stream, undoes=clear)
        lane.wait()
        lane.afterwards(partial(report_wrong_words, lane, own, report))
        results.append((lane, table[:, 1] * BLOCK_BYTES, report))
    yield
    reads, writes = (sum(bool(step[side]) for step in passes) for side in (0, 1))
    for lane, sizes, report in results:
        lane.expect("the words passed over", report[..., 0], sizes // 8, checks=reads * len(sizes))
        lane.count(bytes=(reads + writes) * int(sizes.sum()))
    state = round.state
    state.covered.update(chunks)
    covered = sum(map(len, state.covered))
    round.note(asked_bytes=state.asked_bytes, covered_bytes=covered, card_bytes=state.total_bytes)


def report_wrong_words(lane: Lane, chunks: Sequence[range], report: Array) -> None:
    for number, chunk_number in np.argwhere(report[..., 1])[:1]:
        _, _, address, expected, actual, again = map(int, report[number, chunk_number])
        lane.fail(
            f"the word at {address:#x}",
            operation=number,
            offset=(address - chunks[chunk_number].start) % (1 << 63) // 8,
            expected=f"{expected:#018x}",
            actual=f"{actual:#018x}",
            differing=int(report[..., 1].sum()) % (1 << 63),
            details={
                "address": f"{address:#x}",
                "differing_bits": f"{expected ^ actual:#018x}",
                "second_read": f"{again:#018x}",
            },
        )


def words_of(pattern: int, key: int, count: int) -> Array:
    word = np.arange(count, dtype=np.uint64)
    if pattern == Pattern.RANDOM:
        x = (key + word) * np.uint64(0x9E3779B97F4A7C15)
        mixed: Array = (x ^ x >> 32) * np.uint64(0xD6E8FEB86659FD93)
        return mixed
    return [key + 8 * word, key + 0 * word, 1 << (key + word) % 64][pattern]


def sweep_twin(
    launch: Launch, at: int, pattern: int, key: int, check: int, write: int, down: int, out: int
) -> None:
    memory = launch.array(at, np.uint64, launch.grid[0] * BLOCK_BYTES // 8)
    report, plain = launch.array(out, np.uint64, 6), words_of(pattern, key, len(memory))
    report[0] += len(memory)
    if check:
        expected = ~plain if check == INVERTED else plain
        wrong = np.flatnonzero(memory != expected)
        for word in wrong[:1].tolist():
            values = len(wrong), at + 8 * word, expected[word], memory[word], memory[word]
            report[1:] = np.array(list(map(int, values)), np.uint64)
        memory[wrong[1:]] = expected[wrong[1:]]
    if write:
        memory[:] = ~plain if write == INVERTED else plain


def reread_twin(launch: Launch, reports: int) -> None:
    for report in launch.array(reports, np.uint64, 6 * launch.grid[0]).reshape(-1, 6):
        if report[1]:
            word = launch.array(int(report[2]), np.uint64, 1)
            report[5], word[0] = word[0], report[3]


SWEEP = Kernel(Path(__file__).with_suffix(".cu"), "sweep", sweep_twin)
REREAD = Kernel(SWEEP.source, "reread", reread_twin)

workload = Workload(
    name="vram",
    help="Patterns over most of the card's memory, checked on the device.",
    options=Options,
    kernels=[SWEEP, REREAD],
    set_up=set_up,
    set_up_last=True,
    device_bound=True,
    cases=[
        Case("own_address", "Each word holds its address, and then the inverse.", own_address),
        Case(
            "inversions",
            "Moving inversions: read and invert upwards, then down.",
            moving_inversions,
        ),
        Case(
            "walking_bits", "A lone one, then a lone zero, one place on each round.", walking_bits
        ),
        Case("random", "Keyed random words, and then their inverses.", random),
        Case(
            "retention", "A sixteenth of the memory, written once and re-read all run.", retention
        ),
    ],
)
