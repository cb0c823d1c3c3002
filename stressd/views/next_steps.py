"""What to do about a suspect, with the command for it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stressd.model.failure import Failure
from stressd.model.parts import ON_THE_CARD, Part
from stressd.model.report import Gpu, Report

_AROUND_IT: dict[str, str] = {
    Part.CARD_OR_SLOT: "reseat the card and its power cables",
    Part.COOLING: "check its fans, airflow and heat sink",
    Part.POWER: "check its power cables and supplies",
    Part.LINK: "reseat the card and its riser",
    Part.SPEED: "check its clocks, cooling and slot",
    Part.HOST: "test the host's own memory",
    Part.PEER_LINK: "swap it with a third card, to see which end is at fault",
    Part.NVLINK: "check Fabric Manager, and reseat the card or its bridge",
    Part.GPU_LINKS: "run `stressd doctor`, and reseat the cards or their bridges",
}


@dataclass(frozen=True)
class Invocation:
    """How the run was started."""

    arguments: Sequence[str] = ()
    """A retest repeats them all: without its twins or its settings, a bad card could pass."""
    users_state_dir: Path | None = None
    """Unless it ran as root."""


def steps(
    report: Report, gpu: Gpu | None, part: str, failure: Failure | None, invocation: Invocation
) -> Iterator[str]:
    """Each step, and then its command, indented. `gpu` is the card that may be returned."""
    package = _package(report, gpu, invocation) if gpu and part != Part.HOST else None
    again = _command(*invocation.arguments)
    if package and part in ON_THE_CARD:
        yield from ("Next, before any restart, make the package for its return:", package)
    elif part in _AROUND_IT:
        if package:  # a restart or a move loses the host's logs
            yield from ("Next, keep the evidence, in case the fault stays with the card:", package)
        yield from (f"{'Then' if package else 'Next,'} {_AROUND_IT[part]}, and test again:", again)
    elif part == Part.NETWORK:
        yield "Next, check the network cards, cables and ports of the hosts that are named. To see"
        yield "the whole job, gather its reports in one folder and run:"
        yield _command("fleet", "DIR")
    elif part == Part.SETUP:
        yield from ("Next, change the host or the settings as it says, and test again:", again)
    else:
        if failure and failure.bundle and failure.round is not None:
            yield from _for_a_round(report, failure)
        else:
            yield from ("Next, keep the driver's log:", "  sudo nvidia-bug-report.sh")
            yield from ("Then see whether it comes back:", again)
        if package:
            yield from ("If only this card fails, make the package for its return:", package)


def _package(report: Report, gpu: Gpu, invocation: Invocation) -> str:
    arguments = "rma", report.run_id, "--gpu", str(gpu.index)
    if report.is_simulated or not invocation.users_state_dir:
        return about(report, *arguments)
    # The host's logs need root, who has another PATH and another state folder.
    folder = f"--state-dir={invocation.users_state_dir}"
    return f'  sudo "$(which stressd)" {shlex.join([*arguments, folder])}'


def _for_a_round(report: Report, failure: Failure) -> Iterator[str]:
    if failure.workload == "programs" and failure.kind != "fatal":
        yield from ("Next, shrink it to a C file for NVIDIA:", about(report, "reduce", failure.id))
        return
    # The call that reports a lost context is often not the one that lost it.
    beside = ["--beside"] * (failure.kind == "fatal")
    yield "Next, see how often it comes back, here and with --gpus on another card:"
    yield about(report, "replay", failure.id, "--repeat", "1000", *beside)


def about(report: Report, *arguments: str) -> str:
    """A command that finds something of this run by its id."""
    folder = report.config.state_dir
    return _command(*arguments, *([f"--state-dir={folder}"] if folder else []))


def _command(*arguments: str) -> str:
    return f"  {shlex.join(['stressd', *arguments])}"
