"""Each lie does what it says, over the simulator."""

import contextlib
import shutil

import numpy as np
import pytest

from benchmarks.detection import shim
from stressd.api import MEMCPY_2D, MEMSET_NODE_PARAMS, OUT, MemoryType, Status
from stressd.gpu.sim import SimBackend
from stressd.gpu.sim.driver import Driver
from stressd.gpu.sim.memory import POISON
from stressd.gpu.steps import bytes_at
from support.rig import open_context

SIZE = 64


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    shim.build(folder := tmp_path_factory.mktemp("shim"))
    return folder


class Gpu:
    def __init__(self, folder):
        backend = SimBackend(Driver())
        self.shim, self.driver = shim.Shim(folder, backend), backend.driver
        context = open_context(backend)
        self.call, self.get = context.call, context.get
        self.stream, self.other = (self.get("cuStreamCreate", OUT, 1) for _ in "ab")
        self.event, self.block = (
            self.get("cuEventCreate", OUT, 2),
            self.get("cuMemAlloc", OUT, SIZE),
        )
        self.host = bytes_at(self.get("cuMemHostAlloc", OUT, SIZE, 0), SIZE)

    @contextlib.contextmanager
    def lying(self, kind, one_in=1, serial=0):
        with self.shim.lying(round := shim.RoundOfLies.of(kind, one_in, serial), seed=1):
            yield round

    def memset(self, value, stream=None):
        self.call("cuMemsetD8Async", self.block, value, SIZE, stream or self.stream)

    def fetch(self):
        self.call("cuMemcpyDtoHAsync", self.host, self.block, SIZE, self.stream)

    def wait(self):
        self.call("cuStreamSynchronize", self.stream)
        return self.host.tolist()

    def read(self):
        self.fetch()
        return self.wait()

    def memset_node(self, value):
        return np.array([(self.block, 0, value, 1, SIZE, 1)], MEMSET_NODE_PARAMS)

    def graph(self, value):
        graph = self.get("cuGraphCreate", OUT, 0)
        node = self.get("cuGraphAddMemsetNode", OUT, graph, None, 0, self.memset_node(value), 0)
        return graph, node, self.get("cuGraphInstantiateWithFlags", OUT, graph, 0)


@pytest.fixture
def gpu(built, tmp_path):
    return Gpu(shutil.copytree(built, tmp_path / "shim"))  # a copy has a state of its own


def lacks_tail(seen, value):
    return any(seen == [value] * (SIZE - tail) + [POISON] * tail for tail in range(1, 17))


def test_dropped_memset(gpu):
    gpu.memset(1)
    with gpu.lying("dropped_memset") as round:
        gpu.memset(2)
        assert gpu.read() == [1] * SIZE
    assert round.lies == 1


@pytest.mark.parametrize("name", ["cuMemsetD8Async", "cuMemsetD2D8Async"])
def test_short_memset(gpu, name):
    shape = (SIZE, 1, SIZE, 1) if "2D" in name else (1, SIZE)
    with gpu.lying("short_memset"):
        gpu.call(name, gpu.block, *shape, gpu.stream)
        assert lacks_tail(gpu.read(), 1)


def test_dropped_copy(gpu):
    with gpu.lying("dropped_copy"):
        gpu.memset(1)
        assert gpu.read() == [POISON] * SIZE
    assert gpu.read() == [1] * SIZE


def test_short_copy(gpu):
    with gpu.lying("short_copy"):
        gpu.memset(1)
        assert lacks_tail(gpu.read(), 1)


def test_a_short_2d_copy_leaves_its_description_alone(gpu):
    copy = np.zeros(1, MEMCPY_2D)
    copy[["srcMemoryType", "srcDevice"]] = MemoryType.DEVICE, gpu.block
    copy[["dstMemoryType", "dstHost"]] = MemoryType.HOST, gpu.host.ctypes.data
    copy[["WidthInBytes", "Height"]] = SIZE, 1
    with gpu.lying("short_copy"):
        gpu.memset(1)
        gpu.call("cuMemcpy2DAsync", copy, gpu.stream)
    assert lacks_tail(gpu.wait(), 1)
    assert copy["WidthInBytes"] == SIZE


