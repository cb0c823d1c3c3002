"""One SM whose unit gives a wrong lowest bit once in many operations, made by rewriting PTX.

Each thread has a 32-bit counter that starts at a random value. Every operation adds its unit's step
to it, and is wrong if the counter wraps. The steps come from a table that has a row for each SM: a
step is 2^32 / one_in for a bad unit, and otherwise zero.
"""

import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from benchmarks.detection import ptx
from stressd.common.errors import Unusable
from stressd.gpu import cuda
from stressd.gpu.builder import OUT, Argument
from stressd.gpu.constants import Attribute, StreamFlag
from stressd.gpu.context import Context

UNITS: tuple[str, ...] = (
    "integer",
    "float",
    "double",
    "half",
    "special",
    "tensor",
    "shuffle",
    "shared",
    "cluster",
    "load",
)
SMS_MAX = 1024
ONE_IN_MAX = 100_000_000
"""Beyond this, rounding the step would change the rate by more than 1%."""

_TABLE = "bad_unit_steps"
_ROW_BYTES = 4 * len(UNITS)
_ASSEMBLY_SECONDS = 120
_WIDTHS = {f".{kind}{bits}": bits for kind in "bsuf" for bits in (16, 32, 64)} | {".f16x2": 32}

_tables: WeakKeyDictionary[Context, list[int]] = WeakKeyDictionary()
_planted: set[str] = set()


def unit_of(instruction: ptx.Instruction) -> str | None:
    operation, modifiers = instruction.operation, set(instruction.modifiers)
    if operation == "ld":
        if "shared::cluster" in modifiers:
            return "cluster"
        if modifiers & {"shared", "shared::cta"}:
            return "shared"
        return "load" if "global" in modifiers else None
    if operation not in ptx.ARITHMETIC or "pred" in modifiers:
        return {"mma": "tensor", "shfl": "shuffle"}.get(operation)
    if modifiers & {"approx", "full"}:
        return "special"
    if modifiers & {"f16", "f16x2", "bf16", "bf16x2"}:
        return "half"
    # An exactly rounded quotient or root ends in a multiply-add, so it counts as one.
    return (
        "double" if "f64" in modifiers else "float" if modifiers & {"f32", "f32x2"} else "integer"
    )


def rewrite(text: str) -> tuple[str, dict[str, Counter[str]]]:
    """The PTX with the fault in it, and the number of sites of each unit in each kernel."""
    functions = ptx.parse(text)
    steering = ptx.steering(functions)
    header = re.search(r"\.address_size 64\b", text)
    if not header:
        raise ValueError("the PTX does not have 64-bit addresses")
    insertions = [(header.end(), f"\n.visible .global .u32 {_TABLE}[{SMS_MAX * len(UNITS)}];\n")]
    sites: dict[str, Counter[str]] = {}
    for function in functions:
        if not function.kernel:
            continue
        counts = sites[function.kernel] = Counter()
        for each in function.code:
            unit = unit_of(each)
            result = next((result for result in each.results if result.type in _WIDTHS), None)
            if unit and result and each not in steering:
                counts[unit] += 1
                flip = f"xor.b{_WIDTHS[result.type]} {result.name}, {result.name}, 1"
                insertions.append((each.start, _count(unit, each.guard_text)))
                insertions.append((each.end, f"\n\t@%bad_now {flip};"))
        insertions.append((function.start, _prologue(list(counts))))
    pieces, done = [], 0
    for offset, addition in sorted(insertions, key=lambda insertion: insertion[0]):
        pieces += [text[done:offset], addition]
        done = offset
    return "".join([*pieces, text[done:]]), sites


def _count(unit: str, guard: str) -> str:
    """This goes before the instruction, which may overwrite its own guard."""
    add = f"add.u32 %bad_count, %bad_count, %bad_{unit};"
    wrapped = f"%bad_now, %bad_count, %bad_{unit}"
    if guard:
        return f"@{guard} {add}\n\tsetp.lt.and.u32 {wrapped}, {guard};\n\t"
    return f"{add}\n\tsetp.lt.u32 {wrapped};\n\t"


