"""The simulated driver's calls for memory, streams, events and kernels."""

import ctypes
import inspect
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

from stressd.gpu.backend import Kernel
from stressd.gpu.constants import Attribute, CaptureStatus, EventFlag, FunctionAttribute, MemoryType
from stressd.gpu.sim.clock import Clock
from stressd.gpu.sim.device import Device, SimContext, write
from stressd.gpu.sim.memory import CAPACITY_BYTES, Memory, Refusal, host_bytes
from stressd.gpu.sim.streams import Capture, Event, Stream, Work
from stressd.gpu.status import Status
from stressd.gpu.steps import Array, bytes_at
from stressd.gpu.structs import MEMCPY_2D

_GREATEST_PRIORITY = -5
_CACHED_BYTES_MAX = 4096


@dataclass(frozen=True)
class SimLaunch:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    memory: Memory
    clock: Clock

    def array(self, address: int, dtype: DTypeLike, count: int) -> Array:
        size = np.dtype(dtype).itemsize
        if address % size:
            raise Refusal(Status.MISALIGNED_ADDRESS)
        if count * size > _CACHED_BYTES_MAX:
            self.clock.spend("vram_gbps", count * size)
        return self.memory.view(address, count * size, Status.ILLEGAL_ADDRESS).view(dtype)


@dataclass
class Module:
    kernels: dict[str, Kernel]
    functions: list[int] = field(default_factory=list)


def read_struct(address: int, layout: np.dtype) -> dict[str, int]:
    (values,) = host_bytes(address, layout.itemsize).view(layout).tolist()
    return dict(zip(layout.names or (), values, strict=True))


def _memset_1d(size: int) -> Callable[..., None]:
    return lambda core, at, value, count, stream: core.memset(at, 0, value, size, count, 1, stream)


def _memset_2d(size: int) -> Callable[..., None]:
    return lambda core, at, pitch, value, w, h, s: core.memset(at, pitch, value, size, w, h, s)


