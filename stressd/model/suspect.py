"""Gathers all of a GPU's failures by the part that they point to, in bounded space.

A suspect holds all that has been gathered, so a fold can go on from one that it finds in a record.
"""

import re
from typing import Annotated

from msgspec import Meta, Struct

from stressd.common.text import shortened
from stressd.model import parts
from stressd.model.failure import Failure
from stressd.model.health import xids
from stressd.model.numbers import Count
from stressd.model.titles import TITLE_MAX, title_of

ADDRESSES_MAX = 16
WRONG_DATA = "wrong data"
OTHERS = "others"
"""Where a table of counts is full, the rest are counted under this."""
FEW_BITS = 2
CELL_DIFFERING_MAX = 16
"""A round reads a bad cell in several passes. Past this, other words must be wrong too."""
_NAMES_MAX, _SMS_MAX, _PEERS_MAX = 32, 256, 16
_NAME_MAX, _MESSAGE_MAX = 120, 300
_HEX = re.compile(r"0x[0-9a-fA-F]{1,16}")
_STORED = Meta(max_length=256)
Bits = Annotated[list[Annotated[int, Meta(ge=0, le=63)]], Meta(max_length=64)]


class Address(Struct):
    """It is virtual, so it compares only with those that have the same `worker_restarts`."""

    address: str
    worker_restarts: Count = 0
    count: Count = 0
    bits: Bits = []


class Suspect(Struct, kw_only=True, omit_defaults=True):
    """A part that failures point to, with what they have in common. Each table counts failures."""

    part: str
    name: str = ""
    summary: str = ""
    count: Count
    first_time: str = ""
    last_time: str = ""
    first_id: str = ""
    first_message: str = ""
    kinds: dict[str, Count] = {}
    symptoms: dict[str, Count] = {}
    titles: dict[str, Count] = {}
    seen_by: dict[str, Count] = {}
    peer_gpu: Count | None = None
    peer_uuid: str | None = None
    sms: dict[str, Count] = {}
    units: dict[str, Count] = {}
    wrong_sms_max: Count = 0
    addresses: Annotated[list[Address], _STORED] = []
    at_other_addresses: Count = 0
    differing_max: Count = 0
    bits: Bits = []
    flips: dict[str, Count] = {}
    lone_flips: Count = 0
    second_reads: dict[str, Count] = {}


Suspects = Annotated[list[Suspect], _STORED]


def find(suspects: list[Suspect], failure: Failure) -> Suspect | None:
    """The one that the failure belongs to, if it has been opened."""
    key = failure.points_to, _peer(suspects, failure)
    return next((each for each in suspects if (each.part, each.peer_gpu) == key), None)


def gather(suspects: list[Suspect], failure: Failure) -> None:
    if not failure.points_to:  # 0.1.0 did not say
        return
    if not (suspect := find(suspects, failure)):
        suspects.append(suspect := _open(failure.points_to, failure, _peer(suspects, failure)))
    suspect.count, suspect.last_time = suspect.count + 1, failure.time
    _count(suspect.kinds, failure.kind)
    _count(suspect.symptoms, _symptom(failure))
    _count(suspect.titles, failure.title or title_of(failure), length_max=TITLE_MAX)
    if failure.workload:
        _count(suspect.seen_by, "/".join(filter(None, (failure.workload, failure.case))))
    if failure.kind == "mismatch":
        _add_sm(suspect, failure)
        _add_word(suspect, failure)


def _peer(suspects: list[Suspect], failure: Failure) -> int | None:
    """Each link is a suspect of its own, until there are too many."""
    if failure.points_to != parts.Part.PEER_LINK:
        return None
    peer, known = parts.number(failure, "peer_gpu"), {it.peer_gpu for it in suspects} - {None}
    return peer if peer in known or len(known) < _PEERS_MAX else None


