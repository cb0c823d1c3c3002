"""Large copies over PCIe, within the card and between cards, with every word of each checked.

Each copy takes another window of one fixed pattern, so what the last left behind cannot pass.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from stressd.api import (
    OUT,
    Array,
    CallError,
    Case,
    Gpu,
    Kernel,
    Lane,
    Launch,
    Peer,
    Play,
    Round,
    Skip,
    Workload,
    bytes_at,
    each,
    option,
    parse_size,
)

from .lib import held

BLOCK = 256
WINDOW_STEP, WINDOWS = 32, 2048
"""In words. A window starts on a multiple of 256 bytes, since others copy more slowly."""
ON_DEVICE_SCALE = 16  # or it would all stay in the L2 cache
TIMED_BYTES, TIMED_COPIES = 32 << 20, 64

Copy = Callable[[int, Array], object]
"""Takes the target, and each pass's offset into the pattern in bytes."""


@dataclass(frozen=True)
class Options:
    size: int = option(
        16 << 20,
        "Bytes in a copy. One within the card has 16 times as many, up to 128 MiB.",
        parse=parse_size,
        low=4096,
        high=16 << 20,
        simulated=4096,
    )
    copies: int = option(32, "Copies for each lane in a round.", low=2, high=1024, simulated=2)
    threads: int = option(
        lambda machine: min(max(machine.cores * 3 // 4, 2), 12),
        "Lanes that copy to the host and compare there. By default 3/4 of the usable cores for "
        "each GPU, from 2 to 12.",
        low=1,
        high=32,
    )


@dataclass
class State:
    words: int
    source: Array
    """The pattern, in pinned memory."""
    targets: list[Array]
    """Pinned memory for each lane that copies to the host."""
    buffers: list[held.Buffer]
    """Two for each lane that copies within the card, which take turns as its source."""
    context: int
    source_sum: int
    on_peers: dict[Peer, int] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)
    covered: set[str] = field(default_factory=set)


def set_up(gpu: Gpu, options: Options) -> State:
    def pinned(words: int) -> Array:
        return bytes_at(gpu.get("cuMemHostAlloc", OUT, 8 * words, 0), 8 * words).view(np.uint64)

    words = options.size // 8
    source = pinned(words + WINDOW_STEP * WINDOWS)
    source[:] = pattern(0, len(source))
    targets = [pinned(2 * words).reshape(2, words) for _ in range(options.threads)]
    size_bytes = 8 * (words_within(words) + WINDOW_STEP * WINDOWS)
    buffers = [held.Buffer(gpu, size_bytes) for _ in range(4)]
    state = State(words, source, targets, buffers, gpu.get("cuCtxGetCurrent", OUT), source.sum())
    state.missed += gpu.peers_missed
    for peer in gpu.peers:
        try:
            gpu.call("cuCtxSetCurrent", peer.context)
            state.on_peers[peer] = gpu.get("cuMemAlloc", OUT, 8 * words)
        except CallError as error:  # if that card is sick, its own worker will say so
            state.missed.append(f"GPU {peer.index}: {error}")
        gpu.call("cuCtxSetCurrent", state.context)
    return state


def words_within(words: int) -> int:
    return min(ON_DEVICE_SCALE * words, 16 << 20)


def to_device(round: Round[Options]) -> Play:
    for lane in round.lanes(4):
        upload(round, lane)
    yield


def to_host(round: Round[Options]) -> Play:
    for lane in round.lanes(round.options.threads):
        download(round, lane, round.options.copies)
    yield


def two_way(round: Round[Options]) -> Play:
    *down, first, second = round.lanes(round.options.threads + 2)
    for lane in down:
        # The same number of bytes each way, so that both directions are busy throughout.
        download(round, lane, max(2 * round.options.copies // len(down), 2))
    for lane in (first, second):
        upload(round, lane)
    yield


def on_device(round: Round[Options]) -> Play:
    words = words_within(round.state.words)
    made = words + WINDOW_STEP * WINDOWS
    # Or a source would always hold the same data, and a bit that stuck there might never show.
    order = -1 if round.number % 2 else 1
    for lane in round.lanes(2):
        watch = held.Watch(round, lane)
        source, target = round.state.buffers[lane.index :: 2][::order]
        with watch.overwriting(source, 8 * made):
            lane.launch(MAKE, held.grid_for(round), BLOCK, source.address, made)
        watch.read(target)  # for its end, which no copy reaches
        with watch.overwriting(target, 8 * words):
            copy = copier(lane, "cuMemcpyDtoDAsync", source.address, words)
            copy_and_check(round, lane, "a copy within the card", words, copy, target.address)
    yield


def peer(round: Round[Options]) -> Play:
    state = round.state
    if not state.on_peers:
        raise Skip("; ".join(state.missed) or "no other selected GPU is this one's to copy to")
    other, there = list(state.on_peers.items())[round.cover(len(state.on_peers))]
    round.concerns(peer_gpu=other.index, peer_uuid=other.uuid)
    (lane,) = round.lanes(1)
    source, rest = make_on_device(round, lane, state.words), (8 * state.words, lane.stream)

    def copy(target: int, offset: Array) -> None:
        away = there, other.context
        lane.call("cuMemcpyPeerAsync", *away, each(source + offset), state.context, *rest)
        lane.call("cuMemcpyPeerAsync", target, state.context, *away, *rest)

    copy_and_check(round, lane, "a copy there and back", state.words, copy)
    yield
    lane.count(bytes=8 * state.words * round.options.copies)
    state.covered.add(other.uuid)
    round.note(peers_covered=sorted(state.covered))
    if state.missed:
        round.note(peers_missed="; ".join(state.missed))


def speed(round: Round[Options], *, to_host: bool) -> Play:
    """Of one size, whatever the options say. The last copy is checked by a copy back."""
    (lane,), simulated = round.lanes(1), round.gpu.simulated
    size_bytes, copies = (8192, 2) if simulated else (TIMED_BYTES, TIMED_COPIES)
    sent = round.pinned(size_bytes // 8, np.uint64, pattern(0, size_bytes // 8))
    seen, address = round.pinned(sent.shape, np.uint64, 0), round.device(size_bytes)
    lane.call("cuMemsetD8Async", address, 0, size_bytes, lane.stream)
    with nullcontext() if to_host else lane.timed(copies, size_bytes):
        lane.call("cuMemcpyHtoDAsync", address, sent, size_bytes, lane.stream)
    with lane.timed(copies, size_bytes) if to_host else nullcontext():
        lane.call("cuMemcpyDtoHAsync", seen, address, size_bytes, lane.stream)
    lane.wait()
    yield
    lane.expect("a copy to the card and back", seen[None], sent)


def copier(lane: Lane, call: str, source: int, words: int) -> Copy:
    return lambda to, offsets: lane.call(call, to, each(source + offsets), 8 * words, lane.stream)


def blame_the_link(round: Round[Options], lane: Lane) -> None:
    """For wrong data, unless the host's own copy of the pattern has changed."""

    def blame() -> None:
        if lane.failed:  # a pattern that is in a core's cache is slower to copy
            intact = round.state.source.sum() == round.state.source_sum
            round.concerns(part="link" if intact else "host")

    lane.afterwards(blame)


def upload(round: Round[Options], lane: Lane) -> None:
    copy = copier(lane, "cuMemcpyHtoDAsync", round.state.source.ctypes.data, round.state.words)
    copy_and_check(round, lane, "a copy to the card", round.state.words, copy)
    blame_the_link(round, lane)


def download(round: Round[Options], lane: Lane, copies: int) -> None:
    """With two host buffers, so that the lane compares one while the next copy fills the other."""
    state, pairs = round.state, max(copies // 2, 1)
    source, targets = make_on_device(round, lane, state.words), state.targets[lane.index]
    firsts = windows(round, 2 * pairs).reshape(2, pairs)

    def copy(side: int, which: slice) -> None:
        start = each(source + 8 * firsts[side, which])
        lane.call("cuMemcpyDtoHAsync", targets[side], start, 8 * state.words, lane.stream)

    def compare(side: int, which: slice) -> None:
        expected = [state.source[first : first + state.words] for first in firsts[side, which]]
        lane.expect_here("a copy to the host", targets[side], expected)

    first, earlier, later, last = slice(1), slice(-1), slice(1, None), slice(-1, None)
    with lane.repeat(1):
        copy(0, first)
        lane.wait()
    lane.mark(targets[0])
    if pairs > 1:
        with lane.repeat(pairs - 1):
            lane.pause_point()
            copy(1, earlier)
            compare(0, earlier)
            lane.wait()
            copy(0, later)
            compare(1, earlier)
            lane.wait()
    with lane.repeat(1):
        copy(1, last)
        compare(0, last)
        lane.wait()
        compare(1, last)
    lane.count(bytes=8 * state.words * firsts.size)
    blame_the_link(round, lane)


def copy_and_check(
    round: Round[Options], lane: Lane, what: str, words: int, copy: Copy, target: int | None = None
) -> None:
    firsts, grid = windows(round, round.options.copies), held.grid_for(round)
    report = round.findings(lane, (len(firsts), 5), partial(report_wrong_copy, lane, what))
    target, places = target or round.device(8 * words), report.places

    lane.call("cuMemsetD32Async", target, 0, 2 * words, lane.stream)
    with lane.repeat(1):
        copy(target, 8 * firsts[:1])
    lane.mark_device(target, 8 * words)
    lane.launch(CHECK, grid, BLOCK, target, words, firsts[0], places[0])
    with lane.repeat(len(firsts) - 1):
        copy(target, 8 * firsts[1:])
        lane.launch(CHECK, grid, BLOCK, target, words, each(firsts[1:]), each(places[1:]))
        lane.wait()
        lane.pause_point()
    lane.count(bytes=8 * words * len(firsts))
    round.defer(lambda: lane.expect(f"the blocks that checked {what}", report.found[:, 0], grid))


def report_wrong_copy(lane: Lane, what: str, report: Array) -> None:
    for number in np.flatnonzero(report[:, 1])[:1]:
        offset, expected, actual = map(int, report[number, 2:])
        lane.fail(
            what,
            operation=number,
            offset=offset,
            expected=f"{expected:#018x}",
            actual=f"{actual:#018x}",
            differing=int(report[:, 1].sum()) % (1 << 63),
        )


def windows(round: Round[Options], count: int) -> Array:
    """The first word of each, all different."""
    return WINDOW_STEP * round.rng.choice(WINDOWS, count, replace=False)


def make_on_device(round: Round[Options], lane: Lane, words: int) -> int:
    words += WINDOW_STEP * WINDOWS
    address = round.device(8 * words)
    lane.launch(MAKE, held.grid_for(round), BLOCK, address, words)
    return address


def pattern(first: int, words: int) -> Array:
    x = np.arange(first + 1, first + words + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(x ^ x >> 32)


def make_twin(launch: Launch, at: int, words: int) -> None:
    launch.array(at, np.uint64, words)[:] = pattern(0, words)


def check_twin(launch: Launch, at: int, words: int, first: int, out: int) -> None:
    seen, expected = launch.array(at, np.uint64, words), pattern(first, words)
    report, wrong = launch.array(out, np.uint64, 5), np.flatnonzero(seen != expected)
    report[0] += launch.grid[0]
    for word in wrong[:1].tolist():
        report[1:] = np.array([len(wrong), word, int(expected[word]), int(seen[word])], np.uint64)


MAKE = Kernel(Path(__file__).with_suffix(".cu"), "make", make_twin)
CHECK = Kernel(MAKE.source, "check", check_twin)

workload = Workload(
    name="transfers",
    help="Large copies to, from, within and between cards, every word checked.",
    key_calls=["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"],
    options=Options,
    kernels=[MAKE, CHECK, held.DIGEST],
    set_up=set_up,
    hardware=True,
    speeds={
        "to_device_gbps": partial(speed, to_host=False),
        "to_host_gbps": partial(speed, to_host=True),
    },
    final_check=held.read_all,
    cases=[
        Case("to_device", "From pinned memory to the card, checked there.", to_device),
        Case("to_host", "From the card to pinned memory, checked there.", to_host),
        Case("two_way", "Both at once.", two_way),
        Case("on_device", "Within the card's memory.", on_device),
        Case("peer", "To another selected GPU and back.", peer, needs_peers=True),
    ],
)