class Core(Device):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.memory = Memory(on_host=False)
        self.pinned = Memory(on_host=True)
        self.streams: dict[int, Stream] = {}
        self._shared_bytes_max: dict[int, int] = {}

    def stream(self, handle: int) -> Stream:
        """There is no legacy stream: a lane must never use it."""
        self.require_context()
        return self.find(handle, Stream)

    def unsafe_call(self) -> None:
        """Refuse a call that an open capture forbids, and invalidate that capture."""
        self.require_context()
        thread, mode = threading.get_native_id(), self.thread.mode
        broken = [c for c in self._captures() if c.forbids(thread, mode)]
        self._refuse_inside(broken)

    def _captures(self) -> list[Capture]:
        return [stream.capture for stream in self.streams.values() if stream.capture]

    def _refuse_inside(self, captures: list[Capture]) -> None:
        for capture in captures:
            capture.status = CaptureStatus.INVALIDATED
        if captures:
            raise Refusal(Status.STREAM_CAPTURE_UNSUPPORTED)

    def _drain_all(self) -> None:
        for stream in self.streams.values():
            stream.drain()

    def cuCtxSynchronize(self) -> None:
        self._refuse_inside(self._captures())
        self._drain_all()

    # Memory

    def cuMemAlloc(self, out: int, size: int) -> None:
        self.unsafe_call()
        write(out, self.memory.allocate(size))

    def cuMemFree(self, address: int) -> None:
        # Queued work keeps its own view of the block. Running it all here, as the real driver
        # may, would let one lane's free hide another's missing wait.
        self.unsafe_call()
        self.memory.free(address)

    def cuMemGetInfo(self, free: int, total: int) -> None:
        write(free, self.memory.free_bytes)
        write(total, CAPACITY_BYTES)

    def cuMemHostAlloc(self, out: int, size: int, flags: int) -> None:
        self.unsafe_call()
        write(out, self.pinned.allocate(size))

    def cuMemFreeHost(self, address: int) -> None:
        self.unsafe_call()
        self.pinned.free(address)

    def memset(
        self, address: int, pitch: int, value: int, size: int, width: int, height: int, stream: int
    ) -> None:
        self.stream(stream).submit(self.memset_work(address, pitch, value, size, width, height))

    def memset_work(
        self, address: int, pitch: int, value: int, size: int, width: int, height: int
    ) -> Work:
        """Set `height` rows of `width` elements of `size` bytes."""
        if address % size or (height > 1 and (pitch % size or pitch < width * size)):
            raise Refusal(Status.INVALID_VALUE)
        span = self.memory.view(address, (height - 1) * pitch + width * size if height else 0)
        cells = np.ndarray((height, width), f"u{size}", span, strides=(pitch, size))
        return lambda: cells.fill(value % (1 << 8 * size))

    cudaMemsetAsync = cuMemsetD8Async = _memset_1d(1)
    cuMemsetD16Async, cuMemsetD32Async = _memset_1d(2), _memset_1d(4)
    cudaMemset2DAsync = cuMemsetD2D8Async = _memset_2d(1)
    cuMemsetD2D16Async, cuMemsetD2D32Async = _memset_2d(2), _memset_2d(4)

    def cuMemcpyDtoHAsync(self, host: int, device: int, size: int, stream: int) -> None:
        queue, source = self.stream(stream), self.memory.view(device, size)
        pinned = self.pinned.holds(host)
        target = self.pinned.view(host, size) if pinned else host_bytes(host, size)
        queue.submit(lambda: self._cross_link("to_host_gbps", target, source))
        if not pinned and not queue.capture:
            queue.drain()

    def cuMemcpyHtoDAsync(self, device: int, host: int, size: int, stream: int) -> None:
        target = self.memory.view(device, size)
        pinned = self.pinned.holds(host)
        source = self.pinned.view(host, size) if pinned else host_bytes(host, size).copy()
        self.stream(stream).submit(lambda: self._cross_link("to_device_gbps", target, source))

    def _cross_link(self, speed: str, target: Array, source: Array) -> None:
        np.copyto(target, source)
        self.clock.spend(speed, len(source))

    def cuMemcpyDtoDAsync(self, to: int, start: int, size: int, stream: int) -> None:
        target, source = self.memory.view(to, size), self.memory.view(start, size)
        self.stream(stream).submit(lambda: np.copyto(target, source))

    def cuMemcpy2DAsync(self, copy: int, stream: int) -> None:
        self.stream(stream).submit(self.copy_work(read_struct(copy, MEMCPY_2D)))

    def copy_work(self, copy: dict[str, int]) -> Work:
        """A rectangle, between device and pinned memory."""
        width, height = copy["WidthInBytes"], copy["Height"]

        def rectangle(side: str) -> Array:
            on_host = copy[f"{side}MemoryType"] == MemoryType.HOST
            pitch, x = copy[f"{side}Pitch"] or width, copy[f"{side}XInBytes"]
            if not (width and height) or x + width > pitch:
                raise Refusal(Status.INVALID_VALUE)
            start = copy[side + ("Host" if on_host else "Device")] + copy[f"{side}Y"] * pitch + x
            memory = self.pinned if on_host else self.memory
            span = memory.view(start, (height - 1) * pitch + width)
            return np.ndarray((height, width), np.uint8, span, strides=(pitch, 1))

        target, source = rectangle("dst"), rectangle("src")
        return lambda: np.copyto(target, source)

    def cuMemcpyPeerAsync(
        self, to: int, to_context: int, start: int, start_context: int, size: int, stream: int
    ) -> None:
        self.find(to_context, SimContext), self.find(start_context, SimContext)
        self.cuMemcpyDtoDAsync(to, start, size, stream)

    # Streams and events

    def cuStreamCreate(self, out: int, flags: int) -> None:
        self.cuStreamCreateWithPriority(out, flags, 0)

    def cuStreamCreateWithPriority(self, out: int, flags: int, priority: int) -> None:
        self.require_context()
        priority = min(max(ctypes.c_int32(priority).value, _GREATEST_PRIORITY), 0)
        handle = self.add_handle(stream := Stream(flags, priority))
        self.streams[handle] = stream
        write(out, handle)

    def cuCtxGetStreamPriorityRange(self, least: int, greatest: int) -> None:
        write(least, 0, 4)
        write(greatest, _GREATEST_PRIORITY % (1 << 32), 4)

    def cuStreamGetPriority(self, stream: int, out: int) -> None:
        write(out, self.stream(stream).priority % (1 << 32), 4)

    def cuStreamGetFlags(self, stream: int, out: int) -> None:
        write(out, self.stream(stream).flags, 4)

    def cuStreamQuery(self, stream: int) -> None:
        queue = self.stream(stream)
        _poll(queue, queue.submitted)

    def cuStreamDestroy(self, stream: int) -> None:
        self.stream(stream).drain()
        del self.handles[stream], self.streams[stream]

    def cuStreamSynchronize(self, stream: int) -> None:
        queue = self.stream(stream)
        self._refuse_inside([queue.capture] if queue.capture else [])
        self.unsafe_call()
        queue.drain()

    def cuEventCreate(self, out: int, flags: int) -> None:
        self.require_context()
        write(out, self.add_handle(Event(timing=not flags & EventFlag.DISABLE_TIMING)))

    def cuEventDestroy(self, event: int) -> None:
        self.drop(event, Event)

    def cuEventRecord(self, event: int, stream: int) -> None:
        target, queue = self.find(event, Event), self.stream(stream)
        if target.timing and not queue.capture:
            queue.submit(lambda: setattr(target, "seconds", self.clock.seconds))
        target.stream, target.position = queue, queue.submitted
        target.captured = (queue.capture, queue.capture.tails[queue]) if queue.capture else None

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        recorded = self.find(event, Event)
        if recorded.captured:
            capture, tails = recorded.captured
            capture.join(self.stream(stream), tails)
        else:
            self.stream(stream).follow(recorded.stream, recorded.position)

    def cuEventQuery(self, event: int) -> None:
        recorded = self.find(event, Event)
        _poll(recorded.stream, recorded.position)

    def cuEventSynchronize(self, event: int) -> None:
        self.unsafe_call()
        recorded = self.find(event, Event)
        recorded.stream.run_to(recorded.position)

    def cuEventElapsedTime(self, out: int, start: int, end: int) -> None:
        first, last = events = self.find(start, Event), self.find(end, Event)
        if any(event.stream.started < event.position for event in events):
            raise Refusal(Status.NOT_READY)
        if first.seconds is None or last.seconds is None:
            raise Refusal(Status.INVALID_HANDLE)
        host_bytes(out, 4).view(np.float32)[0] = 1e3 * (last.seconds - first.seconds)

    # Kernels

    def cuModuleLoadData(self, out: int, image: int) -> None:
        kernels = self.find(ctypes.c_uint64.from_address(image).value, dict)
        write(out, self.add_handle(Module(kernels)))

    def cuModuleUnload(self, module: int) -> None:
        for handle in (*self.find(module, Module).functions, module):
            del self.handles[handle]

    def cuModuleGetFunction(self, out: int, module: int, name: int) -> None:
        loaded = self.find(module, Module)
        kernel = loaded.kernels.get(ctypes.string_at(name).decode())
        if kernel is None:
            raise Refusal(Status.NOT_FOUND)
        loaded.functions.append(self.add_handle(kernel))
        write(out, loaded.functions[-1])

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        self.find(function, Kernel)
        most = self.attributes[Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN]
        if attribute != FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES or value > most:
            raise Refusal(Status.INVALID_VALUE)
        self._shared_bytes_max[function] = value

    def cuLaunchKernel(
        self, function: int, gx: int, gy: int, gz: int, bx: int, by: int, bz: int,
        shared_bytes: int, stream: int, pointers: int, extra: int,
    ) -> None:  # fmt: skip
        if shared_bytes > self._shared_bytes_max.get(function, 48 << 10):
            raise Refusal(Status.INVALID_VALUE)
        work = self.launch_work(function, (gx, gy, gz), (bx, by, bz), pointers)
        self.stream(stream).submit(work)

    def launch_work(
        self, function: int, grid: tuple[int, int, int], block: tuple[int, int, int], pointers: int
    ) -> Work:
        sizes = (math.prod(block), *block, *grid)
        for attribute, size in enumerate(sizes, Attribute.MAX_THREADS_PER_BLOCK):
            if not 0 < size <= self.attributes[attribute]:
                raise Refusal(Status.INVALID_VALUE)
        launch = SimLaunch(grid, block, self.memory, self.clock)
        return self.kernel_work(self.find(function, Kernel), launch, pointers)

    def kernel_work(self, kernel: Kernel, launch: SimLaunch, pointers: int) -> Work:
        twin = kernel.twin
        assert twin is not None
        count = len(inspect.signature(twin).parameters) - 1
        cells = bytes_at(pointers, 8 * count).view(np.uint64).tolist()
        arguments = [ctypes.c_uint64.from_address(cell).value for cell in cells]
        return lambda: twin(launch, *arguments)


def _poll(stream: Stream, position: int) -> None:
    """Work that was still queued is done by the next look."""
    if stream.started < position:
        stream.run_to(position)
        raise Refusal(Status.NOT_READY)
