"""What failures point to, and how they are gathered, from a worker's message to the report."""

import io

import msgspec
import pytest

from stressd.gpu.status import Status
from stressd.model import events, parts
from stressd.model.failure import Failure
from stressd.model.health.judge import xid_breach
from stressd.model.health.rules import RULES
from stressd.model.suspect import ADDRESSES_MAX
from stressd.model.tally import tally
from stressd.store import record, reports
from support.reports import as_text, fields_of, load, report_of, run, unended

WORKLOADS = "memset", "sm_check", "gemm", "vram", "transfers"


def sm(number=17, wrong_sms=1, **details):
    details |= {"sm": number, "wrong_sms": wrong_sms}
    return {"workload": "sm_check", "case": "dense", "details": details}


def word(address=0x1000, bit=5, expected=0, again=None, differing=1):
    actual = expected ^ 1 << bit
    details = {"address": hex(address), "differing_bits": f"{1 << bit:#018x}"}
    details["second_read"] = hex(actual if again is None else again)
    fields = {"expected": hex(expected), "actual": hex(actual), "differing": differing}
    return {"workload": "vram", "case": "dense", "details": details, **fields}


def wrong(workload, **details):
    return {"workload": workload, "details": details}


def broke(rule, message="m"):
    return {"kind": RULES[rule].kind, "message": message, "details": {"rule": rule}}


def xid(code):
    breach = xid_breach(code)
    return broke(breach.rule, breach.message)


def staged(*failures):
    made = run(workloads=WORKLOADS)
    for fields in failures:
        made.fail(0, **fields)
    return made


def suspects(*failures):
    return report_of(staged(*failures)).gpus[0].findings.suspects


def summaries(*failures):
    return [each.summary for each in suspects(*failures)]


@pytest.mark.parametrize(
    ("fields", "part", "name"),
    [
        (sm(), "sm", "SM 17"),
        (sm(wrong_sms=132), "chip", "the chip"),
        (sm(wrong_sms=3, part="sm"), "chip", "the chip"),
        (wrong("sm_check", part="sm"), "chip", "the chip"),
        (wrong("gemm", part="chip"), "chip", "the chip"),
        (broke("expect_gemm_tflops"), "speed", "the card or its host"),
        (broke("expect_temperature_celsius"), "cooling", "the card's cooling"),
        (broke("expect_pcie_width"), "link", "the link to the host"),
        (broke("target_missed"), "setup", "the host's set-up"),
        (wrong("gemm"), "card", "the card"),
        (word(), "memory", "the card's memory"),
        (wrong("vram", address="0x10", part="cache"), "cache", "the L2 cache"),
        (wrong("transfers", part="link"), "link", "the link to the host"),
        (wrong("transfers", peer_gpu=1), "peer_link", "the link to GPU 1"),
        (wrong("transfers", peer_gpu=0, part="link"), "peer_link", "the link to GPU 0"),
        (wrong("transfers", peer_gpu=1, part="host"), "host", "the host"),
        (wrong("memset"), "driver", "the driver"),
        (wrong("memset", address="0x10", sm=3), "driver", "the driver"),
        (wrong("memset", part="memory"), "memory", "the card's memory"),
        (wrong("vram", part="memory") | {"kind": "api_error"}, "driver", "the driver"),
        (wrong("vram") | {"kind": "crash"}, "driver", "the driver"),
        (wrong("vram") | {"kind": "hang"}, "driver_or_card", "the driver or the card"),
        (wrong("vram", peer_gpu=1) | {"kind": "fatal"}, "driver_or_card", "the driver or the card"),
        ({"kind": "fatal", "status": Status.ECC_UNCORRECTABLE.value}, "memory", None),
        ({"kind": "fatal", "status": Status.NVLINK_UNCORRECTABLE.value}, "nvlink", "NVLink"),
        (broke("remap_failed"), "memory", None),
        (broke("sram_errors"), "chip", None),
        (broke("pcie_replays"), "link", None),
        (broke("nvlink_down"), "nvlink", None),
        (broke("thermal_slowdown"), "cooling", "the card's cooling"),
        (broke("power_brake"), "power", "the card's power supply"),
        (broke("below_floor"), "speed", "the card or its host"),
        (broke("gpu_lost"), "card_or_slot", "the card, its slot or its power"),
        (broke("ecc_off"), "setup", "the host's set-up"),
        (broke("expect_model"), "setup", None),
        (broke("descriptor_leak"), "driver", None),
        (xid(48), "memory", None),
        (xid(74), "nvlink", None),
        (xid(62), "card", None),
        (xid(119), "driver_or_card", None),
        (xid(31), "driver_or_card", None),
        (xid(999), "driver_or_card", None),
    ],
)
def test_what_a_failure_points_to(fields, part, name):
    report = report_of(staged(fields))
    (suspect,), (failure,) = report.gpus[0].findings.suspects, report.failures
    assert (failure.points_to, suspect.part, suspect.first_id) == (part, part, failure.id)
    assert suspect.summary.startswith(f"1 failure points to {name or suspect.name}: ")
    assert [gpu.verdict for gpu in report.gpus] == ["fail", "pass"]
    assert not report.gpus[1].findings.suspects


