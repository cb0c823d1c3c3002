"""The simulator's host memory, copies, arrays, virtual memory, sharing and memory operations."""

import os

import numpy as np
import pytest

from stressd.api import MEMCPY_3D, OUT, POOL_PROPS
from stressd.gpu.sim import abi
from stressd.gpu.sim.virtual import GRANULARITY
from stressd.gpu.steps import bytes_at
from support.simulator import Simulator

ON_DEVICE = {"location.type": 1}


@pytest.fixture
def sim(tmp_path):
    return Simulator(tmp_path)


def test_registered_memory_is_reachable_until_it_is_unregistered(sim):
    at = sim.keep(host := np.zeros(32, np.uint8))
    sim.call("cuMemHostRegister", at, 16, 1)
    assert sim.status("cuMemHostRegister", at + 8, 16, 0) == 712
    assert sim.status("cuMemsetD8Async", at, 1, 1, sim.stream) == 1
    assert sim.get("cuMemHostGetFlags", OUT, at + 3) == 3
    sim.launch(sim.add, sim.get("cuMemHostGetDevicePointer", OUT, at + 2, 0), 5)
    assert (host[2], sim.read(at + 2)) == (0, [5])
    sim.call("cuMemcpyAsync", at, sim.block, 4, sim.stream)
    assert [sim.status("cuMemHostUnregister", at) for _ in "ab"] == [0, 713]
    assert sim.status("cuCtxSynchronize") == 700


def test_work_on_a_destroyed_stream_runs_late_and_finds_its_memory_gone(sim):
    sim.call("cuMemsetD8Async", sim.block, 1, 1, sim.other)
    sim.call("cuStreamDestroy", sim.other)
    assert sim.read(sim.block) == [0]
    sim.call("cuMemFree", sim.block)
    assert sim.status("cuCtxSynchronize") == 700


def test_pointer_attributes_have_their_own_sizes(sim):
    block = sim.get("cuMemAllocPitch", OUT, pitch := np.zeros(1, np.uint64), 100, 3, 4)
    cells = np.full(3, 7 << 32, np.uint64)
    outs = sim.words(*(sim.keep(cells[n:]) for n in range(3)))
    sim.call("cuPointerGetAttributes", 3, np.array([2, 11, 12], np.uint32), outs, block + 9)
    assert cells.tolist() == [7 << 32 | 2, block, 3 * pitch[0]]
    assert sim.get("cuMemGetAddressRange", OUT, None, block + 9) == block
    assert sim.status("cuPointerGetAttribute", OUT, 2, cells) == 1


def test_a_box_goes_into_an_array_and_comes_back_in_a_batch(sim):
    shape = {"Width": 4, "Height": 3, "Depth": 2, "Format": 1, "NumChannels": 2}
    array = sim.get("cuArray3DCreate", OUT, sim.struct(abi.ARRAY_3D_DESCRIPTOR, shape))
    sent, seen = np.arange(48, dtype=np.uint8).reshape(3, 4, 4), np.zeros((2, 2, 2), np.uint8)
    box = {"srcMemoryType": 1, "srcHost": sim.keep(sent), "srcPitch": 4, "srcHeight": 4}
    box |= {"srcXInBytes": 1, "srcY": 2, "srcZ": 1, "WidthInBytes": 2, "Height": 2, "Depth": 2}
    box |= {"dstMemoryType": 3, "dstArray": array, "dstXInBytes": 6, "dstY": 1}
    sim.call("cuMemcpy3DAsync", sim.struct(MEMCPY_3D, box), sim.stream)
    for wrong in ({"dstZ": 1}, {"dstXInBytes": 5}, {"srcY": 3}):
        assert sim.status("cuMemcpy3DAsync", sim.struct(MEMCPY_3D, box | wrong), sim.stream) == 1
    back = {"src.type": 2, "src.op.array.array": array, "srcAccessOrder": 1}
    back |= {"src.op.array.offset.x": 3, "src.op.array.offset.y": 1}
    back |= {"dst.type": 1, "dst.op.array.array": sim.keep(seen)}
    back |= {"extent.width": 1, "extent.height": 2, "extent.depth": 2}
    sim.call("cuMemcpy3DBatchAsync_v2", 1, sim.struct(abi.BATCH_3D_OP, back), 0, sim.stream)
    sim.call("cuCtxSynchronize")
    sim.call("cuArrayDestroy", array)
    assert (seen.tolist(), sim.leaked()) == (sent[1:, 2:, 1:3].tolist(), set())


def test_a_batch_reads_each_source_when_its_order_says(sim):
    at = sim.keep(source := np.array([1, 1], np.uint8))
    orders = sim.struct(abi.COPY_ATTRIBUTES, {"srcAccessOrder": 1}, {"srcAccessOrder": 2})
    ends = sim.words(sim.block, sim.block + 1), sim.words(at, at + 1)
    rest = 2, orders, sim.words(0, 1), 2
    sim.call("cuMemcpyBatchAsync_v2", *ends, sim.words(1, 1), *rest, sim.stream)
    source[:] = 2
    assert sim.read(sim.block, 2) == [2, 1]
    too_long = sim.call(
        "cuMemcpyBatchAsync", *ends, sim.words(1, 64), *rest, OUT, sim.stream, allow=[1]
    )
    assert too_long.output[0] == 1


def test_a_copy_onto_its_own_source_is_refused(sim):
    assert sim.status("cuMemcpyDtoDAsync", sim.block + 3, sim.block, 4, sim.stream) == 1


