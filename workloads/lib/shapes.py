"""Random sizes, alignments and tails for memsets and copies, and the host's model of them.

A driver takes another path for each range of sizes and alignments, and a bug may be in only one.
"""

from typing import Any, NamedTuple

import numpy as np

from stressd.api import Array, Lane, Round

GUARD_BYTES, ALIGNMENT, PADDING_MAX = 32, 512, 64


class Places(NamedTuple):
    """Where each shape lies in one buffer, in bytes."""

    offsets: Array
    pitches: Array


class Shapes:
    """Rectangles that fit into `size_bytes` with guard bytes between. The first is a large one."""

    def __init__(self, round: Round[Any], size_bytes: int, units: Array, pitched: Array) -> None:
        """For each that is wanted: the size of its elements, and whether it may have many rows."""
        rng, count = round.rng, len(units)
        self._round, self.size_bytes = round, size_bytes
        sizes = (size_bytes / 64) ** rng.random(count)
        sizes[0] = size_bytes / 64 * 48 ** rng.random()
        # Thresholds are mostly at powers of two.
        edges = 2 ** np.floor(np.log2(sizes)) + rng.integers(-4, 5, count) * units
        sizes = np.where(rng.integers(3, size=count), sizes, edges).clip(1).astype(np.int64)
        heights = np.maximum(sizes // 1024, np.minimum(sizes, 8)) ** (pitched * rng.random(count))
        heights = np.rint(heights).astype(np.int64)
        widths = np.maximum(sizes // heights // units, 1) * units
        rooms = heights * (widths + PADDING_MAX) + 2 * GUARD_BYTES + ALIGNMENT
        rooms += -rooms % ALIGNMENT
        self.count = int(np.count_nonzero(rooms.cumsum() <= size_bytes))
        self.units, self.widths, self.heights, self._starts = (
            each[: self.count] for each in (units, widths, heights, rooms.cumsum() - rooms)
        )

    def place(self) -> Places:
        """Half lie anywhere, and the rest on a multiple of some power of two."""
        rng, units = self._round.rng, self.units
        grain = np.maximum(1 << rng.integers(-8, 10, self.count).clip(0), units)
        offsets = -(-(self._starts + GUARD_BYTES) // grain) * grain
        offsets += rng.integers(ALIGNMENT, size=self.count) // grain * grain
        padding = rng.integers(PADDING_MAX, size=self.count) // units * units
        return Places(offsets, self.widths + padding)

    def views(self, buffer: Array, places: Places) -> list[Array]:
        sides = zip(self.heights.tolist(), self.widths.tolist(), strict=True)
        return [
            np.ndarray(shape, np.uint8, buffer, offset, (pitch, 1))
            for shape, offset, pitch in zip(sides, *(it.tolist() for it in places), strict=True)
        ]

    def describe(self, places: Places, byte: int) -> str:
        """The shape that a byte is in, or is nearest to."""
        n = max(int(np.searchsorted(self._starts, byte, "right")) - 1, 0)
        shape = f"{self.heights[n]} x {self.widths[n]} bytes with pitch {places.pitches[n]}"
        return f"{shape} at offset {places.offsets[n]}"


class Target:
    """A buffer that holds one byte value, until the shapes are written into it."""

    def __init__(self, round: Round[Any], shapes: Shapes) -> None:
        self._round, self._shapes, self.places = round, shapes, shapes.place()
        self.ground = int(round.rng.integers(256))
        self.expected = np.full(shapes.size_bytes, self.ground, np.uint8)
        self.views = shapes.views(self.expected, self.places)

    def on_device(self, lane: Lane) -> int:
        address = self._round.device(len(self.expected))
        lane.call("cuMemsetD8Async", address, self.ground, len(self.expected), lane.stream)
        return address

    def memsets(self) -> Array:
        """A value for each shape, with no byte that is the ground's."""
        size = self._shapes.count, 4
        parts = self._round.rng.integers(1, 256, size, np.uint8) ^ np.uint8(self.ground)
        parts[np.arange(4) >= self._shapes.units[:, None]] = 0
        for view, part, unit in zip(self.views, parts, self._shapes.units.tolist(), strict=True):
            view.view(f"u{unit}")[:] = part[:unit].view(f"u{unit}")
        return np.asarray(parts.view(np.uint32)).ravel()

    def copies(self, sources: list[Array]) -> None:
        for view, source in zip(self.views, sources, strict=True):
            view[:] = source

    def read_back(self, lane: Lane, address: int, what: str) -> None:
        seen = self._round.pinned(len(self.expected), np.uint8, self.ground ^ 0xFF)
        lane.mark_device(address, len(seen))
        lane.call("cuMemcpyDtoHAsync", seen, address, len(seen), lane.stream)
        self.expect(lane, seen, what)

    def expect(self, lane: Lane, seen: Array, what: str) -> None:
        def describe(_: int) -> str:
            byte = int((seen != self.expected).argmax())
            return f"{what} of {self._shapes.describe(self.places, byte)}"

        pair = seen[None], self.expected[None]
        self._round.defer(lambda: lane.expect(describe, *pair, checks=self._shapes.count))


def random_bytes(round: Round[Any], size_bytes: int) -> Array:
    """A short run of them, over and over: its length is prime, so no slip goes unseen."""
    return np.resize(round.rng.integers(256, size=65521, dtype=np.uint8), size_bytes)
