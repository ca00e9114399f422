"""Functions, classes, modules, and the settings of the process that code reads.

The user's code is read. A library's code counts by its name and version.
"""

import builtins
import collections
import functools
import importlib.util
import io
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .. import _passes
from .._foreign import in_cpython, in_torch
from .._foreign.names import ABC_MEMBERS
from . import bytecode, generators, libraries
from .bytecode import PRESENCE, SUPER, WHOLE, WRITE, Path, Reads, usage_of
from .fingerprint import Place
from .walk import ABSENT, Attributes, Members, Walk, join, per_class

_IMPORTERS = {"import_module", "__import__"}
_NOT_USABLE = "__init__", "__class__"
_MOST_HELD = 1024  # Entries of linecache, which each call of a cache looks through.
_METHODS = types.FunctionType, property, functools.cached_property
ORIGINALS: dict[object, object] = {}
"""For each function that ringfeed has put in a library's class, the function that was there."""


class StandIn:
    """A member that ringfeed has put in a class, in place of `function`."""

    function: Any

    def cache_in(self, instance: object) -> _passes.Cache | None:
        """The cache, if the instance's attribute of this name is only `function` behind a cache."""
        raise NotImplementedError


def member(walk: Walk, members: Members, name: str, place: Place, reads: Reads) -> bytes:
    """An attribute, a global or the like."""
    place = (*place, name)
    if walk.is_ignored(place):
        return b""
    if (WRITE,) in reads and not walk.in_library:
        walk.found.code.writes.add(place)
    return join(name.encode(), walk.visit(walk.watched_member(members, name), place, reads))


def by_name(paths: Iterable[Path]) -> dict[str, Reads]:
    """Groups paths by their first step, in an order that every process agrees on."""
    groups = collections.defaultdict(set)
    for first, *rest in paths:
        if first != PRESENCE:
            is_argument = rest and rest[0].startswith((bytecode.KEY, bytecode.ANY_KEY))
            groups[first].add(() if is_argument else tuple(rest))
    return {name: frozenset(groups[name]) for name in sorted(groups)}


def function(walk: Walk, value: types.FunctionType, place: Place, reads: Reads) -> bytes:
    code, home = value.__code__, str(value.__globals__.get("__name__"))
    is_users = libraries.is_users_file(code.co_filename)
    if not is_users:
        walk.found.code.names.add(f"{home.partition('.')[0]}:{code.co_name}")
        generators_in(walk, home)
        name = f"{code.co_name} {code.co_firstlineno}"
        title = walk.note(place, libraries.versioned_name(home, name))
        if _is_found_by_name(value, home):
            return environment(walk, reads) if value is os.getenv else title
    walk.in_library = not is_users
    usage = usage_of(code)
    digests = [_users_code(walk, value, place) if is_users else title]
    for name in ("__defaults__", "__kwdefaults__"):
        walk.watch(functools.partial(getattr, value, name), getattr(value, name))
        digests.append(walk.visit(getattr(value, name) or (), (*place, name)))
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        if name != "__class__" and name in usage.variables:
            holder = Attributes(cell, "cell_contents")
            digests.append(member(walk, holder, name, (), usage.variables[name]))
    named = _names_among(reads)
    for name in sorted(named.keys() | vars(value).keys()):
        if not name.startswith("__"):
            digests.append(member(walk, vars(value), name, place, named.get(name, WHOLE)))
    return join(*digests)


def _is_found_by_name(value: types.FunctionType, home: str) -> bool:
    """False for a function that was made at run time, as a decorator's wrapper is."""
    found: object = sys.modules.get(home)
    for name in value.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__func__", found) is value


