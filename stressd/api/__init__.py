"""Everything that a workload may import. docs/writing-a-workload.md shows how it fits together."""

from stressd.api.declaration import Case, Gpu, Workload
from stressd.api.lane import Lane, barrier
from stressd.api.round import Play, Round
from stressd.errors import Skip
from stressd.gpu.attributes import Attribute
from stressd.gpu.backend import Kernel, Launch
from stressd.gpu.batch import OUT, Argument, CaptureMode, each, rows
from stressd.gpu.status import Status
from stressd.gpu.steps import Array, Call
from stressd.options import Machine, option

__all__ = [
    "OUT",
    "Argument",
    "Array",
    "Attribute",
    "Call",
    "CaptureMode",
    "Case",
    "Gpu",
    "Kernel",
    "Lane",
    "Launch",
    "Machine",
    "Play",
    "Round",
    "Skip",
    "Status",
    "Workload",
    "barrier",
    "each",
    "option",
    "rows",
]
