"""Drivers whose bug bites at only one size, alignment or tail."""

from types import SimpleNamespace

import numpy as np
import pytest

from stressd.gpu.sim.driver import Driver
from stressd.workloads.lib.shapes import GUARD_BYTES, Shapes
from support.bugs import caught

SHAPES = {
    "one byte": lambda address, size: size == 1,
    "a tail of 3": lambda address, size: size > 64 and size % 4 == 3,
    "unaligned": lambda address, size: size > 16 and address % 16 == 2,
    "aligned, with a tail": lambda address, size: address % 256 == 0 and size % 8,
    "large": lambda address, size: 16 << 10 < size < 64 << 10,
}


@pytest.mark.parametrize("bites", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("workload", ["memset", "graphs"])
def test_a_memset_that_runs_one_element_over(workload, bites):
    class Buggy(Driver):
        def memset_work(self, address, pitch, value, size, width, height):
            width += height == 1 and bool(bites(address, width * size))
            return super().memset_work(address, pitch, value, size, width, height)

    assert " at offset " in caught(Buggy(), workload, "sizes", rounds=60).message


@pytest.mark.parametrize("bites", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("way", ["HtoD", "DtoD", "DtoH"])
def test_a_copy_that_leaves_its_last_byte_out(way, bites):
    def short(self, to, start, size, stream):
        getattr(Driver, name)(self, to, start, size - bool(bites(to, size)), stream)

    name = f"cuMemcpy{way}Async"
    failure = caught(type("Buggy", (Driver,), {name: short})(), "memset", "copy_sizes", rounds=45)
    assert " at offset " in failure.message


@pytest.mark.parametrize(("workload", "case"), [("memset", "copy_sizes"), ("graphs", "sizes")])
def test_a_rectangle_that_is_copied_short(workload, case):
    class Buggy(Driver):
        def copy_work(self, copy):
            return super().copy_work(copy | {"WidthInBytes": max(copy["WidthInBytes"] - 1, 1)})

    caught(Buggy(), workload, case, rounds=3)


def test_shapes_have_every_size_alignment_and_tail_and_never_touch():
    round, size_bytes, drawn = SimpleNamespace(rng=np.random.default_rng(1)), 24 << 20, []
    for _ in range(400):
        units, pitched = 1 << round.rng.integers(3, size=96), round.rng.integers(2, size=96)
        shapes = Shapes(round, size_bytes, units, pitched)
        offsets, pitches = shapes.place()
        ends = offsets + (shapes.heights - 1) * pitches + shapes.widths
        assert (np.append(offsets, size_bytes) - np.append(0, ends)).min() >= GUARD_BYTES
        assert not (np.array([offsets, pitches, shapes.widths]) % shapes.units).any()
        assert shapes.count > 48
        drawn.append([offsets, shapes.widths * shapes.heights])
    offsets, sizes = np.concatenate(drawn, axis=1)
    assert set(np.log2(sizes).astype(int).tolist()) == set(range(25))
    assert len(set(zip(offsets % 16, sizes % 16, strict=True))) == 256
    assert len(set(offsets % 512)) == 512
