"""vram's kernels, with their twins for the simulator, and how their reports are read."""

from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np

from stressd.api import Array, Kernel, Lane, Launch

from .held import fail_spoiled_report

BLOCK, BLOCK_BYTES = 256, 8 * 2048
LINE_WORDS, SCATTERED_READS, REPORT_WORDS = 16, 16, 7  # as in vram_kernels.cu
FAILURES_MAX = 8


class Pattern(IntEnum):
    COUNTING, SOLID, WALKING, RANDOM, MODULO = range(5)


def report_wrong_words(lane: Lane, chunks: Sequence[range], report: Array) -> None:
    """A failure for each of the first few launches that found any. The last counts the rest too."""
    places, counts = np.argwhere(report[..., 1]), report[..., 1][report[..., 1] > 0]
    for index, place in enumerate(places[:FAILURES_MAX]):
        _, _, address, expected, actual, again, _ = map(int, report[tuple(place)])
        start = next((chunk.start for chunk in chunks if address in chunk), None)
        if start is None:
            fail_spoiled_report(lane, address)
            continue
        lane.fail(
            f"the word at {address:#x}",
            operation=place[0],
            offset=(address - start) // 8,
            expected=f"{expected:#018x}",
            actual=f"{actual:#018x}",
            differing=int(counts[index : index + 1 if index + 1 < FAILURES_MAX else None].sum())
            % (1 << 63),
            details={
                "address": f"{address:#x}",
                "differing_bits": f"{expected ^ actual:#018x}",
                "second_read": f"{again:#018x}",
            },
        )


def scrambled(x: Array) -> Array:
    x = x * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((x ^ x >> 32) * np.uint64(0xD6E8FEB86659FD93))


def sealed(chunks: Sequence[range]) -> Array:
    """The table that `scatter` takes."""
    starts, words = np.array([(chunk.start, len(chunk) // 8) for chunk in chunks], np.uint64).T
    return np.column_stack([starts, words, ~scrambled(starts + scrambled(words))])


def words_of(pattern: int, key: int, flip: int, count: int) -> Array:
    word = np.arange(count, dtype=np.uint64)
    if pattern >= Pattern.MODULO:
        apart = word // LINE_WORDS % 20 == pattern - Pattern.MODULO
        return np.where(apart, np.uint64(key), np.uint64(key ^ flip))
    if pattern == Pattern.RANDOM:
        return scrambled(key + word) ^ flip
    return np.asarray([key + 8 * word, key + 0 * word, 1 << (key + word) % 64][pattern] ^ flip)


def complain(report: Array, at: int, memory: Array, wrong: Array, expected: Array) -> None:
    """`wrong` are places in `memory`, and `expected` what each should hold."""
    if wrong.size and not report[1]:
        address, seen = np.array([at + 8 * int(wrong[0])], np.uint64), memory[wrong[0]]
        report[2:] = address[0], expected[0], seen, seen, ~scrambled(address)[0]
        memory[wrong[1:]] = expected[1:]
    else:
        memory[wrong] = expected
    report[1] += wrong.size


def sweep_twin(
    launch: Launch, at: int, held_pattern: int, held_key: int, held_flip: int,
    pattern: int, key: int, flip: int, write: int, down: int, out: int,
) -> None:  # fmt: skip
    memory = launch.array(at, np.uint64, launch.grid[0] * BLOCK_BYTES // 8)
    report = launch.array(out, np.uint64, REPORT_WORDS)
    expected = words_of(held_pattern, held_key, held_flip, len(memory))
    report[0] += len(memory)
    wrong = np.flatnonzero(memory != expected)
    complain(report, at, memory, wrong, expected[wrong])
    if write:
        memory[:] = words_of(pattern, key, flip, len(memory))


def reread_twin(launch: Launch, at: int) -> None:
    reports = launch.array(at, np.uint64, REPORT_WORDS * launch.grid[0]).reshape(-1, REPORT_WORDS)
    for report in reports:
        if report[1] and report[6] == ~scrambled(report[2:3])[0]:
            word = launch.array(int(report[2]), np.uint64, 1)
            report[5], word[0] = word[0], report[3]


def check_and_rewrite(launch: Launch, at: int, places: Array, key: int, report: Array) -> None:
    memory = launch.array(at, np.uint64, int(places.max(initial=0)) + 1)
    expected = scrambled(key + at // 8 + places)
    wrong = memory[places] != expected
    complain(report, at, memory, places[wrong], expected[wrong])
    memory[places] = expected


def scatter_twin(launch: Launch, table: int, count: int, key: int, seed: int, out: int) -> None:
    chunks = launch.array(table, np.uint64, 3 * count).reshape(count, 3)
    report, reads = launch.array(out, np.uint64, REPORT_WORDS), SCATTERED_READS * BLOCK
    if (chunks[:, 2] != ~scrambled(chunks[:, 0] + scrambled(chunks[:, 1]))).any():
        return
    choices = scrambled(scrambled(seed + np.arange(reads * launch.grid[0], dtype=np.uint64)))
    for number, (start, words, _) in enumerate(chunks.tolist()):
        own = choices[(choices >> 32) * count >> 32 == number] >> 8 & 0xFFFFFFFF
        check_and_rewrite(launch, start, np.unique(own * words >> 32), key, report)
    report[0] += len(choices)


def hammer_twin(
    launch: Launch, at: int, lines_each: int, reads: int, key: int, seed: int, out: int
) -> None:
    threads = np.arange(launch.grid[0] * launch.block[0], dtype=np.uint64)
    lines = threads * lines_each + ((scrambled(seed + threads) >> 32) * lines_each >> 32)
    places = (LINE_WORDS * lines[:, None] + np.arange(LINE_WORDS, dtype=np.uint64)).ravel()
    report = launch.array(out, np.uint64, REPORT_WORDS)
    check_and_rewrite(launch, at, places, key, report)
    report[0] += len(places)


SOURCE = Path(__file__).with_suffix(".cu")
SWEEP, REREAD, SCATTER, HAMMER = KERNELS = [
    Kernel(SOURCE, twin.__name__.removesuffix("_twin"), twin)
    for twin in (sweep_twin, reread_twin, scatter_twin, hammer_twin)
]
