"""The real command, from start to verdict."""

import fcntl
import json
import os
import signal
import time
from pathlib import Path

import pytest

from stressd.supervisor.host import Host
from support.command import process_state, until
from support.rig import DRIVER, DRIVER_CASES

without_nvidia = pytest.mark.skipif(Host().has_nvidia(), reason="this machine has a GPU")


def cases_of(gpu):
    return {
        (w, c): case for w, each in gpu["workloads"].items() for c, case in each["cases"].items()
    }


def test_a_timed_run_passes_and_reports(stressd, tmp_path):
    run = stressd("--duration=2s", "--seed=42", "--set=status_interval_seconds=0.5").expect(0)
    report = run.report
    assert (report["format_version"], report["verdict"], report["reasons"]) == (1, "pass", [])
    assert (report["backend"], report["seed"], report["duration_seconds"]) == ("sim", 42, 2)
    assert (report["loop"], report["failures"], report["injected"]) == ("c", [], False)
    assert report["settings"]["memset"]["threads"] >= 2
    (gpu,) = report["gpus"]
    assert (gpu["index"], gpu["verdict"], sorted(gpu["workloads"])) == (0, "pass", DRIVER)
    assert all(each["checks"] > 0 == each["failures"] for each in gpu["workloads"].values())

    (kept,) = tmp_path.glob("state/stressd/runs/*/report.json")
    assert json.loads(kept.read_text()) == report
    assert f"Report: {kept}" in run.out
    assert run.out.endswith("Verdict: PASS (1 GPU, 2s, seed 42, simulated)\n")
    assert all("simulated=True" in line for line in run.err.splitlines())
    assert "memset_per_second=" in run.err
    assert "\x1b" not in run.out + run.err


def test_every_case_is_reached_with_all_workloads_at_once(stressd):
    run = stressd()
    until(lambda: (checks := run.metric("stressd_checks_total")) and all(checks))
    run.signal_group(signal.SIGINT)
    cases = cases_of(run.expect(0).report["gpus"][0])
    assert sorted(key for key, case in cases.items() if case["checks"]) == sorted(DRIVER_CASES)
    assert "Traceback" not in run.err


@pytest.mark.gpu
def test_a_real_gpu_reaches_every_case_in_30_seconds(stressd):
    report = stressd("--backend=cuda", "--duration=30s").expect(0).report
    assert (report["backend"], report["loop"], report["deviations"]) == ("cuda", "c", [])
    for gpu in report["gpus"]:
        assert [
            key for key, c in cases_of(gpu).items() if not (c["checks"] or "skipped" in c)
        ] == []


@pytest.mark.alone  # other tests would take the core from workers that yield it
def test_eight_gpus_on_one_core_pass(stressd):
    core = {min(os.sched_getaffinity(0))}
    arguments = "--duration=5s", "--set=sim.gpus=8", "--profile=driver"
    unpatched = {"PYTHONPATH": ""}  # so that the workers yield to the supervisor, as they must here
    run = stressd(*arguments, env=unpatched, preexec_fn=lambda: os.sched_setaffinity(0, core))
    assert [gpu["verdict"] for gpu in run.expect(0).report["gpus"]] == ["pass"] * 8


def test_gpus_keep_nvidia_smis_index_under_visible_devices(stressd):
    arguments = "--duration=0.5s", "--set=sim.gpus=4", "--workloads=thread_ids"
    run = stressd(*arguments, env={"CUDA_VISIBLE_DEVICES": "3,1"}).expect(0)
    assert [gpu["index"] for gpu in run.report["gpus"]] == [1, 3]
    chosen = stressd(*arguments, f"--gpus={run.report['gpus'][1]['uuid']}").expect(0)
    assert [gpu["index"] for gpu in chosen.report["gpus"]] == [3]


def test_too_few_gpus_is_incomplete_and_said_before_the_load(stressd):
    run = stressd("--duration=0.5s", "--expect-gpus=2", "--workloads=memset").expect(3)
    assert run.err.index("2 GPUs were expected") < run.err.index("the load has started")
    assert (run.report["verdict"], run.report["gpus"][0]["verdict"]) == ("incomplete", "pass")


