"""Process-wide settings that keep Python and the allocator out of the lanes' way."""

import contextlib
import ctypes
import gc
import os
import sys

# By default a thread waits 5 ms for the GIL after each numpy call, and its lanes stand idle.
_SWITCH_INTERVAL_SECONDS = 1e-4
_GC_ALLOCATIONS = 50_000
# With the default of 8, streams share hardware queues and wait behind each other's kernels.
# Each queue costs every context 11 MB of host memory.
HARDWARE_QUEUES = "16"
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def before_start() -> None:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", HARDWARE_QUEUES)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.set_threshold(_GC_ALLOCATIONS)


def before_load() -> None:
    gc.collect()
    gc.freeze()
    with contextlib.suppress(AttributeError):  # not glibc
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # what compiling left behind
        # From here on, keep freed memory: unmapping it each round interrupts every lane.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TOP_PAD, 16 << 20)
