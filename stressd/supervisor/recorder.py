"""Enters failures and problems in the evidence, and logs each once, within bounds."""

from dataclasses import dataclass

import structlog
import trio

from stressd import protocol
from stressd.results.evidence import Evidence, GpuEvidence, timestamp
from stressd.settings import Settings
from stressd.supervisor.stop import Stop

log = structlog.get_logger()
_LOGGED_IN_FULL = 3


@dataclass
class Recorder:
    evidence: Evidence
    settings: Settings
    stop: Stop

    def __post_init__(self) -> None:
        self.unsaved = trio.Event()
        """Set when there is a finding that the report on disk lacks."""
        self._serial = 0

    def record(self, message: protocol.Message, gpu: GpuEvidence | None = None) -> None:
        """Messages of other kinds are the caller's."""
        if isinstance(message, protocol.Failed):
            self._record_failure(message, gpu)
        elif isinstance(message, protocol.Problem):
            self._record_problem(message, gpu)

    def problem(self, text: str) -> None:
        self.record(protocol.Problem(text))

    def _record_problem(self, problem: protocol.Problem, gpu: GpuEvidence | None) -> None:
        text = f"{problem.workload}: {problem.message}" if problem.workload else problem.message
        if (gpu or self.evidence).findings.add_problem(text):
            self.unsaved.set()
            details: dict[str, object] = {"gpu": gpu.identity.index} if gpu else {}
            if problem.traceback:
                details["stack"] = problem.traceback
            log.warning(f"the run cannot pass: {text}", **details)

    def _record_failure(self, message: protocol.Failed, gpu: GpuEvidence | None) -> None:
        failure, findings = message.failure, (gpu or self.evidence).findings
        self._serial += 1
        failure.id = f"{self.evidence.run_id}-{self._serial}"
        failure.time, failure.seed = timestamp(), self.evidence.seed
        if gpu:
            failure.gpu, failure.uuid = gpu.identity.index, gpu.identity.uuid
        count = (findings.deviations if message.deviation else findings.failures).add(failure)
        if count <= _LOGGED_IN_FULL or str(count).rstrip("0") == "1":
            self.unsaved.set()
            fields = ("kind", "gpu", "workload", "case", "lane", "round", "seed", "id")
            details = {name: getattr(failure, name) for name in fields}
            details = {name: value for name, value in details.items() if value is not None}
            if message.deviation:
                log.warning(f"deviation: {failure.message}", **details, so_far=count)
            else:
                log.error(f"failure: {failure.message}", **details, so_far=count)
        if self.settings.fail_fast and not message.deviation:
            self.stop.request(self.settings.stop_timeout_seconds)
