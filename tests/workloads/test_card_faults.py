"""Faults of the kind that the burn-in exists to find, on a real card too where that can be."""

import threading

import numpy as np
import pytest

from stressd.api import Attribute, BlasStatus, Status
from stressd.gpu import loop
from stressd.gpu.builder import Builder
from stressd.gpu.inject import plant, replace_call
from stressd.gpu.sim import SimBackend
from stressd.gpu.sim.driver import Driver
from stressd.gpu.sim.memory import Refusal
from stressd.workloads import gemm
from stressd.workloads.lib import sm_chains, sm_storage, vram_memory
from support.bugs import caught, run, with_twin
from support.command import until
from support.rig import EVERY_CASE, Rig, open_context

GEMM_CASES = [case for workload, case in EVERY_CASE if workload == "gemm"]
VRAM_CASES = [case for workload, case in EVERY_CASE if workload == "vram"]


def instead_of(name, action):
    """Every such call of every lane does `action(round, lane)`, and reports success."""

    def tamper(round):
        for lane in round.batches:
            for call in lane.calls:
                if call.function.name == name:
                    replace_call(call, lambda lane=lane: action(round, lane) or 0)

    return tamper


def insert(batch, position, action):
    """Makes a built lane call `action` before its step at that position."""
    Builder(batch, None).run_on_host(lambda _: action())
    batch.steps.insert(position, batch.steps.pop())


def at_the_mark(action, which=0):
    def tamper(round):
        lane = round.batches[0]
        mark = lane.marks[which]
        insert(lane, mark.position, lambda: action(round, lane, mark))

    return tamper


def stall_second_lane(round, *positions):
    """From these steps on, so that the first lane's next barrier times out, and no earlier one."""

    def time_out_at_once():
        round._group._shared[loop._TIMEOUT] = 0

    both, (first, second) = threading.Barrier(2, time_out_at_once, 60), round.batches
    insert(first, positions[0], both.wait)
    insert(second, positions[1], lambda: until(lambda: round._group.outcome is loop.Outcome.VOID))
    insert(second, positions[1], both.wait)