def test_the_rules_that_are_named_exist_and_no_rule_of_nvlink_points_to_pcie():
    assert {rule for rules in parts.RULES_BY_PART.values() for rule in rules} <= RULES.keys()
    of_pcie = {
        rule
        for rule in RULES
        if parts.points_to(Failure(**broke(rule)), hardware=False) == parts.Part.LINK
    }
    assert of_pcie == {"narrow_link", "pcie_replays", "expect_pcie_generation", "expect_pcie_width"}


def test_a_thousand_failures_of_one_sm_are_one_suspect():
    made = staged(*[sm(unit="tensor")] * 999)
    last = made.fail(0, **sm(unit="tensor") | {"case": "other"})
    report = report_of(made)
    (suspect,) = report.gpus[0].findings.suspects
    assert suspect.summary == "1,000 failures point to SM 17: wrong data in the tensor test."
    assert suspect.seen_by == {"sm_check/dense": 999, "sm_check/other": 1}
    assert (suspect.first_time, suspect.last_time) == (report.failures[0].time, last.time)
    assert len(report.failures) == 10


@pytest.mark.parametrize(
    ("failures", "ending"),
    [
        ([sm(4, 2), sm(5, 2), sm(5)], "SMs 5 and 4: wrong data."),
        (
            [*map(sm, range(9)), sm(3)],
            "the chip: wrong data; 9 SMs were wrong in turn, and SM 3 the most (2 times).",
        ),
        (
            [sm(0, 132), sm(1, 7)],
            "the chip: wrong data; up to 132 SMs were wrong at once, so no one SM can be named; "
            "its memory or power can also cause this.",
        ),
        ([word()], "memory: wrong data at 0x1000, in bit 5 (0 read as 1)."),
        ([word()] * 2, "0x1000, in bit 5 (always 0 read as 1), which suggests one bad cell."),
        ([word(), word(expected=32)], "at 0x1000, in bit 5, which suggests one bad cell."),
        ([word(differing=9000)] * 2, "that began at 0x1000, in bit 5 (always 0 read as 1)."),
        ([word(8 * n) for n in range(3)], "at 3 addresses, in bit 5 (always 0 read as 1)."),
        (
            [word(8 * n, expected=255) for n in range(4)],
            "4 addresses, in bit 5 (always 1 read as 0), which suggests a data line and not one "
            "cell.",
        ),
        (
            [word(8 * n, bit=n) for n in range(20)],
            "at 16 or more addresses, in 20 different bits (always 0 read as 1).",
        ),
        (
            [word(), *(wrong("gemm", address=hex(n)) for n in range(5))],
            "at 6 addresses, in bit 5 (0 read as 1).",
        ),
        (
            [word(again=0)] * 2,
            "0 read as 1); a second read was right, so the read went wrong and not the cell.",
        ),
        ([word(again=0), xid(48)], "0 read as 1); a second read was right in 1 of 1."),
        (
            [word(), word(), wrong("transfers", part="memory")],
            "wrong data, some of it at 0x1000, in bit 5 (always 0 read as 1).",
        ),
        ([word(again=0), word()], "0 read as 1); a second read was right in 1 of 2."),
        ([word(), word() | {"actual": "other"}], "in bit 5, which suggests one bad cell."),
        (
            [xid(48), broke("remap_pending"), wrong("gemm", address="0x10")],
            "Xid 48 (double-bit ECC error) and a breach of remap_pending; wrong data at 0x10.",
        ),
        (
            [wrong("transfers", peer_gpu=1)],
            "the link to GPU 1: wrong data; either card can also cause this.",
        ),
        (
            [
                wrong("memset", address="0x10"),
                wrong("memset") | {"kind": "api_error", "call": "cuX", "status": 1},
            ],
            "driver: status 1 in cuX; wrong data; a faulty card or host can also cause this.",
        ),
    ],
)
def test_the_sentence_claims_only_what_the_evidence_gives(failures, ending):
    (summary,) = summaries(*failures)
    assert summary.endswith(ending)


