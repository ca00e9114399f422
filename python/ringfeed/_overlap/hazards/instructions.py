"""A function's instructions, in the same words for each version of Python, and their order."""

import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

_SPELLINGS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SPECIAL": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
    "DELETE_ATTR": "STORE_ATTR",
    "CALL_FUNCTION": "CALL",
    "CALL_METHOD": "CALL",
    "CALL_FUNCTION_KW": "CALL_KW",
    "SETUP_WITH": "BEFORE_WITH",
    "GET_AITER": "GET_ITER",
    **dict.fromkeys(("LIST_APPEND", "SET_ADD", "MAP_ADD"), "ADD_ITEM"),
    **dict.fromkeys(("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE"), "ADD_ITEMS"),
    **dict.fromkeys(("BUILD_LIST", "BUILD_SET"), "BUILD_TUPLE"),
    **dict.fromkeys(("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC"), "BINARY_OP"),
    **dict.fromkeys(("CONVERT_VALUE", "COMPARE_OP", "BUILD_STRING"), "BINARY_OP"),
}
_SUBSCRIPTS = "BINARY_SUBSCR", "BINARY_SLICE"
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NO_NEXT = "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"
_GO_TO = "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD"
_PASS_ON = "UNPACK_SEQUENCE", "BEFORE_WITH", "GET_ITER", "FOR_ITER"
_TESTS = "POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT", "IS_OP"
_NAME_THE_PROCESS = {"getpid", "get_ident", "get_worker_info", "AttributeError"}