def flip(context, address, bit, stream):
    byte = np.zeros(1, np.uint8)
    context.call("cuMemcpyDtoHAsync", byte, address + bit // 8, 1, stream)
    context.call("cuStreamSynchronize", stream)
    context.call("cuMemsetD8Async", address + bit // 8, int(byte[0]) ^ 1 << bit % 8, 1, stream)


def only_failure(rig):
    assert rig.problems == []
    (failure,) = rig.failures
    rig.messages.clear()
    return failure


@pytest.mark.parametrize("case", ["bf16", "fp64", "int8", "tf32_floats", "fp64_floats"])
@pytest.mark.parametrize("word", [None, 0, 0x3F800000, 0x7F800000, 0x7FF80000], ids=str)
def test_a_product_that_is_unwritten_constant_infinite_or_nan(context, case, word):
    rig = Rig(context, "gemm", case)
    rig.play(0)

    def write(round, lane):
        format = next(each for each in gemm.FORMATS if each.name == case.split("_")[0])
        words = round.state.plans[format].n ** 2 * gemm.STORED[format.output].itemsize // 4
        for target in (round.state.outputs[lane.index], round.state.reference):
            if word is not None:
                context.call("cuMemsetD32Async", target.address, word, words, lane.stream)

    rig.play(1, instead_of("cublasLtMatmul", write))
    assert (sorted(failure.lane for failure in rig.failures), rig.problems) == ([0, 1], [])


@pytest.mark.parametrize("case", ["bf16", "fp16_floats"])
def test_a_product_that_is_left_from_the_one_before(context, case):
    def drop_the_later_ones(round):
        lane = round.batches[1]
        *_, later = (call for call in lane.calls if call.function.name == "cublasLtMatmul")
        replace_call(later, lambda: 0)

    rig = Rig(context, "gemm", case, products=4)
    rig.play(0, drop_the_later_ones)
    assert only_failure(rig).operation == 1


@pytest.mark.parametrize("case", GEMM_CASES)
def test_one_wrong_bit_in_a_product_is_located(context, case):
    rig = Rig(context, "gemm", case)
    format = next(each for each in gemm.FORMATS if each.name == case.split("_")[0])
    size = gemm.STORED[format.output].itemsize
    for number, bit in enumerate((0, 12, 8 * size - 2)):
        row, column = 5 + 40 * number, 127 - number

        def spoil(round, lane, _mark, cell=(row, column), bit=bit):
            index = cell[1] * round.state.plans[format].n + cell[0]
            flip(context, round.state.outputs[0].address + size * index, bit, lane.stream)

        rig.play(number, at_the_mark(spoil))
        failure = only_failure(rig)
        assert (failure.details["row"], failure.details["column"]) == (row, column)
        assert (failure.differing, failure.expected != failure.actual) == (1, True)


def test_wrong_sums_are_not_shown_as_a_cell_that_is_right():
    def miscount(twin, launch, *arguments):
        twin(launch, *arguments)
        launch.array(arguments[-1], np.uint64, 1)[0] = 1

    assert caught(with_twin("compare", miscount), "gemm", "bf16").actual == "wrong ones"


def test_a_card_that_computes_nothing_at_all_cannot_agree_with_itself():
    class Dead(Driver):
        def kernel_work(self, kernel, launch, pointers):
            dead = kernel.name in ("weigh", "project", "checksum")
            return (lambda: None) if dead else super().kernel_work(kernel, launch, pointers)

    context = open_context(SimBackend(Dead()))
    context.backend.blas.multiply = lambda result, *_: result.fill(0)
    rig = Rig(context, "gemm", "bf16")
    rig.play()
    assert {failure.actual for failure in rig.failures} == {"0.0"}


@pytest.mark.parametrize("format", gemm.FORMATS, ids=lambda format: format.name)
def test_inputs_are_small_enough_for_every_sum_to_be_exact(format):
    for n in range(128, 16385, 128):
        limit = gemm.input_limit(format, n, 90)
        assert 1 <= limit <= {"fp8": 15, "int8": 127}.get(format.name, 256)
        assert n * limit**2 <= (2**30 - 1 if format.name == "int8" else 2**24)
    values = gemm.inputs(12345, limit, np.arange(100_000))
    assert (values.min(), values.max(), abs(values.mean()) < limit / 50) == (-limit, limit, True)


def test_an_old_card_skips_only_the_formats_that_it_lacks():
    driver = Driver()
    driver.attributes[Attribute.COMPUTE_CAPABILITY_MAJOR] = 7
    assert run(driver, "gemm", "fp16").tally.cases["fp16"].checks
    rig = Rig(open_context(SimBackend(driver)), "gemm", "bf16")
    assert (rig.failures, "have no bf16" in rig.tally.cases["bf16"].skipped) == ([], True)


@pytest.mark.parametrize("status", [BlasStatus.ALLOC_FAILED, BlasStatus.EXECUTION_FAILED])
def test_cublas_statuses_are_read_as_its_own(status):
    def refuse(round):
        call = next(c for c in round.batches[0].calls if c.function.name == "cublasLtMatmul")
        replace_call(call, lambda: status)

    rig = Rig(open_context(), "gemm", "bf16")
    rig.play(0, refuse)
    (finding,) = rig.findings
    assert status.name in str(finding)
    assert len(rig.failures) == (status == BlasStatus.EXECUTION_FAILED)


@pytest.mark.parametrize("case", VRAM_CASES)
def test_one_wrong_bit_in_memory_is_described_and_counted_once(context, case):
    rig, spoilt = Rig(context, "vram", case), []
    rig.play(0)

    def spoil(_round, lane, mark):
        spoilt.append(mark.address[0] + mark.size_bytes - 8)
        flip(context, spoilt[0], 41, lane.stream)

    rig.play(1, at_the_mark(spoil, which=-1))
    failure = only_failure(rig)
    assert (int(failure.expected, 0) ^ int(failure.actual, 0), failure.differing) == (1 << 41, 1)
    assert failure.details == {
        "address": hex(spoilt[0]),
        "differing_bits": f"{1 << 41:#018x}",
        "second_read": failure.actual,
    }
    rig.play(2)
    assert rig.findings == []


@pytest.mark.parametrize("case", VRAM_CASES)
@pytest.mark.parametrize("value", [0, 1])
def test_a_stuck_bit(case, value):
    def stuck(twin, launch, at, *rest):
        twin(launch, at, *rest)
        word = launch.array(at + 800, np.uint64, 1)
        word[:] = word & ~np.uint64(8) | 8 * value

    # Not `caught`: the warm-up is the only time that the retained region holds both values.
    rig = Rig(open_context(SimBackend(with_twin("sweep", stuck))), "vram", case)
    for number in range(1 if case == "retention" else 8):  # some cases write one random value
        rig.play(number)
    assert {failure.details["differing_bits"] for failure in rig.failures} == {f"{8:#018x}"}


@pytest.mark.parametrize("case", ["own_address", "inversions", "random"])
def test_two_addresses_that_reach_one_cell(case):
    class Aliased(Driver):
        first = None

        def cuMemAlloc(self, out, size):
            super().cuMemAlloc(out, size)
            if size == 15 << 15:
                start = max(self.memory.blocks)
                self.first = self.memory.blocks[start] if self.first is None else self.first
                self.memory.blocks[start] = self.first

    context = open_context(SimBackend(Aliased()))
    rig = Rig(context, "vram", case)
    rig.play()
    assert {failure.kind for failure in rig.failures} == {"mismatch"}


def test_the_retained_region_is_written_once_and_decay_shows():
    context = open_context()
    rig = Rig(context, "vram", "retention")
    (lane, _) = (round := rig.play(1)).batches
    assert len([call for call in lane.calls if call.function.name == "cuLaunchKernel"]) == 2
    context.backend.driver.memory.view(start := round.state.retained.chunks[0].start, 1)[0] ^= 1
    rig.play(2)
    assert only_failure(rig).details["address"] == hex(start)


def test_a_lane_that_stalls_neither_hides_decay_nor_spoils_the_retained_region():
    def stall(round):
        stall_second_lane(round, 0, 0)

    context = open_context()
    rig = Rig(context, "vram", "retention")
    rig.runner._shared.state.covered.clear()
    first, second = (rig.runner.build(rig.case, number) for number in (0, 1))
    stall(second)
    for round in (first, second):
        rig.runner.play(round)
    rig.play(2)
    assert (second.tally.void_rounds, rig.findings) == (1, [])
    context.backend.driver.memory.view(first.state.retained.chunks[0].start, 1)[0] ^= 1
    rig.play(3, stall)
    assert only_failure(rig).kind == "mismatch"


@pytest.mark.parametrize("case", ["inversions", "random"])
def test_a_wrong_bit_is_reported_though_the_round_then_goes_void(context, case):
    """The sweep repairs what it finds, so no later round would see it."""
    spoilt = []

    def spoil(_round, lane, mark):
        spoilt.append(mark.address[0])
        flip(context, spoilt[0], 3, lane.stream)

    def spoil_and_stall(round):
        stall_second_lane(round, *(lane.marks[-1].position for lane in round.batches))
        at_the_mark(spoil, which=-1)(round)

    rig = Rig(context, "vram", case, threads=2)
    assert rig.play(1, spoil_and_stall).tally.void_rounds == 1
    assert only_failure(rig).details["address"] == hex(spoilt[0])


@pytest.mark.parametrize("case", VRAM_CASES)
def test_every_round_reads_the_retained_region(case):
    rig = Rig(context := open_context(), "vram", case)
    start = rig.play().state.retained.chunks[-1].start
    context.backend.driver.memory.view(start, 1)[0] ^= 1
    rig.play(1)
    assert only_failure(rig).details["address"] == hex(start)


@pytest.mark.parametrize("case", [case for case in VRAM_CASES if case != "retention"])
def test_a_retained_bit_that_sticks_at_the_value_that_it_holds(case):
    def stuck(twin, launch, *arguments):
        twin(launch, *arguments)
        for byte, value in stuck_bytes:
            byte[:] = byte & 0xFE | value

    stuck_bytes, context = [], open_context(SimBackend(with_twin("sweep", stuck)))
    rig = Rig(context, "vram", case)
    start = rig.play().state.retained.chunks[-1].start
    stuck_bytes.append((byte := context.backend.driver.memory.view(start, 1), byte[0] & 1))
    rig.play(1)
    assert only_failure(rig).details["address"] == hex(start)


@pytest.mark.parametrize("case", VRAM_CASES)
def test_many_chunks_of_uneven_sizes_on_every_lane(monkeypatch, case):
    monkeypatch.setattr(vram_memory, "CHUNK_BYTES", 7 << 14)
    rig = run(Driver(), "vram", case, rounds=2)
    rig.play(2, lambda round: plant("corrupt", rig.context, round.batches, round.rng, lambda: None))
    assert only_failure(rig).differing == 1
    rig.runner.run_final_check()
    assert rig.findings == []


def test_a_block_move_that_is_lost():
    driver = Driver()
    driver.cuMemcpyDtoDAsync = lambda to, start, size, stream: None
    caught(driver, "vram", "block_move")


@pytest.mark.parametrize(("case", "kernel"), [("random_access", "scatter"), ("hammer", "hammer")])
def test_a_word_that_is_disturbed_by_accesses_elsewhere(case, kernel):
    def disturb(twin, launch, *arguments):
        twin(launch, *arguments)
        largest = max(
            launch.memory.blocks, key=lambda at: len(launch.memory.blocks[at]) % (1 << 20)
        )
        launch.array(largest, np.uint8, 1)[0] = 0

    assert caught(with_twin(kernel, disturb), "vram", case).details["differing_bits"]


def test_the_hammer_runs_only_on_request():
    rig = Rig(open_context(), "vram", "hammer", hammer_reads=0)
    assert "vram.hammer_reads" in rig.tally.cases["hammer"].skipped


@pytest.mark.parametrize("case", ["to_device", "to_host"])
def test_a_pattern_that_changed_on_the_host_is_not_blamed_on_the_link(case):
    rig = Rig(context := open_context(), "transfers", case, threads=1)
    source = rig.play().state.source
    rig.play(1, lambda round: plant("corrupt", context, round.batches, round.rng, lambda: None))
    assert only_failure(rig).details["part"] == "link"
    source += 1
    rig.play(2)
    assert {failure.details["part"] for failure in rig.failures} == {"host"}


def test_a_sweep_that_never_ran():
    assert "passed over" in caught(with_twin("sweep", lambda *_: None), "vram", "random").message


def test_the_report_counts_only_memory_that_was_checked():
    facts = run(Driver(), "vram", "random").tally.facts
    held = {"asked_bytes": 1 << 20, "held_bytes": 1 << 20, "card_bytes": 4 << 30}
    assert facts == held | {"covered_bytes": 1 << 20}


@pytest.mark.parametrize(("field", "words"), [("wrong", "chain on SM 1"), ("high", "low bits")])
def test_a_bad_sm_is_named(field, words):
    def one_bad_sm(twin, launch, *arguments):
        twin(launch, *arguments)
        launch.array(arguments[-1], np.uint32, 12).view(sm_chains.RECORD)[field][1] += 1

    failure = caught(with_twin("chains", one_bad_sm), "sm_check", "special")
    assert words in failure.message
    assert failure.details == {"sm": 1, "wrong_sms": 1, "unit": "special"}


@pytest.mark.parametrize(("case", "kernel"), [("float", "chains"), ("l1_cache", "l1_cache")])
@pytest.mark.parametrize("left", [16, 24, 64, 1 << 20])
def test_records_that_were_not_cleared_blame_no_sm(case, kernel, left):
    size = (sm_chains if kernel == "chains" else sm_storage).RECORD.itemsize * sm_chains.SMS_MAX

    def uncleared(twin, launch, *arguments):
        launch.array(arguments[-1], np.uint8, size)[-left:] = 7
        twin(launch, *arguments)

    failures = run(with_twin(kernel, uncleared), "sm_check", case).failures
    assert [it.details for it in failures] == [{"part": "driver"}]


def test_an_sm_whose_number_is_past_the_count_is_still_named():
    def renumbered(twin, launch, *arguments):
        twin(launch, *arguments)
        records = launch.array(arguments[-1], np.uint32, 60).view(sm_chains.RECORD)
        records[[1, 9]] = records[[9, 1]]
        records["wrong"][9] = 1

    assert caught(with_twin("chains", renumbered), "sm_check", "float").details["sm"] == 9


@pytest.mark.parametrize("case", sm_storage.CHECKS)
def test_storage_that_garbles_a_good_table_is_blamed_on_its_sm(case):
    def one_bad_sm(twin, launch, table, words, key, repeats, out):
        twin(launch, table, words, key, repeats, out)
        word = launch.array(table, np.uint32, words)[7]
        launch.array(out, np.uint32, 14)[9:] = 3, 7, word, word ^ 4, word

    failure = caught(with_twin(case, one_bad_sm), "sm_check", case)
    assert (failure.offset, failure.differing) == (7, 3)
    assert failure.details == {"sm": 1, "wrong_sms": 1, "unit": case}


def test_a_word_that_stays_wrong_between_two_sms_is_blamed_on_neither():
    def wrong_twice(twin, launch, table, words, key, repeats, out):
        twin(launch, table, words, key, repeats, out)
        word = launch.array(table, np.uint32, 1)[0]
        launch.array(out, np.uint32, 16)[9:] = 2, 0, word, word ^ 4, word, 0, 1

    failure = caught(with_twin("cluster", wrong_twice), "sm_check", "cluster")
    assert failure.details == {"part": "chip", "unit": "cluster"}


def test_an_sm_that_spoils_the_table_is_not_taken_for_bad_memory():
    def miscompute(twin, launch, table, words, key, again, out):
        twin(launch, table, words, key, again, out)
        launch.array(table, np.uint32, 1)[0] ^= 1
        launch.array(out, np.uint32, 16).view(sm_storage.RECORD)["miscomputed"][1] = 1

    (failure,) = run(with_twin("make_table", miscompute), "sm_check", "l1_cache").failures
    assert failure.details == {"sm": 1, "wrong_sms": 1, "unit": "integer"}


@pytest.mark.parametrize(("sms", "blamed"), [([1], ("sm", 1)), ([0, 1], ("part", "memory"))])
def test_answers_that_are_misread_are_blamed_on_the_sm_if_it_is_alone(sms, blamed):
    def misread(twin, launch, kind, given, known, repeats, out):
        twin(launch, kind, given, known, repeats, out)
        records = launch.array(out, np.uint32, 12).view(sm_chains.RECORD)
        records["wrong"][sms], records["actual"][sms] = 1, launch.array(known, np.uint32, 1)[0]

    (failure,) = run(with_twin("chains", misread), "sm_check", "float").failures
    assert blamed in failure.details.items()


@pytest.mark.parametrize("case", sm_storage.CHECKS)
def test_a_table_that_is_wrong_in_memory_is_blamed_on_no_sm(context, case):
    rig, spoilt = Rig(context, "sm_check", case), []

    def spoil(_round, lane, mark):
        spoilt.append(mark.address[0] + mark.size_bytes - 4)
        flip(context, spoilt[0], 5, lane.stream)

    rig.play(0, at_the_mark(spoil))
    part = "cache" if case == "l2_cache" else "memory"
    assert only_failure(rig).details == {"part": part, "address": hex(spoilt[0])}


@pytest.mark.parametrize(
    ("capability", "skipped"),
    [
        (52, "half bfloat tensor wide_tensor async_copy cluster"),
        (70, "bfloat tensor wide_tensor async_copy cluster"),
        (75, "bfloat wide_tensor async_copy cluster"),
        (89, "cluster"),
        (120, ""),
    ],
)
def test_each_generation_skips_only_the_units_that_it_lacks(capability, skipped):
    driver = Driver()
    driver.attributes[Attribute.COMPUTE_CAPABILITY_MAJOR] = capability // 10
    driver.attributes[Attribute.COMPUTE_CAPABILITY_MINOR] = capability % 10
    rig = Rig(open_context(SimBackend(driver)), "sm_check")
    left_out = [case.name for case in rig.workload.cases if not rig.runner.build(case, 0)]
    assert (left_out, rig.findings) == (skipped.split(), [])


@pytest.mark.parametrize(
    "kind", range(len(sm_chains.CHAINS)), ids=lambda n: sm_chains.CHAINS[n].name
)
def test_an_error_early_in_a_chain_reaches_its_answer(kind):
    inputs = np.random.default_rng(1).integers(1 << 32, size=(4, 256), dtype=np.uint32)
    answers = sm_chains.answers(kind, inputs)
    for bit in range(32):
        spoilt = inputs.copy()
        spoilt[2, 7 * bit] ^= 1 << bit
        assert (sm_chains.answers(kind, spoilt) != answers).any()


@pytest.mark.parametrize("case", ["integer", "registers", "shared_memory", "cluster"])
def test_every_sm_is_reached(context, case):
    rig = Rig(context, "sm_check", case)
    tally = rig.play().tally
    assert len(tally.covered) == tally.variants == context.attribute(Attribute.MULTIPROCESSOR_COUNT)


@pytest.mark.parametrize("bug", ["dropped", "short"])
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("to_device", "cuMemcpyHtoDAsync"),
        ("two_way", "cuMemcpyHtoDAsync"),
        ("to_host", "cuMemcpyDtoHAsync"),
        ("two_way", "cuMemcpyDtoHAsync"),
        ("on_device", "cuMemcpyDtoDAsync"),
        ("peer", "cuMemcpyDtoDAsync"),
    ],
)
def test_any_one_copy_that_is_dropped_or_cut_short(case, name, bug):
    class Buggy(Driver):
        countdown = -1

    def copy(self, to, start, size, stream):
        self.countdown -= size >= 4096
        if size >= 4096 and self.countdown == 0:
            size = 0 if bug == "dropped" else size - 8
        getattr(Driver, name)(self, to, start, size, stream)

    setattr(Buggy, name, copy)
    rig = Rig(open_context(SimBackend(driver := Buggy(2))), "transfers", case, copies=4, threads=1)
    for number in range(1, 5):
        driver.countdown = number
        rig.play(number)
        assert only_failure(rig).offset in (0, 511, 16 * 512 - 1)


