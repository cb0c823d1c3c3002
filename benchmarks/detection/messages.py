"""What the worker is asked to try, and what it answers."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

ORDER_VARIABLE = "STRESSD_DETECTION"


class Target(NamedTuple):
    share: float
    seconds: float
    trials: int
    """How many are run by default."""


TARGETS = {
    "upsets": Target(0.99, 5, 100),
    "units": Target(1, 10, 3),
    "lies": Target(1, 30, 5),
}


class Order(Struct):
    folder: str
    """It has the shim, and gets the answers."""
    kinds: dict[str, list[str]]
    """By group."""
    seed: int
    trials: int | None
    seconds: float
    clean_seconds: float
    patience_seconds: float | None
    upsets_at_once: int
    lie_one_in: int
    unit_one_in: int

    @property
    def answers(self) -> Path:
        return Path(self.folder, "answers.jsonl")

    def patience(self, group: str) -> float:
        """How long a trial waits for its fault to be caught."""
        return self.patience_seconds or TARGETS[group].seconds * (1 if group == "lies" else 2)

    def answer(self, message: "Answer") -> None:
        with self.answers.open("ab") as file:
            file.write(msgspec.json.encode(message, enc_hook=str) + b"\n")


class Seen(Struct):
    """A failure, as the worker reported it."""

    at_seconds: float
    """Since the load came on."""
    kind: str
    workload: str | None
    case: str | None
    round: int | None
    message: str
    details: dict[str, object]

    @property
    def address(self) -> int | None:
        return int(str(self.details["address"]), 0) if "address" in self.details else None


class Trial(Struct):
    detail: dict[str, Any]
    at_seconds: float
    seconds: float | None
    """From then until it was caught, if it was."""
    caught_by: Seen | None
    other_failures: int
    """Those that came meanwhile and were not put down to this trial."""
    first_other: Seen | None


class Tried(Struct, tag=True):
    group: str
    kind: str
    trials: list[Trial]
    note: str


class Clean(Struct, tag=True):
    """The start-up and the stretch after it, in which nothing was planted."""

    seconds: float
    failures: int
    first: Seen | None


class Ended(Struct, tag=True):
    failures: int
    error: str | None = None


Answer = Tried | Clean | Ended