def _prologue(units: list[str]) -> str:
    lines = [
        ".reg .pred %bad_now",
        ".reg .b32 %bad_count, %bad_word",
        ".reg .b64 %bad_row",
        "mov.u32 %bad_word, %smid",
        f"and.b32 %bad_word, %bad_word, {SMS_MAX - 1}",
        f"mov.u64 %bad_row, {_TABLE}",
        f"mad.wide.u32 %bad_row, %bad_word, {_ROW_BYTES}, %bad_row",
        "mov.u32 %bad_count, %globaltimer_lo",
    ]
    for unit in units:
        lines.append(f".reg .b32 %bad_{unit}")
        lines.append(f"ld.volatile.global.u32 %bad_{unit}, [%bad_row+{4 * UNITS.index(unit)}]")
    for source in ("clock", "tid.x", "ctaid.x", "tid.y", "ctaid.y", "tid.z", "ctaid.z"):
        lines += [
            f"mov.u32 %bad_word, %{source}",
            "add.u32 %bad_count, %bad_count, %bad_word",
            "mul.lo.u32 %bad_count, %bad_count, 0x85ebca6b",
            "shr.u32 %bad_word, %bad_count, 15",
            "xor.b32 %bad_count, %bad_count, %bad_word",
        ]
    return "".join(f"\n\t{line};" for line in lines) + "\n\t"


def compile_to_ptx(source: Path, architecture: int) -> str:
    """With the options of `cuda.compile_source`."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    try:
        target = f"--gpu-architecture=compute_{architecture}".encode()
        options = [target, b"--std=c++17", b"-default-device"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            raise Unusable(f"{source.name} does not compile for sm_{architecture}")
        text: bytes = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
        nvrtc.nvrtcGetPTX(program, text)
        return text.rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assemble(text: str, architecture: int) -> bytes:
    ptxas = shutil.which("ptxas") or shutil.which("/usr/local/cuda/bin/ptxas")
    if not ptxas:
        raise Unusable("a bad unit needs ptxas, from the CUDA toolkit, on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "bad.ptx"), Path(folder, "bad.cubin")
        command = [ptxas, f"-arch=sm_{architecture}", str(source), "-o", str(cubin)]
        for _ in range(2):
            source.write_text(text)
            ran = subprocess.run(command, capture_output=True, text=True, timeout=_ASSEMBLY_SECONDS)
            if not ran.returncode:
                return cubin.read_bytes()
            # A ptxas that is older than NVRTC refuses the version's number, and says its own.
            if not (own := re.search(r"current version is '([\d.]+)'", ran.stderr)):
                break
            text = re.sub(r"\.version [\d.]+", f".version {own[1]}", text, count=1)
    raise Unusable(f"ptxas refused the rewritten PTX: {ran.stderr[:1000]}")


def install() -> None:
    """Give the fault to sm_check's kernels, when this process compiles them. All SMs start well."""
    compile_source, get = cuda.compile_source, Context.get
    symbol = np.frombuffer(_TABLE.encode() + b"\0", np.uint8)

    def compile_with_fault(source: Path, architecture: int) -> bytes:
        if not source.name.startswith("sm_"):
            return compile_source(source, architecture)
        text, sites = rewrite(compile_to_ptx(source, architecture))
        _planted.update(*sites.values())
        return assemble(text, architecture)

    def get_and_find_table(self: Context, name: str, *arguments: Argument) -> int:
        result = get(self, name, *arguments)
        image = arguments[-1] if name == "cuModuleLoadData" else None
        if isinstance(image, np.ndarray) and symbol.tobytes() in image.tobytes():
            table = get(self, "cuModuleGetGlobal", OUT, None, result, symbol)
            _tables.setdefault(self, []).append(table)
        return result

    cuda.compile_source = compile_with_fault
    Context.get = get_and_find_table  # type: ignore[method-assign]


class BadUnits:
    """Breaks and heals SMs. Use it on a thread that has entered the context."""

    def __init__(self, context: Context) -> None:
        if context not in _tables:
            raise Unusable("a bad unit needs a real GPU, and sm_check among the workloads")
        self._context = context
        self._stream = context.get("cuStreamCreate", OUT, StreamFlag.NON_BLOCKING)
        self.sms = list(range(context.attribute(Attribute.MULTIPROCESSOR_COUNT)))

    def set(self, sm: int, unit: str | None, one_in: int = 1_000_000) -> None:
        """Make `unit` the SM's one bad unit, or heal it. Blocks that have begun are not changed."""
        if sm not in self.sms:
            raise ValueError(f"this card has no SM {sm}")
        if unit is not None and unit not in UNITS:
            raise ValueError(f"{unit} is not one of {', '.join(UNITS)}")
        if not 2 <= one_in <= ONE_IN_MAX:
            raise ValueError(f"one_in must be from 2 to {ONE_IN_MAX:,}")
        if unit is not None and unit not in _planted:
            raise Unusable(f"no {unit} instruction of the loaded kernels can safely be made wrong")
        call = self._context.call
        for table in _tables[self._context]:
            row = table + sm * _ROW_BYTES
            call("cuMemsetD32Async", row, 0, len(UNITS), self._stream)
            if unit is not None:
                step = round(2**32 / one_in)
                call("cuMemsetD32Async", row + 4 * UNITS.index(unit), step, 1, self._stream)
        call("cuStreamSynchronize", self._stream)