def test_a_failure_between_peers_names_both_and_the_report_has_the_pairs():
    context = open_context(SimBackend(Driver(3)))
    rig = Rig(context, "transfers", "peer")
    for number in range(2):
        rig.play(number)
    assert rig.tally.facts == {"peers_covered": sorted(peer.uuid for peer in context.peers)}
    for status, kind in ((0, "mismatch"), (999, "api_error")):

        def spoil(round, status=status):
            call = next(c for c in round.batches[0].calls if "Peer" in c.function.name)
            replace_call(call, lambda: status)

        rig.play(3, spoil)
        failure = only_failure(rig)
        assert (failure.kind, failure.details["peer_gpu"]) == (kind, 2)
        assert context.peers[1].uuid in failure.message


def test_a_peer_that_is_sick_or_exclusive_is_left_alone_with_the_reason():
    class Sick(Driver):
        def cuDevicePrimaryCtxRetain(self, out, device):
            if device:
                raise Refusal(Status.UNKNOWN)
            super().cuDevicePrimaryCtxRetain(out, device)

    exclusive = Driver(2)
    exclusive.attributes[Attribute.COMPUTE_MODE] = 3
    for driver, reason in ((Sick(2), "GPU 1: cuDevicePrimaryCtxRetain"), (exclusive, "exclusive")):
        rig = Rig(open_context(SimBackend(driver)), "transfers", "peer")
        assert (rig.failures, reason in rig.tally.cases["peer"].skipped) == ([], True)


def test_a_bad_read_is_told_from_a_bad_cell():
    def misread(twin, launch, at, *rest):
        word = launch.array(at, np.uint64, 1)
        right, writes = word[0], rest[6]
        word[0] = right if writes else 7
        twin(launch, at, *rest)
        word[0] = word[0] if writes else right

    failure = caught(with_twin("sweep", misread), "vram", "random")
    assert failure.details["second_read"] == failure.expected != failure.actual
