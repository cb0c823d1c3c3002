"""A worker's life: read the order, open the GPU, run every workload at once, close, exit."""

import contextlib
import os
import sys
import threading
from concurrent import futures
from typing import NoReturn

import msgspec

from stressd import protocol
from stressd.catalog import Catalog
from stressd.errors import Unusable
from stressd.gpu.backend import Backend
from stressd.gpu.board import Board
from stressd.gpu.context import Context
from stressd.gpu.loop import Race
from stressd.gpu.python_loop import PythonRace
from stressd.worker import tuning
from stressd.worker.faults import FaultQueue
from stressd.worker.reporter import Reporter
from stressd.worker.runner import Runner

_REPORT_INTERVAL_SECONDS = 0.5


def main(pipe: int) -> NoReturn:
    tuning.before_start()
    line = sys.stdin.buffer.readline(protocol.LINE_BYTES_MAX)
    if not line:
        os._exit(1)
    order = msgspec.json.decode(line, type=protocol.Order)
    stop = threading.Event()
    threading.Thread(target=_listen, args=(stop,), daemon=True).start()
    board, writer = Board(order.board_descriptor), os.fdopen(pipe, "wb")

    def send(message: protocol.Message) -> None:
        try:
            writer.write(msgspec.json.encode(message) + b"\n")
            writer.flush()
        except BrokenPipeError:
            os._exit(1)

    # Not sys.exit: after a fatal error, other lanes may never come back from the driver.
    reporter = Reporter(send, board, on_fatal=lambda: os._exit(protocol.EXIT_EXPLAINED))
    try:
        context = Context(_open_backend(order.simulated_gpus), board, _choose_loop())
        if order.soak is None:
            _survey(context, reporter)
        else:
            _soak(context, order.soak, reporter, stop)
    except Exception as error:
        reporter.blame(error, abandoned=True)
        os._exit(protocol.EXIT_EXPLAINED)
    reporter.send(protocol.Done())
    os._exit(0)


def _listen(stop: threading.Event) -> None:
    while sys.stdin.buffer.readline(64):
        stop.set()
    os._exit(1)


def _open_backend(simulated_gpus: int) -> Backend:
    if simulated_gpus:
        from stressd.gpu.sim import SimBackend
        from stressd.gpu.sim.driver import Driver

        return SimBackend(Driver(simulated_gpus))
    from stressd.gpu.cuda import CudaBackend

    return CudaBackend()


def _choose_loop() -> type[Race]:
    if os.environ.get("STRESSD_LOOP") != "python":
        with contextlib.suppress(ImportError):
            from stressd.gpu import native_loop

            native_loop.watch_faults()
            return native_loop.NativeRace
    return PythonRace


def _survey(context: Context, reporter: Reporter) -> None:
    gpus = context.survey()
    indices = context.backend.indices()
    if not all(gpu.pci_address in indices for gpu in gpus):
        # Without NVML, number them as it would: in PCI order.
        addresses = sorted({*indices, *(gpu.pci_address for gpu in gpus)})
        indices = {address: index for index, address in enumerate(addresses)}
    gpus = [msgspec.structs.replace(gpu, index=indices[gpu.pci_address]) for gpu in gpus]
    reporter.send(protocol.Found(gpus, list(indices), context.backend.versions()))


def _soak(context: Context, soak: protocol.Soak, reporter: Reporter, stop: threading.Event) -> None:
    context.open(soak.uuid)
    catalog = Catalog({name: assignment.target for name, assignment in soak.workloads.items()})
    faults = FaultQueue(soak.faults, context, reporter)
    runners = [
        Runner(catalog.load(name), assignment, soak.seed, context, reporter, faults)
        for name, assignment in soak.workloads.items()
    ]
    # One thread for each runner, and always the same one: the context is current on it.
    threads = {runner: futures.ThreadPoolExecutor(1) for runner in runners}
    prepared = [threads[runner].submit(runner.prepare) for runner in runners]
    runners = [runner for runner, ready in zip(runners, prepared, strict=True) if ready.result()]
    reporter.flush()
    if not runners:
        raise Unusable("no selected workload can run")

    tuning.before_load()
    context.crowded = sum(runner.lane_count for runner in runners) > soak.cores
    reporter.send(protocol.Loaded(context.race.name, context.backend.versions()))
    faults.start()
    soaking = {threads[runner].submit(runner.soak, stop) for runner in runners}
    while soaking:
        done, soaking = futures.wait(soaking, _REPORT_INTERVAL_SECONDS)
        reporter.flush()
        for future in done:
            future.result()
    context.close()
