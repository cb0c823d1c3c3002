"""The burn-in's rates and power on a real GPU, beside bare CUDA that checks nothing."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.bench import Bench, Row
from benchmarks.running import Running, running

_SETTLE_SECONDS = 1.5
_POWER_SECONDS = 8
"""The energy counter is too coarse for less."""


@dataclass
class Load:
    rates: dict[tuple[str, str], float]
    """By workload, and checks, bytes or flops."""
    power_share: float
    report: dict[str, Any]


def _read(run: Running) -> tuple[Counter[tuple[str, str]], dict[str, float]]:
    work, others = Counter[tuple[str, str]](), {}
    counts = (f"stressd_{what}_total" for what in ("checks", "bytes", "flops"))
    for sample in run.samples(*counts, "stressd_last_progress", "stressd_gpu_"):
        if "case" in sample.labels:
            work[sample.labels["workload"], sample.name.split("_")[1]] += int(sample.value)
        else:
            others[sample.labels.get("workload", sample.name)] = sample.value
    return work, others


def load(bench: Bench, seconds: float, *arguments: str) -> Load:
    with running(f"--gpus={bench.gpu}", *arguments) as run:
        run.until(run.under_load)
        time.sleep(_SETTLE_SECONDS)
        work, first = _read(run)
        time.sleep(seconds)
        later_work, last = _read(run)

        def change(name: str) -> float:
            return last[name] - first[name]

        rates = {key: (count - work[key]) / change(key[0]) for key, count in later_work.items()}
        watts = change("stressd_gpu_energy_joules_total")
        watts /= change("stressd_gpu_reading_timestamp_seconds")
        return Load(rates, watts / last["stressd_gpu_power_limit_watts"], run.stop())


def _ratio(what: str, ours: float, theirs: float, unit: str, least: float = 0.97) -> Row:
    scale = 1e12 if unit == "TFLOP/s" else 1e9
    detail = f"{ours / scale:,.4g} against {theirs / scale:,.4g} {unit}"
    return Row(what, detail, ours / theirs, "x", least)


def gemm(bench: Bench) -> Iterator[Row]:
    seconds = max(bench.seconds, _POWER_SECONDS)
    for case in ("bf16", "tf32"):
        ours = load(bench, seconds, "--workloads=gemm", f"--set=gemm.cases={case}")
        theirs = bench.baselines.bare(case, seconds / 2)
        what = f"gemm `{case}`"
        yield _ratio(f"{what}, to cuBLASLt", ours.rates["gemm", "flops"], theirs, "TFLOP/s")
        yield Row(f"{what}, mean power", "of the limit", 100 * ours.power_share, "%", 97)


def vram(bench: Bench) -> Iterator[Row]:
    ours = load(bench, 2 * bench.seconds, "--workloads=vram").rates["vram", "bytes"]
    theirs = bench.baselines.bare("memset", bench.seconds)
    yield _ratio("vram, to a device memset", ours, theirs, "GB/s", 0.9)


def transfers(bench: Bench) -> Iterator[Row]:
    for case in ("to_device", "to_host"):
        ours = load(bench, bench.seconds, "--workloads=transfers", f"--set=transfers.cases={case}")
        theirs = bench.baselines.bare(case, bench.seconds)
        what = f"transfers `{case}`, to bare pinned copies"
        yield _ratio(what, ours.rates["transfers", "bytes"], theirs, "GB/s")


def burn_in(bench: Bench) -> Iterator[Row]:
    seconds = max(bench.seconds, 30)
    ours = load(bench, seconds, "--profile=burn-in")
    workloads = ours.report["gpus"][0]["workloads"]
    gap, name = max((each["longest_gap_seconds"], name) for name, each in workloads.items())
    yield Row(
        "burn-in, mean power", f"of the limit, {seconds:g} s", 100 * ours.power_share, "%", 97
    )
    yield Row("burn-in, memsets", "checked", ours.rates["memset", "checks"] / 1e3, "k/s", 200)
    yield Row("burn-in, longest time without a check", name, gap, " s", most=1)