def test_addresses_of_different_workers_are_not_compared():
    def across_restarts(addresses):
        made = staged()
        for made.gpus[0].restarts, address in enumerate(addresses):
            made.fail(0, **word(address))
        return report_of(made).gpus[0].findings.suspects[0].summary

    ending = "at one address in each of 5 workers, in bit 5 (always 0 read as 1)."
    assert across_restarts(range(0, 40, 8)).endswith(ending)
    assert across_restarts([8] * 5).endswith(ending)


def test_what_may_follow_from_another_suspect_says_so_and_comes_after_it():
    first, second = summaries(wrong("memset"), sm())
    assert first == "1 failure points to SM 17: wrong data."
    assert second.endswith("wrong data; this may only follow from the fault suspected in SM 17.")
    assert "suspected in the card's memory" in summaries(xid(31), xid(48))[1]
    assert "suspected in SM 17" in summaries(word(), sm())[1]


@pytest.mark.parametrize(
    "failures",
    [
        [wrong("memset"), broke("narrow_link")],
        [broke("descriptor_leak"), sm()],
        [broke("ecc_uncorrected"), sm()],
    ],
)
def test_what_cannot_follow_from_another_suspect_does_not_say_so(failures):
    assert ["may only follow" in each for each in summaries(*failures)] == [False, False]


BLOCK = word(differing=9000)
GARBAGE = wrong("vram", address="0x1000", differing_bits="0xff0f")
FEW = [wrong("gemm"), wrong("gemm", part="chip"), wrong("transfers", part="link"), sm()]


@pytest.mark.parametrize(
    "evidence",
    [
        [*FEW, BLOCK, wrong("transfers", peer_gpu=1)],
        [GARBAGE] * 3,
        [GARBAGE, GARBAGE, word(0x2000)],
        [wrong("vram", address="0x8", differing_bits="0x7")],
        [*[GARBAGE] * 3, *[word(0x2000, differing=9000)] * 2],
        [word(8 * bit, bit, differing=9000) for bit in range(3)],
        [*map(sm, range(9)), sm(3)],
        [sm(0, 132)] * 2,
        [GARBAGE, broke("narrow_link")],
        [GARBAGE, xid(119)],
        [wrong("vram", address=hex(8 * n)) for n in range(3)],
    ],
    ids=[
        *("anywhere", "same address", "a rare flip", "three bits", "rarely the same bit"),
        *("other bits", "any SM", "all SMs", "narrow link", "firmware", "no bits"),
    ],
)
def test_a_driver_with_most_of_the_wrong_data_is_suspected_of_the_rest(evidence):
    found = suspects(*evidence, *[wrong("memset")] * 20)
    driver, *rest = (it.summary for it in found if "mismatch" in it.kinds)
    assert driver.endswith("to the driver: wrong data; a faulty card or host can also cause this.")
    assert {it.endswith("from the fault suspected in the driver.") for it in rest} == {True}


@pytest.mark.parametrize(
    "evidence",
    [
        [word()],
        [GARBAGE, wrong("vram", address="0x8", differing_bits="0x3")],
        [BLOCK, BLOCK, wrong("vram", address="0x8", differing_bits="0xff0f")],
        [BLOCK, BLOCK, *[wrong("vram", address="0x8", differing_bits="0xff0f")] * 2],
        [sm(), sm()],
        [*[sm()] * 3, *map(sm, range(9))],
        [GARBAGE, broke("ecc_uncorrected")],
        [wrong("gemm"), xid(48)],
        [wrong("gemm"), {"workload": "vram", "kind": "fatal", "status": 214}],
        [wrong("gemm"), broke("gpu_lost")],
        [*[GARBAGE] * 10, *[wrong("transfers", part="link")] * 10],
        [wrong("transfers", part="host")],
        [wrong("transfers", part="link"), broke("pcie_replays")],
    ],
    ids=[
        *(
            "one flip",
            "half are flips",
            "same bit",
            "half the same bit",
            "same SM",
            "mostly one SM",
        ),
        *("ECC", "Xid", "ECC status", "lost", "as many", "host", "PCIe errors"),
    ],
)
def test_hardware_with_evidence_of_its_own_comes_before_the_driver(evidence):
    *hardware, driver = summaries(*evidence, *[wrong("memset")] * 20)
    assert "to the driver: wrong data; this may only follow" in driver
    assert not any("suspected in the driver" in it for it in hardware)


