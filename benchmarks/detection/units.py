"""One unit of one SM is wrong now and then, until a failure names that SM."""

import random
from concurrent.futures import Executor

from benchmarks.detection import bad_unit
from benchmarks.detection.failures import Failures
from benchmarks.detection.messages import Order, Seen, Trial
from stressd.common.errors import Unusable
from stressd.gpu.context import Context


def at_once(kind: str) -> int:
    """If several SMs read a cluster's memory wrongly, stressd blames what lies between them."""
    return 1 if kind == "cluster" else 3


class Units:
    def __init__(
        self, order: Order, context: Context, failures: Failures, device: Executor
    ) -> None:
        self._order, self._failures, self._device = order, failures, device
        self._bad = device.submit(bad_unit.BadUnits, context).result()
        # An SM is tried once, since a late failure could be credited to its next trial.
        sms = random.Random(order.seed).sample(self._bad.sms, len(self._bad.sms))
        kinds = order.kinds["units"]
        self._fresh = {kind: sms[index :: len(kinds)] for index, kind in enumerate(kinds)}

    def note(self, trials: list[Trial]) -> str:
        if not trials:
            return "No kernel uses it, or no SM was left"
        note = f"Wrong once in {self._order.unit_one_in:,}"
        if unnamed := sum(it.detail["unnamed"] > 0 for it in trials if not it.caught_by):
            note += f"; {unnamed} missed beside failures that named no SM"
        return note

    def trial(self, kind: str) -> Trial | None:
        """None if the kind's share of the SMs is used up, or no kernel uses the unit."""
        try:
            sm = self._fresh[kind].pop()
        except IndexError:
            return None
        unnamed = 0

        def caused(seen: Seen) -> bool:
            nonlocal unnamed
            unnamed += "sm" not in seen.details
            return bool(seen.details.get("sm") == sm)

        with self._failures.watch(caused) as watch:
            try:
                self._device.submit(self._bad.set, sm, kind, self._order.unit_one_in).result()
            except Unusable:
                return None
            watch.caught.wait(self._order.patience("units"))
        self._device.submit(self._bad.set, sm, None).result()
        return watch.trial(sm=sm, unnamed=unnamed)
