"""Hooks into a worker, and runs the trials on a thread of its own once the load is on."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, Protocol

import msgspec

from benchmarks.detection import bad_unit, units, upsets
from benchmarks.detection.failures import Failures
from benchmarks.detection.lies import Lies
from benchmarks.detection.memory import Memory
from benchmarks.detection.messages import (
    ORDER_VARIABLE,
    TARGETS,
    Clean,
    Ended,
    Order,
    Seen,
    Trial,
    Tried,
)
from stressd.gpu.context import Context
from stressd.gpu.loop import BatchGroup
from stressd.gpu.sim import SimBackend
from stressd.model import protocol
from stressd.model.failure import Failure
from stressd.worker.reporter import Reporter
from stressd.worker.rounds import LiveRound

_Original = Callable[..., Any]


class Faults(Protocol):
    def trial(self, kind: str) -> Trial | None:
        """Plant one fault, wait for it to be caught, and take it away."""

    def note(self, trials: list[Trial]) -> str: ...


def install() -> None:
    order = msgspec.json.decode(os.environ[ORDER_VARIABLE], type=Order)
    if order.answers.exists():
        order.answer(Ended(0, "the worker died, and was started again"))
        return
    if "units" in order.kinds:
        bad_unit.install()
    hooks = Hooks(order)
    _wrap(Context, "__init__", hooks.new_context)
    _wrap(Context, "call", hooks.call)
    _wrap(Reporter, "fail", hooks.fail)
    _wrap(Reporter, "send", hooks.send)
    _wrap(LiveRound, "start", hooks.start_round)
    _wrap(BatchGroup, "issue", hooks.issue)
    # As on a card, work that a lie leaves behind may run over a later round's buffers.
    _wrap(SimBackend, "divide", lambda *_: None)


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **more: hook(original, *arguments, **more))


class Hooks:
    """Each takes the method that it replaces, and then that method's arguments."""

    context: Context
    memory: Memory

    def __init__(self, order: Order) -> None:
        self.order, self.failures = order, Failures()
        self.lies: Lies | None = None

    def new_context(self, original: _Original, context: Context, *more: Any) -> None:
        original(context, *more)
        self.context, self.memory = context, Memory(context)
        if "lies" in self.order.kinds:
            self.lies = Lies(self.order, context.backend, self.memory, self.failures)

    def call(self, original: _Original, context: Context, name: str, *more: Any, **how: Any) -> Any:
        call = original(context, name, *more, **how)
        if name == "cuMemAlloc" and (address := int(call.output[0])):
            self.memory.note_allocation(address, call.operands[1][0])
        return call

    def fail(self, original: _Original, reporter: Reporter, failure: Failure, **place: Any) -> None:
        if not place.get("deviation"):
            workload, case, round = (
                place.get(name, getattr(failure, name)) for name in ("workload", "case", "round")
            )
            details = (place.get("details") or {}) | failure.details
            now, message = self.failures.now(), failure.message[:400]
            self.failures.add(Seen(now, failure.kind, workload, case, round, message, details))
            if failure.kind == "fatal":
                self.order.answer(Ended(self.failures.count, f"{workload}/{case}: {message}"))
        original(reporter, failure, **place)

    def send(self, original: _Original, reporter: Reporter, message: protocol.Message) -> None:
        original(reporter, message)
        if isinstance(message, protocol.Loaded):
            self.order.answers.touch()
            self.failures.start_clock()
            threading.Thread(target=self._run, daemon=True).start()

    def start_round(self, original: _Original, round: LiveRound, *more: Any) -> None:
        self.failures.count_round(round.workload.name)
        if self.lies:
            self.lies.before_round(round)
        original(round, *more)

    def issue(self, original: _Original, group: BatchGroup, *more: Any) -> Any:
        with self.lies.around_lane(group) if self.lies else nullcontext():
            return original(group, *more)

    def _run(self) -> None:
        try:
            run_trials(self)
        except Exception:
            self.order.answer(Ended(self.failures.count, traceback.format_exc()))
        else:
            self.order.answer(Ended(self.failures.count))


def run_trials(hooks: Hooks) -> None:
    order, context, failures = hooks.order, hooks.context, hooks.failures
    time.sleep(order.clean_seconds)
    order.answer(Clean(order.clean_seconds, failures.count, failures.first))
    device = ThreadPoolExecutor(1)  # the one thread of ours that calls the driver
    device.submit(context.enter_thread).result()
    if "upsets" in order.kinds:
        bits = upsets.Upsets(order, context, hooks.memory, failures, device)
        run_group(order, "upsets", bits, lambda _: order.upsets_at_once)
    if "units" in order.kinds:
        bad = units.Units(order, context, failures, device)
        run_group(order, "units", bad, units.at_once)
    if hooks.lies:
        run_group(order, "lies", hooks.lies, lambda _: 1)


def run_group(order: Order, group: str, faults: Faults, at_once: Callable[[str], int]) -> None:
    """A trial that has begun is always seen to its end, or the slow ones would go uncounted."""
    kinds, target = order.kinds[group], TARGETS[group]
    deadlines: dict[str, float] = {}

    def attempt(kind: str) -> Trial | None:
        now = time.monotonic()
        if now > deadlines.setdefault(kind, now + order.seconds / len(kinds)):
            return None
        trial = faults.trial(kind)
        if trial and not trial.caught_by and target.share == 1:
            deadlines[kind] = 0  # the target is missed, and each further miss is slow
        return trial

    for kind in kinds:
        with ThreadPoolExecutor(at_once(kind)) as pool:
            trials = list(filter(None, pool.map(attempt, [kind] * (order.trials or target.trials))))
        order.answer(Tried(group, kind, trials, faults.note(trials)))
