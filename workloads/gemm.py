"""cuBLASLt matrix products at the card's power limit, each checked against an exact answer.

Products of small whole numbers have no rounding, so keyed checksums of the rows and columns, worked
out in integers from the inputs' keys, say exactly what every product must be. See gemm_kernels.cu.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from stressd.api import (
    OUT,
    Argument,
    Array,
    Case,
    EventFlag,
    Gpu,
    Lane,
    Play,
    Round,
    Skip,
    Unusable,
    Workload,
    each,
    option,
    rows,
)

from .lib import held
from .lib.gemm_kernels import (
    CHECKSUM,
    COMPARE,
    FILL,
    KERNELS,
    MATCH,
    PROJECT,
    STORED,
    WEIGH,
    Element,
    inputs,
)
from .lib.gemm_plans import FORMATS, Format, Plan, Planner, rows_of, shape_of

LANES = 2  # so that one's product runs while the other's is being checked and waited for
BLOCK = 256
WORKSPACE_BYTES = 32 << 20
ROWS_PER_TIMED_PRODUCT = 256  # so that a small card, which may be very slow, queues fewer
POISON = 0xA5


@dataclass(frozen=True)
class Options:
    size: int = option(
        0,
        "Rows of a product, rounded down to a multiple of 128; fewer for FP32 and FP64. "
        "With 0, it suits the card.",
        low=0,
        high=16384,
        simulated=128,
    )
    terms: int = option(
        0,
        "Terms in each cell's sum, rounded likewise. With 0, as many as a stated size has rows.",
        low=0,
        high=32768,
        simulated=256,
    )
    products: int = option(
        48, "Products for each of the two lanes in a round.", low=2, high=256, simulated=2
    )
    overlap: bool = option(
        False, "Let the two lanes' products run at the same time. That takes more energy for each."
    )


@dataclass
class State:
    handle: int
    plans: dict[Format, Plan]
    timed: Plan
    """Square, and of the size that the floors are for."""
    inputs: list[held.Buffer]
    outputs: list[held.Buffer]
    reference: held.Buffer
    workspaces: list[int]
    workspace_bytes: int
    events: list[int]
    """The end of each lane's latest product."""
    overlap: bool

    @property
    def buffers(self) -> list[held.Buffer]:
        return [*self.inputs, *self.outputs, self.reference]


def set_up(gpu: Gpu, options: Options) -> State:
    workspace_bytes = 4096 if gpu.simulated else WORKSPACE_BYTES
    planner = Planner(gpu, workspace_bytes)
    formats = [each for each in FORMATS if gpu.architecture() >= each.capability]
    plans = {
        format: planner.plan(format, *shape_of(gpu, format, options.size, options.terms))
        for format in formats
    }
    fastest = formats[0]  # BF16, or else FP16, or else FP32
    n = rows_of(gpu, fastest, 128 if gpu.simulated else 0)
    timed = planner.plan(fastest, n, n)
    input_bytes = max(plan.input_bytes for plan in (timed, *plans.values()))
    output_bytes = max(plan.output_bytes for plan in plans.values())
    return State(
        planner.handle,
        plans,
        timed,
        [held.Buffer(gpu, input_bytes) for _ in "ab"],
        [held.Buffer(gpu, max(output_bytes, timed.output_bytes)) for _ in range(LANES)],
        held.Buffer(gpu, output_bytes),
        [gpu.get("cuMemAlloc", OUT, workspace_bytes) for _ in range(LANES)],
        workspace_bytes,
        [gpu.get("cuEventCreate", OUT, EventFlag.DISABLE_TIMING) for _ in range(LANES)],
        options.overlap,
    )


