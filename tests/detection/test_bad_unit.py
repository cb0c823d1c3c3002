"""The fault must reach the arithmetic of sm_check, and nothing that could fault or hang a card."""

import functools
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from stressd.common.errors import Unusable
from stressd.gpu import cuda
from stressd.gpu.backend import Kernel
from stressd.gpu.builder import OUT
from stressd.gpu.constants import StreamFlag
from stressd.gpu.context import Context
from support.rig import issue, new_lane, open_context

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
from benchmarks.detection import bad_unit, ptx  # noqa: E402

SOURCES = sorted((ROOT / "workloads").rglob("sm_*.cu"))
compile_to_ptx = functools.cache(bad_unit.compile_to_ptx)


def module(body, before=""):
    return f""".version 8.0
.target sm_90
.address_size 64
{before}
.visible .entry k(.param .u64 at) .maxntid 256, 1, 1
{{
    .reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<9>; .reg .b64 %rd<4>;
    .reg .f32 %f<9>; .reg .f64 %fd<4>;
    ld.param.u64 %rd0, [at];
    {body}
    ret;
}}"""


def flipped(body, before=""):
    text, _ = bad_unit.rewrite(module(body, before))
    return set(re.findall(r"@%bad_now xor\.b\d+ (\S+),", text))


MMA = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
SITES = [
    ("integer", "b64 %rd1", "mul.wide.u32 %rd1, %r1, %r2;"),
    ("integer", "b32 t", "{ .reg .u32 t,u; // a ; and a }\n @!%p1 add.u32 t,u,1;}"),
    ("float", "b32 %f1", "fma.rn.f32 %f1, %f2, %f3, 0f3F800000;"),
    ("double", "b64 %fd1", "mul.rn.f64 %fd1, %fd2, %fd3;"),
    ("half", "b32 %r1", "{fma.rn.bf16x2 %r1,%r2,%r3,%r4;\n}"),
    ("half", "b16 %rs1", "add.f16 %rs1, %rs2, %rs3;"),
    ("special", "b32 %f1", "rsqrt.approx.f32 %f1, %f2;"),
    ("tensor", "b32 %f1", MMA + " {%f1,%f2,%f3,%f4},\n{%r1,%r2}, {%r3}, {%f1,%f2,%f3,%f4};"),
    ("shuffle", "b32 %r1", "@%p2 shfl.sync.bfly.b32 %r1|%p1, %r2, 1, 31, -1;"),
    ("shared", "b32 %r2", "ld.volatile.shared.v2.u32 {_, %r2}, [%r3+8];"),
    ("cluster", "b32 %r1", "ld.shared::cluster.u32 %r1, [%r3];"),
    ("load", "b16 %rs1", "ld.global.nc.u8 %rs1, [%rd0];"),
]


@pytest.mark.parametrize(("unit", "result", "body"), SITES)
def test_a_units_result_is_flipped_straight_after_it(unit, result, body):
    text, sites = bad_unit.rewrite(module(body))
    assert sites == {"k": {unit: 1}}
    (site,) = [each for each in ptx.parse(module(body))[0].code if bad_unit.unit_of(each)]
    assert f"{module(body)[site.start : site.end]}\n\t@%bad_now xor.{result}," in text
    assert (f"@{site.guard_text} add.u32 %bad_count" in text) == ("@" in body)


