"""Whether a worker's memory stays level under the burn-in, and if not, whose it is that grows."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.bench import Bench, Row
from benchmarks.running import running
from stressd.gpu.steps import Array

_SECONDS_MIN = 90  # so that the worker gives back what it has freed in every part
_PARTS = 10
_STUDENT_T = 2.31  # for 95% of slopes through ten points
_MEASURES = (
    ("resident memory", 1e6, " MB", 10),
    ("memory from malloc", 1e6, " MB", 10),
    ("Python objects", 1e3, "k", 100),  # on a card, one object a round is more
    ("device memory", 1e6, " MB", 10),
)


def growth(bench: Bench) -> Iterator[Row]:
    """Each figure is the most that the growth may be, so a short run misses by its noise."""
    seconds = max(bench.seconds, _SECONDS_MIN)
    window = min(max(seconds / 20, 5), 60)  # as in a run of that duration
    arguments = ["--profile=burn-in", f"--set=health.window_seconds={window}"]
    if bench.gpu == "sim":
        arguments += ["--backend=sim", "--set=sim.gpus=1", f"--set=sim.rig=bench{os.getpid()}"]
        arguments += [f"--set={name}_timeout_seconds=600" for name in ("hang", "stall", "stop")]
    else:
        arguments += [f"--gpus={bench.gpu}"]
    paths = filter(None, [str(Path(__file__).with_name("probe")), os.environ.get("PYTHONPATH")])
    probed = {"PYTHONPATH": os.pathsep.join(paths), "GROWTH_FOLDER": str(bench.folder)}
    with mock.patch.dict(os.environ, probed), running(*arguments) as run:
        run.until(run.under_load, pause_seconds=0.5)
        (worker,), start = run.workers(), time.monotonic()
        on_card = []
        while time.monotonic() < start + seconds:
            time.sleep(1)
            if time.monotonic() > start + seconds / 3:
                held = run.samples("stressd_worker_device_memory_bytes{")
                on_card += [(time.monotonic(), sample.value) for sample in held]
            if run.workers() != [worker]:
                sys.exit(f"the worker has ended:\n{run.log[-4000:]}")
        rounds = sum(sample.value for sample in run.samples("stressd_round_duration_seconds_count"))
        samples = np.loadtxt(bench.folder / f"{worker}.txt", ndmin=2)
        noted_at, *columns = samples[samples[:, 0] > start + seconds / 3].T
        if (count := min(len(noted_at), len(on_card))) < _PARTS:
            sys.exit(f"the worker noted its memory only {count} times")
        series = [*(np.array([noted_at, column]) for column in columns), np.transpose(on_card)]
        for (what, scale, unit, most), (times, values) in zip(_MEASURES, series, strict=True):
            level, slope, error = trend(times / 3600, values / scale)
            detail = f"{slope:+.1f} ± {error:.1f}{unit} an hour, at {level:.1f}{unit}"
            detail += f"; {rounds:,.0f} rounds in {seconds:,.0f} s"
            bound = round(max(slope + error, 0), 3)
            yield Row(f"Worker's {what}, an hour", detail, bound, unit, most=most)
        run.stop()


def trend(hours: Array, values: Array) -> tuple[float, float, float]:
    """The level, slope and 95% error of the parts' medians.

    Their lowest values are the dips after memory is given back, and scatter ten times as much.
    """
    middles = [part.mean() - hours[0] for part in np.array_split(hours, _PARTS)]
    levels = [np.median(part) for part in np.array_split(values, _PARTS)]
    (slope, _), covariance = np.polyfit(middles, levels, 1, cov=True)
    return float(np.mean(levels)), float(slope), _STUDENT_T * float(np.sqrt(covariance[0, 0]))
