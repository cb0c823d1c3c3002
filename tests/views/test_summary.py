"""What a run prints at its end."""

import shlex

import click
import pytest

from stressd.cli.main import COMMANDS
from stressd.model.links.summary import Links
from stressd.model.parts import Part
from stressd.views import next_steps, summary
from stressd.views.next_steps import Invocation
from support.reports import measured
from support.runs import passing, survey_of

SPEEDS = {"gemm_tflops": 2250, "vram_gbps": 7400, "to_device_gbps": 55.5, "to_host_gbps": 57.5}


def lines(staged, *arguments, state_dir=None):
    invocation = Invocation(arguments, state_dir)
    return list(summary.lines(staged.report(), ["Report: report.json"], invocation))


def test_a_healthy_node_fits_one_screen_with_each_speed_beside_its_floor():
    staged = measured(passing(8, "NVIDIA H100 80GB HBM3", ("memset", "collectives")), **SPEEDS)
    staged.links = Links(survey_of([f"GPU {index}" for index in range(8)]))
    shown = lines(staged)
    assert len(shown) <= 20
    assert max(map(len, shown)) <= 80
    assert shown[-1].startswith("Verdict: PASS (8 GPUs")
    rows = [it.split()[2:7] for it in shown if it.startswith("GPU ")]
    assert rows == [["PASS", "2250/1800", "7400/5920", "55.5/44.4", "57.5/46"]] * 8


def test_a_flood_is_one_finding_with_its_command():
    staged = passing(workloads=("sm_check",))
    for _ in range(200):
        staged.fail(1, workload="sm_check", case="tensor", details={"sm": 17, "unit": "tensor"})
    shown = lines(staged)
    start = next(n for n, it in enumerate(shown) if "200 failures point to SM 17" in it)
    assert shown[start + 1 : start + 5] == [
        "  sm_check/tensor: wrong",
        "  Next, before any restart, make the package for its return:",
        "    stressd rma run --gpu 1",
        "",
    ]
    assert not any(it.startswith("Reason") for it in shown)


def test_what_many_cards_share_is_said_once_but_each_bad_card_gets_its_package():
    staged = passing(8, workloads=("memset", "vram"))
    for gpu in (0, 1, 2, 5):
        staged.fail(gpu, workload="memset", case="dense", round=3, bundle="/a b")
        staged.log.warning("it is warm", staged.gpus[gpu].identity, "twins_differ")
        staged.log.problem("no NVML", staged.gpus[gpu].identity)
    for gpu in (6, 7):
        staged.fail(gpu, workload="vram", details={"address": "0x10"})
    text = "\n".join(lines(staged))
    assert (text.count("to the driver"), text.count("The same on GPU 1-2, 5.")) == (1, 1)
    assert "Warning (twins_differ) on GPU 0-2, 5: it is warm" in text
    assert "Reason: GPU 0-2, 5: no NVML" in text
    assert all(f"stressd rma run --gpu {gpu}" in text for gpu in (6, 7))


def test_the_evidence_is_kept_before_the_card_is_moved_and_the_retest_is_the_same_test():
    staged = passing()
    staged.fail(1, workload=None, kind="slow", details={"rule": "slow_card"})
    shown = lines(staged, "--config", "a b.toml", state_dir="/kept")
    assert [it.strip() for it in shown if it.startswith("    s")] == [
        'sudo "$(which stressd)" rma run --gpu 1 --state-dir=/kept',
        "stressd --config 'a b.toml'",
    ]


def test_each_rule_that_was_broken_is_given():
    staged, rules = passing(), ["expect_model", "expect_ecc", "expect_vbios", "expect_driver"]
    for rule in rules:
        staged.fail(0, workload=None, kind="expect", message=f"{rule}!", details={"rule": rule})
    assert [rule for rule in rules if f"  {rule}!" not in lines(staged)] == []


@pytest.mark.parametrize("part", Part)
@pytest.mark.parametrize("workload", ["memset", "programs", None])
def test_every_part_has_a_next_step_whose_command_is_one_that_stressd_takes(part, workload):
    staged = passing()
    failure = staged.fail(1, workload=workload, round=workload and 3)
    failure.bundle, report = "/a b", staged.report()
    for gpu in (report.gpus[1], None):
        first, *rest = next_steps.steps(report, gpu, part, failure, Invocation(["--duration=1h"]))
        commands = [shlex.split(it) for it in rest if it.startswith("  ")]
        assert first.startswith("Next") and commands
        for _, *words in (it for it in commands if it[0] == "stressd"):
            name, *arguments = words if words[0] in COMMANDS else ["run", *words]
            assert isinstance(COMMANDS[name].make_context(name, arguments), click.Context)
