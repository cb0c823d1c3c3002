"""Reads PTX, and finds the instructions whose results can be wrong without harm to the card.

An instruction *steers* if its result can reach an address, a bounds check, a loop's exit, the way
to a barrier, or any operand that is not known to be plain data. The analysis ignores the order of
instructions, and takes all of a state space for one variable, so it errs towards steering.

One path is let through. A kernel that checks data is written for either outcome of comparing that
data, so such a test may decide whether a report is made, and may choose between addresses that are
each worked out rightly. It may never decide a loop, a barrier or a lane.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

Scope = tuple[int, ...]
"""The offsets of the enclosing braces. The first is the function's."""

ARITHMETIC = frozenset(
    {"add", "addc", "sub", "subc", "mul", "mul24", "mad", "madc", "mad24", "fma", "dp2a", "dp4a"}
    | {"div", "rem", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh", "min", "max"}
    | {"and", "or", "xor", "not", "lop3", "shl", "shr", "shf", "prmt", "sad"}
    | {"popc", "clz", "brev", "bfind", "bfe", "bfi"}
)
_PURE = ARITHMETIC | {"mov", "cvt", "cvta", "abs", "neg", "copysign", "selp", "set", "setp"}
_JUMPS = {"bra", "ret", "exit"}
_PRIVATE = _PURE | _JUMPS | {"ld", "st", "atom", "red", "membar", "fence"}
"""What one thread may run or skip without keeping another waiting."""
_FIRST_IS_DATA = {"shfl", "vote", "match", "redux"}
_NO_RESULT = {"bar", "barrier", "bra", "call", "nanosleep"}
_SPACES = frozenset({"global", "shared", "local"})

_NAME = r"[%$A-Za-z_][\w$]*"
_STATEMENT = re.compile(
    rf"""\s*(?: (?P<open>\{{) | (?P<close>\}}) | (?P<label>{_NAME})\s*:(?!:)
    | \.(?:version|target|address_size|file|loc)\b[^\n]*
    | (?:\.\w+\s+)*\.entry\s+(?P<kernel>{_NAME})[^;{{]* | (?:\.\w+\s+)*\.func\b[^;{{]*
    | \.reg\s*(?P<type>(?:\.\w+\s*)+)(?P<names>[^;]*); | \.[^;]*; | ;
    | (?P<instruction>(?:@\s*(?P<guard>!?\s*{_NAME})\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*);)
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,])+")


@dataclass(frozen=True)
class Register:
    scope: Scope
    name: str
    type: str


Source = Register | str
"""Where a value is kept: a register, or the name of a state space."""


@dataclass(eq=False)
class Instruction:
    start: int
    end: int
    operation: str
    modifiers: list[str]
    guard_text: str
    """As in `!%p1`, or empty."""
    guards: list[Register]
    results: list[Register]
    inputs: list[list[Register]]
    """The registers of each operand that is read."""
    addresses: list[Register]
    spaces: frozenset[str]
    """The writable state spaces that it may touch."""
    target: int | None


@dataclass
class Function:
    kernel: str | None
    """None for a function that is called."""
    start: int
    """The offset just after its opening brace."""
    code: list[Instruction] = field(default_factory=list)


def parse(text: str) -> list[Function]:
    functions: list[Function] = []
    statements: list[tuple[Function, Scope, re.Match[str]]] = []
    types: dict[tuple[Scope, str], str] = {}
    labels: dict[tuple[Scope, str], int] = {}
    scope: Scope = ()
    kernel, count = None, 0
    for match in _statements(text):
        if match["open"]:
            if not scope:
                functions.append(Function(kernel, match.end()))
                count = 0
            scope += (match.end(),)
        elif match["close"]:
            scope = scope[:-1]
        elif match["label"]:
            labels[scope, match["label"]] = count
        elif match["names"]:
            for name, many in re.findall(rf"({_NAME})\s*(?:<(\d+)>)?", match["names"]):
                for number in range(int(many)) if many else [""]:
                    types[scope, f"{name}{number}"] = match["type"].strip()
        elif match["instruction"]:
            statements.append((functions[-1], scope, match))
            count += 1
        kernel = match["kernel"]
    for function, scope, match in statements:
        function.code.append(_instruction(match, scope, types, labels))
    for function in functions:
        _unlink_repeated_copies(function.code)
        _unlink_constants(function.code)
    return functions


def _unlink_repeated_copies(code: list[Instruction]) -> None:
    """The compiler may make one copy both before a branch and after it. The branch then chooses
    nothing, since the second copy changes nothing."""
    targets = {each.target for each in code}
    copies: set[tuple[Register, ...]] = set()
    for index, each in enumerate(code):
        if index in targets:
            copies.clear()
        pair = (*each.results, *chain(*each.inputs))
        plain = each.operation == "mov" and not each.guards and len(each.results) == 1
        plain = plain and len(pair) == 2 and pair[0].type == pair[1].type
        if plain and pair in copies:
            each.results = []
        copies = {copy for copy in copies if set(copy).isdisjoint(each.results)}
        if plain:
            copies.add(pair)


def _unlink_constants(code: list[Instruction]) -> None:
    """The compiler zeroes one variable by copying another that it has just zeroed. Such a copy
    does not depend on what the other holds later."""
    targets = {each.target for each in code}
    constants: set[Register] = set()
    for index, each in enumerate(code):
        if index in targets:
            constants.clear()
        if each.operation == "mov" and not each.guards and constants >= {*chain(*each.inputs)}:
            each.inputs = []
            constants.update(each.results)
        else:
            constants.difference_update(each.results)


def _statements(text: str) -> Iterator[re.Match[str]]:
    text = re.sub(r"//[^\n]*|/\*.*?\*/", lambda m: " " * len(m[0]), text, flags=re.S).rstrip()
    offset = 0
    while offset < len(text):
        if not (match := _STATEMENT.match(text, offset)):
            raise ValueError(f"cannot read this PTX: {text[offset : offset + 80].strip()}")
        yield match
        offset = match.end()


def _instruction(
    match: re.Match[str],
    scope: Scope,
    types: dict[tuple[Scope, str], str],
    labels: dict[tuple[Scope, str], int],
) -> Instruction:
    outwards = [scope[:depth] for depth in range(len(scope), -1, -1)]

    def registers(text: str) -> list[Register]:
        found = []
        for name in re.findall(rf"(?<![\w.]){_NAME}", text):
            found += [Register(s, name, types[s, name]) for s in outwards if (s, name) in types][:1]
        return found

    operation, *modifiers = match["opcode"].split(".")
    operands = [operand.strip() for operand in _OPERAND.findall(match["operands"].strip())]
    if operation in ("brx", "wgmma"):  # a jump table, and results that arrive later
        raise ValueError(f"cannot follow {match['opcode']}")
    memory = [operand for operand in operands if operand.startswith("[")]
    writes = operands and operands[0] not in memory
    writes = writes and (operation not in _NO_RESULT or "red" in modifiers)
    results = registers(operands[0]) if writes else []
    inputs = [registers(operand) for operand in operands[bool(writes) :]]
    carry = Register(scope[:1], "the carry flag", ".pred")
    results += [carry] * ("cc" in modifiers)
    inputs += [[carry]] * (operation in ("addc", "subc", "madc"))
    named = {modifier.split("::")[0] for modifier in modifiers}
    touches = memory and not named & {"param", "const"}
    target = None
    if operation == "bra":
        target = next(labels[s, operands[0]] for s in outwards if (s, operands[0]) in labels)
    return Instruction(
        start=match.start("instruction"),
        end=match.end(),
        operation=operation,
        modifiers=modifiers,
        guard_text=match["guard"] or "",
        guards=registers(match["guard"] or ""),
        results=results,
        inputs=inputs,
        addresses=registers(" ".join(memory)),
        spaces=(_SPACES & named or _SPACES) if touches else frozenset(),
        target=target,
    )


def steering(functions: list[Function]) -> set[Instruction]:
    """The instructions whose results must stay right. They include all of a called function."""
    flow = _Flow(functions)
    called = [each for function in functions if not function.kernel for each in function.code]
    control: list[Source] = [source for each in called for source in _sources(each)]
    control += [register for each in flow.code for register in _control_operands(each)]
    addresses: list[Source] = [register for each in flow.code for register in each.addresses]
    loops = {b for b, region in flow.regions.items() if b.operation in _JUMPS and b in region}
    for each, region in flow.regions.items():
        if region & loops or any(other.operation not in _PRIVATE for other in region):
            control += each.guards
        elif any(other.spaces for other in region):
            addresses += each.guards
    return {*called, *flow.slice(control, set()), *flow.slice(addresses, flow.data_tests())}


class _Flow:
    def __init__(self, functions: list[Function]) -> None:
        self.code = [each for function in functions for each in function.code]
        self.regions: dict[Instruction, set[Instruction]] = {}
        for function in functions:
            self.regions |= _regions(function.code)
        self.writers: dict[Source, list[Instruction]] = defaultdict(list)
        users: dict[Source, set[Instruction]] = defaultdict(set)
        for each in self.code:
            for written in _written(each):
                self.writers[written].append(each)
            for register in [*each.results, *_sources(each)]:
                users[register].add(each)
        self.choosers: dict[Source, list[Register]] = defaultdict(list)
        """The guards that decide which of its values a register or a state space has."""
        for guarded, region in self.regions.items():
            for written in {written for each in region for written in _written(each)}:
                if isinstance(written, str) or not users[written] <= region:
                    self.choosers[written] += guarded.guards

    def slice(self, roots: list[Source], free: set[Instruction]) -> set[Instruction]:
        """All that the roots depend on, except for the numbers that `free` tests compare."""
        kept, pending, seen = set(), roots.copy(), set()
        while pending:
            if (source := pending.pop()) not in seen:
                seen.add(source)
                pending += self.choosers[source]
                for writer in self.writers[source]:
                    kept.add(writer)
                    pending += [s for s in _sources(writer) if writer not in free or _is_flag(s)]
        return kept

    def data_tests(self) -> set[Instruction]:
        """The tests for equality, and of floats, whose outcome depends on what was in memory."""
        effects: dict[Source, list[Source]] = defaultdict(list)
        for each in self.code:
            for source in _sources(each):
                effects[source] += each.results
        for chosen, guards in self.choosers.items():
            for guard in guards:
                effects[guard].append(chosen)
        pending: list[Source] = list(_SPACES)
        data = set()
        while pending:
            if (source := pending.pop()) not in data:
                data.add(source)
                pending += effects[source]
        return {
            each
            for each in self.code
            if each.operation == "setp"
            and (each.modifiers[0] in ("eq", "ne") or each.modifiers[-1].startswith("f"))
            and not data.isdisjoint(chain(*each.inputs[:2]))
        }


def _is_flag(source: Source) -> bool:
    return isinstance(source, Register) and source.type == ".pred"


def _sources(instruction: Instruction) -> list[Source]:
    loaded = instruction.spaces if instruction.operation != "st" else ()
    return [*instruction.guards, *chain(*instruction.inputs), *loaded]


def _written(instruction: Instruction) -> list[Source]:
    stored = instruction.spaces if instruction.operation not in ("ld", "ldmatrix") else ()
    return [*instruction.results, *stored]


def _control_operands(instruction: Instruction) -> list[Register]:
    """Lanes, masks, counts, sizes, arguments of calls, and all that an unknown operation reads."""
    operation, inputs = instruction.operation, instruction.inputs
    if operation == "mma" or (operation in _PRIVATE and "param" not in instruction.modifiers):
        return []
    return list(chain(*inputs[operation in _FIRST_IS_DATA :]))


def _regions(code: list[Instruction]) -> dict[Instruction, set[Instruction]]:
    """For each guarded instruction, what may run or not before both of its ways meet again."""
    end = len(code)
    following = []
    for index, each in enumerate(code):
        jump = [end if each.target is None else each.target] * (each.operation in _JUMPS)
        following.append(jump + [index + 1] * (bool(each.guards) or not jump))
    # Post-dominators: bit j of certain[i] says that every way from i to the end goes through j.
    certain, before = [-1] * end + [1 << end], None
    while certain != before:
        before = certain.copy()
        for index in reversed(range(end)):
            ways = following[index]
            certain[index] = certain[ways[0]] & certain[ways[-1]] | 1 << index
    if -1 in certain:
        raise ValueError("a loop has no exit")
    regions = {}
    for index, each in enumerate(code):
        if each.guards:
            inside = set() if each.operation in _JUMPS else {index}
            pending, meeting = following[index].copy(), certain[index] ^ 1 << index
            while pending:
                if (step := pending.pop()) not in inside and not meeting >> step & 1:
                    inside.add(step)
                    pending += following[step]
            regions[each] = {code[step] for step in inside}
    return regions