# In each, %r1 steers. So does the sum that it comes from.
TEST = "setp.eq.u32 %p1, %r1, 0;"
LOAD = "ld.shared.u32 %r3, [%r2];"
DATA_TEST = "ld.global.u32 %r4, [%rd0]; setp.ne.u32 %p1, %r4, %r1;"
STEERS = {
    "an address": "st.shared.u32 [%r1+4], 0;",
    "a loop's end": f"A: {DATA_TEST} @%p1 bra A;",
    "a break": f"A: {DATA_TEST} @%p1 bra B; bra.uni A; B:",
    "the way into a loop": f"{DATA_TEST} @%p1 bra B; A: @%p2 bra A; B:",
    "the way to a barrier": f"{DATA_TEST} @%p1 bra A; bar.sync 0; A:",
    "a return before a barrier": f"{DATA_TEST} @%p1 ret; barrier.cluster.arrive;",
    "the guard of a shuffle": f"{DATA_TEST} @%p1 shfl.sync.idx.b32 %r1, %r2, 0, 31, -1;",
    "a trap": f"{DATA_TEST} @%p1 trap;",
    "a lane": "shfl.sync.idx.b32 %r1, %r2, %r1, 31, -1;",
    "a mask": "vote.sync.ballot.b32 %r2, %p1, %r1;",
    "a barrier's number": "bar.sync %r1;",
    "a copy's size": "cp.async.ca.shared.global [%r2], [%rd0], 4, %r1;",
    "a block's rank": "mapa.shared::cluster.u32 %r2, %r3, %r1; st.shared::cluster.u32 [%r2], 0;",
    "a bounds check": "setp.ge.u32 %p1, %r1, 9; @%p1 bra A; red.global.add.u32 [%rd0], 1; A:",
    "a test of no data": f"{TEST} @%p1 st.global.u32 [%rd0], 1;",
    "a choice of address": f"{TEST} mov.u32 %r2, 0; @%p1 bra A; mov.u32 %r2, 4; A:"
    "st.shared.u32 [%r2], 0;",
    "a choice of a loop's end": f"{DATA_TEST} selp.u32 %r2, 1, 2, %p1;"
    "A: setp.lt.u32 %p2, %r3, %r2; @%p2 bra A;",
    "an address in memory": f"st.shared.u32 [%r2], %r1; {LOAD} st.local.u32 [%r3], 0;",
    "an address that is copied": "st.global.u32 [%rd0], %r1;"
    f"cp.async.ca.shared.global [%r2], [%rd0], 4; {LOAD} st.local.u32 [%r3], 0;",
    "a carry": "add.cc.u32 %r2, %r1, 1; addc.u32 %r3, 0, 0; st.shared.u32 [%r3], 0;",
    "a copy in a loop": "mov.u32 %r2, 0; A: mov.u32 %r3, %r2; st.shared.u32 [%r3], 0;"
    "add.u32 %r2, %r1, 0; @%p2 bra A;",
    "a copy of what has changed": f"mov.u32 %r2, %r3; mov.u32 %r3, 4; {DATA_TEST} @%p1 bra A;"
    "mov.u32 %r2, %r3; A: bar.sync %r2;",
    "an argument": "{ .param .b32 a; st.param.b32 [a], %r1; call.uni f, (a); }",
}
CALLED = ".func f(.param .b32 a) { .reg .b32 %r<2>; add.u32 %r1, %r0, 1; ret; }"


@pytest.mark.parametrize("use", STEERS.values(), ids=STEERS)
def test_what_steers_is_left_alone(use):
    body = f"add.u32 %r0, %r8, 1; shl.b32 %r1, %r0, 2; add.u32 %r7, %r0, 1; {use}"
    assert flipped(body, CALLED) == {"%r7"}


def test_data_that_decides_only_a_report_is_flipped():
    body = f"""
    A:  add.u32 %r1, %r1, %r2; {DATA_TEST}
        @!%p1 bra B;
        atom.global.add.u32 %r5, [%rd0+4], 1; setp.ne.u32 %p2, %r5, 0; @%p2 bra B;
        st.global.u32 [%rd0+8], %r1;
    B:  bar.sync 0;
        add.u32 %r2, %r2, 1; setp.lt.u32 %p3, %r2, 9; @%p3 bra A;"""
    assert flipped(body) == {"%r1", "%r4"}


def test_the_compilers_spare_copies_do_not_make_data_steer():
    body = f"""
        mov.u32 %r1, 0; mov.u32 %r2, %r1; add.u32 %r1, %r1, 1; add.u32 %r5, %r2, 1;
        mov.u32 %r3, %r5; {DATA_TEST} @%p1 bra A; mov.u32 %r3, %r5;
    A:  bar.sync %r3;"""
    assert flipped(body) == {"%r1", "%r4"}


def test_a_name_belongs_to_its_braces():
    body = """{ .reg .b32 t; A: add.u32 t, t, 1; setp.lt.u32 %p1, t, 9; @%p1 bra A; }
              { .reg .b64 t; @%p2 bra A; add.u64 t, t, 1; A: }"""
    text, sites = bad_unit.rewrite(module(body))
    assert sites == {"k": {"integer": 1}}
    assert "xor.b64 t, t, 1" in text


