"""The kernels that make and check gemm's matrices, with their twins for the simulator."""

from enum import IntEnum
from pathlib import Path

import numpy as np

from stressd.api import Array, Kernel, Launch

NONE, NOT_WHOLE = 0xFFFFFFFF, 0x40000001


class Element(IntEnum):
    BF16, FP16, FP32, FP64, FP8, INT8, INT32 = range(7)


STORED = dict(zip(Element, map(np.dtype, ("u2", "f2", "f4", "f8", "u1", "i1", "i4")), strict=True))


def mix(x: Array) -> Array:
    x = x.astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    mixed: Array = x ^ x >> 16
    return mixed


def inputs(key: int, limit: int, indices: Array) -> Array:
    return (mix(key + indices).astype(np.int64) * (2 * limit + 1) >> 32) - limit


def matrix_of(key: int, limit: int, n: int, terms: int) -> Array:
    return inputs(key, limit, np.arange(n * terms)).reshape(n, terms)


def weights_of(key: int, n: int) -> Array:
    return (mix(key + np.arange(n)) | 1).astype(np.int64)


def whole(cells: Array) -> Array:
    with np.errstate(invalid="ignore"):
        values = cells.astype(np.float64)
        right = (values == np.trunc(values)) & (np.abs(values) < 1 << 30)
    return np.where(right, values, NOT_WHOLE).astype(np.int64)


def fill_twin(launch: Launch, element: int, at: int, count: int, key: int, limit: int) -> None:
    noise = mix(key + np.arange(count)).view(np.int32) / 2**31
    values = inputs(key, limit, np.arange(count)) if limit else noise
    if element == Element.BF16:
        values = values.astype(np.float32).view(np.uint32) >> 16
    if element == Element.FP8:
        halves = (values / 256).astype(np.float16).view(np.uint16)
        values = halves >> 8 & 0x80 | halves >> 7 & 0x7F
    launch.array(at, STORED[Element(element)], count)[:] = values


def weigh_twin(
    launch: Launch, at: int, n: int, terms: int, key: int, limit: int, weight_key: int
) -> None:
    sums = weights_of(weight_key, n) @ matrix_of(key, limit, n, terms)
    launch.array(at, np.uint32, terms)[:] += sums.astype(np.uint32)


def project_twin(launch: Launch, at: int, terms: int, key: int, limit: int, vector: int) -> None:
    matrix = matrix_of(key, limit, launch.grid[0] * launch.block[0] // 32, terms)
    launch.array(at, np.uint32, len(matrix))[:] = matrix @ launch.array(vector, "u4", terms)


def checksum_twin(launch: Launch, element: int, at: int, n: int, key: int, sums: int) -> None:
    cells = whole(launch.array(at, STORED[Element(element)], n * n)).reshape(n, n)
    both = np.concatenate([weights_of(key + n, n) @ cells, cells @ weights_of(key, n)])
    launch.array(sums, np.uint32, 2 * n)[:] += both.astype(np.uint32)


def compare_twin(
    launch: Launch, element: int, at: int, n: int, sums_at: int, expected: int, sign: int,
    key_a: int, key_b: int, limit: int, terms: int, sample: int, report: int,
) -> None:  # fmt: skip
    cells, sums = (
        launch.array(at, STORED[Element(element)], n * n),
        launch.array(sums_at, "u4", 2 * n),
    )
    wrong = sums != np.uint32(sign & NONE) * launch.array(expected, np.uint32, 2 * n)
    bits, place, sums[:] = cells.view(f"u{cells.itemsize}"), NONE, 0
    for j in np.flatnonzero(wrong[n:])[:1]:
        dots = matrix_of(key_a, limit, n, terms) @ matrix_of(key_b, limit, n, terms)[j]
        differs = whole(cells[j * n : (j + 1) * n]) != (dots if sign == 1 else -dots)
        place = next(iter(j * n + np.flatnonzero(differs & wrong[:n])), NONE)
    found = 0 if place == NONE else bits[place]
    results = wrong[:n].sum(), wrong[n:].sum(), place, found, bits[sample]
    launch.array(report, np.uint64, 5)[:] = list(map(int, results))


def match_twin(launch: Launch, element: int, at: int, reference: int, n: int, report: int) -> None:
    dtype = STORED[Element(element)]
    got, first = (launch.array(each, f"u{dtype.itemsize}", n * n) for each in (at, reference))
    wrong = np.flatnonzero((got != first) | ~np.isfinite(got.view(dtype)))
    place = int(wrong[0]) if wrong.size else 0
    results = n * n, wrong.size, place, first[place], got[place], (got[::4] == got[1::4]).sum()
    launch.array(report, np.uint64, 6)[:] += np.array(list(map(int, results)), np.uint64)
    got[:] = np.iinfo(got.dtype).max


SOURCE = Path(__file__).with_suffix(".cu")
FILL, WEIGH, PROJECT, CHECKSUM, COMPARE, MATCH = KERNELS = [
    Kernel(SOURCE, twin.__name__.removesuffix("_twin"), twin)
    for twin in (fill_twin, weigh_twin, project_twin, checksum_twin, compare_twin, match_twin)
]
