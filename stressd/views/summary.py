"""What a run prints when it ends: a row for each card, each finding once, and what to do next."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from stressd.common.text import plain
from stressd.model.report import Report
from stressd.model.titles import title_of
from stressd.model.verdict import is_of_failures
from stressd.views import cards, coverage, findings, links, next_steps, text, wording
from stressd.views.next_steps import Invocation

_VERDICT = re.compile(r"(?:GPU \d+|Verdict): (PASS|FAIL|INCOMPLETE)")
_OWNED = re.compile(r"GPU (\d+): (.*)", re.DOTALL)
_STYLES = {"PASS": "bold green", "FAIL": "bold red", "INCOMPLETE": "bold yellow"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with status 1, which here means a faulty GPU."""
        self.quiet = True


def print_summary(
    report: Report, notes: Sequence[str], invocation: Invocation, *, verbose: bool
) -> None:
    console = _Console()
    shown = text.lines(report, notes) if verbose else lines(report, notes, invocation)
    # The verdict is in the report and the exit status, whether or not anyone is reading.
    with contextlib.suppress(OSError):
        for line in map(plain, shown):
            style = "yellow" * line.lstrip().startswith(("warning", "Warning", "Unacknowledged"))
            if verdict := _VERDICT.match(line):
                style = _STYLES[verdict[1]]
            console.print(Text(line, style), soft_wrap=True)


def lines(report: Report, notes: Sequence[str], invocation: Invocation) -> Iterator[str]:
    """It is read from its end, so the verdict is last."""
    if report.gpus:
        yield from cards.models(report)
        yield from wording.labels(report)
        rows = cards.rows(report)
        yield from text.table(rows, f"<{'>' * (len(rows[0]) - 2)}<")
        yield from links.figures(report)
        yield ""
    yield from findings.lines(report, invocation)
    yield from _warnings(report)
    if gaps := coverage.in_brief(report):
        yield f"Not covered: {'; '.join(gaps)}"
    yield f"For all of it, run: {next_steps.about(report, 'report', report.run_id).strip()}"
    yield from notes
    yield from _reasons(report)
    if report.absences or not report.gpus:
        yield "To see why a GPU was not tested, run: stressd doctor"
    yield f"Verdict: {wording.headline(report)}"


def _warnings(report: Report) -> Iterator[str]:
    first: dict[str, tuple[str, list[int]]] = {}
    for gpu in report.gpus:
        for rule, warning in gpu.warnings.items():
            first.setdefault(rule, (warning.first_message, []))[1].append(gpu.index)
    for rule, (message, indices) in first.items():
        yield f"Warning ({rule}) on {cards.gpus(indices)}: {message}"
    for title in list(dict.fromkeys(map(title_of, report.deviations)))[: findings.FINDINGS_MAX]:
        yield f"Deviation, which is no failure: {title}"


def _reasons(report: Report) -> Iterator[str]:
    """Those that the findings have not given."""
    owners: dict[str, list[int]] = {}
    for reason in report.reasons:
        index, rest = found.groups() if (found := _OWNED.fullmatch(reason)) else (None, reason)
        if not is_of_failures(rest):
            owners.setdefault(rest, []).extend([int(index)] if index else [])
    for reason, indices in owners.items():
        yield f"Reason: {f'{cards.gpus(indices)}: ' * bool(indices)}{reason}"
