"""Process-wide settings that keep Python and the allocator out of the lanes' way."""

import contextlib
import ctypes
import gc
import os
import sys

# By default a thread waits 5 ms for the GIL after each numpy call, and its lanes stand idle.
_SWITCH_INTERVAL_SECONDS = 1e-4
_GC_ALLOCATIONS = 50_000
_SIMULATOR_NICENESS = 9
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def before_start() -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.set_threshold(_GC_ALLOCATIONS)


def yield_the_cpu() -> None:
    """The simulator does a GPU's work on the CPU, and must not take that from the supervisor."""
    with contextlib.suppress(OSError):
        os.nice(_SIMULATOR_NICENESS)


def before_load() -> None:
    release_unused_memory()  # what compiling left behind
    gc.freeze()


def release_unused_memory() -> None:
    """Takes some milliseconds, and the next rounds must fault their pages in again.

    Each thread's heap keeps every page that it has ever touched, and as arrays land in new places
    that only rises. The collector counts objects and not bytes, so alone it may not come for hours.
    """
    gc.collect()
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))
