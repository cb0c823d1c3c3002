"""The soak itself: choose the GPUs, keep each under load, and run the clock."""

import math

import structlog
import trio

from stressd.durations import format_duration
from stressd.options import Machine
from stressd.results.evidence import GpuEvidence, Injection, WorkloadEvidence
from stressd.results.identity import GpuIdentity
from stressd.results.tally import CaseTally, Tally
from stressd.settings import Settings
from stressd.supervisor import discovery
from stressd.supervisor.host import Host
from stressd.supervisor.keeper import Keeper
from stressd.supervisor.recorder import Recorder

log = structlog.get_logger()
_TICK_SECONDS = 0.25


async def soak(recorder: Recorder, host: Host) -> None:
    evidence, settings, stop = recorder.evidence, recorder.settings, recorder.stop
    found = await discovery.discover(recorder)
    if stop.requested.is_set():
        recorder.problem("the run was stopped before its load began")
    if not found or not found.gpus or stop.requested.is_set():
        return
    evidence.versions |= found.versions
    evidence.gpus = _enrol(discovery.select(found.gpus, settings.gpus), settings)
    for problem in discovery.missing(found, settings, host, real=not evidence.simulated):
        recorder.problem(problem)

    cores = max(1, host.usable_cores() // len(evidence.gpus))
    machine = Machine(cores, evidence.simulated)
    options = {name: each.options_on(machine) for name, each in settings.selections.items()}
    for name, selection in settings.selections.items():
        evidence.settings[name] = {"cases": list(selection.cases), **options[name]}
    for gpu in (each.identity for each in evidence.gpus):
        log.info("testing", gpu=gpu.index, name=gpu.name, uuid=gpu.uuid)

    keepers = [Keeper(gpu, options, cores, recorder) for gpu in evidence.gpus]
    async with trio.open_nursery() as timing:
        timing.start_soon(_keep_time, keepers, recorder)
        async with trio.open_nursery() as keeping:
            for keeper in keepers:
                keeping.start_soon(keeper.run)
        timing.cancel_scope.cancel()


def _enrol(identities: list[GpuIdentity], settings: Settings) -> list[GpuEvidence]:
    gpus = {
        identity: GpuEvidence(
            identity,
            {
                name: WorkloadEvidence(Tally({case: CaseTally() for case in selection.cases}))
                for name, selection in settings.selections.items()
            },
        )
        for identity in identities
    }
    for fault in settings.inject:
        targets = discovery.pick(fault.gpu, identities, "selected GPU") if fault.gpu else identities
        gpus[targets[0]].injections.append(Injection(fault))
    return list(gpus.values())


async def _keep_time(keepers: list[Keeper], recorder: Recorder) -> None:
    """The clock starts with the last GPU's load, so that each gets the whole duration."""
    evidence, settings, stop = recorder.evidence, recorder.settings, recorder.stop
    for keeper in keepers:
        await keeper.settled.wait()
    duration, start = settings.duration or math.inf, trio.current_time()
    if evidence.loop and not stop.requested.is_set():
        until = format_duration(duration) if settings.duration else "until stopped"
        log.info("the load has started", duration=until, workloads=",".join(settings.selections))
    while not stop.requested.is_set():
        with trio.move_on_after(min(_TICK_SECONDS, duration - evidence.soak_seconds)):
            await stop.requested.wait()
        evidence.soak_seconds = min(trio.current_time() - start, duration)
        if evidence.soak_seconds == duration:
            # A call that is in flight now must get its chance to prove a hang.
            stop.request(settings.hang_timeout_seconds + settings.stop_timeout_seconds)
