"""What a run prints when it ends: a row for each card, each finding once, and what to do next."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from stressd.common.text import counted, first_few, plain
from stressd.model.failure import Failure
from stressd.model.parts import ON_THE_CARD, Part
from stressd.model.report import Gpu, Report
from stressd.model.suspect import Suspect
from stressd.model.suspect_causes import cause_of, follows_the_driver
from stressd.model.titles import title_of
from stressd.model.verdict import is_of_failures
from stressd.views import cards, coverage, links, next_steps, text, wording
from stressd.views.next_steps import Invocation

_FINDINGS_MAX, _EXAMPLES_MAX = 10, 5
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
    yield from _findings(report, invocation)
    yield from _warnings(report)
    if gaps := coverage.in_brief(report):
        yield f"Not covered: {'; '.join(gaps)}"
    yield f"For all of it, run: {next_steps.about(report, 'report', report.run_id).strip()}"
    yield from notes
    yield from _reasons(report)
    if report.absences or not report.gpus:
        yield "To see why a GPU was not tested, run: stressd doctor"
    yield f"Verdict: {wording.headline(report)}"


def _findings(report: Report, invocation: Invocation) -> Iterator[str]:
    """Cards that fail in the same way share one entry."""
    alike: dict[object, list[tuple[Gpu | None, Suspect]]] = {}
    for gpu, own in (*((it, it.findings) for it in report.gpus), (None, report.findings)):
        for suspect in own.suspects:
            # Each of these needs its own return.
            card = gpu.index if gpu and suspect.part in ON_THE_CARD else gpu is None
            key: object = str(card), suspect.name, *sorted(suspect.titles)
            if _on_every_card(report, gpu, suspect):
                key = suspect.part
            cause = cause_of(suspect, own.suspects)
            alike.setdefault((key, cause and cause.part), []).append((gpu, suspect))
    tags = wording.tags(report.caveats)
    for (gpu, suspect), *others in list(alike.values())[:_FINDINGS_MAX]:
        examples = _one_of_each_title(report, gpu, suspect)
        yield f"{f'GPU {gpu.index}' if gpu else 'The host'}: {suspect.summary}{tags}"
        if others:
            yield f"  The same on {cards.gpus([it.index for it, _ in others if it])}."
        if everywhere := _on_every_card(report, gpu, suspect):
            yield "  Every card fails alike, so suspect the driver, the host or stressd first."
        texts = [f"{it.workload}/{it.case}: " * bool(it.case) + it.message for it in examples]
        yield from (f"  {it}" for it in first_few(texts or [suspect.first_message], _EXAMPLES_MAX))
        first = next(iter(examples), None)
        shared = everywhere or (others and suspect.part in (Part.DRIVER, Part.DRIVER_OR_CARD))
        doubted = gpu and follows_the_driver(suspect, gpu.findings.suspects)
        part = Part.DRIVER_OR_CARD if doubted else suspect.part
        steps = next_steps.steps(report, None if shared else gpu, part, first, invocation)
        yield from (f"  {it}" for it in steps)
        yield ""
    if (rest := len(alike) - _FINDINGS_MAX) > 0:
        yield from (f"And {counted(rest, 'more finding')}.", "")


def _on_every_card(report: Report, gpu: Gpu | None, suspect: Suspect) -> bool:
    """Not if only some have a kind of its failures, such as ECC's, or put it down to the driver."""
    if not gpu or len(report.gpus) < 2 or suspect.part not in ON_THE_CARD:
        return False
    own = suspect.part, follows_the_driver(suspect, gpu.findings.suspects)

    def has_it(card: Sequence[Suspect]) -> bool:
        alike = (it for it in card if it.kinds.keys() >= suspect.kinds.keys())
        return own in {(it.part, follows_the_driver(it, card)) for it in alike}

    return all(has_it(it.findings.suspects) for it in report.gpus)


def _one_of_each_title(report: Report, gpu: Gpu | None, suspect: Suspect) -> list[Failure]:
    found: dict[str, Failure] = {}
    for it in report.failures:
        if it.points_to == suspect.part and it.uuid == (gpu and gpu.uuid):
            found.setdefault(it.title, it)
    return list(found.values())


def _warnings(report: Report) -> Iterator[str]:
    first: dict[str, tuple[str, list[int]]] = {}
    for gpu in report.gpus:
        for rule, warning in gpu.warnings.items():
            first.setdefault(rule, (warning.first_message, []))[1].append(gpu.index)
    for rule, (message, indices) in first.items():
        yield f"Warning ({rule}) on {cards.gpus(indices)}: {message}"
    for title in list(dict.fromkeys(map(title_of, report.deviations)))[:_FINDINGS_MAX]:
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
