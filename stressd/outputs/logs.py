"""Logs, through structlog, to standard error."""

import contextlib
import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from stressd.outputs.text import printable


class _StandardError:
    def msg(self, line: str) -> None:
        # Looked up each time, since the live view replaces it. Losing it must not end the run.
        with contextlib.suppress(OSError, AttributeError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    info = warning = error = msg


def configure(log_format: str, *, simulated: bool, injected: bool) -> None:
    caveats = {name: True for name, on in (("simulated", simulated), ("injected", injected)) if on}

    def prepare(_logger: WrappedLogger, _level: str, event: EventDict) -> EventDict:
        return {k: printable(v) if isinstance(v, str) else v for k, v in event.items()} | caveats

    renderer: Processor = structlog.processors.JSONRenderer()
    stamp = structlog.processors.TimeStamper("iso", utc=True)
    if log_format != "json":
        colors = bool(sys.stderr) and sys.stderr.isatty()
        renderer = structlog.dev.ConsoleRenderer(colors=colors, sort_keys=False)
        stamp = structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False)
    structlog.configure(
        processors=[structlog.processors.add_log_level, stamp, prepare, renderer],
        logger_factory=lambda *_: _StandardError(),
    )
