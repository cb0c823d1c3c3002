"""A trial gets credit only for its own failure, and a row only for trials that earned it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest

from benchmarks.detection import bad_unit, in_worker, table, units
from benchmarks.detection.failures import Failures
from benchmarks.detection.memory import PIECE_BYTES, Buffer
from benchmarks.detection.messages import Clean, Order, Seen, Trial, Tried
from benchmarks.detection.upsets import points_at


def seen(workload="vram", kind="mismatch", **details):
    return Seen(0, kind, workload, "case", 0, "wrong", details)


def test_an_upset_in_vram_must_be_named_exactly():
    chunk = Buffer(range(0x1000, 0x100000), "vram", names_words=True)
    assert points_at(seen(address="0x2008"), chunk, 0x2008)
    assert not points_at(seen(address="0x2000"), chunk, 0x2008)
    assert not points_at(seen(), chunk, 0x2008)


def test_an_upset_in_a_held_buffer_is_named_by_its_piece_or_its_workload():
    buffer, word = Buffer(range(0x200, 0x100000), "gemm", names_words=False), PIECE_BYTES + 0x300
    assert points_at(seen("gemm", address=hex(PIECE_BYTES + 0x200)), buffer, word)
    assert points_at(seen("gemm"), buffer, word)
    assert not points_at(seen("gemm", address="0x200"), buffer, word)
    assert not points_at(seen("transfers"), buffer, word)
    assert not points_at(seen("gemm", "api_error"), buffer, word)


def try_units(tmp_path, monkeypatch, kinds, trials):
    failures, changes = Failures(), []

    def set_unit(sm, unit, one_in=None):
        changes.append((sm, unit))
        if unit:
            failures.add(seen(**{"other": {"sm": -1}, "unnamed": {}}.get(unit, {"sm": sm})))

    bad = SimpleNamespace(sms=list(range(8)), set=set_unit)
    monkeypatch.setattr(bad_unit, "BadUnits", lambda context: bad)
    order = Order(str(tmp_path), {"units": kinds}, 1, trials, 300, 0, 0.01, 1, 1, 1)
    with ThreadPoolExecutor(1) as device:
        faults = units.Units(order, None, failures, device)
        in_worker.run_group(order, "units", faults, lambda _: 1)
    rows = [msgspec.json.decode(it, type=Tried) for it in order.answers.read_bytes().splitlines()]
    return rows, changes


def test_the_first_kind_of_unit_does_not_use_up_the_sms(tmp_path, monkeypatch):
    rows, changes = try_units(tmp_path, monkeypatch, ["integer", "float", "half"], 100)
    assert [len(row.trials) for row in rows] == [3, 3, 2]
    assert sorted(sm for sm, unit in changes if unit) == list(range(8))


def test_a_bad_unit_is_caught_only_if_its_sm_is_named(tmp_path, monkeypatch):
    rows, changes = try_units(tmp_path, monkeypatch, ["named", "other", "unnamed"], 2)
    assert [[bool(it.caught_by) for it in row.trials] for row in rows] == [
        [True, True],
        [False],
        [False],
    ]
    assert ["named no SM" in row.note for row in rows] == [False, False, True]
    assert len({sm for sm, _ in changes}) == 4
    assert changes[1::2] == [(sm, None) for sm, _ in changes[::2]]


@pytest.mark.parametrize(
    ("times", "met"),
    [([1] * 99 + [None], True), ([1] * 98 + [6, None], False), ([1] * 9 + [6], False), ([], False)],
)
def test_a_row_meets_its_target_only_with_enough_caught_in_time(times, met):
    trials = [Trial({}, 0, seconds, None, 0, None) for seconds in times]
    row = table.row_of(Tried("upsets", "flipped_bit", trials, ""))
    assert (row.met, "**missed**" not in str(row)) == (met, met)


def test_a_false_failure_or_a_false_pass_misses_its_target():
    assert not table.row_of(Clean(10, 1, seen())).met
    assert not table.status_row(3, failures=1).met
    assert not table.status_row(1, failures=0).met
