"""`make detection`, with the real stressd on the simulator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.detection.shim import LIES


@pytest.fixture
def detect(tmp_path, rig):
    """Gives the finished command, and the trials of each kind."""

    def run(*arguments):
        path = tmp_path / "trials.json"
        command = [sys.executable, "-m", "benchmarks.detection", "--backend=sim", "--clean=0.5"]
        command += ["--seed=1", f"--json={path}", f"--stressd=--set=sim.rig={rig}", *arguments]
        root = Path(__file__).parents[2]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=170)
        answers = json.loads(path.read_text())["answers"] if path.exists() else []
        return done, {it["kind"]: it["trials"] for it in answers if it["type"] == "Tried"}

    return run


def assert_passes_clean_and_fails_with_faults(done):
    assert "| No failure | 0 failures" in done.stdout, done.stderr
    assert "| 1 if anything failed | It was 1," in done.stdout, done.stderr


@pytest.mark.long
def test_every_lie_is_caught(detect):
    options = "--trials=1", "--lie-one-in=3", "--patience=20", "--stressd=--profile=driver"
    done, trials = detect("lies", *options)
    assert_passes_clean_and_fails_with_faults(done)
    assert tuple(trials) == LIES
    assert [kind for kind, (trial,) in trials.items() if not trial["caught_by"]] == []
    for (trial,) in trials.values():
        assert "{workload}/{case}".format(**trial["caught_by"]) in trial["detail"]["lied_to"]


@pytest.mark.long
def test_upsets_are_caught_where_they_were_put(detect):
    options = "--trials=6", "--patience=10"
    done, trials = detect("upsets", *options, "--stressd=--workloads=vram")
    assert_passes_clean_and_fails_with_faults(done)
    assert {kind: len(each) for kind, each in trials.items()} == {"flipped_bit": 6, "stuck_bit": 6}
    # A flip between a word's last read and a copy over it is lost, so not all need be caught.
    for each in trials.values():
        caught = [trial for trial in each if trial["caught_by"]]
        assert len(caught) >= 4
        for trial in caught:
            bits = trial["caught_by"]["details"]["differing_bits"]
            assert int(bits, 16) == 1 << trial["detail"]["bit"]


@pytest.mark.long
def test_a_lie_that_is_never_reached_misses_its_target(detect):
    options = "--patience=0.5", "--stressd=--workloads=memset"
    done, _ = detect("lies:lost_graph_launch", "lies:lost_graph_update", *options)
    assert done.returncode == 1
    assert done.stdout.count("**missed**") == 2
    assert done.stdout.count("**missed** | 0 lies in 0 calls; never reached") == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("units", "'units' is not one of clean, upsets, lies"),
        ("clean:x", "'clean:x' is not one of"),
        ("lies:nope", "lies has no nope, but only dropped_memset"),
        ("--seconds=nan", "a time cannot be nan"),
        ("--json=missing/trials.json", "--json cannot be written in missing"),
        ("--json=Makefile/trials.json", "--json cannot be written in Makefile"),
        ("--unit-one-in=1", "1 is not in the range 2<=x<=100000000"),
    ],
)
def test_bad_arguments_are_refused_before_the_load(detect, argument, message):
    done, _ = detect(argument)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
