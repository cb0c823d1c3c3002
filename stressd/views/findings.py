"""The summary's entry for each suspect, with what to do next. Like entries are given once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from stressd.common.text import counted, first_few
from stressd.model.failure import Failure
from stressd.model.parts import ON_THE_CARD, Part
from stressd.model.report import Gpu, Report
from stressd.model.suspect import Suspect
from stressd.model.suspect_causes import Doubt, Evidence, cause_of, doubt_about, evidence_in
from stressd.views import cards, next_steps, wording
from stressd.views.next_steps import Invocation

FINDINGS_MAX, _EXAMPLES_MAX = 10, 5
_DOUBTS: dict[Doubt | None, str] = {
    Doubt.EVERY_CARD: "Every card has such failures, so suspect the driver, host or stressd first.",
    Doubt.OTHER_CARD: "On another card such failures follow from the driver, so suspect it first.",
}


@dataclass
class _Entry:
    gpu: Gpu | None
    suspect: Suspect
    doubt: Doubt | None
    place: int
    """Among the suspects of its card."""
    others: list[int] = field(default_factory=list)


def lines(report: Report, invocation: Invocation) -> Iterator[str]:
    entries = _entries(report)
    # Every card's first suspect is kept before any card's second.
    kept = sorted(entries, key=lambda it: it.place)[:FINDINGS_MAX]
    for entry in entries:
        if entry in kept:
            yield from _lines(report, entry, invocation)
    if rest := len(entries) - len(kept):
        yield from (f"And {counted(rest, 'more finding')}.", "")


def _entries(report: Report) -> list[_Entry]:
    found: dict[object, _Entry] = {}
    every_card = [it.findings.suspects for it in report.gpus]
    for gpu, own in (*((it, it.findings) for it in report.gpus), (None, report.findings)):
        for place, suspect in enumerate(own.suspects):
            doubt = doubt_about(suspect, own.suspects, every_card) if gpu else None
            alike: object = gpu is None, *sorted(suspect.titles)
            if gpu and suspect.part in ON_THE_CARD:
                # A card that may have to be returned needs its own entry.
                alike = doubt if doubt and evidence_in(own.suspects) is Evidence.NONE else gpu.uuid
            cause = cause_of(suspect, own.suspects)
            key = suspect.part, suspect.name, alike, cause and cause.part
            if key not in found:
                found[key] = _Entry(gpu, suspect, doubt, place)
            elif gpu:
                found[key].others.append(gpu.index)
    return list(found.values())


def _lines(report: Report, entry: _Entry, invocation: Invocation) -> Iterator[str]:
    gpu, suspect, tags = entry.gpu, entry.suspect, wording.tags(report.caveats)
    yield f"{f'GPU {gpu.index}' if gpu else 'The host'}: {suspect.summary}{tags}"
    if entry.others:
        yield f"  The same on {cards.gpus(entry.others)}."
    if entry.doubt in _DOUBTS:
        yield f"  {_DOUBTS[entry.doubt]}"
    examples = _one_of_each_title(report, gpu, suspect)
    texts = [f"{it.workload}/{it.case}: " * bool(it.case) + it.message for it in examples]
    yield from (f"  {it}" for it in first_few(texts or [suspect.first_message], _EXAMPLES_MAX))
    part = Part.DRIVER_OR_CARD if entry.doubt else suspect.part
    shared = entry.others and part in (Part.DRIVER, Part.DRIVER_OR_CARD)
    first = next(iter(examples), None)
    steps = next_steps.steps(report, None if shared else gpu, part, first, invocation)
    yield from (f"  {it}" for it in steps)
    yield ""


def _one_of_each_title(report: Report, gpu: Gpu | None, suspect: Suspect) -> list[Failure]:
    found: dict[str, Failure] = {}
    for it in report.failures:
        if it.points_to == suspect.part and it.uuid == (gpu and gpu.uuid):
            found.setdefault(it.title, it)
    return list(found.values())