def _users_code(walk: Walk, value: types.FunctionType, place: Place) -> bytes:
    usage, members = usage_of(value.__code__), value.__globals__
    walk.watch(functools.partial(getattr, value, "__code__"), value.__code__)
    walk.found.code.read.append(value.__code__)
    walk.found.code.names |= usage.names
    walk.found.code.may_write |= usage.may_write
    walk.found.code.may_change |= usage.writes_arguments
    digests = [walk.note(place, usage.digest)]
    if usage.names & _IMPORTERS:
        digests.append(walk.opaque(value, place))
    named = usage.globals | (_all_of(members) if usage.sees_all_globals else {})
    for name, reads in named.items():
        digests.append(member(walk, members, name, (), reads))
        if name not in members and not _is_pythons_builtin(name):
            digests.append(member(walk, vars(builtins), name, (), reads))
    for (name, level), reads in usage.imports.items():
        name = importlib.util.resolve_name("." * level + name, members.get("__package__"))
        if libraries.is_users(name):
            walk.found.handles.add((name,))  # The import may be yet to run.
            digests.append(member(walk, sys.modules, name, (), reads))
        else:
            digests.append(libraries.versioned_name(name))
    for name, reads in by_name(path for path in usage.imported if WRITE not in path).items():
        if not libraries.is_users(name):
            used = {step for path in reads for step in path if step.isidentifier()}
            walk.found.code.names.update(f"{name.partition('.')[0]}:{each}" for each in used)
            digests += _data_in(walk, sys.modules.get(name, ABSENT), (name,), reads)
    return join(*digests)


def _is_pythons_builtin(name: str) -> bool:
    """Distributed jobs give each rank a `print` of its own, which changes no value."""
    value = vars(builtins).get(name)
    return name == "print" or value is io.open or libraries.package_of(value) == "builtins"


def _data_in(walk: Walk, library: object, place: Place, reads: Reads) -> Iterator[bytes]:
    """Of a library that a function imports itself. That import must change no digest, so a library
    that one walk has found missing is left out of the walks that follow it."""
    if library is ABSENT or place in walk.earlier.unimported:
        walk.found.unimported.add(place)
    elif isinstance(library, types.ModuleType):
        for name, rest in _names_among(reads).items():
            value, inner = vars(library).get(name, ABSENT), (*place, name)
            is_unimported = value is ABSENT or inner in walk.earlier.unimported
            if is_unimported or isinstance(value, types.ModuleType):
                yield from _data_in(walk, value, inner, rest)
            elif _is_setting(value, rest):
                yield module(walk, library, place, frozenset((name, *path) for path in rest))


def _is_setting(value: object, reads: Reads) -> bool:
    """False for a library's own code, which its version stands for."""
    if isinstance(value, type):
        is_patched = any(map(_patches_in, value.__mro__))
        used = (each for name in _names_among(reads) for each in definitions(value, name))
        return is_patched or any(not hasattr(type(each), "__get__") for each in used)
    return not callable(value) or value is os.getenv or _is_patch(value)


def method(walk: Walk, value: types.MethodType, place: Place, _: Reads) -> bytes:
    inner = walk.unwrapped(value.__func__)
    reads = bytecode.reads_of_self(inner) if type(inner) is types.FunctionType else WHOLE
    name = str(getattr(inner, "__name__", ""))
    return join(walk.visit(inner, (*place, name)), walk.visit(value.__self__, place, reads))


def builtin(walk: Walk, value: types.BuiltinFunctionType, place: Place, _: Reads) -> bytes:
    owner = getattr(value, "__self__", None)
    home = getattr(value, "__module__", None) or "builtins"
    title = walk.note(place, libraries.versioned_name(home, value.__qualname__))
    walk.found.code.names.add(f"{home.partition('.')[0]}:{value.__name__}")
    if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule":
        return title
    return join(title, walk.visit(owner, place))


def decorator(walk: Walk, value: object, place: Place, reads: Reads) -> bytes:
    inner = [walk.visit(each, (*place, "__func__")) for each in functions_in(value)]
    return join(type(value).__name__.encode(), *inner)


def functions_in(value: object) -> list[object]:
    """The functions behind a member of a class."""
    if isinstance(value, property):
        return [each for each in (value.fget, value.fset) if each is not None]
    if isinstance(value, functools.cached_property):
        return [value.func]
    return [value.__func__] if isinstance(value, staticmethod | classmethod) else [value]


def module(walk: Walk, value: types.ModuleType, place: Place, reads: Reads) -> bytes:
    name, members = value.__name__, vars(value)
    is_users = libraries.is_users(name)
    named = _names_in(reads)
    if named is None:
        named = _all_of(members) if is_users else _names_among(reads)
    digests = [walk.note(place, libraries.versioned_name(name))]
    for each, rest in named.items():
        if not is_users:
            walk.found.code.names.add(f"{name.partition('.')[0]}:{each}")
            if each not in members:  # A submodule may be imported on first use.
                digests.append(walk.visit(getattr(value, each, ABSENT), (*place, each), rest))
                continue
        if members.get(each) is sys.modules:
            digests.append(walk.opaque(sys.modules, (*place, each)))
        else:
            digests.append(member(walk, members, each, place, rest))
    return join(*digests) if is_users or named else digests[0]


