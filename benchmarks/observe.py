"""Runs the real `stressd` command, and measures it from outside: by scraping it, and in /proc."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

_START_TIMEOUT_SECONDS = 120
_SETTLE_SECONDS = 0.5


@dataclass
class Observation:
    rates: dict[str, float]
    """Checks a second, by workload."""
    first_check_seconds: float
    supervisor_cores: float
    supervisor_bytes: int
    worker_bytes: int
    report: dict[str, Any]


def observe(seconds: float, *arguments: str) -> Observation:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "stressd", "--listen=127.0.0.1:0", "--log-format=json"]
        command += [f"--state-dir={folder}", f"--report={report}", *arguments]
        launched = time.monotonic()
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            try:
                observation = _measure(process, launched, seconds)
            finally:
                process.send_signal(signal.SIGINT)
                _, log = process.communicate(timeout=_START_TIMEOUT_SECONDS)
                if process.returncode:
                    sys.exit(f"stressd {' '.join(arguments)} did not pass:\n{log.decode()}")
        observation.report = json.loads(report.read_text())
        return observation


def _measure(process: "subprocess.Popen[bytes]", launched: float, seconds: float) -> Observation:
    assert process.stderr
    url = next(json.loads(line)["url"] for line in process.stderr if b'"url"' in line)
    first_check_seconds, checks = 0.0, Counter[str]()
    while not (checks and all(checks.values())):
        if time.monotonic() - launched > _START_TIMEOUT_SECONDS:
            raise TimeoutError("stressd completed no check")
        time.sleep(0.05)
        checks, _ = _scrape(url)
        if not first_check_seconds and any(checks.values()):
            first_check_seconds = time.monotonic() - launched

    time.sleep(_SETTLE_SECONDS)
    (checks, times), cpu_seconds, start = _scrape(url), _cpu_seconds(process.pid), time.monotonic()
    for _ in range(max(round(seconds), 1)):
        time.sleep(seconds / max(round(seconds), 1))
        later_checks, later_times = _scrape(url)
    (worker,) = _children(process.pid)
    return Observation(
        # Each count comes with the time of its last check, so the rate is of whole rounds.
        {
            name: (later_checks[name] - checks[name]) / (later_times[name] - times[name])
            for name in checks
        },
        first_check_seconds,
        (_cpu_seconds(process.pid) - cpu_seconds) / (time.monotonic() - start),
        _peak_bytes(process.pid),
        _peak_bytes(worker),
        {},
    )


def _scrape(url: str) -> tuple[Counter[str], dict[str, float]]:
    checks, times = Counter[str](), {}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=10) as response:
        for family in text_string_to_metric_families(response.read().decode()):
            for sample in family.samples:
                if sample.name == "stressd_checks_total":
                    checks[sample.labels["workload"]] += int(sample.value)
                elif sample.name == "stressd_last_progress_timestamp_seconds":
                    times[sample.labels["workload"]] = sample.value
    return checks, times


def _stat(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the state onwards; none if the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return []


def _children(pid: int) -> list[int]:
    everyone = (folder.name for folder in Path("/proc").glob("[0-9]*"))
    return [int(other) for other in everyone if _stat(other)[1:2] == [str(pid)]]


def _cpu_seconds(pid: int) -> float:
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def _peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
