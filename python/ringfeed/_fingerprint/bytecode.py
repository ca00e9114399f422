"""What code does with each of its variables, read from its bytecode.

`self.args.size` gives `self` the path ("args", "size"). A use that is not understood ends the path,
which means that all of that value counts. An instruction that changes its meaning could hide a
read, so after NEWEST_PYTHON all of every variable counts. Raise it once `make test-pythons` passes.
"""

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from .. import _native

NEWEST_PYTHON = 3, 15
_Name = TypeVar("_Name")

Path = tuple[str, ...]
"""Attributes' names and the marks below. A call is "__call__", and a subscript "__getitem__"."""
WRITE = "="
PRESENCE = "?"  # The code only asks whether the value is None.
SUPER = "^"  # Before a name: that member of each base class.
KEY = "["  # Before a string: a constant subscript, or a call's constant first argument.
ANY_KEY = "*"

Reads = frozenset[Path]
WHOLE: Reads = frozenset({()})
CALLED: Reads = frozenset({("__call__",)})
BY_INDEX: Reads = frozenset({("__getitem__",), ("__getitems__", "__call__")})

MUTATORS = {
    *("append", "appendleft", "extend", "insert", "remove", "pop", "popleft", "popitem", "clear"),
    *("sort", "reverse", "rotate", "update", "setdefault", "move_to_end", "add", "discard"),
    *("put", "fill"),
}
_SEE_ALL_VARIABLES = {"globals", "locals", "eval", "exec"}
_FLOW = {*dis.hasjrel, *dis.hasjabs}
_NOT_STRAIGHT = ("COPY", "SWAP", "ROT_", "DUP_", "RETURN", "YIELD", "RAISE", "RERAISE")
_SPELLINGS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_GLOBALS": "LOAD_GLOBAL",
    "DELETE_ATTR": "STORE_ATTR",
    "DELETE_SUBSCR": "STORE_SUBSCR",
    "DELETE_GLOBAL": "STORE_GLOBAL",
    "DELETE_DEREF": "STORE_DEREF",
    "CALL_FUNCTION": "CALL",
    "CALL_METHOD": "CALL",
    "CALL_FUNCTION_KW": "CALL_KW",
}


@dataclass
class Usage:
    """What one function and its nested functions do with their variables."""

    digest: bytes  # Of the instructions and constants, but not of the file or the line numbers.
    variables: dict[str, Reads] = field(default_factory=dict)
    globals: dict[str, Reads] = field(default_factory=dict)
    imports: dict[tuple[str, int], Reads] = field(default_factory=dict)  # By name and leading dots.
    imported: Reads = frozenset()  # What is read of those. Each path begins with a module's name.
    names: set[str] = field(default_factory=set)  # A call with no arguments also adds "name()".
    may_write: bool = False  # Whether a possible alias of a part of self or of a global is mutated.
    writes_arguments: bool = False
    sees_all_globals: bool = False


def is_whole(reads: Reads) -> bool:
    return () in reads or (WRITE,) in reads


def is_mutated(reads: Iterable[Path]) -> bool:
    """Whether the paths mutate a value, if that value is a container or an array."""
    return any(path[1:2] == ("__call__",) and _mutates(path[0]) for path in reads)


def _mutates(step: str) -> bool:
    is_torchs_in_place = step.endswith("_") and not step.startswith(("_", KEY))
    return step in MUTATORS or is_torchs_in_place


def reads_of_self(function: types.FunctionType) -> Reads:
    """What a function does with its first argument."""
    code = function.__code__
    if not code.co_argcount:
        return WHOLE
    return usage_of(code).variables.get(code.co_varnames[0], frozenset())


@functools.lru_cache(maxsize=8192)
def usage_of(code: types.CodeType) -> Usage:
    return _Reader(code).read()


class _Operation(NamedTuple):
    name: str
    value: Any
    effect: int  # On the height of the stack.
    is_straight: bool = True  # False for a jump, a return, or a reordering of the stack.


def _operations_of(code: types.CodeType) -> list[_Operation]:
    """The instructions, under names that are the same in every version of Python."""
    operations: list[_Operation] = []
    for each in dis.get_instructions(code):
        name, value = _SPELLINGS.get(each.opname, each.opname), each.argval
        if name in ("EXTENDED_ARG", "NOP", "KW_NAMES", "PRECALL", "NOT_TAKEN"):
            continue
        if name.startswith(("LOAD_FAST", "STORE_FAST")):
            names = value if isinstance(value, tuple) else (value,)
            stores = name.count("STORE_FAST")
            operations += [_Operation("STORE_FAST", one, -1) for one in names[:stores]]
            operations += [_Operation("LOAD_FAST", one, 1) for one in names[stores:]]
            continue
        effect = dis.stack_effect(each.opcode, each.arg, jump=False)
        if each.opname == "CALL":
            effect = -1 - value  # This includes the effect of Python 3.11's PRECALL.
            if value == 0 and _leaves_an_argument(operations[-1]):
                operations.append(_Operation("GET_ITER", None, 0))
        elif name == "GET_ITER":
            effect = 0  # Python 3.15 adds an index.
        elif name == "BINARY_OP" and each.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name.startswith("INPLACE_") or (name == "BINARY_OP" and each.argrepr.endswith("=")):
            name = "INPLACE"
        elif name in ("DUP_TOP", "DUP_TOP_TWO"):
            name, value = "COPY", effect
        is_straight = each.opcode not in _FLOW and not name.startswith(_NOT_STRAIGHT)
        operations.append(_Operation(name, value, effect, is_straight))
    return operations + [_Operation("END", None, 0, False)] * 4