def mapped_twice(sim, access):
    """An allocation, and its import, side by side."""
    properties = sim.struct(abi.ALLOCATION_PROP, {"type": 1, "requestedHandleTypes": 1} | ON_DEVICE)
    first = sim.get("cuMemCreate", OUT, GRANULARITY, properties, 0)
    descriptor = sim.get("cuMemExportToShareableHandle", OUT, first, 1, 0)
    second = sim.get("cuMemImportFromShareableHandle", OUT, descriptor, 1)
    os.close(descriptor)
    start = sim.get("cuMemAddressReserve", OUT, 2 * GRANULARITY, 0, 0, 0)
    for at, handle in ((start, first), (start + GRANULARITY, second)):
        sim.call("cuMemMap", at, GRANULARITY, 0, handle, 0)
        sim.call("cuMemRelease", handle)
        assert sim.status("cuMemsetD8Async", at, 0, 1, sim.stream) == 1
    description = sim.struct(abi.ACCESS_DESC, ON_DEVICE | {"flags": access})
    sim.call("cuMemSetAccess", start, 2 * GRANULARITY, description, 1)
    return start, first


def test_mappings_share_their_bytes_and_keep_their_allocation(sim):
    start, first = mapped_twice(sim, 3)
    sim.call("cuMemsetD8Async", start + GRANULARITY - 1, 9, 2, sim.stream)
    assert sim.read(start) + sim.read(start + 2 * GRANULARITY - 1) == [9, 9]
    assert sim.get("cuMemRetainAllocationHandle", OUT, start + 5) == first
    descriptor = sim.driver.handles[first].descriptor
    assert [sim.status("cuMemRelease", first) for _ in "ab"] == [0, 400]
    assert sim.status("cuMemAddressFree", start, 2 * GRANULARITY) == 1
    sim.call("cuMemUnmap", start, 2 * GRANULARITY)
    sim.call("cuMemAddressFree", start, 2 * GRANULARITY)
    assert not sim.leaked()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@pytest.mark.parametrize("access", [1, 3])
def test_a_write_to_a_mapping_that_is_read_only_or_gone_loses_the_context(sim, access):
    start, _ = mapped_twice(sim, access)
    sim.launch(sim.add, start, 1)
    if access == 3:
        sim.call("cuMemUnmap", start, GRANULARITY)
    assert sim.status("cuCtxSynchronize") == 700


@pytest.mark.parametrize("importer_first", [True, False])
def test_an_imported_block_is_the_exporters_and_must_be_freed_first(sim, importer_first):
    properties = sim.struct(POOL_PROPS, {"allocType": 1, "handleTypes": 1, "locationType": 1})
    pool, token = sim.get("cuMemPoolCreate", OUT, properties), np.zeros(64, np.uint8)
    descriptor = sim.get("cuMemPoolExportToShareableHandle", OUT, pool, 1, 0)
    imported = sim.get("cuMemPoolImportFromShareableHandle", OUT, descriptor, 1, 0)
    os.close(descriptor)
    assert sim.get("cuMemPoolGetAccess", OUT, imported, sim.struct(abi.LOCATION, {"type": 1})) == 3
    block = sim.get("cuMemAllocFromPoolAsync", OUT, 8, pool, sim.stream)
    sim.call("cuMemPoolExportPointer", token, block)
    alias = sim.get("cuMemPoolImportPointer", OUT, imported, token)
    sim.call("cuMemsetD8Async", alias, 4, 8, sim.stream)
    if importer_first:
        sim.call("cuMemFreeAsync", alias, sim.stream)
    assert sim.read(block) == [4]
    assert sim.status("cuMemFree", block) == (0 if importer_first else 700)
    if importer_first:
        sim.call("cuMemPoolDestroy", imported)
        sim.call("cuMemPoolDestroy", pool)
        assert not sim.leaked()


def test_two_streams_take_turns_through_values(sim):
    cell = bytes_at(at := sim.get("cuMemAllocHost", OUT, 8), 8).view(np.uint64)
    cell[0] = 0
    turns = [(5, 1, 0), (4, 2, 1), (5, 3, 0)]
    names = "operation", "waitValue.value64", "waitValue.flags"
    batch = ({"waitValue.address": at, **dict(zip(names, turn, strict=True))} for turn in turns)
    sim.call("cuStreamBatchMemOp", sim.other, 3, sim.struct(abi.MEM_OP, *batch), 0)
    sim.call("cuStreamWaitValue32", sim.stream, at, 1, 0)
    sim.call("cuStreamWriteValue32", sim.stream, at, 2, 0)
    sim.call("cuStreamSynchronize", sim.other)
    assert cell[0] == 3
    assert sim.status("cuStreamWriteValue64", sim.stream, sim.block + 4, 0, 0) == 1


def test_waits_that_nothing_satisfies_lose_the_context(sim):
    for stream in (sim.stream, sim.other):
        sim.call("cuStreamWaitValue64", stream, sim.block, 1, 1)
        sim.call("cuStreamWriteValue64", stream, sim.block, 1, 0)
    assert [sim.status("cuStreamSynchronize", sim.stream) for _ in "ab"] == [702, 702]


def test_pinned_memory_is_aligned_whatever_the_heap_holds(sim):
    blocks = [sim.get("cuMemHostAlloc", OUT, size, 0) for size in (1, 24, 100, 513, 5000, 1 << 20)]
    assert {address % 512 for address in blocks} == {0}
