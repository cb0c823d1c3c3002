"""The request to end a run."""

import math

import trio


class Stop:
    def __init__(self) -> None:
        self.requested = trio.Event()
        self.deadline = math.inf
        """When workers that are still running get killed."""

    def request(self, grace_seconds: float) -> None:
        self.deadline = min(self.deadline, trio.current_time() + grace_seconds)
        self.requested.set()