def _leaves_an_argument(last: _Operation) -> bool:
    """Whether a call of no arguments after `last` takes its value, and does not call that value.
    From Python 3.15, that is how a generator expression gets what it iterates over."""
    adds_self = (last.name, last.effect) in (("PUSH_NULL", 1), ("LOAD_ATTR", 1), ("LOAD_GLOBAL", 2))
    return sys.version_info >= (3, 13) and not adds_self and last.name != "GET_ITER"


class _Reader:
    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._operations = _operations_of(code)
        self._usage = Usage(_digest_of_code(code), may_write="shuffle" in code.co_names)
        self._aliases: set[str] = set()  # Variables that hold a part of self or of a global.
        self._parts_of_arguments: set[str] = set()  # Or parts of other local variables.
        self._augmented: set[str] = set()  # Variables on the left of += and the like.
        self._root = ""  # The variable whose path is being followed.
        self._is_lasting = False  # Whether the root outlives the call.

    def read(self) -> Usage:
        code, usage = self._code, self._usage
        # A worker's id and number of workers may also be named to getattr(), as strings.
        usage.names |= {*code.co_names, *(n for n in ("id", "num_workers") if n in code.co_consts)}
        for at in range(len(self._operations)):
            self._read_operation(at)
        given = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
        usage.writes_arguments = any(map(self._is_changed, given | self._parts_of_arguments))
        usage.sees_all_globals = bool(usage.globals.keys() & _SEE_ALL_VARIABLES)
        for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
            nested = usage_of(inner)
            for name in inner.co_freevars:
                _add(usage.variables, name, nested.variables.get(name, ()))
            for name, reads in nested.globals.items():
                _add(usage.globals, name, reads)
            for module, reads in nested.imports.items():
                _add(usage.imports, module, reads)
            usage.imported |= nested.imported
            usage.names |= nested.names
            usage.may_write |= nested.may_write
            usage.writes_arguments |= nested.writes_arguments
            usage.sees_all_globals |= nested.sees_all_globals
        for name, start in _bound_by_imports(self._operations):
            usage.imported |= {start + rest for rest in usage.variables.get(name, ())}
        may_be_misread = sys.version_info[:2] > NEWEST_PYTHON
        if usage.sees_all_globals or may_be_misread:
            for name in (*code.co_varnames, *code.co_freevars):
                _add(usage.variables, name, WHOLE)
        for name in code.co_names if may_be_misread else ():
            _add(usage.globals, name, WHOLE)
        usage.may_write |= may_be_misread or any(map(self._is_changed, self._aliases))
        return usage

    def _is_changed(self, name: str) -> bool:
        return name in self._augmented or any(map(_writes, self._usage.variables.get(name, ())))

    def _read_operation(self, at: int) -> None:
        code, operations, usage = self._code, self._operations, self._usage
        name, variable = operations[at][:2]
        if name == "LOAD_FAST" and variable in code.co_cellvars + code.co_freevars:
            return  # This loads the cell itself, for a nested function.
        self._root = variable
        if name == "LOAD_GLOBAL" and variable == "super":
            self._read_super(at + 1)
        elif name == "LOAD_GLOBAL":
            self._is_lasting = True
            _add(usage.globals, variable, self._paths(at + 1))
        elif name in ("LOAD_FAST", "LOAD_DEREF"):
            is_owner = code.co_name.startswith("__") and (variable,) == code.co_varnames[:1]
            self._is_lasting = is_owner or variable == "self" or variable in code.co_freevars
            _add(usage.variables, variable, self._paths(at + 1))
        elif name == "STORE_GLOBAL":
            _add(usage.globals, variable, [(WRITE,)])
        elif name == "STORE_DEREF" and variable in code.co_freevars:
            _add(usage.variables, variable, [(WRITE,)])
        elif name == "IMPORT_NAME":
            level, members = operations[at - 2].value, operations[at - 1].value
            paths = [(each,) for each in members] if isinstance(members, tuple) else WHOLE
            _add(usage.imports, (variable, level if type(level) is int else 0), paths)

    def _read_super(self, at: int) -> None:
        first, second, third = self._operations[at : at + 3]
        path: Path = ()
        if first[:2] == ("CALL", 0) and second.name == "LOAD_ATTR":
            path = (SUPER + second.value,)
        elif third.name == "LOAD_SUPER_ATTR":
            path = (SUPER + third.value,)
        if self._code.co_argcount:
            _add(self._usage.variables, self._code.co_varnames[0], [path])

    def _paths(self, start: int) -> list[Path]:
        """The paths of the value that operation `start - 1` has put on the stack."""
        at, operations = start, self._operations
        while operations[at].name == "LOAD_ATTR":
            at += 1
        prefix = tuple(each.value for each in operations[start:at])
        is_in_len = operations[start - 2][:2] == ("LOAD_GLOBAL", "len")
        if is_in_len and operations[at][:2] == ("CALL", 1):
            return [(*prefix, "__len__")]
        return [prefix + rest for rest in self._ends(at)]

    def _ends(self, start: int) -> list[Path]:
        """Finds the operation that consumes the value. Heights count from that value, at 1."""
        at, height, operations = start, 1, self._operations
        while operations[at].is_straight and height + operations[at].effect > 1:
            height += operations[at].effect
            at += 1
        name, value = operations[at][:2]
        between = [each for each in operations[start:at] if each.name != "PUSH_NULL"]
        are_constants = bool(between) and all(each.name == "LOAD_CONST" for each in between)
        key = (KEY + between[0].value,) if are_constants and type(between[0].value) is str else ()

        if name in ("CALL", "CALL_KW") and height > value + (name == "CALL_KW"):
            if value == 0:
                self._usage.names.add(f"{operations[start - 1].value}()")
            return [("__call__", *key)]
        if height == 2 and name == "BINARY_SUBSCR":
            rest = self._paths(at + 1)
            if key:
                return [("__getitem__", *key, *each) for each in rest]
            self._usage.may_write |= self._is_lasting and any(map(_writes, rest))
            is_written = any(WRITE in each for each in rest)
            return [("__getitem__",), (WRITE,)] if is_written else [("__getitem__",)]
        if (name, height) in (("STORE_SUBSCR", 2), ("STORE_SLICE", 3)):
            return [(WRITE,)]
        if (name, value, height) in (("COPY", 2, 2), ("COPY", 3, 3)):  # As in x[i] += 1.
            return [(WRITE,)]
        if height == 2 and name == "IS_OP" and are_constants:
            return [(PRESENCE,)]
        if height == 2 and name == "INPLACE":
            self._augmented.add(self._root)
        return self._ends_at_top(at) if height == 1 else [()]

    def _ends_at_top(self, at: int) -> list[Path]:
        (name, value, *_), following = self._operations[at : at + 2]
        if name == "STORE_ATTR":
            return [(value, WRITE)]
        if (name, value, following.name) == ("COPY", 1, "LOAD_ATTR"):  # As in x.n += 1.
            return [(following.value, WRITE)]
        if name.startswith("POP_JUMP") and name.endswith("_NONE"):
            return [(PRESENCE,)]
        if name.startswith("POP_JUMP") or name in ("TO_BOOL", "UNARY_NOT"):
            return [("__bool__",), ("__len__",)]
        if name == "LOAD_SUPER_ATTR":
            return []
        if "FOR_ITER" in (name, following.name):  # A comprehension is given its iterator.
            name, value = self._operations[at + 1 + (name != "FOR_ITER")][:2]
        if name in ("STORE_FAST", "STORE_DEREF"):
            (self._aliases if self._is_lasting else self._parts_of_arguments).add(value)
        return [()]


