"""Which of a GPU's suspects may only follow from another."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, IntEnum, auto

from stressd.model.failure import WORKLOAD_KINDS
from stressd.model.parts import ON_THE_CARD, Part
from stressd.model.suspect import FEW_BITS, Suspect

_NAMED_PARTS = Part.SM, Part.MEMORY, Part.CACHE, Part.CHIP
_THE_CARD = *ON_THE_CARD, Part.CARD_OR_SLOT
_ANY_HARDWARE = *_THE_CARD, Part.HOST, Part.LINK
_FOLLOWS_FROM: dict[str, tuple[Part, ...]] = {
    Part.MEMORY: (Part.SM,),  # SMs write and compare the words
    Part.CACHE: (Part.SM, Part.MEMORY),
    Part.CHIP: (Part.SM, Part.MEMORY, Part.CACHE),
    Part.CARD: _NAMED_PARTS,
    Part.LINK: (*_NAMED_PARTS, Part.HOST),
    Part.PEER_LINK: _NAMED_PARTS,
    Part.DRIVER_OR_CARD: _ANY_HARDWARE,
    Part.DRIVER: _ANY_HARDWARE,
}
_REACHED_BY_THE_DRIVER = *ON_THE_CARD, Part.LINK, Part.PEER_LINK
_CORRUPTING = {"mismatch", "ecc", "xid", "fatal"}
"""A link that is only narrow, say, explains no other failure."""
_SM_SHARE_MIN = 1 / 4
_ALIKE_FACTOR = 10
"""A card with this many times the wrong data of another is not excused by it."""
_CONTRADICTIONS = {"status 600 in cuStreamQuery", "status 600 in cuEventQuery"}
"""Not ready, of work that a synchronize had called finished."""


class Evidence(IntEnum):
    """What a card shows that a bad driver is unlikely to fake."""

    NONE = auto()
    SHAPE_OF_THE_DATA = auto()
    OWN_ERROR = auto()


class Doubt(Enum):
    """Why wrong data that points to hardware may not be the hardware's."""

    THIS_CARD = auto()  # it follows the driver here
    OTHER_CARD = auto()
    EVERY_CARD = auto()


def cause_of(suspect: Suspect, suspects: Sequence[Suspect]) -> Suspect | None:
    if follows_the_driver(suspect, suspects):
        return next(it for it in suspects if it.part == Part.DRIVER)
    # The card's own counters, such as ECC's, need no other cause.
    if not (seen_by_a_workload(suspect) or suspect.part == Part.DRIVER_OR_CARD):
        return None
    causes = (
        it
        for part in _FOLLOWS_FROM.get(suspect.part, ())  # the first is the most exact
        for it in suspects
        if it.part == part
        and it.kinds.keys() & _CORRUPTING
        and it.name != suspect.name
        and not follows_the_driver(it, suspects)
    )
    return next(causes, None)


def seen_by_a_workload(suspect: Suspect) -> bool:
    return bool(suspect.seen_by and suspect.kinds.keys() & WORKLOAD_KINDS)


def follows_the_driver(suspect: Suspect, suspects: Sequence[Suspect]) -> bool:
    """Whether the driver is the likelier cause of this wrong data, though it points to hardware.

    Tests of hardware also clear and read their results through the driver. They cover most of the
    card and make few of the calls, so a bad driver shows mostly elsewhere. A wait that ends early
    spoils their long kernels most, but a query then contradicts it.
    """
    if suspect.part not in _REACHED_BY_THE_DRIVER or suspect.kinds.keys() != {"mismatch"}:
        return False
    if evidence_in(suspects) is not Evidence.NONE:
        return False
    driver = next((it for it in suspects if it.part == Part.DRIVER), None)
    if not driver or "mismatch" not in driver.kinds:
        return False
    hardware = (it.kinds.get("mismatch", 0) for it in suspects if it.part in _REACHED_BY_THE_DRIVER)
    contradicted = not _CONTRADICTIONS.isdisjoint(driver.symptoms)
    return contradicted or driver.kinds["mismatch"] > sum(hardware)


def doubt_about(
    suspect: Suspect, own: Sequence[Suspect], cards: Sequence[Sequence[Suspect]]
) -> Doubt | None:
    """`cards` has the suspects of every card of the host, which all share one driver."""
    if follows_the_driver(suspect, own):
        return Doubt.THIS_CARD
    if suspect.part not in ON_THE_CARD or (evidence := evidence_in(own)) is Evidence.OWN_ERROR:
        return None
    alike = [
        (it, card)
        for card in cards
        for it in card
        if it.part == suspect.part
        and _ALIKE_FACTOR * it.kinds.get("mismatch", 0) > suspect.count
        and evidence_in(card) >= evidence
    ]
    if len(alike) == len(cards) > 1:
        return Doubt.EVERY_CARD
    return Doubt.OTHER_CARD if any(follows_the_driver(*it) for it in alike) else None


def evidence_in(suspects: Sequence[Suspect]) -> Evidence:
    hardware = [it for it in suspects if it.part in _THE_CARD]
    if any(it.kinds.keys() != {"mismatch"} for it in hardware):
        return Evidence.OWN_ERROR
    return Evidence.SHAPE_OF_THE_DATA if any(map(_has_a_shape, hardware)) else Evidence.NONE


def _has_a_shape(suspect: Suspect) -> bool:
    """Whether it has what wrong copies and memsets are unlikely to fake.

    An address that repeats is not enough, since copies begin at the same few places. Nor is a lone
    flip among much garbage, since the last byte of a short copy may differ in one bit by chance.
    """
    flipped = 0 < sum(suspect.flips.values()) <= 2 * suspect.lone_flips
    worst = max(suspect.sms.values(), default=0) if suspect.part == Part.SM else 0
    same_sm = worst > 1 and worst >= _SM_SHARE_MIN * suspect.count
    return flipped or same_sm or _mostly_the_same_bits(suspect)


def _mostly_the_same_bits(suspect: Suspect) -> bool:
    counts = Counter[tuple[int, ...]]()
    for it in suspect.addresses:
        counts[tuple(it.bits)] += it.count * bool(it.bits)
    most = max((count for bits, count in counts.items() if len(bits) <= FEW_BITS), default=0)
    return most > 1 and 2 * most >= counts.total()
