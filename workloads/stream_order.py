"""Random webs of event dependencies across streams, priorities and lanes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from stressd.api import (
    OUT,
    Call,
    Case,
    Gpu,
    Lane,
    Play,
    Round,
    Status,
    StreamFlag,
    Workload,
    barrier,
    each,
    option,
    repeat,
    rows,
)

from .lib import dataflow
from .lib.dataflow import MIX, Cells, Place, Program

POISON = 0x5A5A5A5A
QUERIES = 6  # enough for one of them to come just as a small copy ends
MIX_NAME = np.frombuffer(MIX.name.encode() + b"\0", np.uint8)


@dataclass(frozen=True)
class Options:
    threads: int = option(3, "Lanes.", low=2, high=32, simulated=2)
    streams: int = option(3, "Streams for each lane.", low=2, high=16, simulated=2)
    steps: int = option(48, "Random steps in a web.", low=4, high=512, simulated=12)
    passes: int = option(32, "How often a round runs each web.", low=1, high=256, simulated=2)
    copies: int = option(
        1024, "Copies on each stream in `queries` and `ping_pong`.", low=2, high=16384, simulated=8
    )


def priority_range(gpu: Gpu, options: Options) -> range:
    least, greatest = limits = np.zeros((2, 1), np.int32)
    gpu.call("cuCtxGetStreamPriorityRange", *limits)
    return range(int(greatest[0]), int(least[0]) + 1)


def webs(round: Round[Options], *, across_lanes: bool) -> Play:
    options = round.options
    everyone = round.lanes(options.threads)
    for lanes in [everyone] if across_lanes else [[lane] for lane in everyone]:
        with (
            web(round, lanes, options.passes) as (cells, program),
            resources(round, lanes, program) as (places, events, _),
            repeat(lanes, options.passes),
        ):
            dataflow.issue_program(lanes, cells, program, places, events)
            for lane, stream, _ in places:
                lane.wait(stream)
            barrier_among(lanes)
    yield


def churn(round: Round[Options]) -> Play:
    """Every pass has new streams and events, which are destroyed with their work pending."""
    passes = max(round.options.passes // 4, 2)
    lanes = round.lanes(round.options.threads)
    with web(round, lanes, passes) as (cells, program), repeat(lanes, passes):
        with resources(round, lanes, program) as (places, events, priorities):
            for place, priority in zip(places, priorities, strict=True):
                check_new_stream(round, place, priority, passes)
            for number, event in events.items():
                places[program.homes[number]].lane.call("cuEventQuery", event)
            dataflow.issue_program(lanes, cells, program, places, events)
            barrier(lanes)  # no lane is still about to wait on another's event
        for lane in lanes:
            lane.wait()
        barrier(lanes)
    yield


def modules(round: Round[Options]) -> Play:
    """Each lane loads a module for every pass, and unloads it while the others' webs run."""
    passes = max(round.options.passes // 16, 2)
    for lane in round.lanes(round.options.threads):
        with web(round, [lane], passes) as (cells, program), lane.repeat(passes):
            module = lane.call("cuModuleLoadData", OUT, round.gpu.image(MIX))
            function = lane.call("cuModuleGetFunction", OUT, module, MIX_NAME)
            with resources(round, [lane], program) as (places, events, _):
                places = [place._replace(function=function) for place in places]
                dataflow.issue_program([lane], cells, program, places, events)
            lane.wait()
            lane.call("cuModuleUnload", module, undoes=module)
    yield


def queries(round: Round[Options]) -> Play:
    for lane, subject in zip(round.lanes(2), ("Event", "Stream"), strict=True):
        event = dataflow.new_event(lane)
        handle = event if subject == "Event" else lane.stream
        query, synchronize = f"cu{subject}Query", f"cu{subject}Synchronize"
        awaited, polled = SmallCopies(round, lane), SmallCopies(round, lane)
        with lane.repeat(round.options.copies):
            awaited.start(event)
            awaited.look_after(lane.call(synchronize, handle))
            lane.call(query, handle)
            polled.start(event)
            for _ in range(QUERIES):
                polled.look_after(
                    lane.call(query, handle, allow=(Status.SUCCESS, Status.NOT_READY))
                )
        lane.wait()
        lane.call("cuEventDestroy", event, undoes=event)
    yield


class SmallCopies:
    """One to the host on each pass of a repeat."""

    def __init__(self, round: Round[Options], lane: Lane) -> None:
        self._round, self._lane, shape = round, lane, (round.options.copies, 16)
        self._sent = round.pinned(shape, np.uint64, round.rng.integers(1, 1 << 63, shape))
        self._arriving, self._source = (
            round.pinned(shape, np.uint64, 0),
            round.device(self._sent.nbytes),
        )
        lane.call("cuMemcpyHtoDAsync", self._source, self._sent, self._sent.nbytes, lane.stream)
        lane.mark_device(self._source, self._sent.nbytes)
        round.defer(partial(lane.expect, "a small copy to the host", self._arriving, self._sent))

    def start(self, event: Call) -> None:
        lane, size_bytes = self._lane, self._sent[0].nbytes
        source = each(self._source + size_bytes * np.arange(len(self._sent)))
        lane.call("cuMemcpyDtoHAsync", rows(self._arriving), source, size_bytes, lane.stream)
        lane.call("cuEventRecord", event, lane.stream)

    def look_after(self, answer: Call) -> None:
        """If that call says that the copy has finished, the host at once reads its last word."""
        last = self._sent[:, -1]
        seen = last.copy()  # so that a look which is not taken is right
        self._lane.copy(rows(seen), rows(self._arriving[:, -1]), 8, after=answer)
        what = f"the end of a copy that {answer.function.name} called finished"
        self._round.defer(partial(self._lane.expect, what, seen, last, checks=0))


def ping_pong(round: Round[Options]) -> Play:
    """Two streams hand one word on. The host is well ahead, so each wait is needed."""
    (lane,), count = round.lanes(1), round.options.copies
    word = round.rng.integers(1, 1 << 63, dtype=np.uint64)
    hosts, cells = round.pinned(count + 1, np.uint64, 0), round.device(8 * count)
    hosts[0] = word
    lane.call("cuMemsetD8Async", cells, 0, 8 * count, lane.stream)
    with (
        dataflow.side_streams(lane, [0]) as (other,),
        dataflow.new_events({0: lane}) as events,
        lane.repeat(count),
    ):
        cell = each(cells + 8 * np.arange(count))
        for name, to, source, here, there in (
            ("cuMemcpyHtoDAsync", cell, rows(hosts[:-1]), lane.stream, other),
            ("cuMemcpyDtoHAsync", rows(hosts[1:]), cell, other, lane.stream),
        ):
            lane.call(name, to, source, 8, here)
            lane.call("cuEventRecord", events[0], here)
            lane.call("cuStreamWaitEvent", there, events[0], 0)
    lane.wait()
    lane.mark(hosts)
    yield
    lane.expect("the word that two streams handed on", hosts, word, checks=2 * count)


@contextmanager
def web(
    round: Round[Options], lanes: Sequence[Lane], passes: int
) -> Iterator[tuple[Cells, Program]]:
    """The body must run the program `passes` times, and wait for it."""
    cells, options = Cells(round), round.options
    program = dataflow.random_program(round.rng, options.steps, len(lanes) * options.streams)
    cells.upload(lanes[0])
    barrier_among(lanes)
    yield cells, program
    cells.read_back(lanes[0])
    for lane in lanes[1:]:
        lane.wait()

    def check() -> None:
        cells.model(program.steps, passes)
        what = f"{passes} passes of {len(program.steps)} steps on {len(lanes)} lanes"
        cells.expect(lanes[0], what, passes * len(program.steps))

    round.defer(check)


@contextmanager
def resources(
    round: Round[Options], lanes: Sequence[Lane], program: Program
) -> Iterator[tuple[list[Place], dict[int, Call], list[int]]]:
    """Streams, the events of the program's signallers, and the streams' priorities."""
    priorities = round.rng.choice(round.state, (len(lanes), round.options.streams))
    with ExitStack() as stack:
        places = [
            Place(lane, stream)
            for lane, own in zip(lanes, priorities.tolist(), strict=True)
            for stream in stack.enter_context(dataflow.side_streams(lane, own))
        ]
        owners = {number: places[program.homes[number]].lane for number in program.signallers()}
        events = stack.enter_context(dataflow.new_events(owners))
        yield places, events, priorities.ravel().tolist()


def barrier_among(lanes: Sequence[Lane]) -> None:
    """For the lanes of one web. A web on one lane must not hold up the round's other lanes."""
    if len(lanes) > 1:
        barrier(lanes)


def check_new_stream(round: Round[Options], place: Place, priority: int, passes: int) -> None:
    """Its handle has most likely just been another stream's, of which nothing may be left."""
    seen = np.full((2, passes, 1), POISON, np.int32)
    place.lane.call("cuStreamQuery", place.stream)
    place.lane.call("cuStreamGetPriority", place.stream, rows(seen[0]))
    place.lane.call("cuStreamGetFlags", place.stream, rows(seen[1]))
    what, expected = "the priority and flags of a new stream", [priority, StreamFlag.NON_BLOCKING]
    round.defer(lambda: place.lane.expect(what, seen[..., 0].T.copy(), expected))


workload = Workload(
    name="stream_order",
    help="Random webs of event dependencies, against a host model.",
    key_calls=["cuStreamWaitEvent"],
    options=Options,
    kernels=[MIX],
    set_up=priority_range,
    cases=[
        Case(
            "streams",
            "A web for each lane, over streams of random priorities.",
            partial(webs, across_lanes=False),
            races=True,
        ),
        Case(
            "lanes",
            "One web over every lane's streams.",
            partial(webs, across_lanes=True),
            races=True,
        ),
        Case("churn", "Streams and events are made and destroyed around it.", churn, races=True),
        Case("queries", "What a query or a wait calls finished must be visible.", queries),
        Case("ping_pong", "Two streams take turns, each waiting for the other.", ping_pong),
        # Loading and unloading wait for the whole context.
        Case(
            "modules",
            "The kernel's module is loaded and unloaded around each pass.",
            modules,
            duty=0.1,
        ),
    ],
)
