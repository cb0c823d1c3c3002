"""One run from start to verdict, with its signals and outputs."""

import contextlib
import importlib.metadata
import os
import platform
import secrets
import signal
import time
import traceback
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
import structlog
import trio

from stressd import __version__, protocol
from stressd.errors import UsageError
from stressd.outputs import http, logs, progress
from stressd.outputs.report import ReportFiles
from stressd.outputs.summary import print_summary
from stressd.results.evidence import Evidence, timestamp
from stressd.results.verdict import Verdict, judge
from stressd.settings import Settings
from stressd.signals import held, stop_signals
from stressd.sources import core_values
from stressd.supervisor.clock import AwakeClock
from stressd.supervisor.host import Host
from stressd.supervisor.recorder import Recorder
from stressd.supervisor.soak import soak
from stressd.supervisor.stop import Stop

log = structlog.get_logger()
_SAVE_INTERVAL_SECONDS = 60
_SAVE_SPACING_SECONDS = 1
# One key press can arrive twice: from the terminal, and again from make, sudo or timeout.
_SECOND_SIGNAL_SECONDS = 1


def run(settings: Settings) -> Verdict:
    """Raises UsageError for a mistake that shows only now, such as an unknown GPU."""
    host = Host()
    simulated = settings.backend == "sim" or (settings.backend == "auto" and not host.has_nvidia())
    evidence = _new_evidence(settings, simulated)
    reports = ReportFiles(evidence, settings, host.environment)
    with logs.opened(settings.log_format, simulated=simulated, injected=evidence.injected):
        if simulated and settings.backend == "auto":
            log.warning("there is no NVIDIA driver or device here, so the GPU is simulated")
        trio.run(
            _supervise, Recorder(evidence, settings, Stop()), host, reports, clock=AwakeClock()
        )
    judgement = judge(evidence)
    with contextlib.suppress(KeyboardInterrupt):
        print_summary(evidence, judgement, reports.paths)
    return judgement.verdict


def _new_evidence(settings: Settings, simulated: bool) -> Evidence:
    seed = secrets.randbits(32) if settings.seed is None else settings.seed
    values = core_values(settings) | {"seed": seed}
    return Evidence(
        run_id=f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}",
        host=platform.node(),
        seed=seed,
        simulated=simulated,
        injected=bool(settings.inject),
        settings=msgspec.to_builtins(values, enc_hook=_path_text),
        requested_seconds=settings.duration,
        stall_timeout_seconds=settings.stall_timeout_seconds,
        versions={
            "stressd": __version__,
            "python": platform.python_version(),
            "numpy": importlib.metadata.version("numpy"),
            "kernel": platform.release(),
        },
    )


def _path_text(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


async def _supervise(recorder: Recorder, host: Host, reports: ReportFiles) -> None:
    evidence = recorder.evidence
    with trio.open_signal_receiver(*stop_signals()) as signals:
        if held:
            signal.raise_signal(held[0])
        await reports.begin()
        mistake = None
        try:
            await _soak_with_outputs(recorder, host, reports, signals)
        except* UsageError as group:
            mistake = _first(group)
            evidence.findings.add_problem(str(mistake))
        except* Exception as group:
            trace = "".join(traceback.format_exception(group))
            recorder.record(protocol.Problem(f"internal error: {_first(group)!r}", traceback=trace))
        evidence.ended_at = timestamp()
        await reports.finish()
    if mistake:
        raise mistake


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def _soak_with_outputs(
    recorder: Recorder, host: Host, reports: ReportFiles, signals: AsyncIterator[int]
) -> None:
    evidence, settings = recorder.evidence, recorder.settings
    listeners = await http.listen(settings.listen)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_heed, signals, recorder)
        nursery.start_soon(_save_often, reports, recorder)
        nursery.start_soon(progress.show, evidence, settings)
        if listeners:
            nursery.start_soon(http.serve, listeners, evidence)
        await soak(recorder, host)
        nursery.cancel_scope.cancel()


async def _heed(signals: AsyncIterator[int], recorder: Recorder) -> None:
    first_at = None
    async for number in signals:
        if first_at is None:
            first_at = trio.current_time()
            log.info("stopping; signal again to kill the workers", on=signal.Signals(number).name)
            recorder.stop.request(recorder.settings.stop_timeout_seconds)
        elif trio.current_time() - first_at > _SECOND_SIGNAL_SECONDS:
            recorder.stop.request(0)


async def _save_often(reports: ReportFiles, recorder: Recorder) -> None:
    """So that what was found survives if this process, or the machine, does not."""
    while True:
        with trio.move_on_after(_SAVE_INTERVAL_SECONDS):
            await recorder.unsaved.wait()
        recorder.unsaved = trio.Event()
        await reports.save()
        await trio.sleep(_SAVE_SPACING_SECONDS)
