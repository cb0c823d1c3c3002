"""Keeps the report on disk, replaced atomically, from the run's first moment to its last."""

import errno
import os
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path

import structlog
import trio

from stressd.errors import UsageError
from stressd.outputs import document
from stressd.results.evidence import Evidence
from stressd.settings import Settings

log = structlog.get_logger()
_WRITE_TIMEOUT_SECONDS = 20


def default_state_dir(environment: Mapping[str, str]) -> Path:
    if systemd := environment.get("STATE_DIRECTORY"):
        return Path(systemd.split(":")[0])
    xdg = Path(environment.get("XDG_STATE_HOME", ""))
    # Not Path.home(), which raises for a user id that has no entry, as in many containers.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    return (xdg if xdg.is_absolute() else home / ".local" / "state") / "stressd"


class ReportFiles:
    def __init__(self, evidence: Evidence, settings: Settings, env: Mapping[str, str]) -> None:
        self._evidence, self._settings = evidence, settings
        state_dir = settings.state_dir or default_state_dir(env)
        self._kept = state_dir / "runs" / evidence.run_id / "report.json"
        self._files = [_File(path) for path in (settings.report, self._kept) if path]

    @property
    def paths(self) -> list[Path]:
        """Those that hold the latest report."""
        return [file.path for file in self._files if not file.error]

    async def begin(self) -> None:
        """Write it as incomplete, so that an earlier pass cannot stand for a run that dies."""
        for file in self._files:
            await file.write(document.render(self._evidence))
            if file.error and (file.path != self._kept or self._settings.state_dir):
                raise UsageError(file.error)
            if file.error:
                log.warning(f"{file.error} (see --state-dir)")

    async def save(self) -> None:
        data = document.render(self._evidence)
        for file in self._files:
            known = file.error
            await file.write(data)
            if file.error and not known:
                log.warning(file.error)

    async def finish(self) -> None:
        """A report that was asked for and still says `incomplete` must not stand beside a pass."""
        await self.save()
        if self._settings.report and (error := self._files[0].error):
            self._evidence.findings.add_problem(error)
            await self.save()


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: str | None = None
        self._lock = threading.Lock()
        self._latest = b""

    async def write(self, data: bytes) -> None:
        """In a thread and with a deadline, since a network disk can hang."""
        self._latest = data
        try:
            with trio.fail_after(_WRITE_TIMEOUT_SECONDS):
                await trio.to_thread.run_sync(self._replace, abandon_on_cancel=True)
            self.error = None
        except (OSError, RuntimeError, trio.TooSlowError) as error:
            reason = getattr(error, "strerror", None) or str(error) or "the disk does not answer"
            self.error = f"cannot write the report to {self.path}: {reason}"

    def _replace(self) -> None:
        # With the lock and `_latest`, an abandoned write cannot land on top of a later one.
        if not self._lock.acquire(timeout=_WRITE_TIMEOUT_SECONDS):
            raise OSError(errno.EBUSY, "an earlier write has not finished")
        try:
            if self.path.exists() and not self.path.is_file():
                raise OSError(errno.EINVAL, "it is not a regular file")
            _replace_atomically(self.path.resolve(), self._latest)
        finally:
            self._lock.release()


def _replace_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".stressd-{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # or a power cut could bring the earlier report back
    finally:
        os.close(folder)