def _open(part: str, failure: Failure, peer: int | None) -> Suspect:
    uuid = failure.details.get("peer_uuid") if peer is not None else None
    return Suspect(
        part=part,
        count=0,
        first_time=failure.time,
        first_id=failure.id,
        first_message=shortened(failure.message, _MESSAGE_MAX),
        peer_gpu=peer,
        peer_uuid=shortened(uuid, _NAME_MAX) if isinstance(uuid, str) else None,
    )


def _symptom(failure: Failure) -> str:
    """What happened, without what differs from one time to the next."""
    if parts.of_links(failure):
        return failure.message.partition(";")[0]
    if failure.kind == "mismatch":
        return WRONG_DATA
    if (code := parts.xid(failure)) is not None:
        when = " before the run" * (parts.rule(failure) == "xid_earlier")
        return f"Xid {code} ({xids.look_up(code).meaning}){when}"
    if rule := parts.rule(failure):
        return f"a breach of {rule}"
    status = f"status {failure.status}" if failure.status else "a wrong status"
    words = {"api_error": status, "fatal": "a lost context", "hang": "a hang", "crash": "a crash"}
    return words.get(failure.kind, failure.kind) + f" in {failure.call}" * bool(failure.call)


def _add_sm(suspect: Suspect, failure: Failure) -> None:
    if (sm := parts.number(failure, "sm")) is not None:
        _count(suspect.sms, str(sm), _SMS_MAX)
    if isinstance(unit := failure.details.get("unit"), str):
        _count(suspect.units, unit)
    suspect.wrong_sms_max = max(suspect.wrong_sms_max, parts.number(failure, "wrong_sms") or 0)


def _add_word(suspect: Suspect, failure: Failure) -> None:
    details, expected = failure.details, _word(failure.expected)
    suspect.differing_max = min(max(suspect.differing_max, failure.differing or 0), 2**63 - 1)
    if mask := _word(details.get("differing_bits")) or 0:
        suspect.bits = _with_bits(suspect.bits, mask)
        _count(suspect.flips, _direction(expected, _word(failure.actual), mask))
        alone = (failure.differing or 1) <= CELL_DIFFERING_MAX
        suspect.lone_flips += alone and mask.bit_count() <= FEW_BITS
    if expected is not None and (again := _word(details.get("second_read"))) is not None:
        _count(suspect.second_reads, "right" if again == expected else "wrong")
    if (address := _word(details.get("address"))) is not None:
        _add_address(suspect, f"{address:#x}", failure.worker_restarts or 0, mask)


def _add_address(suspect: Suspect, address: str, restarts: int, mask: int) -> None:
    for known in suspect.addresses:
        if known.address == address and known.worker_restarts == restarts:
            break
    else:
        if len(suspect.addresses) >= ADDRESSES_MAX:
            suspect.at_other_addresses += 1
            return
        suspect.addresses.append(known := Address(address, restarts))
    known.count, known.bits = known.count + 1, _with_bits(known.bits, mask)


def _direction(expected: int | None, actual: int | None, mask: int) -> str:
    if expected is None or actual is None or expected ^ actual != mask:
        return "unknown"
    return "0_to_1" if not expected & mask else "1_to_0" if not actual & mask else "both"


def _with_bits(bits: list[int], mask: int) -> list[int]:
    for bit in bits:
        mask &= ~(1 << bit)
    return sorted([*bits, *(bit for bit in range(64) if mask >> bit & 1)]) if mask else bits


def _word(value: object) -> int | None:
    if type(value) is int:
        return value if 0 <= value < 1 << 64 else None
    return int(value, 16) if isinstance(value, str) and _HEX.fullmatch(value) else None


def _count(
    counts: dict[str, int], name: str, most: int = _NAMES_MAX, length_max: int = _NAME_MAX
) -> None:
    name = shortened(name, length_max)
    name = name if name in counts or len(counts) < most else OTHERS
    counts[name] = counts.get(name, 0) + 1
