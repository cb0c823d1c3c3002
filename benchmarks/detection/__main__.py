"""Prints the table of how soon stressd catches each fault. Exits with 1 if a target is missed."""

import math
import os
import random
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from benchmarks.detection import bad_unit, shim, table, upsets
from benchmarks.detection.messages import ORDER_VARIABLE, TARGETS, Answer, Ended, Order
from benchmarks.running import Running, running

_STOP_SECONDS = 60
_KINDS = {"upsets": upsets.KINDS, "units": bad_unit.UNITS, "lies": shim.LIES}
_SECONDS = click.FloatRange(0, 300, min_open=True)


@click.command()
@click.argument("groups", nargs=-1)
@click.option("--backend", default="cuda", type=click.Choice(["cuda", "sim"]))
@click.option("--gpu", default=0, type=click.IntRange(0), help="The card, by nvidia-smi index.")
@click.option(
    "--trials",
    type=click.IntRange(1, 10_000),
    help="The most for each kind. By default 100 upsets, 3 bad units or 5 lies.",
)
@click.option(
    "--seconds",
    default=120.0,
    type=_SECONDS,
    show_default=True,
    help="For each group, shared among its kinds. No trial begins after that.",
)
@click.option(
    "--patience",
    "patience_seconds",
    type=click.FloatRange(0, 120, min_open=True),
    help="Seconds until a trial is a miss. By default 10, 20 and 30 for the groups.",
)
@click.option(
    "--clean",
    "clean_seconds",
    default=10.0,
    type=click.FloatRange(0, 300),
    show_default=True,
    help="Seconds of load with nothing planted, which come first.",
)
@click.option("--upsets-at-once", default=8, type=click.IntRange(1, 64), show_default=True)
@click.option("--lie-one-in", default=1000, type=click.IntRange(1, 1 << 31), show_default=True)
@click.option(
    "--unit-one-in",
    default=1_000_000,
    type=click.IntRange(2, bad_unit.ONE_IN_MAX),
    show_default=True,
)
@click.option("--seed", type=click.IntRange(0, 2**53 - 1), help="For the faults and for stressd.")
@click.option(
    "--stressd",
    "arguments",
    multiple=True,
    metavar="ARGUMENT",
    help="One more for stressd, as in --stressd=--without=gemm.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write every trial here.",
)
def main(
    groups: tuple[str, ...],
    backend: str,
    gpu: int,
    seed: int | None,
    arguments: tuple[str, ...],
    json_path: Path | None,
    **options: Any,
) -> None:
    """Run stressd's burn-in against faults that it knows nothing of.

    GROUPS are upsets, units and lies, or some kinds of one, as in lies:short_copy,ignored_wait.
    By default all run, though the simulator has no units. `clean` alone plants nothing.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that stressd is ended too
    kinds, seed = _parse(groups, backend), random.getrandbits(32) if seed is None else seed
    if any(math.isnan(value or 0) for value in options.values()):
        raise click.UsageError("a time cannot be nan")
    if json_path and not (json_path.parent.is_dir() and os.access(json_path.parent, os.W_OK)):
        raise click.UsageError(f"--json cannot be written in {json_path.parent}")
    # A run that is stopped before its time does not measure speeds.
    command = f"--backend={backend}", f"--gpus={gpu}", f"--seed={seed}", "--duration=24h"
    answers: list[Answer] = []
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        order = Order(folder, kinds, seed, **options)
        if "lies" in kinds:
            shim.build(Path(folder))
        paths = str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        os.environ[ORDER_VARIABLE] = msgspec.json.encode(order).decode()
        with running(*command, *arguments) as stressd:
            print(table.HEADER, flush=True)
            for answer in _answers(order, stressd):
                answers.append(answer)
                if json_path:
                    record = {"order": order, "arguments": arguments, "answers": answers}
                    json_path.write_bytes(msgspec.json.encode(record, enc_hook=str))
                if not isinstance(answer, Ended):
                    rows.append(table.row_of(answer))
                elif answer.error:
                    sys.exit(f"The trials broke off: {answer.error}\n{stressd.log[-4000:]}")
                else:
                    stressd.process.terminate()
                    status = stressd.process.wait(_STOP_SECONDS)
                    rows.append(table.status_row(status, answer.failures))
                print(rows[-1], flush=True)
    sys.exit(not all(row.met for row in rows))


def _parse(groups: tuple[str, ...], backend: str) -> dict[str, list[str]]:
    usable = [group for group in TARGETS if (backend, group) != ("sim", "units")]
    kinds: dict[str, list[str]] = {}
    for text in (it for it in groups or usable if it != "clean"):
        group, _, names = text.partition(":")
        if group not in usable:
            raise click.UsageError(f"{text!r} is not one of clean, {', '.join(usable)}")
        known = _KINDS[group]
        named = list(filter(None, names.split(","))) or known
        kinds[group] = list(dict.fromkeys([*kinds.get(group, ()), *named]))
        if unknown := ", ".join(it for it in kinds[group] if it not in known):
            raise click.UsageError(f"{group} has no {unknown}, but only {', '.join(known)}")
    return kinds


def _answers(order: Order, stressd: Running) -> Iterator[Answer]:
    """Each as it comes, up to the last."""
    count, answer = 0, None

    def unread() -> list[bytes]:
        return order.answers.read_bytes().split(b"\n")[count:-1] if order.answers.exists() else []

    while not isinstance(answer, Ended):
        answer = msgspec.json.decode(stressd.until(unread)[0], type=Answer)
        count += 1
        yield answer


main()