@pytest.mark.parametrize("kind", shim.LIES)
def test_only_one_lie_ignores_a_wait(gpu, kind):
    gpu.memset(1, gpu.other)
    gpu.call("cuEventRecord", gpu.event, gpu.other)
    with gpu.lying(kind):
        gpu.call("cuStreamWaitEvent", gpu.stream, gpu.event, 0)
    assert gpu.read() == [POISON if kind == "ignored_wait" else 1] * SIZE


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("early_event_query", "cuEventQuery"),
        ("early_event_sync", "cuEventSynchronize"),
        ("early_stream_query", "cuStreamQuery"),
        ("early_stream_sync", "cuStreamSynchronize"),
    ],
)
def test_early_finish(gpu, kind, name):
    gpu.memset(1)
    gpu.fetch()
    gpu.call("cuEventRecord", gpu.event, gpu.stream)
    with gpu.lying(kind):
        gpu.call(name, gpu.event if "Event" in name else gpu.stream)
    assert gpu.host.tolist() == [POISON] * SIZE
    assert gpu.wait() == [1] * SIZE


def test_swapped_operations(gpu):
    with gpu.lying("swapped_operations") as round:
        gpu.memset(1)
        gpu.memset(2)
    assert (gpu.read(), round.lies) == ([1] * SIZE, 1)


def test_a_held_operation_is_issued_before_any_other_call_and_at_the_end(gpu):
    with gpu.lying("swapped_operations") as round:
        gpu.memset(1)
        gpu.wait()
        assert gpu.driver.memory.blocks[gpu.block].tolist() == [1] * SIZE
        gpu.memset(2)
    assert (gpu.read(), round.lies) == ([2] * SIZE, 0)


def test_lost_graph_launch(gpu):
    *_, executable = gpu.graph(1)
    with gpu.lying("lost_graph_launch"):
        gpu.call("cuGraphLaunch", executable, gpu.stream)
    assert gpu.read() == [POISON] * SIZE


def test_lost_graph_update(gpu):
    (_, node, executable), (other, *_) = gpu.graph(1), gpu.graph(2)
    with gpu.lying("lost_graph_update") as round:
        gpu.call("cuGraphExecUpdate", executable, other, np.zeros(24, np.uint8))
        gpu.call("cuGraphExecMemsetNodeSetParams", executable, node, gpu.memset_node(3), 0)
        gpu.call("cuGraphLaunch", executable, gpu.stream)
    assert (gpu.read(), round.lies) == ([1] * SIZE, 2)


def test_a_block_that_is_handed_out_twice_is_freed_once_by_its_last_owner(gpu):
    before = set(gpu.driver.memory.blocks)
    with gpu.lying("block_twice"):
        small, large, again = (gpu.get("cuMemAlloc", OUT, size) for size in (8, 64, 32))
    assert small != large == again
    gpu.call("cuMemFree", large)
    assert large in gpu.driver.memory.blocks
    gpu.call("cuMemFree", again)
    gpu.call("cuMemFree", small)
    assert set(gpu.driver.memory.blocks) == before
    gpu.call("cuMemFree", large, allow=[Status.INVALID_VALUE])


def test_a_shared_pool_block_outlasts_the_work_of_both_owners(gpu):
    before = set(gpu.driver.memory.blocks)
    with gpu.lying("block_twice"):
        streams = gpu.stream, gpu.other, gpu.stream
        first, apart, again = (gpu.get("cuMemAllocAsync", OUT, SIZE, it) for it in streams)
    assert apart != first == again
    gpu.call("cuMemsetD8Async", first, 1, SIZE, gpu.other)
    gpu.call("cuMemFreeAsync", first, gpu.other)
    assert gpu.driver.memory.blocks[first].tolist() == [1] * SIZE
    for block in (again, apart):
        gpu.call("cuMemFreeAsync", block, gpu.stream)
    gpu.wait()
    assert set(gpu.driver.memory.blocks) == before


def test_no_block_of_another_round_is_handed_out(gpu):
    blocks = set()
    for serial in range(2):
        with gpu.lying("block_twice", serial=serial):
            blocks.add(gpu.get("cuMemAlloc", OUT, SIZE))
    assert len(blocks) == 2


def test_lies_come_once_in_so_many_calls_until_they_are_stopped(gpu):
    with gpu.lying("dropped_memset", one_in=10) as round:
        for _ in range(1000):
            gpu.memset(1)
        round.lie = 0
        gpu.memset(2)
    assert round.chances == 1000
    assert 70 < round.lies < 130
    assert gpu.read() == [2] * SIZE