def _names_in(reads: Reads) -> dict[str, Reads] | None:
    """The members that `reads` name, or None if any member may be read."""
    named = None if bytecode.is_whole(reads) else by_name(reads)
    return None if named is None or "__dict__" in named else named


def _names_among(reads: Reads) -> dict[str, Reads]:
    """The members that `reads` name, even beside a use of the whole, as in hasattr(os, name)."""
    return by_name(path for path in reads if path and path[0] not in (WRITE, "__dict__"))


def _all_of(members: Iterable[str]) -> dict[str, Reads]:
    return {name: WHOLE for name in sorted(members) if not name.startswith("__")}


def environment(walk: Walk, reads: Reads) -> bytes:
    """The environment variables that the code names, or all if a name is not constant."""
    keys = [next((step[1:] for step in path if step[0] == bytecode.KEY), None) for path in reads]
    # Once set, such a variable gives what it would have given before.
    walk.found.refilled |= {
        (f"${key}",) for key, path in zip(keys, reads, strict=True) if "setdefault" in path
    }
    if None in keys:
        return walk.visit(in_cpython.environment_dict(), ("os", "environ"))
    values = {key: walk.poll(functools.partial(os.getenv, key), 500) for key in map(str, keys)}
    return join(*(walk.visit((key, values[key]), (f"${key}",)) for key in sorted(values)))


def a_class(walk: Walk, value: type, place: Place, reads: Reads) -> bytes:
    named = _names_in(reads)
    if named is None or "__call__" in named:
        members = kind_of(walk, value, place, None)
        named = {SUPER + "__init__": WHOLE} | _names_among(reads)
        return join(members, *(inherited(walk, value, n, place, each) for n, each in named.items()))
    if any(isinstance(each, classmethod) for name in named for each in definitions(value, name)):
        return a_class(walk, value, place, reads | WHOLE)
    return kind_of(walk, value, place, named)


def kind_of(walk: Walk, kind: type, place: Place, named: dict[str, Reads] | None) -> bytes:
    """A class's name and `named` members. With None, all members that an instance may use."""
    digests = [walk.note(place, libraries.versioned_name(str(kind.__module__), kind.__qualname__))]
    for each in kind.__mro__:
        members = vars(each)
        if not libraries.is_users(str(each.__module__)):
            digests.append(libraries.versioned_name(str(each.__module__), each.__qualname__))
            digests += [member(walk, members, name, place, WHOLE) for name in _patches_in(each)]
            generators_in(walk, each)
        elif named is None:
            walk.watch(functools.partial(len, members), len(members), cost=1)
            digests += [member(walk, members, name, place, WHOLE) for name in _usable(members)]
    digests += [inherited(walk, kind, name, place, reads) for name, reads in (named or {}).items()]
    return join(*digests)


@per_class
def _patches_in(kind: type) -> list[str]:
    """The user's functions in a library's class."""
    return sorted(n for n, each in vars(kind).items() if any(map(_is_patch, functions_in(each))))


def _is_patch(value: object) -> bool:
    """A method that a library has generated has no file either, but no globals of the user's."""
    if type(value) is functools.partialmethod:
        return _is_patch(value.func)
    if type(value) is not types.FunctionType:
        return False
    home = str(value.__globals__.get("__name__"))
    is_at_home = value.__globals__ is getattr(sys.modules.get(home), "__dict__", None)
    return (is_at_home and libraries.is_users(home)) or _is_patch(vars(value).get("__wrapped__"))


def inherited(walk: Walk, kind: type, name: str, place: Place, reads: Reads = WHOLE) -> bytes:
    """The first definition, or all for super(). A library's counts only if it is data."""
    digests, own_name = [], name.removeprefix(SUPER)
    for each in kind.__mro__:
        members = vars(each)
        is_data = own_name in members and not hasattr(type(members[own_name]), "__get__")
        if libraries.is_users(str(each.__module__)) or (is_data and not own_name.startswith("__")):
            digests.append(member(walk, members, own_name, place, reads))
        if name in members:
            break
    return join(*digests)


def is_hidden(instance: object, name: str, members: dict[str, object]) -> bool:
    """Whether an instance's own attribute hides the class's member of that name."""
    found = definitions(type(instance), name)
    first = found[0] if found else None
    is_its_own = hasattr(type(first), "__set__") or isinstance(first, functools.cached_property)
    return name in members and not is_its_own and not is_own_method(instance, name, members)


