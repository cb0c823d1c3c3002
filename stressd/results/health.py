"""What the sensors say of one card. Whatever it cannot report is absent, and never 0."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

SLOWDOWNS = {
    "power_cap": 0x4,
    "hardware": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
GAUGES = (
    "temperature_celsius",
    "memory_temperature_celsius",
    "temperature_limit_celsius",
    "memory_temperature_limit_celsius",
    "power_watts",
    "power_limit_watts",
    "default_power_limit_watts",
    "sm_clock_hertz",
    "memory_clock_hertz",
    "memory_used_bytes",
    "lifetime_ecc_uncorrected",
    "remapped_rows",
    "remap_pending",
    "remap_failed",
    "pcie_link_width",
    "pcie_link_width_max",
    "pcie_link_generation",
    "pcie_link_generation_max",
    "nvlinks",
    "nvlinks_active",
    "other_processes",
    "graphics_processes",
)
CHARTED = frozenset(
    {
        "power_watts",
        "temperature_celsius",
        "memory_temperature_celsius",
        "sm_clock_hertz",
        "memory_clock_hertz",
    }
)
COUNTERS = ("energy_joules", "ecc_corrected", "ecc_uncorrected", "pcie_replays")
XIDS_KEPT_MAX = 100
INTERVAL_SECONDS = 1
STALE_SECONDS = 10


class Nameplate(msgspec.Struct):
    serial: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    consumer: bool = False
    """A card that is meant to hold its temperature by slowing down."""
    hears_xids: bool = False


class Reading(msgspec.Struct):
    values: dict[str, float] = {}
    """By the names in GAUGES and COUNTERS."""
    slowdowns: int | None = None
    lost: bool = False
    deaf: bool = False
    """Waiting for an Xid has stopped working."""

    @property
    def blank(self) -> bool:
        return self.slowdowns is None and all("limit" in name for name in self.values)


class Xid(msgspec.Struct):
    time: str
    code: int


@dataclass
class Spread:
    least: float
    most: float
    total: float = 0
    count: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, value: float) -> None:
        self.least, self.most = min(self.least, value), max(self.most, value)
        self.total, self.count = self.total + value, self.count + 1


@dataclass
class Health:
    nameplate: Nameplate = field(default_factory=Nameplate)
    latest: Reading = field(default_factory=Reading)
    read_at: float = 0
    """Seconds since the epoch."""
    spreads: dict[str, Spread] = field(default_factory=dict)
    """Of each gauge, under load."""
    last_loaded: dict[str, float] = field(default_factory=dict)
    """The gauges of the last reading under load."""
    growth: dict[str, float] = field(default_factory=dict)
    """Of each counter, during the run."""
    slowed_seconds: dict[str, float] = field(default_factory=dict)
    xids: list[Xid] = field(default_factory=list)
    xid_counts: Counter[int] = field(default_factory=Counter)
    _counters: dict[str, float] = field(default_factory=dict)

    def add(self, reading: Reading, now: float, seconds: float, *, loaded: bool) -> None:
        """`seconds` is the time that the reading stands for."""
        self.latest, self.read_at = reading, now
        if loaded:
            self.last_loaded = {n: value for n, value in reading.values.items() if n in GAUGES}
        for name, value in reading.values.items():
            if name in COUNTERS:
                # The driver's counts can be reset, and then all of the new count is growth.
                before = self._counters.get(name, value)
                step = value - before if value >= before else value
                self.growth[name], self._counters[name] = self.growth.get(name, 0) + step, value
            elif name in GAUGES and loaded:
                self.spreads.setdefault(name, Spread(value, value)).add(value)
        for name, bit in SLOWDOWNS.items() if reading.slowdowns is not None else ():
            slowed = seconds * bool((reading.slowdowns or 0) & bit)
            self.slowed_seconds[name] = self.slowed_seconds.get(name, 0) + slowed

    def add_xid(self, xid: Xid) -> None:
        self.xid_counts[xid.code] += 1
        if len(self.xids) < XIDS_KEPT_MAX:
            self.xids.append(xid)

    def fresh(self, now: float) -> Reading:
        """The latest reading, or an empty one if that is stale."""
        return self.latest if abs(now - self.read_at) < STALE_SECONDS else Reading()

    def not_checked(self) -> list[str]:
        """The kinds of fault that this card gave no way of seeing."""
        seen = {*self.spreads, *self.growth, *self.latest.values}
        needs = {
            "temperature": {"temperature_celsius", "temperature_limit_celsius"} <= seen,
            "slowdowns": bool(self.slowed_seconds),
            "ECC": "ecc_uncorrected" in seen,
            "row remapping": "remap_pending" in seen,
            "PCIe replays": "pcie_replays" in seen,
            "Xids": self.nameplate.hears_xids,
        }
        return [name for name, checked in needs.items() if not checked]
