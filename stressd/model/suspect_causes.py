"""Which of a GPU's suspects may only follow from another."""

from collections.abc import Sequence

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
    spoils their long kernels most, but it also gives wrong statuses.
    """
    if suspect.part not in _REACHED_BY_THE_DRIVER or suspect.kinds.keys() != {"mismatch"}:
        return False
    if any(_beyond_the_driver(it) for it in suspects if it.part in _THE_CARD):
        return False
    driver = next((it.kinds for it in suspects if it.part == Part.DRIVER), {})
    hardware = (it.kinds for it in suspects if it.part in _REACHED_BY_THE_DRIVER)
    most = driver.get("mismatch", 0) > sum(it.get("mismatch", 0) for it in hardware)
    return most or driver.keys() >= {"mismatch", "api_error"}


def _beyond_the_driver(suspect: Suspect) -> bool:
    """Whether it has what no wrong copy or memset could fake.

    An address that repeats is not enough, since copies begin at the same few places.
    """
    own_error = suspect.kinds.keys() != {"mismatch"}
    same_bits = len(suspect.bits) <= FEW_BITS and sum(suspect.flips.values()) > 1
    worst = max(suspect.sms.values(), default=0) if suspect.part == Part.SM else 0
    same_sm = worst > 1 and worst >= _SM_SHARE_MIN * suspect.count
    return own_error or bool(suspect.lone_flips) or same_bits or same_sm
