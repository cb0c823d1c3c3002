"""Holds one card at `target_watts`, by the share of the time for which its load is on."""

from collections import deque
from collections.abc import Mapping

from stressd.model.health.judge import Breach
from stressd.model.health.readings import INTERVAL_SECONDS

DUTY_MIN = 0.01
_GAIN = 0.35
"""Of the error, in each step. With more, a reading that lags by a second makes the power swing."""
_SETTLING_STEPS = 5
_JUDGED_STEPS_MIN, _JUDGED_STEPS_MAX = 3, 60
_TOLERANCE = 0.1
_PEAK_SHARE = 1.25
"""Of the power limit. No card draws more for a second."""
_UNREAD_MAX = 3
_RULE = "target_missed"


class PowerTarget:
    """An integral controller. It takes no step across a rest or a restart, and keeps its duty."""

    def __init__(self, watts: float) -> None:
        self._watts = self._full_watts = watts
        self.duty = 1.0
        self._last: tuple[float, float | None] | None = None
        """The time and the energy at the last step, if the load has been on since."""
        self._steps = self._unread = 0
        self._recent = deque[tuple[float, float]](maxlen=_JUDGED_STEPS_MAX)
        """The seconds and the joules of each step."""

    def observe(self, values: Mapping[str, float], now: float, *, loaded: bool) -> Breach | None:
        """Call it with each sample's readings, from before the load starts."""
        limit = values.get("power_limit_watts")
        self._full_watts = max(self._full_watts, limit or values.get("power_watts", 0))
        if limit and not self._steps:
            self.duty = min(max(self._watts / limit, DUTY_MIN), 1)
        read = "power_watts" in values
        self._unread = 0 if read else self._unread + 1
        if loaded and read:
            self._step(values, now)
        else:
            self._last = None

        if limit and self._watts > limit:
            text = f"target_watts is {self._watts:g}, over the card's power limit of {limit:g} W"
            return Breach(_RULE, text, next_step="lower it, or raise that with `nvidia-smi -pl`")
        if self._unread >= _UNREAD_MAX:
            text = "target_watts cannot be held, since NVML gives no reading of the card's power"
            return Breach(_RULE, text, next_step="check `nvidia-smi -q -d POWER`")
        return self.conclude() if len(self._recent) == _JUDGED_STEPS_MAX else None

    def conclude(self) -> Breach | None:
        """Judges the last minute, or as much as there is."""
        if len(self._recent) < _JUDGED_STEPS_MIN:
            text = "the power was read for too little of the load to judge target_watts"
            return Breach(_RULE, text, next_step="run for longer")
        seconds, joules = map(sum, zip(*self._recent, strict=True))
        if abs((mean := joules / seconds) - self._watts) <= _TOLERANCE * self._watts:
            return None
        text = f"the card drew {mean:.0f} W for {seconds:.0f} s, against {self._watts:g} W"
        if mean > self._watts:
            step = "raise target_watts, or stop whatever else keeps the card busy"
        else:
            step = "lower target_watts, or run the thermal profile with the host to itself"
        return Breach(_RULE, text, next_step=step)

    def _step(self, values: Mapping[str, float], now: float) -> None:
        energy = values.get("energy_joules")
        then, earlier = self._last or (None, None)
        if then is not None and now - then < INTERVAL_SECONDS / 2:
            return  # an extra look, too soon for the counter to have moved evenly
        self._last = now, energy
        if then is None:
            return
        # The counter misses nothing and does not lag, but runs on while the program is paused.
        seconds = now - then
        counted = (energy - earlier) / seconds if energy and earlier else 0
        watts = counted if 0 < counted < _PEAK_SHARE * self._full_watts else values["power_watts"]
        error = (self._watts - watts) / self._full_watts
        self.duty = min(max(self.duty + _GAIN * error, DUTY_MIN), 1)
        self._steps += 1
        if self._steps > _SETTLING_STEPS:
            self._recent.append((seconds, watts * seconds))
