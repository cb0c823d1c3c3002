"""The evidence as Prometheus metrics. They are read from it at each scrape, and keep no state."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from stressd.results.evidence import Evidence, GpuEvidence, WorkloadEvidence
from stressd.results.failure import FAILURE_KINDS
from stressd.results.latency import BOUNDS_NS, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
NO_WORKLOAD = "none"
# Each doubling from 1 us to 256 us, where most calls lie, then every other one up to 17 s.
_CALL_BUCKETS = (*range(6, 23, 2), *range(26, 55, 4))
_ROUND_BUCKETS = tuple(range(26, 55, 2))
_GPU = ["gpu", "UUID"]
_WORKLOAD = [*_GPU, "workload"]


def render(evidence: Evidence) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(evidence))
    return generate_latest(registry)


class _Collector(Collector):
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence

    def collect(self) -> Iterator[Metric]:
        yield from self._run()
        yield from self._counts()
        yield from self._failures()
        yield from self._times()

    def _gpus(self) -> Iterator[tuple[list[str], GpuEvidence]]:
        for gpu in self._evidence.gpus:
            yield [str(gpu.identity.index), gpu.identity.uuid], gpu

    def _workloads(self) -> Iterator[tuple[list[str], WorkloadEvidence]]:
        for labels, gpu in self._gpus():
            for name, workload in gpu.workloads.items():
                yield [*labels, name], workload

    def _run(self) -> Iterator[Metric]:
        evidence = self._evidence
        facts = {
            "version": evidence.versions["stressd"],
            "backend": "sim" if evidence.simulated else "cuda",
            "simulated": str(evidence.simulated).lower(),
            "injected": str(evidence.injected).lower(),
        }
        info = GaugeMetricFamily("stressd_info", "What kind of run this is.", labels=list(facts))
        info.add_metric(list(facts.values()), 1)
        cards = GaugeMetricFamily(
            "stressd_gpu_info", "A GPU under test.", labels=[*_GPU, "name", "pci_address", "driver"]
        )
        restarts = CounterMetricFamily(
            "stressd_worker_restarts", "Times that the GPU's worker was restarted.", labels=_GPU
        )
        driver = evidence.versions.get("driver", "unknown")
        for labels, gpu in self._gpus():
            cards.add_metric([*labels, gpu.identity.name, gpu.identity.pci_address, driver], 1)
            restarts.add_metric(labels, gpu.restarts)
        yield from (info, cards, restarts)

    def _counts(self) -> Iterator[Metric]:
        checks = CounterMetricFamily(
            "stressd_checks", "Operations that were verified.", labels=[*_WORKLOAD, "case"]
        )
        for labels, workload in self._workloads():
            for name, case in workload.tally.cases.items():
                checks.add_metric([*labels, name], case.checks)
        yield checks
        for count, text in (
            ("calls", "Driver calls that lanes made."),
            ("overlapped_calls", "Calls that were in the driver together with another lane's."),
            ("void_rounds", "Rounds that were not checked, as when a barrier timed out."),
        ):
            family = CounterMetricFamily(f"stressd_{count}", text, labels=_WORKLOAD)
            for labels, workload in self._workloads():
                family.add_metric(labels, workload.tally.total(count))
            yield family

    def _failures(self) -> Iterator[Metric]:
        failures = CounterMetricFamily(
            "stressd_failures", "Times the GPU or driver misbehaved.", labels=[*_WORKLOAD, "kind"]
        )
        deviations = CounterMetricFamily(
            "stressd_deviations", "Changes in behaviour that is not documented.", labels=_WORKLOAD
        )
        for labels, gpu in self._gpus():
            for name in (*gpu.workloads, None):
                for kind in FAILURE_KINDS:
                    count = gpu.findings.failures.counts[name, kind]
                    failures.add_metric([*labels, name or NO_WORKLOAD, kind], count)
            for name in gpu.workloads:
                deviations.add_metric([*labels, name], gpu.findings.deviations.of(name))
        yield from (failures, deviations)

    def _times(self) -> Iterator[Metric]:
        progress = GaugeMetricFamily(
            "stressd_last_progress_timestamp_seconds",
            "When the workload last completed a check; 0 before its first.",
            labels=_WORKLOAD,
        )
        rounds = HistogramMetricFamily(
            "stressd_round_duration_seconds", "How long a round's lanes ran.", labels=_WORKLOAD
        )
        calls = HistogramMetricFamily(
            "stressd_call_duration_seconds", "Time in a driver call.", labels=[*_WORKLOAD, "call"]
        )
        for labels, workload in self._workloads():
            progress.add_metric(labels, workload.tally.last_check_time)
            rounds.add_metric(labels, *_coarsen(workload.tally.round_latency, _ROUND_BUCKETS))
            for name, histogram in workload.tally.call_latency.items():
                calls.add_metric([*labels, name], *_coarsen(histogram, _CALL_BUCKETS))
        yield from (progress, rounds, calls)


def _coarsen(histogram: Histogram, kept: tuple[int, ...]) -> tuple[list[tuple[str, float]], float]:
    totals = list(accumulate(histogram.buckets.get(i, 0) for i in range(len(BOUNDS_NS) + 1)))
    buckets: list[tuple[str, float]] = [(repr(BOUNDS_NS[i] / 1e9), totals[i]) for i in kept]
    return [*buckets, ("+Inf", totals[-1])], histogram.sum_ns / 1e9