def _bound_by_imports(operations: list[_Operation]) -> Iterator[tuple[str, Path]]:
    """Each variable that an absolute import sets, with the path to its value."""
    start: Path = ()
    for at, (name, value, *_) in enumerate(operations):
        if name == "IMPORT_NAME":
            level, members = operations[at - 2].value, operations[at - 1].value
            start = () if level else (value if members else value.partition(".")[0],)
        if name not in ("IMPORT_NAME", "IMPORT_FROM") or not start:
            continue
        path = (*start, value) if name == "IMPORT_FROM" else start
        if operations[at + 1].name in ("STORE_FAST", "STORE_DEREF"):
            yield operations[at + 1].value, path
        elif not members:  # As in `import a.b.c as d`.
            start = path


def _writes(path: Path) -> bool:
    return WRITE in path or any(map(_mutates, path))


def _add(reads: dict[_Name, Reads], name: _Name, paths: Iterable[Path]) -> None:
    reads[name] = reads.get(name, frozenset()).union(paths)


def _digest_of_code(code: types.CodeType) -> bytes:
    def describe(value: object) -> bytes:
        return _digest_of_code(value) if isinstance(value, types.CodeType) else repr(value).encode()

    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    handlers = getattr(code, "co_exceptiontable", None)
    parts = code.co_code, code.co_consts, counts, names, handlers
    return _native.Walker([]).digest(parts, describe)
