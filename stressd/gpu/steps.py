"""What a batch is made of. Both loops read these."""

import ctypes
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ARGUMENTS_MAX = 16
ALLOWED_MAX = 4
RECORD = np.dtype([("start_ns", "i8"), ("end_ns", "i8"), ("status", "i8"), ("output", "u8")])
OUTPUT_OFFSET = 24

Array = NDArray[Any]
Operand = tuple[int, int, int]
"""(base, stride, load): on pass i, base + i * stride; with load, the word at that address."""


class Kind(IntEnum):
    CALL = 0
    HOST_CALL = 1  # not the driver's: it has no status, and is neither posted nor tallied
    BARRIER = 2
    REPEAT = 3
    NEW_THREAD = 4


class Function(NamedTuple):
    name: str
    address: int
    number: int


@dataclass(slots=True, eq=False)
class Block:
    """A barrier, or steps that are repeated or run on a new thread."""

    kind: Kind
    count: int = 0
    steps: list["Block | Call"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Call:
    """One call in a batch. As an argument, it stands for what the call wrote to its `OUT`.

    After the round, each property has one entry for each pass of the enclosing repeat.
    """

    kind: Kind
    function: Function
    records: Array
    records_address: int
    repeated: bool
    operands: list[Operand] = field(default_factory=list)
    allowed: tuple[int, ...] = (0,)
    always: bool = False
    waits: bool = False
    guard: Operand = (0, 0, 0)

    @property
    def status(self) -> Array:
        return self.records["status"]

    @property
    def output(self) -> Array:
        return self.records["output"]

    @property
    def start_ns(self) -> Array:
        return self.records["start_ns"]

    @property
    def end_ns(self) -> Array:
        return self.records["end_ns"]


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def bytes_at(address: int, size: int) -> Array:
    """A view of host memory that someone else owns."""
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