@dataclass
class Instruction:
    name: str
    value: object
    effect: int
    """On the height of the stack."""
    ways: list[tuple[int, int]] = field(default_factory=list)
    """Each instruction that may come next, with the effect on the way there."""
    handler: int | None = None
    handler_height: int | None = None
    begins_try: bool = False
    """Only in Python 3.10, where the second of `ways` then leads to the handler."""
    is_tested: bool = False
    """Whether the result is only compared with None, or taken for true or false."""

    @property
    def variables(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those that are stored, and those that are then loaded."""
        if self.name == "LOCALS" and isinstance(self.value, tuple):
            return self.value[0], self.value[1]
        name = (str(self.value),)
        return name * (self.name == "STORE_DEREF"), name * (self.name == "LOAD_DEREF")

    @property
    def is_return(self) -> bool:
        return self.name in ("RETURN_VALUE", "RETURN_CONST")


@functools.lru_cache(maxsize=1024)
def instructions_of(code: types.CodeType) -> list[Instruction]:
    raw = list(dis.get_instructions(code))
    at_offset = {each.offset: at for at, each in enumerate(raw)}
    found = [_spell(each, code) for each in raw]
    for at, (each, made) in enumerate(zip(raw, found, strict=True)):
        if not each.opname.startswith((*_NO_NEXT, *_GO_TO)) and at + 1 < len(raw):
            made.ways.append((at + 1, made.effect))
        if each.opcode in _JUMPS and each.opname != "END_ASYNC_FOR":
            target = at_offset[each.argval]
            made.ways.append((target, dis.stack_effect(each.opcode, each.arg, jump=True)))
            made.begins_try = each.opname.startswith("SETUP_")
            for covered in found[at + 1 : target] if made.begins_try else ():
                covered.handler = target  # Python 3.10 has no table of handlers.
        following = (one for one in found[at + 1 : at + 3] if not _leads_to_test(one))
        made.is_tested = next(following, made).name.startswith(_TESTS)
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        for made in found[at_offset[entry.start] : at_offset.get(entry.end)]:
            made.handler = at_offset[entry.target]
            made.handler_height = entry.depth + entry.lasti + 1
    return found


def _leads_to_test(instruction: Instruction) -> bool:
    return (instruction.name, instruction.value) in (("COPY", 1), ("LOAD_CONST", None))


def _spell(raw: dis.Instruction, code: types.CodeType) -> Instruction:
    name, value = _SPELLINGS.get(raw.opname, raw.opname), raw.argval
    effect = dis.stack_effect(raw.opcode, raw.arg, jump=False)
    if raw.opname == "CALL":
        effect = -1 - value  # This includes the effect of Python 3.11's PRECALL.
    elif name in ("PRECALL", "GEN_START"):
        name, effect = "NOP", 0
    elif name == "RETURN_GENERATOR":
        effect = 1
    elif raw.opname == "GET_ITER" and raw.arg:
        name = "GET_YIELD_FROM_ITER"
    elif name == "FOR_ITER":  # The value is the iterator's depth. From 3.15, an index lies on top.
        value = 1 + (sys.version_info >= (3, 15))
    elif name == "KW_NAMES":
        value = code.co_consts[raw.arg or 0]
    elif raw.opname == "LOAD_SPECIAL":
        value = raw.argrepr
    elif raw.opname == "BINARY_OP" and raw.argrepr == "[]":
        name = "BINARY_SUBSCR"
    elif name.startswith("INPLACE_") or (raw.opname == "BINARY_OP" and raw.argrepr.endswith("=")):
        name = "INPLACE"
    elif name.startswith(("BINARY_", "UNARY_")) and name not in _SUBSCRIPTS:
        name = "BINARY_OP"
    elif name.startswith(("LOAD_FAST", "STORE_FAST")):
        names, stores = value if isinstance(value, tuple) else (value,), name.count("STORE_FAST")
        name, value = "LOCALS", (names[:stores], names[stores:])
    elif name in ("DUP_TOP", "DUP_TOP_TWO"):
        name, value = "COPY", effect
    elif name in _ROTATIONS:
        name, value = "ROT_N", _ROTATIONS[name]
    return Instruction(name, value, effect)


def names_the_process(code: types.CodeType) -> bool:
    """Such code may set an attribute up again in each worker."""
    return not _NAME_THE_PROCESS.isdisjoint(code.co_names)


def augmentations(code: list[Instruction]) -> Iterator[tuple[int, int]]:
    """The load and the store of each statement like `a.b += c` or `a[b] += c`."""
    load = None
    for at, (previous, each) in enumerate(itertools.pairwise(code), 1):
        if previous.name == "COPY" and each.name in ("LOAD_ATTR", "BINARY_SUBSCR"):
            load = at
        elif previous.name in ("SWAP", "ROT_N") and each.name in ("STORE_ATTR", "STORE_SUBSCR"):
            if load is not None and any(one.name == "INPLACE" for one in code[at - 3 : at]):
                yield load, at
            load = None
        elif each.name == "EXTENDED_ARG":  # This may hide a later load.
            load = None


def _sources(code: list[Instruction], at: int, count: int) -> list[str]:
    """The variables from which an instruction's topmost operands are computed, latest first."""
    names: list[str] = []
    while at and count > 0:
        at -= 1
        names += code[at].variables[1][::-1][:count]
        count -= code[at].effect
    return names


def follows_from_key(code: list[Instruction], fill: int) -> bool:
    """Whether the value in `memo[key] = value` or `memo.setdefault(key, value)` is computed from
    the variables of `memo` and `key` alone, so that any sample would store the same."""
    if code[fill].name == "STORE_SUBSCR":
        every, keys = _sources(code, fill, 3), _sources(code, fill, 2)
    else:
        every = _sources(code, fill, 1 - code[fill].effect)
        keys = every[len(_sources(code, fill, 1)) :]
    known, source = {"self", *keys}, 0
    for at, each in enumerate(code[:fill]):
        if stored := each.variables[0]:
            is_known = known.issuperset(_sources(code, source, 1))
            known = known.union(stored) if is_known else known.difference(stored).union(keys)
        if each.variables[1] or not (stored or each.name in _PASS_ON):
            source = at + 1
    return known.issuperset(every)


def names_tested(code: types.CodeType) -> set[str]:
    """The attributes and globals of which the code may ask whether they have been set up."""
    if names_the_process(code):
        return set(code.co_names)
    loads = (each for each in instructions_of(code) if each.name.startswith("LOAD_"))
    tested = {each.value for each in loads if each.is_tested and isinstance(each.value, str)}
    by_name = not {"hasattr", "getattr", "__dict__"}.isdisjoint(code.co_names)
    return tested | {each for each in code.co_consts if by_name and isinstance(each, str)}