@pytest.mark.parametrize("body", ["A: bra A;", "brx.idx %r1, table;", "# what"])
def test_what_cannot_be_followed_is_refused(body):
    with pytest.raises(ValueError, match=r"no exit|cannot"):
        bad_unit.rewrite(module(body))


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_no_flipped_number_of_sm_check_becomes_an_address_or_ends_a_loop(source):
    """This goes forwards from the flips, where the rewriter goes backwards from the uses."""
    for function in ptx.parse(bad_unit.rewrite(compile_to_ptx(source, 90))[0]):
        code = function.code
        wrong = {each.results[0] for each in code if each.guard_text == "%bad_now"}
        assert wrong or function.kernel == "make_table"  # whose results decide a branch
        size = 0
        while size < (size := len(wrong)):
            for each in code:
                numbers = each.inputs[:2] if each.operation == "selp" else each.inputs
                if any(wrong.intersection(operand) for operand in numbers):
                    wrong.update(each.results)
        for index, each in enumerate(code):
            assert wrong.isdisjoint(each.addresses)
            if each.target is not None and each.target <= index:
                assert wrong.isdisjoint(each.guards)


def test_sm_check_has_sites_of_every_unit_and_none_of_its_data_is_spared():
    sites, every = Counter(), Counter()
    for source in SOURCES:
        text = compile_to_ptx(source, 90)
        sites += sum(bad_unit.rewrite(text)[1].values(), Counter())
        every.update(bad_unit.unit_of(each) for found in ptx.parse(text) for each in found.code)
    assert set(sites) == set(bad_unit.UNITS)
    assert sites.pop("integer") > every["integer"] / 2
    assert sites == {unit: every[unit] for unit in sites}


@pytest.mark.gpu  # for ptxas, which a machine with a card is likely to have
def test_rewritten_ptx_assembles():
    texts = [compile_to_ptx(source, 90) for source in SOURCES]
    for text in [*texts, *(module(body) for _, _, body in SITES)]:
        assert b"bad_unit_steps\0" in bad_unit.assemble(bad_unit.rewrite(text)[0], 90)


def test_the_simulator_has_no_units_to_break():
    with pytest.raises(Unusable, match="needs a real GPU"):
        bad_unit.BadUnits(open_context())


COUNTER = """
extern "C" __global__ void count(unsigned steps, float zero, unsigned *totals) {
    unsigned sm, wrong = 0;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    for (unsigned step = 0; step < steps; step++) {
        float one;
        asm volatile("add.rn.f32 %0, %1, 0f3F800000;" : "=f"(one) : "f"(zero));
        wrong += __float_as_uint(one) ^ 0x3f800000;
    }
    atomicAdd(&totals[sm % 1024], 1);
    atomicAdd(&totals[1024 + sm % 1024], wrong);
}
"""


@pytest.mark.gpu
def test_the_fault_fires_at_its_rate_on_the_chosen_sms_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "compile_source", cuda.compile_source)  # to undo install()
    monkeypatch.setattr(Context, "get", Context.get)
    bad_unit.install()
    (tmp_path / "sm_count.cu").write_text(COUNTER)
    kernel = Kernel(tmp_path / "sm_count.cu", "count")
    context = open_context(cuda.CudaBackend())
    stream = context.get("cuStreamCreate", OUT, StreamFlag.NON_BLOCKING)
    totals, steps = np.zeros((2, 1024), np.uint32), 50_000
    totals_at = context.get("cuMemAlloc", OUT, totals.nbytes)

    def count(rates):
        """Each count has a module of its own, in which all SMs start well."""
        lane, batch = new_lane(context, stream, [kernel])
        units = bad_unit.BadUnits(context)
        for sm, unit, one_in in rates:
            units.set(sm, unit, one_in)
        lane.call("cuMemsetD32Async", totals_at, 0, totals.size, stream)
        lane.launch(kernel, 64 * len(units.sms), 256, steps, 0, totals_at)
        lane.call("cuMemcpyDtoHAsync", totals, totals_at, totals.nbytes, stream)
        lane.call("cuStreamSynchronize", stream)
        assert issue(context, batch) is None
        threads, wrong = totals.tolist()
        assert np.flatnonzero(threads).tolist() == units.sms
        return {sm: wrong[sm] / (threads[sm] * steps) for sm in units.sms if wrong[sm]}

    assert count([]) == {}
    # Some 800 faults are due at the lower rate, and a thread runs a twentieth of its period.
    rates = count([(1, "float", 1_000_000), (4, "float", 1000)])
    assert rates == pytest.approx({1: 1e-6, 4: 1e-3}, rel=0.25)
    assert count([(1, "float", 1000), (1, None, 1000)]) == {}
    context.call("cuMemFree", totals_at)