@pytest.mark.parametrize(
    ("call", "status", "mismatches", "first"),
    [
        ("cuStreamQuery", 600, 1, "driver"),
        ("cuEventQuery", 600, 1, "driver"),
        ("cuStreamQuery", 600, 0, "card"),
        ("cuStreamQuery", 999, 1, "card"),
        ("cuMemAlloc", 600, 1, "card"),
    ],
)
def test_a_driver_that_a_query_contradicts_needs_little_wrong_data(call, status, mismatches, first):
    error = wrong("memset") | {"kind": "api_error", "call": call, "status": status}
    assert suspects(*[wrong("gemm")] * 9, error, *[wrong("memset")] * mismatches)[0].part == first


def test_each_suspect_comes_after_its_cause():
    found = suspects(GARBAGE, wrong("transfers", part="host"), *[wrong("memset")] * 3)
    assert [it.part for it in found] == ["host", "driver", "memory"]


def test_deviations_point_to_nothing_and_a_failure_of_no_card_is_the_runs():
    made = staged(sm() | {"deviation": True})
    made.fail(**broke("expect_gpus"))
    report = report_of(made)
    assert (report.deviations[0].points_to, report.gpus[0].findings.suspects) == (None, [])
    assert [each.part for each in report.findings.suspects] == ["setup"]


@pytest.mark.parametrize("value", [None, True, -1, 2**70, 1.5, "", "0xzz", "f" * 999, [1], {}])
def test_details_that_make_no_sense_are_no_evidence(value):
    names = "part", "sm", "wrong_sms", "differing_bits", "second_read", "peer_gpu", "address"
    (suspect,) = suspects(wrong("memset", **dict.fromkeys(names, value)) | {"expected": "0x0"})
    assert (suspect.part, suspect.sms, suspect.addresses, suspect.bits) == ("driver", {}, [], [])


def test_distinct_addresses_take_bounded_room():
    made, count = staged(), 20_000
    failure = made.fail(0, **word(0))
    for number in range(1, count):
        failure.details["address"] = hex(8 * number)
        made.fold.add(events.Failed(failure, time=""))
    (suspect,) = made.report().gpus[0].findings.suspects
    assert (suspect.count, suspect.at_other_addresses) == (count, count - ADDRESSES_MAX)
    assert len(as_text(suspect)) < 2500


def test_names_sms_and_peers_are_bounded_and_every_failure_is_counted():
    found = suspects(
        *(sm(n, unit=f"{n:0999}"[::-1]) | {"case": str(n)} for n in range(300)),
        *(wrong("transfers", peer_gpu=n) for n in range(40)),
    )
    assert (len(found), sum(each.count for each in found)) == (18, 340)
    for table, most in ((found[0].sms, 257), (found[0].units, 33), (found[0].seen_by, 33)):
        assert (len(table), sum(table.values())) == (most, 300)
    assert len(found[0].summary) < 600
    assert {each.name: each.count for each in found}["the links to other GPUs"] == 24


def test_the_record_of_a_killed_run_gives_the_same_suspects():
    made = unended(staged(*(word(8 * n) for n in range(50)), *[sm()] * 50))
    made.recorded.append(tally(made.report(), made.report()))
    start = events.Start("run", "host", 7, False, False, settings=made.so_far.settings)
    lines = [record.encode(event) for event in (start, *made.recorded)]
    made.recorded.clear()
    # The first is past the ten that vram keeps, and both come after the last tally.
    made.fail(0, **wrong("vram", part="cache"))
    made.fail(0, **wrong("gemm", address="0x8"))
    lines += map(record.encode, made.recorded)
    rebuilt = record.fold(io.BufferedReader(io.BytesIO(b"".join(lines)))).report()
    live = made.report()
    assert [each.count for each in live.gpus[0].findings.suspects] == [50, 51, 1]
    assert rebuilt.gpus[0].findings.suspects == live.gpus[0].findings.suspects
    assert (rebuilt.failures, rebuilt.reasons) == (live.failures, live.reasons)


def test_a_pass_with_a_suspect_is_damaged():
    fields = fields_of(staged())
    fields["gpus"][0]["findings"]["suspects"] = msgspec.to_builtins(suspects(sm()))
    with pytest.raises(reports.Unreadable, match=r"damaged.*it has failures"):
        load(fields)