def is_own_method(instance: object, name: str, members: dict[str, object]) -> bool:
    """After `self.load = cache(self.load)`, or `self.load = self.load`, a walk goes through the
    class's `load` as before. So each generator keeps its place, and with that its seeds."""
    own = members.get(name)
    if type(own) is types.MethodType:
        return own.__self__ is instance and definitions(type(instance), name)[:1] == [own.__func__]
    return own is not None and cache_of_method(instance, name) is not None


def cache_of_method(instance: object, name: str) -> _passes.Cache | None:
    for each in type(instance).__mro__:
        if (found := vars(each).get(name)) is not None:
            return found.cache_in(instance) if isinstance(found, StandIn) else None
    return None


def _usable(members: Mapping[str, object]) -> Iterator[str]:
    """Leaves out `__init__`, whose work shows in the instance, and Python's own entries."""
    for name in sorted(members):
        value = members[name]
        is_code = isinstance(value, (*_METHODS, staticmethod, classmethod)) or callable(value)
        is_pythons = name.startswith(("__annotate", ABC_MEMBERS)) or name in _NOT_USABLE
        if not is_pythons and (is_code or not name.endswith("__")):
            yield name


def definitions(kind: type, name: str) -> list[object]:
    found = [vars(each)[name] for each in kind.__mro__[:-1] if name in vars(each)]
    found = [ORIGINALS.get(f, f) if type(f) is types.FunctionType else f for f in found]
    return [each.function if isinstance(each, StandIn) else each for each in found]


def generators_in(walk: Walk, home: type | str) -> None:
    """Visits the generators that a library keeps in a class or a module."""
    for name, members in _generators_of(home):
        place = (getattr(home, "__name__", str(home)), name)
        if not walk.is_ignored(place) and all(place != each for each, _ in walk.found.generators):
            walk.visit(members.get(name, None), place)


@functools.lru_cache(maxsize=4096)
def _generators_of(home: type | str) -> list[tuple[str, Members]]:
    members = getattr(home if isinstance(home, type) else sys.modules.get(home), "__dict__", {})
    return [
        (name, members)
        for name, each in list(members.items())
        if generators.is_generator(type(each)) and not generators.is_global(each)
    ]


def settings(walk: Walk) -> list[bytes]:
    """Call last: the rest of the walk tells which settings the code uses."""
    found = [sys.version.encode()]
    for name, get, usual in _settings(walk.found.code.names):
        # A default value counts for nothing, so that importing torch is no change.
        if not walk.is_ignored((name,)) and (value := walk.poll(get, 200)) != usual:
            found.append(walk.visit((name, str(value)), (name,)))
    if "expandvars" in walk.found.code.names:
        found.append(environment(walk, WHOLE))
    if any(each.startswith("linecache:") for each in walk.found.code.names):
        walk.found.memos.append(_held_lines)
        walk.found.refilled.add(("linecache",))
        found.append(walk.visit((walk.poll(_held_lines, 400),), ("linecache",)))
    return found


def _held_lines() -> list[object] | None:
    """The name, size and time of each file that linecache holds, apart from Python's code."""
    if len(linecache.cache) > _MOST_HELD:
        return None
    held = sorted(linecache.cache.copy().items())
    return [(name, each[:2]) for name, each in held if not name.endswith((".py", ">")) and each[1:]]


def _settings(names: set[str]) -> Iterator[tuple[str, Callable[[], object], object]]:
    yield "the working directory", os.getcwd, None
    if names & {"parse_args", "parse_known_args"}:
        yield "the command line", lambda: sys.argv[1:], None
    if names & {"expanduser", "home"}:
        yield "$HOME", functools.partial(os.getenv, "HOME"), None
    if (torch := sys.modules.get("torch")) is None:
        return
    yield "torch's default dtype", torch.get_default_dtype, torch.float32
    if "torch:Parameter" in names:
        yield "autocast", in_torch.is_autocasting, False
    if "initial_seed" in names:
        yield "torch.initial_seed()", torch.initial_seed, None
    if "get_worker_info" in names:
        for field in sorted(names & {"id", "num_workers", "seed"}):
            yield f"the worker's {field}", functools.partial(_of_worker, field), None


def _of_worker(field: str) -> object:
    return getattr(sys.modules["torch.utils.data"].get_worker_info(), field, None)
