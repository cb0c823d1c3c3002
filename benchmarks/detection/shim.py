"""Builds and loads shim.c, and puts it under a back end."""

import ctypes
import os
import shlex
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from stressd.gpu.backend import Backend

LIES = (
    "dropped_memset", "short_memset", "dropped_copy", "short_copy", "ignored_wait",
    "early_event_query", "early_event_sync", "early_stream_query", "early_stream_sync",
    "swapped_operations", "lost_graph_launch", "lost_graph_update", "block_twice",
)  # fmt: skip
_LIBRARY = "shim.so"


class Role(IntEnum):
    (
        OTHER, MEMSET, COPY, COPY_2D, KERNEL, GRAPH_LAUNCH, GRAPH_UPDATE, WAIT, EVENT_QUERY,
        EVENT_SYNC, STREAM_QUERY, STREAM_SYNC, ALLOCATE, FREE,
    ) = range(14)  # fmt: skip


class Signature(NamedTuple):
    """What a function does, and the places of the arguments that a lie needs."""

    role: Role
    size: int = 0
    stream: int = 0
    pool: int = 0


_BITS = 8, 16, 32
_SIGNATURES = {
    **{f"cuMemsetD{bits}Async": Signature(Role.MEMSET, 2, 3) for bits in _BITS},
    **{f"cuMemsetD2D{bits}Async": Signature(Role.MEMSET, 3, 5) for bits in _BITS},
    "cudaMemsetAsync": Signature(Role.MEMSET, 2, 3),
    "cudaMemset2DAsync": Signature(Role.MEMSET, 3, 5),
    **{f"cuMemcpy{way}Async": Signature(Role.COPY, 2, 3) for way in ("HtoD", "DtoH", "DtoD", "")},
    "cuMemcpyPeerAsync": Signature(Role.COPY, 4, 5),
    "cuMemcpy2DAsync": Signature(Role.COPY_2D, stream=1),
    "cuLaunchKernel": Signature(Role.KERNEL, stream=8),
    "cuGraphLaunch": Signature(Role.GRAPH_LAUNCH, stream=1),
    "cuGraphExecUpdate": Signature(Role.GRAPH_UPDATE),
    # Not cuGraphNodeSetEnabled: driver 580 can fault the card over a node that is switched off.
    **{
        f"cuGraphExec{node}NodeSetParams": Signature(Role.GRAPH_UPDATE)
        for node in ("Kernel", "Memset", "Memcpy")
    },
    "cuStreamWaitEvent": Signature(Role.WAIT),
    "cuEventQuery": Signature(Role.EVENT_QUERY),
    "cuEventSynchronize": Signature(Role.EVENT_SYNC),
    "cuStreamQuery": Signature(Role.STREAM_QUERY),
    "cuStreamSynchronize": Signature(Role.STREAM_SYNC),
    "cuMemAlloc": Signature(Role.ALLOCATE, 1),
    "cuMemAllocAsync": Signature(Role.ALLOCATE, 1, 2),
    "cuMemAllocFromPoolAsync": Signature(Role.ALLOCATE, 1, 3, 2),
    "cuMemFree": Signature(Role.FREE),
    "cuMemFreeAsync": Signature(Role.FREE, stream=1),
}


class RoundOfLies(ctypes.Structure):
    """What the lanes of one round share. Set `lie` to 0 to stop it."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("lie", "one_in", "serial", "chances", "lies")
    )

    @classmethod
    def of(cls, kind: str, one_in: int, serial: int) -> "RoundOfLies":
        return cls(1 + LIES.index(kind), one_in, serial)


def build(folder: Path) -> None:
    compiler, source = shlex.split(os.environ.get("CC", "cc")), Path(__file__).with_suffix(".c")
    options = ["-O1", "-Wall", "-shared", "-fPIC", "-pthread", "-o", str(folder / _LIBRARY)]
    subprocess.run([*compiler, *options, str(source)], check=True, timeout=120)


class Shim:
    """One built library serves one back end at a time."""

    def __init__(self, folder: Path, backend: Backend) -> None:
        self._library = library = ctypes.CDLL(str(folder / _LIBRARY))
        library.wrap.argtypes, library.wrap.restype = [ctypes.c_uint64] * 6, ctypes.c_uint64
        library.enter.argtypes = ctypes.POINTER(RoundOfLies), ctypes.c_uint64
        self._real_address, self._lock = backend.address, threading.Lock()
        self._wrapped: dict[str, int] = {}
        backend.address = self._address  # type: ignore[method-assign]

    def _address(self, name: str) -> int:
        if name == "cuMemFreeAsync":
            self._address("cuStreamSynchronize")  # which the shim calls for a shared block
        real, signature = self._real_address(name), _SIGNATURES.get(name, Signature(Role.OTHER))
        with self._lock:
            if name not in self._wrapped:
                if not (entry := self._library.wrap(len(self._wrapped), real, *signature)):
                    raise ValueError(f"the shim has no room for {name}")
                self._wrapped[name] = entry
            return self._wrapped[name]

    @contextmanager
    def lying(self, round: RoundOfLies, seed: int) -> Iterator[None]:
        """To this thread."""
        self._library.enter(round, seed)
        try:
            yield
        finally:
            if status := self._library.leave():
                raise RuntimeError(f"an operation that the shim held back returned {status}")
