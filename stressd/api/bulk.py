"""Fills and compares large arrays on a few threads: one cannot keep up with the fastest lanes."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from stressd.gpu.steps import Array

_THREADS = 4
_BYTES_MIN = 1 << 19
_pool = ThreadPoolExecutor(_THREADS)


def fill(target: Array, source: Array) -> None:
    if target.nbytes < _THREADS * _BYTES_MIN:
        np.copyto(target, source)
        return
    pieces = (np.array_split(a, _THREADS) for a in (target, np.broadcast_to(source, target.shape)))
    list(_pool.map(np.copyto, *pieces))


def equal(first: Array, second: Array) -> Future[bool]:
    if first.nbytes >= _BYTES_MIN:
        return _pool.submit(np.array_equal, first, second)
    done = Future[bool]()
    done.set_result(np.array_equal(first, second))
    return done
