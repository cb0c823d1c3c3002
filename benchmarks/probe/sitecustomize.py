"""For growth.py: each second, a worker notes the least that it has held, in three measures."""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path

_SAMPLES = 10
_MAPPED, _IN_USE = 4, 7  # hblkhd and uordblks


class _MallocInfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def _note(path: Path) -> None:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo

    def sample() -> tuple[int, int, int]:
        time.sleep(1 / _SAMPLES)
        pages, heap = int(Path("/proc/self/statm").read_text().split()[1]), mallinfo().words
        resident = pages * os.sysconf("SC_PAGE_SIZE")
        return resident, heap[_MAPPED] + heap[_IN_USE], sys.getallocatedblocks()

    with path.open("w", buffering=1) as file:
        while True:
            samples = [sample() for _ in range(_SAMPLES)]
            print(time.monotonic(), *map(min, zip(*samples, strict=True)), file=file)


if "stressd.worker" in sys.orig_argv:
    _path = Path(os.environ["GROWTH_FOLDER"], f"{os.getpid()}.txt")
    threading.Thread(target=_note, args=[_path], daemon=True).start()
