"""Bugs in graphs, pools, ordering and atomics, each planted in the simulator."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stressd.api import Attribute, Status
from stressd.gpu.sim import SimBackend
from stressd.gpu.sim.device import write
from stressd.gpu.sim.driver import Driver
from stressd.gpu.sim.graphs import Executable, latest_first
from stressd.gpu.sim.memory import Refusal
from stressd.gpu.sim.pools import Pool
from stressd.gpu.sim.streams import Node, Stream
from stressd.workloads.lib import atomic_updates, dataflow
from support.bugs import caught, run, with_twin
from support.rig import EVERY_CASE, Rig, open_context


def cases_of(workload, *but):
    return [case for name, case in EVERY_CASE if name == workload and case not in but]


def count_on_thread(driver):
    """Counts for each lane, so that which call goes wrong does not depend on their interleaving."""
    driver.thread.count = getattr(driver.thread, "count", 0) + 1
    return driver.thread.count


def result_of(steps, flip=None):
    round = SimpleNamespace(rng=np.random.default_rng(0), device=int)
    round.pinned = lambda shape, dtype, fill: np.full(shape, fill, dtype)
    cells = dataflow.Cells(round, 1)
    if flip is not None:
        cells._values[flip] ^= 0x80
    cells.model(steps, 1 if flip is None else 8)
    return cells._values


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_every_step_and_every_direct_edge_matters_and_nothing_else_does(seed):
    steps, needs, _ = dataflow.random_program(np.random.default_rng(seed), 24, 1)
    right, nodes = result_of(steps), [Node(None, frozenset(each)) for each in needs]
    assert result_of([steps[n] for n in latest_first(nodes, range(len(nodes)))]) == right
    for number, step in enumerate(steps):
        assert result_of(steps[:number] + steps[number + 1 :]) != right
        if step.kind == "mix":
            assert result_of(steps[: number + 1] + steps[number:]) != right
        for need in needs[number]:
            others = latest_first(nodes, set(needs[number]) - {need})
            if need not in others:
                rest = [n for n in range(len(steps)) if n not in (*others, number)]
                assert result_of([steps[n] for n in (*others, number, *rest)]) != right


@pytest.mark.parametrize("length", [4, 24])
def test_a_flipped_bit_is_never_lost(length):
    for seed in range(400):
        steps = dataflow.random_program(np.random.default_rng(seed), length, 1).steps
        flip = dataflow.ACCUMULATORS[seed % 6]
        assert result_of(steps, flip) != result_of(steps * 8), seed


@pytest.mark.parametrize("case", cases_of("graphs", "rapid", "sizes"))
@pytest.mark.parametrize("bug", ["dropped node", "doubled node", "no edges", "dropped launch"])
def test_graphs_that_run_wrongly_on_one_launch(case, bug):
    class Buggy(Driver):
        def cuGraphLaunch(self, executable, stream):
            graph = self.find(executable, Executable)
            right = graph.order
            if count_on_thread(self) % 4 == 2:
                graph.order = {
                    "dropped node": right[:-2],  # two, since node_updates switches one off
                    "doubled node": right + right[-2:],
                    "no edges": sorted(right, reverse=True),
                    "dropped launch": [],
                }[bug]
            super().cuGraphLaunch(executable, stream)
            graph.order = right

    caught(Buggy(), "graphs", case)


@pytest.mark.parametrize(
    ("case", "call"),
    [
        ("node_updates", "cuGraphExecKernelNodeSetParams"),
        ("node_updates", "cuGraphExecMemsetNodeSetParams"),
        ("node_updates", "cuGraphExecMemcpyNodeSetParams"),
        ("node_updates", "cuGraphNodeSetEnabled"),
        ("graph_updates", "cuGraphExecUpdate"),
    ],
)
def test_an_update_that_is_ignored(case, call):
    driver = Driver()
    setattr(driver, call, lambda executable, node, new: None)
    caught(driver, "graphs", case, rounds=4, nodes=24)


@pytest.mark.parametrize("case", ["node_updates", "graph_updates"])
def test_an_update_that_reaches_launches_already_queued(case):
    class Buggy(Driver):
        def cuGraphLaunch(self, executable, stream):
            graph = self.find(executable, Executable)
            order = [number for number in graph.order if number not in graph.disabled]
            self.stream(stream).submit(lambda: [graph.nodes[n].work() for n in order])

    caught(Buggy(), "graphs", case)


def test_an_update_that_is_refused_is_only_a_deviation():
    class Strict(Driver):
        def cuGraphExecUpdate(self, executable, graph, result):
            raise Refusal(Status.GRAPH_EXEC_UPDATE_FAILURE)

    rig = run(Strict(), "graphs", "graph_updates")
    assert rig.deviations
    assert rig.failures == []


def test_launches_on_two_streams_that_do_not_wait_for_each_other():
    class Buggy(Driver):
        def cuGraphLaunch(self, executable, stream):
            self.find(executable, Executable).last_launch = Stream(), 0
            super().cuGraphLaunch(executable, stream)

    caught(Buggy(), "graphs", "relay", threads=3)


@pytest.mark.parametrize("case", cases_of("stream_order", "queries"))
def test_one_wait_in_five_that_is_ignored(case):
    class Buggy(Driver):
        def cuStreamWaitEvent(self, stream, event, flags):
            if count_on_thread(self) % 5:
                super().cuStreamWaitEvent(stream, event, flags)

    caught(Buggy(), "stream_order", case, rounds=4, steps=48, passes=5)


@pytest.mark.parametrize("call", ["cuGraphLaunch", "cuGraphExecMemcpyNodeSetParams"])
def test_one_rapid_launch_or_update_that_is_lost(call):
    @functools.wraps(getattr(Driver, call))
    def lose_one(self, *arguments):
        if count_on_thread(self) != 5:
            getattr(Driver, call)(self, *arguments)

    assert caught(type("Buggy", (Driver,), {call: lose_one})(), "graphs", "rapid").differing == 1


@pytest.mark.parametrize(
    "call", ["cuEventQuery", "cuStreamQuery", "cuEventSynchronize", "cuStreamSynchronize"]
)
def test_one_answer_that_comes_before_the_work_is_visible(call):
    def early_once(self, handle):
        if count_on_thread(self) != (2 if "Query" in call else 1):
            getattr(Driver, call)(self, handle)

    (failure,) = run(
        type("Buggy", (Driver,), {call: early_once})(), "stream_order", "queries"
    ).failures
    # After an early wait, it is the next query that gives the driver away.
    assert call.replace("Synchronize", "Query") in failure.message


def test_a_stream_that_loses_its_work_when_it_is_destroyed():
    class Buggy(Driver):
        def cuStreamDestroy(self, stream):
            self.stream(stream).started = 10**6
            self.stream(stream).drain = lambda: None
            super().cuStreamDestroy(stream)

    caught(Buggy(), "stream_order", "churn")


def test_a_new_stream_with_the_last_ones_priority():
    class Buggy(Driver):
        last = 0

        def cuStreamCreateWithPriority(self, out, flags, priority):
            super().cuStreamCreateWithPriority(out, flags, self.last)
            self.last = priority

    assert "new stream" in caught(Buggy(), "stream_order", "churn").message


@pytest.mark.parametrize("case", cases_of("mem_pools", "pitched"))
def test_a_block_that_is_handed_out_twice(case):
    class Buggy(Driver):
        def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
            super().cuMemAllocFromPoolAsync(out, size, pool, stream)
            self.memory.blocks[max(self.memory.blocks)] = shared[:size]

        def cuMemFreeAsync(self, address, stream):
            pass  # so that only the overlap is wrong, and not the poison of a free

    shared = np.zeros(1 << 20, np.uint8)
    failure = caught(Buggy(), "mem_pools", case, rounds=4)
    assert failure.expected != failure.actual
    assert case == "many_blocks" or failure.details["address"].startswith("0x")


@pytest.mark.parametrize("case", cases_of("mem_pools"))
def test_a_block_that_is_reused_before_its_stream_reaches_the_free(case):
    class Buggy(Driver):
        def cuMemFreeAsync(self, address, stream):
            self.doomed.append(self.memory.blocks[address])
            super().cuMemFreeAsync(address, stream)

        def stream(self, handle):
            queue = super().stream(handle)
            if not queue.capture:
                queue.submit(lambda: [block.fill(1) for block in self.doomed])
            return queue

    driver = Buggy()
    driver.doomed = []
    caught(driver, "mem_pools", case)


def test_a_trim_that_takes_a_live_block():
    class Buggy(Driver):
        def cuMemPoolTrimTo(self, pool, size):
            for address in self.owners:
                self.memory.blocks[address].fill(0)

    caught(Buggy(), "mem_pools", "recycled")


def test_a_new_pool_with_the_last_ones_state():
    class Buggy(Driver):
        last = None

        def cuMemPoolDestroy(self, pool):
            self.last = self.find(pool, Pool)
            super().cuMemPoolDestroy(pool)

        def cuMemPoolCreate(self, out, properties):
            write(out, self.add_handle(Pool(dict((self.last or Pool()).attributes))))

    assert "of a new pool" in caught(Buggy(), "mem_pools", "recycled").message


@pytest.mark.parametrize("field", ["dstXInBytes", "dstY", "srcPitch"])
def test_a_pitched_copy_that_ignores_a_field(field):
    class Buggy(Driver):
        def copy_work(self, copy):
            return super().copy_work(copy | {field: 0})

    caught(Buggy(), "mem_pools", "pitched", rounds=2)


@pytest.mark.parametrize(
    ("workload", "case", "kernel"),
    [
        ("mem_pools", "hand_over", "audit"),
        ("atomics", "messages", "converse"),
        *(("atomics", case.name, "update_cells") for case in atomic_updates.CASES),
    ],
)
def test_a_kernel_that_never_runs(workload, case, kernel):
    rounds = 8 if case in ("shared", "system") else 3
    failures = run(with_twin(kernel, lambda *_: None), workload, case, rounds).failures
    assert {failure.round for failure in failures} == set(range(rounds))


def test_a_card_without_pools_is_not_blamed():
    (driver := Driver()).attributes[Attribute.MEMORY_POOLS_SUPPORTED] = 0
    rig = Rig(open_context(SimBackend(driver)), "mem_pools")
    assert (rig.ready, rig.failures) == (False, [])
    assert "--without mem_pools" in rig.problems[0]


@pytest.mark.parametrize("bug", ["lost update", "phantom value"])
def test_atomics_that_are_not_atomic(bug):
    def buggy(twin, launch, type, operation, scope, spread, cells, operands, returned, guesses):
        dtype, count = atomic_updates.TYPES[type], 8 * launch.grid[0]
        before = launch.array(cells, dtype, count).copy()
        twin(launch, type, operation, scope, spread, cells, operands, returned, guesses)
        seen, guessed, given = (launch.array(at, dtype, 32) for at in (returned, guesses, operands))
        # The twin's last thread to run; it then either missed all the others, or saw its own value.
        seen[26] = guessed[26] = before[0] if bug == "lost update" else given[26]

    failures = run(with_twin("update_cells", buggy), "atomics", "system", rounds=8).failures
    assert {failure.round for failure in failures} == set(range(8))


def test_a_partner_that_never_comes_is_no_failure_and_no_check():
    def alone(twin, launch, how, turns, *rest):
        twin(launch, how, 1, *rest)

    rig = run(with_twin("converse", alone), "atomics", "messages")
    assert (rig.failures, rig.tally.total("checks")) == ([], 0)
