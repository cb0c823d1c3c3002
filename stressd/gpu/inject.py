"""Plants a fault in a round's batches. It changes steps only, so no card comes to harm."""

import resource
import signal
import threading
from collections.abc import Callable, Sequence

import numpy as np

from stressd.gpu.batch import Batch, Mark
from stressd.gpu.context import Context
from stressd.gpu.status import WAIT_FOR_NCCL, CallError, Status
from stressd.gpu.steps import Call, Kind, python_function
from stressd.model.fault import FaultKind

_PASS_NUMBER = (0, 1, 0)


def plant(
    kind: FaultKind,
    context: Context,
    batches: Sequence[Batch],
    rng: np.random.Generator,
    on_fire: Callable[[], None],
) -> bool:
    """Put one fault into one of the batches. Returns False if they offer no place for it."""
    if kind == "corrupt":
        marks = [mark for batch in batches for mark in batch.marks]
        if not marks:
            return False
        mark = marks[rng.integers(len(marks))]
        where, chosen = rng.random(), rng.integers(mark.passes)

        def corrupt(index: int, address: int, stream: int) -> int:
            if index == chosen:
                on_fire()
                _flip_bit(context, mark, where, address, stream)
            return Status.SUCCESS

        step = Call.new(Kind.HOST_CALL, python_function("corrupt", corrupt, 3), None)
        step.operands = [_PASS_NUMBER, mark.address, mark.stream]
        mark.steps.insert(mark.position, step)
        return True

    # Leaving out a clean-up step would do real damage, and fail the rounds that follow.
    calls = [call for batch in batches for call in batch.calls if not call.cleans_up]
    if kind == "hang":  # that wait only polls, up to a deadline, so the supervisor does not time it
        calls = [call for call in calls if call.function.name != WAIT_FOR_NCCL]
    if not calls:
        return False

    def misbehave() -> int:
        on_fire()
        if kind == "hang":
            threading.Event().wait()  # until the supervisor kills this process
        if kind == "crash":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        return Status.LAUNCH_FAILED if kind == "fatal" else Status.UNKNOWN

    replace_call(calls[rng.integers(len(calls))], misbehave)
    return True


def replace_call(call: Call, action: Callable[[], int]) -> None:
    """Make a step run `action` in place of its driver function."""
    name, _, number, _ = call.function
    call.function = python_function(name, action, 0)._replace(number=number)


def _flip_bit(context: Context, mark: Mark, where: float, start: int, stream: int) -> None:
    if mark.host is not None:
        # The top bit, since a lower one could turn a racing read into another legal value.
        words = mark.host.view(f"u{mark.host.itemsize}")
        words.flat[int(where * words.size)] ^= 1 << (8 * words.itemsize - 1)
        return
    address, byte = start + int(where * mark.size_bytes), np.zeros(1, np.uint8)
    try:
        context.call("cuMemcpyDtoHAsync", byte, address, 1, stream)
        context.call("cuStreamSynchronize", stream)
        context.call("cuMemsetD8Async", address, int(byte[0]) ^ 0x80, 1, stream)
    except CallError:
        return  # the lane's next call meets the same error, and reports it