def input_limit(format: Format, terms: int, capability: int) -> int:
    """The largest inputs for which every partial sum is exact, in whatever order they are added."""
    if format.inputs is Element.INT8:
        return 127
    if format.inputs is Element.FP8:
        # Tensor cores may keep only 14 bits of a sum. Hopper's are emptied every 128 terms.
        return 7 if capability == 90 else min(max(math.isqrt(2**13 // terms), 1), 7)
    return min(math.isqrt(2**24 // terms), 256)


def plan_for(round: Round[Options], format: Format) -> Plan:
    if format not in round.state.plans:
        raise Skip(f"cards of this compute capability have no {format.name} products")
    plan: Plan = round.state.plans[format]
    return plan


def multiply(lane: Lane, state: State, plan: Plan, output: int, alpha: Argument) -> None:
    if plan.algorithm is None:
        raise Unusable(
            f"cuBLAS offers no {plan.format.name} product without a known bug, though the card "
            "has that format; upgrade cuBLAS, or leave the case out of gemm.cases"
        )
    (a, b), zero = state.inputs, np.zeros(1, np.uint64)
    operands = a.address, plan.input_layout, b.address, plan.input_layout
    result = output, plan.output_layout
    # A product's blocks share their inputs in the L2 cache only if they all start together.
    if not state.overlap:
        lane.call("cuStreamWaitEvent", lane.stream, state.events[1 - lane.index], 0)
    lane.call(
        "cublasLtMatmul",
        *(state.handle, plan.operation, alpha, *operands, zero, *result, *result, plan.algorithm),
        *(state.workspaces[lane.index], state.workspace_bytes, lane.stream),
    )
    lane.call("cuEventRecord", state.events[lane.index], lane.stream)


@contextmanager
def fresh_matrices(
    round: Round[Options], lanes: list[Lane], plan: Plan, limit: int
) -> Iterator[tuple[Array, held.Watch]]:
    """New inputs, and outputs that no product could equal. Gives the keys of A and B."""
    state, keys = round.state, round.rng.integers(1 << 32, size=LANES)
    watches = [held.Watch(round, lane) for lane in lanes]
    with ExitStack() as stack:
        for lane, watch, key in zip(lanes, watches, keys, strict=True):
            matrix, output = state.inputs[lane.index], state.outputs[lane.index]
            if plan.format is state.timed.format:  # now and then, what no product uses too
                for buffer in state.buffers[lane.index :: LANES]:
                    watch.read(buffer)
            with watch.overwriting(matrix, plan.input_bytes):
                filled = plan.format.inputs, matrix.address, plan.n * plan.terms, key, limit
                lane.launch(FILL, held.grid_for(round), BLOCK, *filled)
            stack.enter_context(watch.overwriting(output, plan.output_bytes))
            words = plan.output_bytes // 4
            lane.call("cuMemsetD32Async", output.address, 0x7FFFFFFF, words, lane.stream)
        yield keys, watches[0]


def mark_a_cell(round: Round[Options], lane: Lane, plan: Plan) -> None:
    """Without the byte that has its sign, since -0 is as right as 0."""
    size, cell = STORED[plan.format.output].itemsize, int(round.rng.integers(plan.n**2))
    lane.mark_device(round.state.outputs[lane.index].address + size * cell, size - 1)


def exact(round: Round[Options], format: Format) -> Play:
    yield from exact_products(round, plan_for(round, format), round.options.products)


def speed(round: Round[Options]) -> Play:
    plan = round.state.timed
    yield from exact_products(round, plan, 2, timed=max(plan.n // ROWS_PER_TIMED_PRODUCT, 2))


def exact_products(round: Round[Options], plan: Plan, count: int, *, timed: int = 0) -> Play:
    state, format, n, terms = round.state, plan.format, plan.n, plan.terms
    lanes, limit = round.lanes(LANES), input_limit(format, terms, round.gpu.architecture())
    # Each product is the negative of the last, so one that is not written cannot pass.
    signs = (-1) ** np.arange(count)
    alphas = signs.astype(STORED[format.output])[:, None]
    with fresh_matrices(round, lanes, plan, limit) as (keys, _):
        weight_key, sample = round.rng.integers(1 << 32), int(round.rng.integers(n * n))
        expected_at = round.device(8 * n)
        for lane in lanes:
            # Lane 0 weighs B's rows and projects A onto that, for the sums of the product's rows.
            own, other, vector = lane.index, 1 - lane.index, round.device(4 * terms)
            lane.call("cuMemsetD32Async", vector, 0, terms, lane.stream)
            weights, sums_at = weight_key + other * n, expected_at + 4 * n * own
            lane.launch(
                WEIGH, (terms // 128, 64), 128, vector, n, terms, keys[other], limit, weights
            )
            lane.launch(PROJECT, n // 8, BLOCK, sums_at, terms, keys[own], limit, vector)
            lane.wait()
            lane.barrier()

        for lane in lanes[:1] if timed else lanes:
            output, sums = state.outputs[lane.index].address, round.device(8 * n)
            explain = partial(report_wrong_product, lane, plan, keys, limit, sample)
            report = round.findings(lane, (count, 5), explain, fill=POISON)
            round.defer(partial(expect_checked, lane, plan, report.found))
            product = format.output, output, n

            lane.call("cuMemsetD32Async", sums, 0, 2 * n, lane.stream)
            # Of the timed products, it is the last that is checked.
            with lane.timed(timed, plan.flops) if timed else nullcontext():
                multiply(lane, state, plan, output, alphas[0])
            mark_a_cell(round, lane, plan)
            # Each pass checks one product and starts the next, so the GPU has work during the wait.
            for part in (slice(0, -1), slice(-1, None)):
                with lane.repeat(len(signs[part])):
                    lane.launch(CHECKSUM, n * n // (128 * 32 * 4), 128, *product, weight_key, sums)
                    answer: tuple[Argument, ...] = expected_at, each(signs[part]), *keys, limit
                    place = each(report.places[part])
                    lane.launch(COMPARE, 1, 1024, *product, sums, *answer, terms, sample, place)
                    if part.stop:
                        lane.wait()
                        lane.pause_point()
                        multiply(lane, state, plan, output, rows(alphas[1:]))
    yield


def expect_checked(lane: Lane, plan: Plan, report: Array) -> None:
    lane.count(flops=plan.flops * len(report))
    lane.expect(f"whether each {plan.format.name} product was checked", was_written(report), True)


def was_written(report: Array) -> Array:
    return np.asarray((report.view(np.uint8) != POISON).any(axis=1))


def report_wrong_product(
    lane: Lane, plan: Plan, keys: Array, limit: int, sample: int, report: Array
) -> None:
    format, n, signs = plan.format, plan.n, (-1) ** np.arange(len(report))

    def answer_at(cell: int) -> int:
        j, i = divmod(int(cell), n)
        row_a, row_b = (
            inputs(key, limit, row * plan.terms + np.arange(plan.terms))
            for key, row in zip(keys, (i, j), strict=True)
        )
        return int(row_a @ row_b)

    # The host works one cell out for itself, in case the GPU is wrong in the same way twice.
    cells, sampled = (as_values(report[:, column], format) for column in (3, 4))
    wrong = report[:, :2].any(axis=1) | (sampled != signs * answer_at(sample))
    numbers = np.flatnonzero(wrong & was_written(report))
    for number in numbers[:1]:
        wrong_rows, wrong_columns, cell, *_ = map(int, report[number])
        place, actual = (cell, cells[number]) if cell < n * n else (sample, sampled[number])
        expected = signs[number] * answer_at(place)
        if actual == expected:
            expected, actual = "right sums of its rows and columns", "wrong ones"
        lane.fail(
            f"a {format.name} product of size {n}",
            operation=number,
            offset=place,
            expected=str(expected),
            actual=str(actual),
            differing=report[numbers, :2].max(axis=1).clip(1, n).sum(),
            details={
                "part": "chip",
                "row": place % n,
                "column": place // n,
                "wrong_rows": min(wrong_rows, n),
                "wrong_columns": min(wrong_columns, n),
            },
        )


def repeated(round: Round[Options], format: Format) -> Play:
    """Whole numbers leave the low mantissa bits at zero. Floats have only each other to go by."""
    state, plan, count = round.state, plan_for(round, format), round.options.products // 2
    leader, _ = lanes = round.lanes(LANES)
    n, one, reference = plan.n, np.ones(1, STORED[format.output]), state.reference.address
    what = f"a repeat of a {format.name} product of size {n}"
    with fresh_matrices(round, lanes, plan, 0) as (_, leaders_watch):
        with leaders_watch.overwriting(state.reference, plan.output_bytes):
            leader.call("cuMemsetD8Async", reference, 0xFF, plan.output_bytes, leader.stream)
            for lane in lanes:
                lane.wait()
                lane.barrier()
            multiply(leader, state, plan, reference, one)
        leader.wait()
        for lane in lanes:
            output = state.outputs[lane.index].address
            explain = partial(report_wrong_repeat, lane, what, n)
            report = round.findings(lane, (count, 6), explain)
            multiply(lane, state, plan, output, one)
            lane.barrier()
            mark_a_cell(round, lane, plan)
            match = partial(lane.launch, MATCH, held.grid_for(round), BLOCK, format.output, output)
            if count > 1:
                with lane.repeat(count - 1):
                    match(reference, n, each(report.places[:-1]))
                    lane.wait()
                    lane.pause_point()
                    multiply(lane, state, plan, output, one)
            match(reference, n, report.places[-1])
            lane.count(flops=plan.flops * count)
            compared = report.found[:, 0]
            round.defer(partial(lane.expect, f"the cells compared in {what}", compared, n * n))
    yield


def report_wrong_repeat(lane: Lane, what: str, n: int, report: Array) -> None:
    for number in np.flatnonzero(report[:, 1])[:1]:
        place, first, actual = map(int, report[number, 2:5])
        lane.fail(
            what,
            operation=number,
            offset=place,
            expected=f"{first:#x}, and finite",
            actual=f"{actual:#x}",
            differing=int(report[:, 1].sum()) % (1 << 63),
            details={"part": "chip", "row": place % n, "column": place // n},
        )
    # One pair of neighbours in every four cells is compared. By chance, hardly any are equal.
    for number in np.flatnonzero((report[:, 5] > n * n // 64) & (report[:, 1] == 0))[:1]:
        lane.fail(what, operation=number, expected="varied cells", actual="constant ones")


def as_values(bits: Array, format: Format) -> Array:
    dtype = STORED[format.output]
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


workload = Workload(
    name="gemm",
    help="Matrix products at the power limit, each checked on the device.",
    key_calls=["cublasLtMatmul"],
    options=Options,
    kernels=[*KERNELS, held.DIGEST],
    set_up=set_up,
    device_bound=True,
    hardware=True,
    speeds={"gemm_tflops": speed},
    final_check=held.read_all,
    cases=[
        Case(
            each.name,
            f"{each.name.upper()} products of whole numbers, against exact checksums.",
            partial(exact, format=each),
            each.duty,
        )
        for each in FORMATS
    ]
    + [
        Case(
            f"{each.name}_floats",
            f"{each.name.upper()} products of random floats, bit for bit against the first.",
            partial(repeated, format=each),
            each.duty,
        )
        for each in FORMATS
        if each.inputs is not Element.INT8
    ],
)
