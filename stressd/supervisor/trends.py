"""Feeds one card's trends, window by window, and says when one breaks a rule."""

from collections.abc import Iterator, Mapping

from stressd.common.durations import format_duration
from stressd.common.sizes import format_size
from stressd.common.text import short_latency
from stressd.model.counts import STEPS_PER_DOUBLING, Counts
from stressd.model.health.judge import Breach
from stressd.model.health.trends import MEASURES, RESOURCES, WARM_UP_WINDOWS, DriftDetector
from stressd.model.latency import BUCKETS_PER_DOUBLING
from stressd.settings.plan import Plan
from stressd.supervisor.gpu_state import GpuState

_SAMPLES = {"latency": (200, BUCKETS_PER_DOUBLING), "throughput": (20, STEPS_PER_DOUBLING)}
"""The fewest calls or rounds in one, and how finely they are timed."""
_LATENCY_FACTOR_MIN = 1.5  # one step of its histogram must not be enough
_ROTATIONS_MIN = 2
_SLOW_SHARE = 0.01


class TrendMonitor:
    def __init__(self, gpu: GpuState, settings: Plan) -> None:
        self._gpu, self._settings, self._trends = gpu, settings, gpu.trends
        self._trends.window_seconds = self._due_seconds = settings.window_seconds
        self._warming, self._restarts = WARM_UP_WINDOWS, 0
        self._trends.grouped = {k for k, it in gpu.workloads.items() if it.declared.group_bytes}
        self._names = [name for name in gpu.workloads if name not in self._trends.grouped]
        self._detectors: dict[tuple[str, str], dict[str, DriftDetector]] = {
            (name, measure): {} for name in self._names for measure in MEASURES
        }
        self._rounds: dict[tuple[str, str], int] = {}
        self._calls = dict.fromkeys(self._names, (0, 0))
        self._broken: set[tuple[str, str, bool | None]] = set()
        self._shared = self._drawn_on = False

    def tick(self, seconds: float) -> list[Breach]:
        values = self._gpu.health.values
        self._shared |= bool(values.get("other_processes"))
        self._drawn_on |= bool(values.get("graphics_processes"))
        if seconds < self._due_seconds:
            return []
        self._due_seconds += self._trends.window_seconds
        if self._gpu.restarts != self._restarts:
            self._warming, self._restarts = WARM_UP_WINDOWS, self._gpu.restarts
        found = [("", breach) for breach in self._leaks(seconds)]
        for name in self._names:
            self._sample(name, self._gpu.workloads[name].counts, seconds)
            found += ((name, breach) for breach in (*self._drifts(name), *self._ceiling(name)))
        self._warming, self._shared, self._drawn_on = max(self._warming - 1, 0), False, False
        return self._new(found)

    def finish(self) -> list[Breach]:
        """For the part of a window that is left."""
        return self._new([(name, it) for name in self._names for it in self._ceiling(name)])

    def _new(self, found: list[tuple[str, Breach]]) -> list[Breach]:
        """A breach is given when it begins or loses its excuse, not while it lasts."""
        now = {(name, breach.rule, breach.excused): breach for name, breach in found}
        before, self._broken = self._broken, set(now)
        return [breach for key, breach in now.items() if key not in before]

    def _leaks(self, seconds: float) -> Iterator[Breach]:
        watched = "other_processes" in self._gpu.health.values
        alone, limits = watched and not (self._shared or self._drawn_on), self._settings.health
        for resource, growth in self._trends.growth.items():
            # CUDA says only what the whole card has in use.
            if self._warming or (resource == "device_memory_bytes" and not alone):
                growth.forget()
                continue
            in_bytes, rule = resource.endswith("_bytes"), RESOURCES[resource]
            least = limits.leak_bytes if in_bytes else limits.leak_descriptors
            leak = growth.close_window(seconds, least)
            if growth.per_second is not None:
                self._trends.leaks_judged.add(rule)
            if leak:
                show, what = format_size if in_bytes else str, resource.removesuffix("_bytes")
                yield Breach(
                    rule,
                    f"the worker's {what.replace('_', ' ')} grew steadily, by "
                    f"{show(round(leak.value))} in {format_duration(leak.seconds)} "
                    f"({show(round(3600 * leak.value / leak.seconds))} an hour)",
                )

    def _sample(self, name: str, counts: Counts, seconds: float) -> None:
        rounds = {(name, case): own.rounds for case, own in counts.cases.items() if not own.skipped}
        # Cases use the same calls differently, so a sample of calls must take in all of them.
        rotated = all(n - self._rounds.get(key, 0) >= _ROTATIONS_MIN for key, n in rounds.items())
        skip = self._warming or self._shared
        sources: dict[str, Mapping[str, Mapping[int, int]]] = {
            "throughput": {case: own.durations for case, own in counts.cases.items()}
        }
        if rotated or skip:
            self._rounds |= rounds
            sources["latency"] = {call: own.buckets for call, own in counts.call_latency.items()}
        for measure, totals in sources.items():
            detectors, (count_min, steps) = self._detectors[name, measure], _SAMPLES[measure]
            for subject, total in totals.items():
                detector = detectors.setdefault(subject, DriftDetector(steps))
                if skip:
                    detector.skip(total)
                else:
                    detector.sample(seconds, total, count_min)

    def _drifts(self, name: str) -> Iterator[Breach]:
        for measure in MEASURES:
            detectors = self._detectors[name, measure]
            if not (judged := [key for key in detectors if detectors[key].judged]):
                continue
            least = _LATENCY_FACTOR_MIN * (measure == "latency")
            factor = max(self._settings.health.drift_factor, least)
            drifted = [key for key in judged if detectors[key].has_drifted(factor)]
            subject = max(drifted or judged, key=lambda key: detectors[key].least_slowdown)
            change = detectors[subject].change(subject, as_rate=measure == "throughput")
            self._trends.drift[name] = self._trends.drift.get(name, {}) | {measure: change}
            if drifted:
                yield Breach(
                    f"{measure}_drift",
                    f"the {measure} of {subject} in {name} has drifted to {change.ratio:.2f}x its "
                    f"baseline ({change.per_hour:+.3g}x an hour)",
                )

    def _ceiling(self, name: str) -> Iterator[Breach]:
        counts, (calls_before, slow_before) = self._gpu.workloads[name].counts, self._calls[name]
        calls, slow = counts.total("calls"), counts.total("slow_calls")
        # Too few calls have no 99th percentile of their own, so the whole run's stands in.
        if calls - calls_before >= _SAMPLES["latency"][0]:
            self._calls[name] = calls, slow
            calls, slow = calls - calls_before, slow - slow_before
        if slow > _SLOW_SHARE * calls:
            ceiling = short_latency(self._settings.health.latency_ceiling_seconds)
            text = f"{slow:,} of {calls:,} calls in {name} were over the ceiling of {ceiling}"
            yield Breach("latency_ceiling", text, self._shared)