def test_hidden_gpus_are_incomplete_with_a_remedy(stressd, backend):
    run = stressd(f"--backend={backend}", "--duration=1h", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA_VISIBLE_DEVICES" in run.expect(3).out


@without_nvidia
def test_without_a_driver_cuda_is_incomplete_and_only_auto_simulates(stressd):
    run = stressd("--backend=cuda", "--duration=1h").expect(3)
    (reason,) = run.report["reasons"]
    assert "no NVIDIA driver" in reason
    assert "--backend sim" in reason
    assert "Traceback" not in run.err + run.out
    auto = stressd("--backend=auto", "--duration=0.5s", "--workloads=memset").expect(0)
    assert "so the GPU is simulated" in auto.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cuts_a_timed_run_short(stressd, number):
    run = stressd("--duration=1h", "--workloads=memset").under_load()
    run.signal_group(number)
    (reason,) = run.expect(3).report["reasons"]
    assert "cut short" in reason
    assert "Verdict: INCOMPLETE" in run.out


def test_an_untimed_run_that_is_stopped_while_it_sets_up_does_not_pass(stressd, plugin):
    site = plugin(
        "early",
        """
        import dataclasses, os, signal, time
        from stressd.workloads import memset

        def set_up(gpu, options):
            os.kill(os.getppid(), signal.SIGTERM)
            while not os.path.exists(os.path.join(os.path.dirname(__file__), "heard")):
                time.sleep(0.05)
            return memset.workload.set_up(gpu, options)

        workload = dataclasses.replace(memset.workload, name="early", set_up=set_up)
        """,
    )
    run = stressd("--workloads=early")
    until(lambda: "stopping" in run.err)
    (site / "heard").touch()
    report = run.expect(3).report
    assert report["reasons"] == ["the run was stopped before its load began"]
    assert report["gpus"][0]["verdict"] == "incomplete"


def test_a_signal_during_start_up_still_replaces_the_report(stressd, plugin):
    plugin(
        "early",
        """
        import dataclasses, os, signal
        from stressd.workloads.memset import workload
        os.kill(os.getpid(), signal.SIGTERM)
        workload = dataclasses.replace(workload, name="early")
        """,
    )
    report = stressd("--workloads=early").expect(3).report
    assert report["reasons"] == ["the run was stopped before its load began"]


def test_a_pause_is_no_fault_and_no_soak_time(stressd):
    limits = "--set=hang_timeout_seconds=3", "--set=stall_timeout_seconds=4"
    run = stressd("--workloads=memset,capture_modes", *limits).under_load()
    started, before = time.monotonic(), run.status["duration_seconds"]
    run.signal_group(signal.SIGSTOP)
    time.sleep(6)
    run.signal_group(signal.SIGCONT)
    checks = sum(run.metric("stressd_checks_total"))
    until(lambda: sum(run.metric("stressd_checks_total")) > checks)
    until(lambda: run.status["duration_seconds"] > before + 1)
    run.signal_group(signal.SIGINT)
    assert run.expect(0).report["duration_seconds"] - before < time.monotonic() - started - 3


def test_a_killed_run_leaves_no_pass_and_no_worker_but_keeps_its_failure(stressd, tmp_path):
    path = tmp_path / "yesterday.json"
    path.write_text('{"verdict": "pass"}')
    run = stressd(f"--report={path}", "--workloads=memset", "--inject=corrupt:after=3s")
    assert run.url
    assert json.loads(path.read_text())["verdict"] == "incomplete"
    until(lambda: json.loads(path.read_text())["failures"])
    (worker,) = run.workers()
    run.process.kill()
    until(lambda: process_state(worker) is None)
    assert json.loads(path.read_text())["verdict"] == "fail"


def test_closed_outputs_do_not_change_the_verdict(stressd):
    read, write = os.pipe()
    os.close(read)
    run = stressd("--duration=0.5s", "--workloads=memset", stdout=write, stderr=write)
    os.close(write)
    assert run.expect(0).report["verdict"] == "pass"


def test_a_log_that_nobody_reads_does_not_stop_the_run(stressd):
    read, write = os.pipe()
    os.write(write, bytes(fcntl.fcntl(write, fcntl.F_GETPIPE_SZ)))
    run = stressd("--duration=0.5s", "--workloads=memset", stderr=write)
    try:
        assert "Verdict: PASS" in run.expect(0).out
    finally:
        os.close(read)
        os.close(write)


def test_a_report_that_cannot_be_finished_is_no_pass(stressd, tmp_path):
    path = tmp_path / "taken.json"
    run = stressd(f"--report={path}", "--workloads=memset").under_load()
    run.signal_group(signal.SIGSTOP)
    path.unlink()
    path.mkdir()
    run.signal_group(signal.SIGCONT)
    run.signal_group(signal.SIGINT)
    assert "cannot write the report" in run.expect(3).out


def test_the_supervisor_never_loads_the_driver(stressd, backend):
    run = stressd(f"--backend={backend}", "--workloads=memset").under_load()
    libraries = Path(f"/proc/{run.process.pid}/maps").read_text()
    assert not any(name in libraries for name in ("libcuda", "libnvidia", "cuda/bindings"))
