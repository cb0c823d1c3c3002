"""The rows of the detection table, and whether each meets its target."""

import statistics
from typing import NamedTuple

from benchmarks.detection.messages import TARGETS, Clean, Tried

HEADER = (
    "| Fault | Trials | Caught | In time | Median | Worst | Target | Notes |\n"
    "|---|---|---|---|---|---|---|---|"
)
_LABELS = {"upsets": "Memory", "units": "Bad unit", "lies": "Driver"}


class Row(NamedTuple):
    figures: list[str]
    target: str
    note: str
    met: bool

    def __str__(self) -> str:
        target = self.target if self.met else f"{self.target} **missed**"
        note = " ".join(self.note.replace("|", r"\|").split())
        return f"| {' | '.join([*self.figures, target, note])} |"


def row_of(answer: Tried | Clean) -> Row:
    if isinstance(answer, Clean):
        note = f"{answer.failures} failures in the start-up and {answer.seconds:g} s of load"
        if first := answer.first:
            note += f", the first in {first.workload}/{first.case}: {first.message}"
        return Row(["Nothing planted", "1", *[""] * 4], "No failure", note, not answer.failures)
    target, count = TARGETS[answer.group], len(answer.trials)
    times = [trial.seconds for trial in answer.trials if trial.seconds is not None]
    in_time = sum(seconds <= target.seconds for seconds in times)
    figures = [f"{_LABELS[answer.group]}: {answer.kind.replace('_', ' ')}", str(count)]
    figures += (_share(part, count) for part in (len(times), in_time))
    figures += (f"{pick(times):.2f} s" if times else "" for pick in (statistics.median, max))
    met = count > 0 and in_time / count >= target.share
    return Row(figures, f"{target.share:.0%} in {target.seconds:g} s", answer.note, met)


def _share(part: int, whole: int) -> str:
    """Rounded down, so that a miss never shows as a target that was met."""
    return f"{1000 * part // whole / 10:g}%" if whole else ""


def status_row(status: int, failures: int) -> Row:
    """Without a failure the run is incomplete, since it is stopped early."""
    note = f"It was {status}, after {failures:,} failures"
    met = (status == 1) == (failures > 0)
    return Row(["Exit status of stressd", *[""] * 5], "1 if anything failed", note, met)
