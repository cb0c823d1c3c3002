"""A batch: the driver calls of one thread, as data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from stressd.gpu.status import Status
from stressd.gpu.steps import Array, Block, Call, Function, Operand, python_function


@dataclass(frozen=True)
class Mark:
    """Data that is about to be checked, and the place in the batch where it is complete."""

    steps: list[Block | Call]
    position: int
    passes: int
    host: Array | None
    address: Operand
    size_bytes: int
    stream: Operand


@dataclass(frozen=True)
class Release:
    handle: Call
    step: Call
    late_name: str
    serial: int = field(default_factory=itertools.count().__next__)


class Batch:
    def __init__(self) -> None:
        self.steps: list[Block | Call] = []
        self.calls: list[Call] = []
        self.marks: list[Mark] = []
        self.releases: list[Release] = []
        self.barriers = 0
        self.host_errors: list[Exception] = []
        self.borrowed: list[object] = []  # whatever the steps point into must outlive them
        self._actions: list[Callable[[int], None]] = []

    def host_function(self, action: Callable[[int], None]) -> Function:
        """For a step that runs `action`. It reaches that through a list, which can be emptied."""
        actions, errors, place = self._actions, self.host_errors, len(self._actions)
        actions.append(action)

        def guarded(index: int) -> int:
            try:
                actions[place](index)
            except Exception as error:  # ctypes would swallow it
                errors.append(error)
            return 0

        return python_function("host", guarded, 1)

    def drop_host_code(self) -> None:
        """Once it has been checked: a workload's closures and tracebacks may refer back to it."""
        self._actions.clear()
        self.host_errors.clear()


def unreleased(batches: Sequence[Batch]) -> Iterator[tuple[str, int]]:
    """The late call and handle of each release that a round did not reach, in the order built."""
    releases = (release for batch in batches for release in batch.releases)
    for release in sorted(releases, key=lambda release: release.serial):
        made = (release.handle.end_ns != 0) & (release.handle.status == Status.SUCCESS)
        for handle in release.handle.output[made & (release.step.end_ns == 0)]:
            yield release.late_name, int(handle)
