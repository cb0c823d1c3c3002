"""What a sensor is, a simulated one, and faults injected above either kind."""

import time
from collections.abc import Callable, Mapping
from typing import Protocol

from stressd.model.fault import Fault
from stressd.model.health.history import Nameplate, Sample
from stressd.model.health.readings import ERRORS, FLAG, READINGS, SLOWDOWNS

_INJECTED_XID = 48
_IDLE_WATTS, _LIMIT_WATTS = 20, 100


class Refused(Exception):
    """NVML would not give the card. The arguments are the reading that says why, and text."""


class Sensor(Protocol):
    pci_address: str
    """Empty if the kernel knows of no such card."""

    def nameplate(self) -> Nameplate: ...

    def read(self, *, everything: bool = False) -> Sample:
        """The readings that are due, or else every one."""

    def next_xid(self, wait_seconds: float) -> int | None:
        """Each in turn, on another thread. It takes the whole wait if there is none."""


class SimulatedSensor:
    """A healthy card at its power cap. The figures are made up, and follow only a target's duty."""

    pci_address = ""

    def __init__(self, index: int, uuid: str, duty: Callable[[], float] = lambda: 1) -> None:
        self._index, self._uuid, self._duty = index, uuid, duty
        self._read_at, self._joules = time.monotonic(), 0.0

    def nameplate(self) -> Nameplate:
        serial = f"SIM{self._uuid[-8:]}"
        return Nameplate(serial=serial, part_number="simulated", vbios="simulated", hears_xids=True)

    def read(self, *, everything: bool = False) -> Sample:
        now, watts = time.monotonic(), _IDLE_WATTS + (_LIMIT_WATTS - _IDLE_WATTS) * self._duty()
        self._read_at, self._joules = now, self._joules + watts * (now - self._read_at)
        values: dict[str, float] = {
            # Only for these units is 0 sure to mean that nothing is wrong.
            **{k: 0 for k, each in READINGS.items() if each.topic and each.unit in (ERRORS, FLAG)},
            **dict.fromkeys(("ecc_corrected", "remapped_rows", "remap_failed"), 0),
            "recovery_action": 0,
            "temperature_celsius": 60 + self._index % 8,
            "temperature_limit_celsius": 87,
            "temperature_margin_celsius": 27 - self._index % 8,
            **dict.fromkeys(("power_limit_watts", "default_power_limit_watts"), _LIMIT_WATTS),
            "power_watts": watts,
            "energy_joules": self._joules,
            "sm_clock_hertz": 1e9,
            "memory_clock_hertz": 2e9,
            "slowdowns": SLOWDOWNS["power_cap"],
            "memory_total_bytes": 4 << 30,
            "ecc_enabled": 1,
            **dict.fromkeys(("pcie_link_width", "pcie_link_width_max"), 16),
            **dict.fromkeys(("pcie_link_generation", "pcie_link_generation_max"), 5),
            **dict.fromkeys(("nvlinks", "nvlinks_active"), 4),
            "fabric_state": 3,
            "other_processes": 0,
        }
        return Sample(values)

    def next_xid(self, wait_seconds: float) -> int | None:
        time.sleep(wait_seconds)
        return None


class Faulty:
    """Changes only what is reported, so no card comes to harm."""

    def __init__(
        self, sensor: Sensor, faults: Mapping[int, Fault], on_fire: Callable[[int], None]
    ) -> None:
        self._sensor, self._faults, self._on_fire = sensor, faults, on_fire
        self.nameplate, self.pci_address = sensor.nameplate, sensor.pci_address
        self._left = {key: fault.count for key, fault in faults.items()}
        self._started = time.monotonic()
        self._samples = self._ecc_errors = 0
        self._throttled = False

    def read(self, *, everything: bool = False) -> Sample:
        sample, self._samples = self._sensor.read(everything=everything), self._samples + 1
        values = sample.values
        # The first sample is the baseline, from which errors are counted.
        self._ecc_errors += self._samples > 1 and self._fire("ecc")
        self._throttled |= self._fire("throttle")
        if any(fault.kind == "ecc" for fault in self._faults.values()):
            values["ecc_uncorrected"] = values.get("ecc_uncorrected", 0) + self._ecc_errors
        if self._throttled:
            values["slowdowns"] = int(values.get("slowdowns", 0)) | SLOWDOWNS["hardware_thermal"]
        return sample

    def next_xid(self, wait_seconds: float) -> int | None:
        return _INJECTED_XID if self._fire("xid") else self._sensor.next_xid(wait_seconds)

    def _fire(self, kind: str) -> bool:
        for key, fault in self._faults.items():
            due = time.monotonic() - self._started >= fault.after_seconds
            if fault.kind == kind and self._left[key] and due:
                self._left[key] -= 1
                self._on_fire(key)
                return True
        return False
