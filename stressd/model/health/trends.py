"""What only a soak can see: a worker that keeps growing, and work that keeps slowing down.

Time is cut into windows. Both tests ask for a change that is large, and that has lasted.
"""

import itertools
import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stressd.model.health.summary import Drift, Growth, Trends

WARM_UP_WINDOWS = 4
SAMPLES = 5
"""In a baseline, and in what is compared with it."""
WINDOWS_TO_JUDGE = WARM_UP_WINDOWS + 2 * SAMPLES
RESOURCES = {
    "device_memory_bytes": "device_memory_leak",
    "host_memory_bytes": "host_memory_leak",
    "descriptors": "descriptor_leak",
}
"""With the rule for each."""
MEASURES = ("latency", "throughput")
_SCALES = 16
_LATE_SHARE_MIN = 0.42
_RANK_SCORE_MIN = 5.5  # a week of the burn-in has about a million chances of a false alarm


class Point(NamedTuple):
    seconds: float
    value: float


@dataclass
class LeakDetector:
    """One resource of one worker. Only each window's least use counts, so bursts do not.

    The last ten points are kept at each of several scales, each twice as slow as the one before.
    So a leak shows whether it takes minutes or weeks, and whenever it begins.
    """

    latest: float = 0
    per_second: float | None = None
    """Over the longest span of steady growth, or else the longest of all."""
    _floor: float | None = None
    _scales: list[deque[Point]] = field(default_factory=list)
    _windows: int = 0

    def observe(self, value: float) -> None:
        self.latest = value
        self._floor = value if self._floor is None else min(self._floor, value)

    def forget(self) -> None:
        self.per_second, self._floor, self._scales, self._windows = None, None, [], 0

    def close_window(self, seconds: float, least: float) -> Point | None:
        """If it has grown steadily by `least` or more: over how long, and by how much."""
        if self._floor is not None:
            self._add(Point(seconds, self._floor))
        self._floor, leak = None, None
        for points in (list(scale) for scale in self._scales if len(scale) == scale.maxlen):
            parts = list(map(_lower, points[::2], points[1::2]))
            span = Point(parts[-1].seconds - parts[0].seconds, parts[-1].value - parts[0].value)
            rises = [after.value - before.value for before, after in itertools.pairwise(parts)]
            # A step, or a cache that is filling up, has some rise far below the mean.
            steady = min(rises) >= statistics.fmean(rises) / 2
            # Noise can lift one rise of a warm-up that is levelling off, but hardly its late half.
            lasting = sum(rises[len(rises) // 2 :]) >= _LATE_SHARE_MIN * span.value
            if span.value >= least and steady and lasting:
                leak = span
            self.per_second = (leak or span).value / (leak or span).seconds
        return leak

    def _add(self, point: Point) -> None:
        self._windows += 1
        for scale in range(_SCALES):
            if scale == len(self._scales):
                self._scales.append(deque(maxlen=2 * SAMPLES))
            self._scales[scale].append(point)
            if self._windows % (2 << scale):
                return
            point = _lower(self._scales[scale][-2], point)


def _lower(first: Point, second: Point) -> Point:
    return Point(second.seconds, min(first.value, second.value))


class Sample(NamedTuple):
    seconds: float
    value: float
    counts: Counter[int]


@dataclass
class DriftDetector:
    """How long one call, or one case's round, typically takes."""

    steps_per_doubling: int
    """Of the histograms that it is given."""
    _counted: Counter[int] = field(default_factory=Counter)
    _baseline: list[Sample] = field(default_factory=list)
    _recent: deque[Sample] = field(default_factory=lambda: deque(maxlen=SAMPLES))

    def skip(self, total: Mapping[int, int]) -> None:
        self._counted = Counter(total)

    def sample(self, seconds: float, total: Mapping[int, int], count_min: int) -> None:
        """Too few for a steady figure are left for the next time."""
        new = Counter(total) - self._counted
        if new.total() >= count_min:
            samples = self._baseline if len(self._baseline) < SAMPLES else self._recent
            samples.append(Sample(seconds, 2 ** (_middle_mean(new) / self.steps_per_doubling), new))
            self.skip(total)

    @property
    def judged(self) -> bool:
        return len(self._recent) == SAMPLES

    @property
    def least_slowdown(self) -> float:
        """The best recent sample, over the worst of the baseline."""
        return min(p.value for p in self._recent) / max(p.value for p in self._baseline)

    def has_drifted(self, factor: float) -> bool:
        """A short round may wait behind other workloads for a hundred times its own length.

        Its samples then scatter widely, and in time five slow ones come in a row by chance.
        """
        if self.least_slowdown < factor:
            return False
        then, now = (
            sum((it.counts for it in samples), Counter[int]())
            for samples in (self._baseline, self._recent)
        )
        return _rank_score(then, now) >= _RANK_SCORE_MIN

    def change(self, subject: str, *, as_rate: bool) -> Drift:
        then, now = (
            Point(*map(statistics.median, zip(*(it[:2] for it in samples), strict=True)))
            for samples in (self._baseline, self._recent)
        )
        ratio = then.value / now.value if as_rate else now.value / then.value
        return Drift(round(ratio, 3), _hourly((ratio - 1) / (now.seconds - then.seconds)), subject)


def _middle_mean(counts: Counter[int]) -> float:
    """Of the middle half: it ignores stalls, and unlike a median does not jump between peaks."""
    low, high, rank, total = counts.total() / 4, 3 * counts.total() / 4, 0, 0.0
    for step, count in sorted(counts.items()):
        total += step * max(0, min(rank + count, high) - max(rank, low))
        rank += count
    return total / (high - low)


def _rank_score(then: Counter[int], now: Counter[int]) -> float:
    """Mann and Whitney's z. It goes by order alone, so stalls cannot hide a slowdown as noise."""
    quicker, slower_pairs = 0, 0.0
    for step in sorted(then | now):
        slower_pairs += now[step] * (quicker + then[step] / 2)
        quicker += then[step]
    pairs, count = then.total() * now.total(), then.total() + now.total()
    return (slower_pairs - pairs / 2) / math.sqrt(pairs * (count + 1) / 12)


def _hourly(per_second: float | None) -> float | None:
    return per_second and float(f"{3600 * per_second:.4g}")


@dataclass
class TrendHistory:
    """One GPU's."""

    window_seconds: float = 0
    growth: dict[str, LeakDetector] = field(default_factory=dict)
    """Of the present worker, by resource."""
    drift: dict[str, dict[str, Drift]] = field(default_factory=dict)
    """By workload, and then `latency` or `throughput`: the call or case that has slowed most."""
    leaks_judged: set[str] = field(default_factory=set)
    grouped: set[str] = field(default_factory=set)
    """The workloads that have no drift of their own, since their rounds wait for other GPUs."""

    def summary(self, workloads: Iterable[str]) -> Trends:
        not_judged = [rule for rule in RESOURCES.values() if rule not in self.leaks_judged]
        due = [name for name in workloads if name not in self.grouped]
        for measure in MEASURES:
            if missing := [name for name in due if measure not in self.drift.get(name, ())]:
                not_judged.append(f"{measure}_drift in {', '.join(missing)}")
        growth = {
            name: Growth(round(own.latest), _hourly(own.per_second))
            for name, own in sorted(self.growth.items())
        }
        judged = bool(self.leaks_judged or self.drift)
        return Trends(judged, not_judged, self.window_seconds, growth, dict(self.drift))
