"""How much memory vram takes, and that no bit flips unseen in what a workload holds."""

import numpy as np
import pytest

from stressd.api import Status, Unusable
from stressd.gpu.inject import replace_call
from stressd.gpu.steps import Call, Kind
from stressd.workloads.lib import held, vram_memory
from support.rig import CATALOG, Rig, open_context

GIB = 1 << 30


def spans(state):
    if isinstance(state, vram_memory.State):
        return state.swept.chunks + state.retained.chunks
    return [range(each.address, each.digests) for each in state.buffers]


def flip(context, stream, address, bit):
    byte = np.zeros(1, np.uint8)
    context.call("cuMemcpyDtoHAsync", byte, address, 1, stream)
    context.call("cuStreamSynchronize", stream)
    context.call("cuMemsetD8Async", address, int(byte[0]) ^ 1 << bit, 1, stream)
    context.call("cuStreamSynchronize", stream)


@pytest.mark.parametrize("workload", ["vram", "gemm", "transfers"])
def test_a_bit_that_flips_between_any_two_rounds_is_reported(context, workload):
    rig, rng = Rig(context, workload), np.random.default_rng(1)
    cases = [case for case in CATALOG.load(workload).cases if case.name != "peer"]
    for number, rig.case in enumerate(cases):
        round = rig.play(number)
        assert rig.findings == []
        for span in spans(round.state):
            address = int(rng.integers(span.start, span.stop))
            flip(context, round.batches[0].stream, address, int(rng.integers(8)))
            rig.case = cases[rng.integers(len(cases))]
            rig.play(number)
            rig.runner.run_final_check()
            first, *_ = [each for each in rig.failures if "address" in each.details]
            assert 0 <= address - int(first.details["address"], 0) < held.PIECE_BYTES
            rig.messages.clear()


@pytest.mark.parametrize("workload", ["vram", "gemm", "transfers"])
def test_the_last_read_finds_a_bit_in_any_buffer_and_is_no_round_to_replay(context, workload):
    rig = Rig(context, workload)
    round = rig.play()
    for span in spans(round.state):
        flip(context, round.batches[0].stream, span[-1], 7)
        rig.runner.conclude()
        assert [(each.case, each.round) for each in rig.failures] == [("final_check", None)]
        rig.messages.clear()


@pytest.mark.parametrize("workload", ["vram", "gemm"])
@pytest.mark.parametrize("only_counts", [False, True])
def test_a_spoiled_report_fails_and_names_no_address(workload, only_counts):
    """A count with no address may be a flip in the report, so the driver is not blamed."""
    rig = Rig(open_context(), workload)

    def spoil(round):
        for lane, clear, (address, found) in round._findings:
            rig.context.call("cuMemsetD8Async", address, 0, found.nbytes, lane.stream)
            size = (16 if workload == "vram" else 8) if only_counts else found.nbytes
            rig.context.call("cuMemsetD8Async", address, 7, size, lane.stream)
            replace_call(clear, lambda: Status.SUCCESS)

    rig.play(tamper=spoil)
    spoiled = [each for each in rig.failures if "the report of wrong words" in each.message]
    assert {each.details.get("part") for each in spoiled} == {None if only_counts else "driver"}
    assert [each for each in rig.failures if "address" in each.details] == []


def test_the_start_of_each_buffer_of_transfers_holds_both_values_of_its_bits():
    """Or a bit could stick unseen."""
    rig, seen = Rig(context := open_context(), "transfers", "on_device"), []
    for number in range(32):
        starts = (span.start for span in spans(rig.play(number).state))
        seen.append([context.backend.driver.memory.view(at, 8).copy() for at in starts])
    assert rig.findings == []
    assert (np.bitwise_or.reduce(seen) ^ np.bitwise_and.reduce(seen) == 0xFF).all()


@pytest.mark.parametrize("byte", [0, 7])
def test_the_same_flip_in_two_words_does_not_cancel(context, byte):
    rig = Rig(context, "transfers", "on_device")
    round = rig.play()
    for word in (3, 1027):
        flip(context, round.batches[0].stream, round.state.buffers[0].address + 8 * word + byte, 7)
    rig.runner.run_final_check()
    assert len(rig.failures) == 1


@pytest.mark.parametrize(
    ("workload", "case"),
    [("vram", "inversions"), ("gemm", "fp64"), ("gemm", "fp16_floats"), ("transfers", "on_device")],
)
def test_a_round_that_breaks_at_any_call_leaves_nothing_that_looks_flipped(workload, case):
    rig = Rig(open_context(), workload, case)
    for lane, count in enumerate(len(lane.calls) for lane in rig.play().batches):
        for index in range(count):
            round = rig.runner.build(rig.case, index)
            if not (call := round.batches[lane].calls[index]).cleans_up:
                replace_call(call, lambda: Status.UNKNOWN)
                rig.runner.play(round)
                rig.runner.run_final_check()
    assert {failure.kind for failure in rig.failures} == {"api_error"}


class Card:
    """Only lends out addresses, so that a large card costs nothing."""

    peers, simulated = (), False

    def __init__(self, free, total, own=2, largest=1 << 40):
        self.free, self.total, self.allocated_bytes = int(free * GIB), total * GIB, own * GIB
        self.largest, self.sizes = largest, []

    def attribute(self, _):
        return 0

    def get(self, *_):
        return 0

    def call(self, name, *arguments, allow=()):
        call = Call.new(Kind.CALL, None, None)
        if name == "cuMemGetInfo":
            arguments[0][0], arguments[1][0] = self.free, self.total
        elif name == "cuMemAlloc" and arguments[1] > self.largest:
            call.status[0] = Status.OUT_OF_MEMORY
        elif name == "cuMemAlloc":
            call.output[0] = sum(self.sizes)
            self.sizes.append(arguments[1])
        return call


@pytest.mark.parametrize(
    ("amount", "card", "asked", "got"),
    [
        ("90%", Card(77, 80), 69.3, 69.3),
        ("100%", Card(77, 80), 75, 75),
        ("0.5", Card(76, 80, largest=GIB // 3), 38, 38),
        ("10 GiB", Card(11, 80), 10, 9),
        ("90%", Card(4, 6, own=1), 3, 3),
        pytest.param("90%", Card(18.5, 24), 16.5, 16.5, id="beside a desktop"),
        pytest.param("90%", Card(60, 80, own=19), 54, 54, id="beside a large workload of ours"),
        pytest.param("90%", Card(60, 80), 65.7, 58, id="beside another job"),
        pytest.param("90%", Card(20, 80), 65.7, 18, id="a quarter of the card"),
        ("40 GiB", Card(20, 24), 40, 18),
    ],
)
def test_vram_asks_its_share_of_the_whole_card_and_leaves_room(amount, card, asked, got):
    state = vram_memory.take(card, vram_memory.parse_amount(amount))
    assert (state.asked_bytes / GIB, sum(card.sizes) / GIB) == pytest.approx((asked, got), abs=0.01)
    assert max(card.sizes) <= GIB


def test_a_full_card_cannot_be_tested():
    with pytest.raises(Unusable, match="only 512 MiB of the card's 24 GiB is free"):
        vram_memory.take(Card(0.5, 24), "90%")
