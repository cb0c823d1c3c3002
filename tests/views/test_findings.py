"""Which cards the summary says to return, where the driver or the host may be at fault."""

import re

import pytest

from stressd.views import findings
from stressd.views.next_steps import Invocation
from support.runs import passing

GARBAGE = {"workload": "vram", "details": {"address": "0x10", "differing_bits": "0xff0f"}}
FLIP = {"workload": "vram", "details": {"address": "0x10", "differing_bits": "0x4"}}
MEMSET, GEMM = {"workload": "memset"}, {"workload": "gemm"}
CHIP = GEMM | {"details": {"part": "chip"}}
ECC, REMAP = (
    {"workload": None, "kind": "ecc", "details": {"rule": rule}}
    for rule in ("ecc_uncorrected", "remap_failed")
)
BAD_DRIVER = [GARBAGE, CHIP, GEMM, *[MEMSET] * 4]


def sm(number):
    return {"workload": "sm_check", "details": {"sm": number, "wrong_sms": 1}}


def shown(*cards):
    staged = passing(len(cards), workloads=("memset", "vram", "gemm", "sm_check"))
    for gpu, failures in enumerate(cards):
        for fields in failures:
            staged.fail(gpu, **fields)
    return "\n".join(findings.lines(staged.report(), Invocation()))


def returned(text, when="before any restart"):
    return sorted({int(it) for it in re.findall(rf"{when}.*\n +stressd rma run --gpu (\d+)", text)})


@pytest.mark.parametrize(
    ("cards", "bad"),
    [
        pytest.param([[], [GARBAGE]], [1], id="alone"),
        pytest.param([[GARBAGE]], [0], id="the only card"),
        pytest.param([[GARBAGE], [GARBAGE], []], [0, 1], id="not all"),
        pytest.param([[GARBAGE]] * 3, [], id="all"),
        pytest.param([[], [GARBAGE, MEMSET, MEMSET]], [], id="its driver"),
        pytest.param([BAD_DRIVER, [GARBAGE], []], [], id="another's driver"),
        pytest.param([BAD_DRIVER, [FLIP], []], [1], id="a flip beside a bad driver"),
        pytest.param([[GARBAGE], [GARBAGE, *[FLIP] * 9], [GARBAGE]], [1], id="a stuck bit"),
        pytest.param([[CHIP], [CHIP] * 9], [], id="more often"),
        pytest.param([[CHIP], [CHIP] * 10], [1], id="far more often"),
        pytest.param([BAD_DRIVER, [CHIP] * 10, []], [1], id="far more than a bad driver's"),
        pytest.param([[sm(3)], [sm(17)] * 9], [1], id="one SM"),
        pytest.param([[GARBAGE], [GARBAGE, ECC], [GARBAGE]], [1], id="ECC"),
        pytest.param([[ECC], [REMAP]], [0, 1], id="errors on all"),
        pytest.param([[REMAP], [ECC, FLIP]], [0, 1], id="errors and data"),
        pytest.param([[GARBAGE], [ECC]], [0, 1], id="no wrong data on the other"),
        pytest.param([*[BAD_DRIVER] * 7, [*BAD_DRIVER, REMAP]], [7], id="the last of many"),
        pytest.param([[sm(n), sm(n), FLIP, CHIP, ECC] for n in range(8)], [*range(8)], id="many"),
    ],
)
def test_the_cards_that_are_returned_at_once(cards, bad):
    assert returned(shown(*cards)) == bad


def test_like_garbage_on_every_card_is_one_entry_with_no_return():
    text = shown(*[[GARBAGE]] * 3)
    assert (text.count("Every card has such"), text.count("The same on GPU 1-2.")) == (1, 1)
    assert "stressd rma" not in text


def test_cards_that_all_flip_bits_are_each_shown_and_returned_only_after_a_retest():
    text = shown([FLIP], [FLIP] * 9)
    assert (returned(text), returned(text, "If only this card")) == ([], [0, 1])
    assert "GPU 1: 9 failures" in text


def test_a_doubt_that_comes_from_another_card_says_so():
    text = shown(BAD_DRIVER, [GARBAGE], [])
    assert re.search(r"GPU 1: 1 failure points to the card's memory.*\n  On another card", text)
    assert 1 in returned(text, "If only this card")


def test_cards_whose_like_failures_have_other_causes_are_not_called_the_same():
    assert "The same on" not in shown([MEMSET], [MEMSET, FLIP])


def test_the_entries_are_bounded_and_the_rest_are_counted():
    text = shown(*[[FLIP, CHIP, ECC]] * 8)
    assert len(re.findall(r"^GPU \d+:", text, re.MULTILINE)) == 10
    assert "And 6 more findings." in text
