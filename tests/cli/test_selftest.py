import pytest

from support.command import once
from support.rig import EVERY_CASE

PLUGIN = """
    import numpy as np
    from stressd.api import Case, Workload

    rounds = iter(range(10**9))

    def play(round):
        (lane,) = round.lanes(1)
        seen, buffer = round.pinned(8, np.uint8, 0), round.device(8)
        lane.call("cuMemsetD8Async", buffer, 7, 8, lane.stream)
        lane.call("cuMemcpyDtoHAsync", seen, buffer, 8, lane.stream)
        lane.wait()
        {mark}
        yield
        {check}

    workload = Workload(name="own", help="", cases=[Case("only", "", play)])
"""
COLD = "lane.expect('it', seen, 7 if next(rounds) else 8)"


def selftest(rig, *arguments, backend="sim"):
    return once("selftest", f"--backend={backend}", f"--set=sim.rig={rig}", *arguments)


@pytest.mark.long
def test_every_case_catches_its_fault_and_nothing_is_stored(rig, backend, tmp_path):
    result = selftest(rig, "--set=sim.gpus=2", backend=backend)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    caught = {(row[0], row[1]) for row in rows if row[2:3] == ["caught"]}
    skipped = {("vram", "hammer"), *[("transfers", "peer")] * (backend == "cuda")}
    assert set(EVERY_CASE) - caught <= skipped
    assert ("simulated" in result.stdout.splitlines()[-1]) == (backend == "sim")
    assert not (tmp_path / "state").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("mark", "check", "statuses", "text", "outcome"),
    [
        ("lane.mark(seen)", "lane.expect('it', seen, 7)", (0, 0), "1 of 1 caught", "caught"),
        ("lane.mark(seen)", "lane.count(1)", (1, 3), "MISSED", "missed"),
        ("", "lane.expect('it', seen, 7)", (1, 0), "it marks no data", "not_planted"),
        (
            "lane.mark(seen)",
            "lane.expect('it', seen, 8)",
            (1, 1),
            "without a planted",
            "not_played",
        ),
        ("1 / 0", "", (3, 3), "ZeroDivisionError", "not_played"),
        ("lane.mark(seen)", "1 / 0", (3, 3), "not run", "not_played"),
        ("lane.mark(seen)", COLD, (1, 1), "without a planted", "caught"),
    ],
    ids=["sound", "blind", "unmarked", "always fails", "broken", "broken check", "a cold card"],
)
def test_a_plug_in_in_the_self_test_and_in_a_run(
    stressd, plugin, rig, mark, check, statuses, text, outcome
):
    plugin("own", PLUGIN.format(mark=mark, check=check))
    result = selftest(rig, "--workloads=own")
    assert (result.returncode, text in result.stdout) == (statuses[0], True), result.stdout
    run = stressd("--workloads=own", "--duration=0.5s").expect(statuses[1])
    (gpu,) = run.report["gpus"]
    assert gpu["workloads"]["own"]["self_check"]["outcome"] == outcome
    assert (gpu["faults_injected"], run.report["injected"]) == (0, False)
    assert bool(gpu["failures"]) == (statuses[1] == 1)


@pytest.mark.long
def test_no_gpu_is_no_pass(rig, monkeypatch):
    assert selftest(rig, "--set=inject=corrupt").returncode == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert selftest(rig).returncode == 3
