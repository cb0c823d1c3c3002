"""Which part one failure points to. Where the evidence fits several, it is the widest of them."""

import re
from enum import StrEnum

from stressd.model.failure import WORKLOAD_KINDS, Failure


class Part(StrEnum):
    """In the order shown, so that a likely cause comes before what may follow from it."""

    SM = "sm"
    MEMORY = "memory"
    CACHE = "cache"
    CHIP = "chip"
    CARD = "card"
    CARD_OR_SLOT = "card_or_slot"
    COOLING = "cooling"
    POWER = "power"
    HOST = "host"
    LINK = "link"
    PEER_LINK = "peer_link"
    NVLINK = "nvlink"
    GPU_LINKS = "gpu_links"
    NETWORK = "network"
    SPEED = "speed"
    SETUP = "setup"
    DRIVER_OR_CARD = "driver_or_card"
    DRIVER = "driver"


ON_THE_CARD = Part.SM, Part.MEMORY, Part.CACHE, Part.CHIP, Part.CARD
STATED = (Part.SM, Part.CHIP, Part.CACHE, Part.MEMORY, Part.LINK, Part.DRIVER, Part.HOST)
"""What a workload may give as the `part` in a failure's details."""
_WRONG_SMS_MAX = 2
"""SMs come in pairs that share hardware. More in one round have some other cause in common."""
_XID = re.compile(r"\bXid ([0-9]{1,9})\b")
_BY_STATUS = {214: Part.MEMORY, 220: Part.NVLINK}
"""CUDA_ERROR_ECC_UNCORRECTABLE and CUDA_ERROR_NVLINK_UNCORRECTABLE."""
_BY_KIND = {
    "api_error": Part.DRIVER,
    "crash": Part.DRIVER,
    "leak": Part.DRIVER,
    "ecc": Part.MEMORY,
    "pcie": Part.LINK,
    "expect": Part.SETUP,
}
RULES_BY_PART = {
    Part.CHIP: ("sram_threshold", "sram_errors"),
    Part.CARD: ("xid_hardware", "xid_earlier", "inforom_corrupt", "repair_pending"),
    Part.CARD_OR_SLOT: ("gpu_lost",),
    Part.COOLING: ("over_temperature", "thermal_slowdown", "expect_temperature_celsius"),
    Part.POWER: ("hardware_slowdown", "power_brake"),
    Part.HOST: ("void_round", "no_overlap"),
    Part.NVLINK: (
        *("xid_nvlink", "nvlink_down", "nvlink_missing", "nvlink_slow", "nvlink_errors"),
        *("nvlink_earlier", "nvlink_recovered", "nvlink_error_rate"),
        *("fabric_error", "fabric_not_ready", "expect_nvlinks"),
    ),
    Part.GPU_LINKS: ("slow_link", "peer_access"),
    Part.LINK: ("expect_pcie_generation", "expect_pcie_width"),
    Part.SPEED: (
        *("below_floor", "slow_card", "speed_unproven", "throughput_drift"),
        *("expect_gemm_tflops", "expect_vram_gbps", "expect_to_device_gbps", "expect_to_host_gbps"),
    ),
    Part.SETUP: (
        *("ecc_off", "memory_untested", "low_power_limit", "twins_differ"),
        *("unwatched", "other_process", "target_missed"),
    ),
}
"""The rules whose kind says too little, or the wrong thing."""
_XIDS_BY_PART = {
    Part.MEMORY: (48, 63, 64, 92, 94, 95, 140, 171),
    Part.CHIP: (172,),
    Part.CARD_OR_SLOT: (79,),
    Part.POWER: (54,),
    Part.LINK: (167,),
    Part.NVLINK: (74, 136, *range(144, 151), 155),
    # Timeouts and faults of the firmware, which a driver's bug raises too.
    Part.DRIVER_OR_CARD: (46, 109, 110, 119, 120, 158),
}
_BY_RULE = {rule: part for part, rules in RULES_BY_PART.items() for rule in rules}
_BY_XID = {code: part for part, codes in _XIDS_BY_PART.items() for code in codes}


def points_to(failure: Failure, *, hardware: bool) -> Part:
    """`hardware` is whether its workload tests the card more than the driver."""
    if links := of_links(failure):
        return Part.NETWORK if links == "network" else Part.GPU_LINKS
    if failure.kind == "mismatch":
        return _of_wrong_data(failure, hardware)
    # A round's details say what its data went through, and nothing of why a call failed.
    return (
        _BY_STATUS.get(failure.status or 0)
        or _BY_XID.get(xid(failure) or 0)
        or _BY_RULE.get(rule(failure) or "")
        or _BY_KIND.get(failure.kind, Part.DRIVER_OR_CARD)
    )


def of_links(failure: Failure) -> str | None:
    """`gpus` or `network`, if a group and its pairs have traced it."""
    links = failure.details.get("links")
    return links if links in ("gpus", "network") and "place" in failure.details else None


def rule(failure: Failure) -> str | None:
    name = failure.details.get("rule")
    of_health = failure.kind not in WORKLOAD_KINDS or not failure.workload
    return name if of_health and isinstance(name, str) else None


def xid(failure: Failure) -> int | None:
    found = _XID.search(failure.message) if failure.kind == "xid" else None
    return int(found[1]) if found else None


def number(failure: Failure, name: str) -> int | None:
    """One of its details. A plug-in may have put anything under that name."""
    value = failure.details.get(name)
    return value if type(value) is int and 0 <= value < 1 << 16 else None


def _of_wrong_data(failure: Failure, hardware: bool) -> Part:
    stated, sm = failure.details.get("part"), number(failure, "sm")
    wrong_sms, peer = number(failure, "wrong_sms"), number(failure, "peer_gpu")
    if stated in STATED:
        part = Part(stated)
    elif peer is not None:
        part = Part.LINK
    elif sm is not None and (hardware or wrong_sms):
        part = Part.SM
    elif hardware:
        part = Part.MEMORY if "address" in failure.details else Part.CARD
    else:
        part = Part.DRIVER
    if part is Part.SM and (sm is None or (wrong_sms or 1) > _WRONG_SMS_MAX):
        return Part.CHIP
    return Part.PEER_LINK if part is Part.LINK and peer is not None else part
