"""Every SM's arithmetic units and storage, against known answers. A failure names the SM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from stressd.api import Array, Attribute, Case, Lane, Play, Round, Skip, Workload, option

from .lib import sm_chains, sm_storage
from .lib.sm_chains import BLOCK, CHAINS, CHAINS_KERNEL, SETS, SMS_MAX, Chain
from .lib.sm_storage import CHECKS, MAKE_TABLE, STORAGE, Storage


@dataclass(frozen=True)
class Options:
    launches: int = option(8, "Launches in a round.", low=1, high=256, simulated=1)
    repeats: int = option(
        32,
        "Chains that each thread runs in a launch. The passes over storage scale with it.",
        low=SETS,
        high=256,
        simulated=SETS,
    )


def arithmetic(round: Round[Options], chain: Chain) -> Play:
    (lane,), kind = round.lanes(1), CHAINS.index(chain)
    grid = sm_chains.BLOCKS_PER_SM * sms_with(round, chain.capability)
    inputs = round.rng.integers(1 << 32, size=(SETS, BLOCK), dtype=np.uint32)
    expected = sm_chains.answers(kind, inputs)
    table = round.pinned((2, SETS, BLOCK), np.uint32, [inputs, expected])
    explain = partial(sm_chains.report_wrong_sms, lane, chain.name, expected)
    records_at, records = records_by_sm(round, lane, grid, sm_chains.RECORD, explain)
    table_at = round.device(table.nbytes)
    expected_at = table_at + inputs.nbytes

    lane.call("cuMemcpyHtoDAsync", table_at, table, table.nbytes, lane.stream)
    lane.mark_device(expected_at, expected.nbytes)
    arguments = kind, table_at, expected_at, round.options.repeats, records_at
    launch = partial(lane.launch, CHAINS_KERNEL, grid, BLOCK, *arguments)
    yield from on_every_sm(round, lane, launch, grid, records)


def storage(round: Round[Options], kind: Storage) -> Play:
    (lane,), key = round.lanes(1), int(round.rng.integers(1 << 32))
    grid = sm_storage.BLOCKS_PER_SM * sms_with(round, kind.capability)
    size_bytes = kind.table_bytes(round.gpu)
    table = round.device(size_bytes), size_bytes // 4, key
    explain = partial(sm_storage.report_wrong_words, lane, kind.name, key, table[0])
    records_at, records = records_by_sm(round, lane, grid, sm_storage.RECORD, explain)

    lane.launch(MAKE_TABLE, grid, BLOCK, *table, key, records_at)
    lane.mark_device(table[0], size_bytes)
    arguments = *table, round.options.repeats, records_at
    shared = size_bytes if kind.table_bytes is sm_storage.shared_bytes else 0
    launch = partial(
        lane.launch, CHECKS[kind.name], grid, kind.block, *arguments, shared_bytes=shared
    )
    yield from on_every_sm(round, lane, launch, grid, records)


def sms_with(round: Round[Options], capability: int) -> int:
    if round.gpu.architecture() < capability:
        raise Skip(f"it needs compute capability {capability / 10}")
    return round.gpu.attribute(Attribute.MULTIPROCESSOR_COUNT)


def records_by_sm(
    round: Round[Options],
    lane: Lane,
    grid: int,
    dtype: np.dtype[np.void],
    explain: Callable[[Array], None],
) -> tuple[int, Array]:
    sms = round.gpu.attribute(Attribute.MULTIPROCESSOR_COUNT)
    launched = grid * round.options.launches

    def explain_if_sound(records: Array) -> None:
        if are_spoiled(records, sms, launched):
            lane.fail(
                "the records of the SMs",
                expected="only those of the blocks that were launched",
                actual="others too",
                details={"part": "driver"},
            )
        else:
            explain(records)

    return round.findings(lane, SMS_MAX, explain_if_sound, dtype=dtype)


def are_spoiled(records: Array, sms: int, launched: int) -> bool:
    """The driver clears and fetches them, so what the blocks cannot explain blames no SM."""
    # CUDA allows gaps in the numbers of SMs, so one past their count may have run blocks.
    unused = records[sms:][records["blocks"][sms:] == 0]
    return bool(unused.view(np.uint32).any() or records["blocks"].sum() > launched)


def on_every_sm(
    round: Round[Options], lane: Lane, launch: Callable[[], object], grid: int, records: Array
) -> Play:
    launches, sms = round.options.launches, round.gpu.attribute(Attribute.MULTIPROCESSOR_COUNT)
    with lane.repeat(launches):
        launch()
        lane.wait()
        lane.pause_point()
    yield
    if are_spoiled(records, sms, grid * launches):
        return  # records_by_sm fails the round
    ran, blocks = np.flatnonzero(records["blocks"]), records["blocks"].sum(keepdims=True)
    lane.expect("the blocks that ran", blocks, grid * launches, checks=launches)
    round.reached(ran, of=sms)
    round.state.update(ran.tolist())
    round.note(sms_covered=len(round.state), sms_on_the_card=sms)


workload = Workload(
    name="sm_check",
    help="The arithmetic units and storage of every SM, against known answers.",
    key_calls=["cuLaunchKernel"],
    options=Options,
    kernels=[CHAINS_KERNEL, MAKE_TABLE, *CHECKS.values()],
    set_up=lambda *_: set(),  # the SMs that have been reached
    device_bound=True,
    hardware=True,
    cases=[
        *(Case(each.name, each.help, partial(arithmetic, chain=each)) for each in CHAINS),
        *(Case(each.name, each.help, partial(storage, kind=each)) for each in STORAGE),
    ],
)
