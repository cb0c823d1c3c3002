"""Reports and records from stressd's own writers, and the commands that read them, in-process."""

import json
import math
import random
from pathlib import Path
from unittest import mock

from stressd.cli.main import COMMANDS
from stressd.common.files import as_json
from stressd.model.health.history import Measurement
from stressd.store import reports
from support.runs import passing

SAMPLES = sorted((Path(__file__).parents[1] / "state" / "version_1" / "runs").iterdir())
LOAD_STARTED_AT = "2026-01-01T00:00:00.000+00:00"


def run(gpus=2, workloads=("memset",), seconds=60):
    staged = passing(gpus, workloads=tuple(workloads), seconds=seconds)
    staged.so_far.load_started_at = LOAD_STARTED_AT
    return staged


def fail(staged, gpu=0, time="2026-01-01T00:00:30.000+00:00", **fields):
    with mock.patch("stressd.supervisor.event_log.timestamp", lambda: time):
        staged.fail(gpu, **{"workload": "memset"} | fields)
    return staged


def measured(staged, **speeds):
    """Every card has these speeds, each over a floor of 80%."""
    for gpu in staged.gpus:
        gpu.health.add_speeds(
            {name: Measurement(it, None, 0.8 * it, "a data sheet") for name, it in speeds.items()}
        )
    return staged


def unended(staged):
    staged.so_far.ended_at = None
    return staged


def as_text(value):
    return as_json(value, indent=False).decode()


def fields_of(staged):
    return json.loads(as_text(staged.report()))


def load(fields):
    return reports.load(json.dumps(fields))


def report_of(staged):
    return load(fields_of(staged)).report


def wander(rng, steps, level, spread=0.03, correlation=0.6):
    """Noise in which each step remembers the one before."""
    offset, values = rng.gauss(0, spread), []
    for _ in range(steps):
        offset = correlation * offset + rng.gauss(0, spread) * math.sqrt(1 - correlation**2)
        values.append(level * math.exp(offset))
    return values


def timed(seed=0, steps=100, step_seconds=4, gpus=1, workloads=("gemm", "memset"), **noise):
    """The JSON of a pass, with a timeline."""
    fields, rng = fields_of(run(gpus, workloads, steps * step_seconds)), random.Random(seed)
    fields["run_id"], fields["seed"] = f"run-{seed}", seed
    levels = {"checks_per_second": 1000, "p50_seconds": 1e-5, "p99_seconds": 1e-3}
    readings = {"power_watts": 690, "temperature_celsius": 70, "memory_temperature_celsius": 80}
    readings |= {"sm_clock_hertz": 1.6e9, "memory_clock_hertz": 3.2e9}

    def columns(levels):
        return {name: wander(rng, steps, level, **noise) for name, level in levels.items()}

    for gpu in fields["gpus"]:
        courses = {name: columns(levels) for name in workloads}
        gpu["timeline"] = {"step_seconds": step_seconds, "workloads": courses}
        gpu["timeline"]["readings"] = columns(readings)
    return fields


def with_newer_fields(fields):
    for gpu in fields["gpus"]:
        gpu["trends"] = {
            "judged": True,
            "window_seconds": 1800.0,
            "growth": {
                "host_memory_bytes": {"latest": 2**30, "per_hour": -(2**20)},
                "descriptors": {"latest": 41, "per_hour": None},
            },
            "drift": {"memset": {"latency": {"ratio": 1.5, "per_hour": 0.25, "subject": "cuX"}}},
        }
        for workload in gpu["workloads"].values():
            workload["self_check"] = {"case": "dense", "outcome": "caught", "seconds": 0.25}
    for failure in fields["failures"]:
        failure["bundle"] = "/var/lib/stressd/bundle-1"
    return fields


def saved(folder, fields, name="report.json"):
    (folder / name).write_text(json.dumps(fields))
    return folder / name


def invoke(name, *arguments):
    """The exit status. Raises UsageError where the command would exit with 2."""
    return COMMANDS[name].main(list(map(str, arguments)), standalone_mode=False)
