"""Names each of a GPU's suspects, and says in one sentence what its failures show.

People return cards on these words, so each claims no more than the evidence gives.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from stressd.common.text import counted
from stressd.model.failure import WORKLOAD_KINDS
from stressd.model.parts import Part
from stressd.model.suspect import CELL_DIFFERING_MAX, FEW_BITS, OTHERS, WRONG_DATA, Suspect
from stressd.model.suspect_causes import cause_of, follows_the_driver, seen_by_a_workload

_NAMES: dict[str, str] = {
    Part.SM: "the chip",
    Part.MEMORY: "the card's memory",
    Part.CACHE: "the L2 cache",
    Part.CHIP: "the chip",
    Part.CARD: "the card",
    Part.CARD_OR_SLOT: "the card, its slot or its power",
    Part.COOLING: "the card's cooling",
    Part.POWER: "the card's power supply",
    Part.HOST: "the host",
    Part.LINK: "the link to the host",
    Part.PEER_LINK: "the links to other GPUs",
    Part.NVLINK: "NVLink",
    Part.GPU_LINKS: "the links between GPUs",
    Part.NETWORK: "the network",
    Part.SPEED: "the card or its host",
    Part.SETUP: "the host's set-up",
    Part.DRIVER_OR_CARD: "the driver or the card",
    Part.DRIVER: "the driver",
}
_OTHER_CAUSES: dict[str, str] = {
    Part.CACHE: "the memory behind it can also cause this",
    Part.CHIP: "its memory or power can also cause this",
    Part.CARD: "no one part of it can be named, and the driver or the host can also cause this",
    Part.LINK: "the memory at either end can also cause this",
    Part.PEER_LINK: "either card can also cause this",
    Part.DRIVER: "a faulty card or host can also cause this",
}
"""Of wrong data, where no other suspect explains it."""
_ORDER: dict[str, int] = {part: place for place, part in enumerate(Part)}
_DIRECTIONS = {"0_to_1": "0 read as 1", "1_to_0": "1 read as 0"}
_SMS_NAMED_MAX = 4
_LISTED_MAX = 3
_LINE_ADDRESSES_MIN = 4
"""By chance, four flips fall within two of 64 bits about once in 600 times."""


def summarise(suspects: list[Suspect]) -> None:
    """Sorts one GPU's suspects, and gives each its `name` and `summary`."""
    suspects.sort(key=lambda it: (_ORDER.get(it.part, len(_ORDER)), it.peer_gpu or 0))
    suspects[:] = sorted(suspects, key=lambda it: follows_the_driver(it, suspects))
    for each in suspects:
        each.name = _name(each)
    for each in suspects:
        clauses = [*_evidence(each), *_other_causes(each, suspects)]
        subject = f"{counted(each.count, 'failure')} {'points' if each.count == 1 else 'point'}"
        each.summary = f"{subject} to {each.name}: {'; '.join(clauses)}."


def commonest(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: (name == OTHERS, -counts[name]))


def _name(suspect: Suspect) -> str:
    if suspect.part == Part.SM and 0 < len(suspect.sms) <= _SMS_NAMED_MAX:
        return _numbered("SM", commonest(suspect.sms))
    if suspect.peer_gpu is not None:
        return f"the link to GPU {suspect.peer_gpu}"
    return _NAMES.get(suspect.part, suspect.part)


def _evidence(suspect: Suspect) -> Iterator[str]:
    if others := [name for name in commonest(suspect.symptoms) if name != WRONG_DATA]:
        yield _some(others)
    if WRONG_DATA in suspect.symptoms:
        yield _wrong_data(suspect)
    if suspect.part == Part.CHIP and suspect.wrong_sms_max > 1:
        yield f"up to {suspect.wrong_sms_max} SMs were wrong at once, so no one SM can be named"
    elif suspect.part == Part.SM and len(suspect.sms) > _SMS_NAMED_MAX:
        worst = commonest(suspect.sms)[0]
        times = counted(suspect.sms[worst], "time")
        yield f"{len(suspect.sms)} SMs were wrong in turn, and SM {worst} the most ({times})"
    if right := suspect.second_reads.get("right"):
        if right == suspect.count:
            yield "a second read was right, so the read went wrong and not the cell"
        else:
            yield f"a second read was right in {right:,} of {sum(suspect.second_reads.values()):,}"


