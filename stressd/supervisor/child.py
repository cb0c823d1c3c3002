"""One worker process, from spawning to reaping.

Whatever it says, and whatever is found out about it (a hang, a crash, a stall), reaches the
caller in one form: as protocol messages.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
import trio

from stressd import protocol
from stressd.durations import format_duration
from stressd.gpu.board import Board
from stressd.results.failure import Failure, FailureKind, InFlight
from stressd.settings import Settings
from stressd.supervisor.host import is_stopped
from stressd.supervisor.stop import Stop

_POLL_SECONDS = 0.25
_FROZEN_SECONDS = 2
_REAP_SECONDS = 10
_DRAIN_SECONDS = 2
_STDERR_BYTES_KEPT = 4000
_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_DECODER = msgspec.json.Decoder(protocol.Message)


@dataclass
class Child:
    settings: Settings
    simulated: bool
    stop: Stop
    handle: Callable[[protocol.Message], None]
    stalled: Callable[[], str | None]
    """Says what has taken too long, if anything has."""

    async def run(self, soak: protocol.Soak | None) -> bool:
        """Returns whether the worker finished its work and said so."""
        self._stderr, self._garbled = b"", False
        self._done_at = math.inf
        self._first_seen: dict[tuple[int, int], float] = {}
        with contextlib.closing(Board()) as self._board:
            try:
                process = await self._spawn({"CUDA_VISIBLE_DEVICES": soak.uuid} if soak else {})
            except OSError as error:
                self.handle(protocol.Problem(f"a worker cannot be started: {error}"))
                return False
            gpus = self.settings.sim_gpus if self.simulated else 0
            try:
                await self._attend(process, protocol.Order(gpus, self._board.descriptor, soak))
            finally:
                process.kill()
                for stream in (process.stdin, process.stdout, process.stderr):
                    assert stream
                    await trio.aclose_forcefully(stream)
        return self._done_at < math.inf

    async def _spawn(self, environment: Mapping[str, str]) -> trio.Process:
        # It stays in our process group, so that Ctrl-Z pauses the load too.
        return await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", "stressd.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self._board.descriptor],
            env={**protocol.ENVIRONMENT, **os.environ, **environment},
        )

    async def _attend(self, process: trio.Process, order: protocol.Order) -> None:
        assert process.stdin and process.stdout and process.stderr
        async with trio.open_nursery() as writer:
            writer.start_soon(self._write, process.stdin, order)
            async with trio.open_nursery() as readers:
                readers.start_soon(self._read_messages, process.stdout)
                readers.start_soon(self._read_stderr, process.stderr)
                exited = await self._watch(process)
                if not exited:
                    await self._kill(process)
                # Its last words may still be in the pipe.
                readers.cancel_scope.deadline = trio.current_time() + _DRAIN_SECONDS
            writer.cancel_scope.cancel()
        if exited and process.returncode is not None:
            self._explain_exit(process.returncode)

    async def _write(self, stdin: trio.abc.SendStream, order: protocol.Order) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            await stdin.send_all(msgspec.json.encode(order) + b"\n")
            await self.stop.requested.wait()
            await stdin.send_all(b"stop\n")

    async def _read_messages(self, stdout: trio.abc.ReceiveStream) -> None:
        partial = b""
        async for chunk in stdout:
            *lines, partial = (partial + chunk).split(b"\n")
            try:
                if len(partial) > protocol.LINE_BYTES_MAX:
                    raise msgspec.DecodeError("the line is too long")
                for line in lines:
                    message = _DECODER.decode(line)
                    if isinstance(message, protocol.Done):
                        self._done_at = trio.current_time()
                    self.handle(message)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                self.handle(protocol.Problem(f"the worker sent something unreadable: {error}"))
                self._garbled = True
                return

    async def _read_stderr(self, stderr: trio.abc.ReceiveStream) -> None:
        async for chunk in stderr:
            self._stderr = (self._stderr + chunk)[-_STDERR_BYTES_KEPT:]

    async def _watch(self, process: trio.Process) -> bool:
        """Returns True when the process has exited, and False when it must be killed."""
        moving_at = trio.current_time()
        while not self._garbled:
            with trio.move_on_after(_POLL_SECONDS):
                await process.wait()
                return True
            now = trio.current_time()
            if self._done_at < math.inf:
                if now > self._done_at + self.settings.stop_timeout_seconds:
                    return False
                continue
            frozen = is_stopped(process.pid)
            moving_at = moving_at if frozen else now
            if now - moving_at > _FROZEN_SECONDS:
                self.handle(protocol.Problem("the worker was stopped while the run went on"))
            slot, age_seconds = self._oldest_call(frozen=frozen)
            if age_seconds > self.settings.hang_timeout_seconds:
                call = self._board.describe(*slot)
                limit = format_duration(self.settings.hang_timeout_seconds)
                self._fail("hang", call, f"{call.call} did not return within {limit}")
                return False
            if now > self.stop.deadline:
                self._give_up("the worker did not stop in time")
                return False
            # A stall behind a long call is that call's to explain, as a hang if it comes to one.
            stall = self.stalled()
            if stall and age_seconds < self.settings.stall_timeout_seconds / 2:
                self._give_up(stall)
                return False
        return False

    def _oldest_call(self, *, frozen: bool) -> tuple[tuple[int, int], float]:
        """Its slot and start, and how long we have seen it in flight while both sides could run."""
        now, known = trio.current_time(), {} if frozen else self._first_seen
        self._first_seen = {call: known.get(call, now) for call in self._board.starts().items()}
        oldest = min(self._first_seen, key=lambda call: call[1], default=(0, 0))
        return oldest, now - self._first_seen.get(oldest, now)

    async def _kill(self, process: trio.Process) -> None:
        process.kill()
        with trio.move_on_after(_REAP_SECONDS):
            await process.wait()
            return
        message = f"worker {process.pid} cannot be killed; the driver may need a reboot"
        self.handle(protocol.Problem(message))
        # It still holds the GPU, and another worker would only get stuck behind it.
        while process.poll() is None and not self.stop.requested.is_set():  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)

    def _explain_exit(self, status: int) -> None:
        if status == protocol.EXIT_EXPLAINED or (status == 0 and self._done_at < math.inf):
            return
        if status >= 0:
            self._give_up(f"the worker exited with status {status}")
            return
        cause = f"signal {-status} ({signal.strsignal(-status)})"
        call = self._board.crashed()
        if not call and -status in _FAULT_SIGNALS and b" in enter_driver\n" in self._stderr:
            # The Python loop has no signal handler. Its traceback says that it was some call.
            call = next(reversed(self._board.in_flight()), None)
        if call:
            self._fail("crash", call, f"the worker died of {cause} inside {call.call}")
        elif -status == signal.SIGKILL:
            self._give_up("the worker was killed, perhaps for want of host memory")
        else:
            self._give_up(f"the worker died of {cause} outside the driver")

    def _fail(self, kind: FailureKind, call: InFlight, message: str) -> None:
        failure = Failure(
            kind=kind,
            message=message,
            workload=call.workload,
            case=call.case,
            lane=call.lane,
            round=call.round,
            call=call.call,
            in_flight=self._board.in_flight(),
        )
        self.handle(protocol.Failed(failure))

    def _give_up(self, reason: str) -> None:
        if calls := self._board.in_flight():
            reason += f"; in flight: {', '.join(map(str, calls[:3]))}{', ...' * (len(calls) > 3)}"
        self.handle(protocol.Problem(reason, traceback=self._stderr.decode(errors="replace")))