def _wrong_data(suspect: Suspect) -> str:
    text, units = WRONG_DATA, commonest(suspect.units)
    text += f" in the {_some(units)} test{'s' * (len(units) > 1)}" * bool(units)
    facts = [*_addresses(suspect), *_bits(suspect)]
    # A driver's bug spoils whole blocks, so there one word's address and bits say nothing.
    if not facts or suspect.part == Part.DRIVER:
        return text
    placed = sum(it.count for it in suspect.addresses) + suspect.at_other_addresses
    if 0 < placed < suspect.kinds.get("mismatch", 0):
        return f"{text}, some of it {', '.join(facts)}"
    began = " that began" * (suspect.differing_max > 1)  # only the first wrong word is known
    return f"{text}{began} {', '.join([*facts, *_pattern(suspect)])}"


def _addresses(suspect: Suspect) -> Iterator[str]:
    # A new worker may have the same cell at another address.
    by_worker = Counter(it.worker_restarts for it in suspect.addresses)
    if (most := max(by_worker.values(), default=0)) > 1:
        exact = len(by_worker) == 1 and not suspect.at_other_addresses
        yield f"at {most}{'' if exact else ' or more'} addresses"
    elif len(by_worker) > 1:
        yield f"at one address in each of {len(by_worker)} workers"
    elif most:
        yield f"at {suspect.addresses[0].address}"


def _bits(suspect: Suspect) -> Iterator[str]:
    if not (bits := suspect.bits):
        return
    always = "always " * (sum(suspect.flips.values()) > 1)
    way = _DIRECTIONS.get(next(iter(suspect.flips))) if len(suspect.flips) == 1 else None
    few = len(bits) <= _LISTED_MAX
    where = _numbered("bit", list(map(str, bits))) if few else f"{len(bits)} different bits"
    yield f"in {where}" + (f" ({always}{way})" if way else "")


def _pattern(suspect: Suspect) -> Iterator[str]:
    if suspect.part != Part.MEMORY or len(suspect.bits) > FEW_BITS:
        return
    words = [it for it in suspect.addresses if it.bits]
    in_one_worker = Counter(it.worker_restarts for it in words)
    if max(in_one_worker.values(), default=0) >= _LINE_ADDRESSES_MIN:
        yield "which suggests a data line and not one cell"
    elif (
        len(suspect.addresses) == len(words) == 1
        and sum(suspect.flips.values()) > 1
        and suspect.differing_max <= CELL_DIFFERING_MAX
        and not suspect.second_reads.get("right")
    ):
        yield "which suggests one bad cell"


def _other_causes(suspect: Suspect, suspects: list[Suspect]) -> Iterator[str]:
    if cause := cause_of(suspect, suspects):
        what = "this" if suspect.kinds.keys() <= {*WORKLOAD_KINDS} else "some of this"
        yield f"{what} may only follow from the fault suspected in {cause.name}"
    elif suspect.part in _OTHER_CAUSES and (
        suspect.kinds.keys() == {"mismatch"}
        or (seen_by_a_workload(suspect) and suspect.part == Part.DRIVER)
    ):
        yield _OTHER_CAUSES[suspect.part]


def _numbered(noun: str, numbers: Sequence[str]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {_joined(numbers)}"


def _some(names: Sequence[str]) -> str:
    return _joined([*names[:_LISTED_MAX], *["more"] * (len(names) > _LISTED_MAX)])


def _joined(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
