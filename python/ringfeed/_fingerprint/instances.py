"""Objects in general: by the attributes that code can name, or by what their pickle holds."""

import collections
import copyreg
import functools
import itertools
import os
import pathlib
import struct
import types
from collections.abc import Iterator, ValuesView
from typing import Any

from .._errors import is_interruption
from . import bytecode, code, libraries
from .bytecode import ANY_KEY, PRESENCE, SUPER, WHOLE, WRITE, Path, Reads, is_mutated, reads_of_self
from .fingerprint import Place
from .handles import file_at
from .walk import ABSENT, Attributes, Scope, Walk, join, per_class

_MOST_PATHS = 16  # Parts of a pickled state that are tried as paths.
_SEE_ORDER = {"vars", "__dict__"}  # Other code cannot tell in which order attributes were set.
_PARTS = list, tuple, ValuesView
_POINTER = struct.calcsize("P")
_ENTRY_POINTS: Reads = frozenset(
    {("__call__",), ("forward",), ("__getitem__",), ("__getitems__",), ("__next__",)}
)
_CONTAINERS = collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque
# These classes of torch's only pass an index on, in ways that bytecode.py cannot follow.
_KNOWN_READS: dict[str, set[Path]] = {
    "Subset": {
        ("dataset", "__getitem__"),
        ("dataset", "__getitems__", "__call__"),
        ("dataset", "__len__"),
        ("indices",),
    },
    "ConcatDataset": {("datasets", "__getitem__", ANY_KEY, "__getitem__"), ("cumulative_sizes",)},
}


def instance(walk: Walk, value: object, place: Place, reads: Reads) -> bytes:
    kind = type(value)
    is_users = libraries.is_users(str(kind.__module__))
    is_plain = _has_only_attributes(kind)
    is_container = not is_plain and isinstance(value, _CONTAINERS)
    if is_container or kind.__name__.endswith("Namespace"):
        is_users |= not walk.in_library  # Such an object holds only the user's values.
    if Scope.WORKER_STATE in walk.scope and not (is_users or is_container or _is_dataset(kind)):
        return _library_object(walk, value, place, reads)
    walk.in_library = not is_users and not _is_dataset(kind)
    if is_container:
        if kind is collections.OrderedDict and not (value or vars(value) or is_mutated(reads)):
            walk.watch_items(value)  # Each torch module has a dozen empty dicts of hooks.
            return walk.note(place, b"empty")
        return join(_items(walk, value, place, reads), _attributes(walk, value, place, None))
    if Scope.WORKER_STATE in walk.scope and is_plain:
        is_users = True  # The object's own pickling may be slow, or leave handles out.
    if not is_plain or (not is_users and _pickles_itself(kind)):
        try:
            return _pickled(walk, value, place, is_plain)
        except Exception as error:
            if is_interruption(error):
                raise
        if not is_plain:
            return join(walk.opaque(value, place), walk.visit(kind, place))
    named = None if walk.bulk is not None else _names_reached(walk, value, reads)
    if named is None and is_users and walk.bulk is None:
        _note_writes(walk, value, place)
    elif named is not None and is_users and code.definitions(kind, "__setstate__"):
        walk.found.code.names.add("__setstate__")
    return _attributes(walk, value, place, named)


def _library_object(walk: Walk, value: object, place: Place, reads: Reads) -> bytes:
    """Counts by its value if immutable, or else by identity. Generators in it are found too."""
    kind = type(value)
    if not walk.in_library:
        walk.found.code.writes |= {(*place, path[0]) for path in reads if WRITE in path[1:]}
    walk.found.code.may_change |= _dict_of(value).get("inplace") is True or place == ("collate_fn",)
    has_value = not _has_only_attributes(kind) and not _is_mutable(kind)
    digest = walk.note(place, repr(value).encode()) if has_value else walk.opaque(value, place)
    walk.in_library = True
    if not _dict_of(value) and not _slots_of(kind):
        return digest
    return join(digest, _attributes(walk, value, place, None))


def _is_mutable(kind: type) -> bool:
    hash_method: object = kind.__hash__
    return hash_method is None or hash_method is object.__hash__


def _attributes(walk: Walk, value: object, place: Place, named: dict[str, Reads] | None) -> bytes:
    kind = type(value)
    members = _members_of(walk, value)
    if named is None:
        digests = [used_class(walk, kind, place)]
    else:
        shown = {name: named[name] for name in named if not code.is_hidden(value, name, members)}
        digests = [code.kind_of(walk, kind, place, shown)]
        named = {name: each for name, each in named.items() if not name.startswith(SUPER)}
    if walk.bulk is not None:
        if libraries.is_users(str(kind.__module__)) and _has_only_attributes(kind):
            walk.plain_kinds[kind] = digests[0]
        return in_bulk(walk, value, digests[0])
    if kind.__eq__ is object.__eq__ and not walk.in_library:
        digests.append(walk.note(place, walk.identity_of(value, place)))
    if named is None:
        named = dict.fromkeys(sorted({*map(str, members), *_slots_of(kind)}), WHOLE)
        walk.watch_members(members)
        if not walk.in_library and walk.found.code.names & _SEE_ORDER:
            order = [name for name in members if not walk.is_ignored((*place, str(name)))]
            digests.append(repr(order).encode())
    for name, reads in named.items():
        found = code.definitions(kind, name)
        if found and isinstance(found[0], functools.cached_property):
            walk.found.handles.add((*place, name))
            if name in members:
                walk.found.lazy.append(((*place, name), functools.partial(found[0].func, value)))
            walk.found.code.may_change |= not walk.in_library
        if found and code.is_own_method(value, name, members):
            walk.watched_member(members, name)
            walk.found.caches += filter(None, [code.cache_of_method(value, name)])
            walk.found.own_methods.add((*place, name))
            if (WRITE,) in reads:
                walk.found.code.writes.add((*place, name))
            continue
        holder = Attributes(value) if name in _slots_of(kind) else members
        digests.append(code.member(walk, holder, name, place, reads))
    return join(*digests)


def _members_of(walk: Walk, value: object) -> dict[str, object]:
    members = _dict_of(value)
    if Scope.NO_WRAPPERS not in walk.scope:
        return members
    return {name: walk.unwrapped(each) for name, each in members.items()}


def in_bulk(walk: Walk, value: object, kind_digest: bytes) -> bytes:
    kind = type(value)
    state: object = _dict_of(value)
    if slots := _slots_of(kind):
        state = state, *(Attributes(value).get(name, ABSENT) for name in slots)
        walk.cannot_watch()
    if kind.__eq__ is object.__eq__ and not walk.in_library:
        kind_digest += walk.identity_of(value, walk.bulk or ())
    return kind_digest + walk.contents_of(state)


class KindOf(tuple[type]):
    """Stands for a class as instances use it, which leaves out `__init__`."""


def used_class(walk: Walk, kind: type, place: Place) -> bytes:
    return walk.visit(walk.kinds.setdefault(id(kind), KindOf((kind,))), place)


def kind_of(walk: Walk, value: KindOf, place: Place, _: Reads) -> bytes:
    if walk.is_of_result:
        return libraries.versioned_name(str(value[0].__module__), value[0].__qualname__)
    if libraries.is_users(str(value[0].__module__)):
        walk.found.classes.append(value[0])
    return code.kind_of(walk, value[0], place, None)


def _names_reached(walk: Walk, value: object, reads: Reads) -> dict[str, Reads] | None:
    """The attributes that `reads` reach, through methods too. None if any may be reached."""
    kind, pending, members = type(value), list(reads), _members_of(walk, value)
    if code.definitions(kind, "__getattribute__") and kind is not types.SimpleNamespace:
        return None
    known = libraries.package_of(kind) == "torch" and _KNOWN_READS.get(kind.__name__)
    if known and not bytecode.is_whole(reads):
        return code.by_name(known | {path for path in reads if path[0] in _dict_of(value)})
    paths: set[Path] = set()
    names = {PRESENCE}
    while pending:
        path = pending.pop()
        if path[:1] in ((), (WRITE,), ("__dict__",), ("__class__",)):
            return None
        paths.add(path)
        if path[1:] == (WRITE,):
            pending.append(("__setattr__",))
        if path[0] in names:
            continue
        names.add(path[0])
        name = path[0].removeprefix(SUPER)
        found = code.definitions(kind, name)
        if not found and name not in members and not name.endswith("__"):
            pending.append(("__getattr__",))
        if path[0] == name:
            found = [] if code.is_hidden(value, name, members) else found[:1]
        for each in found:
            if walk.stops_at_marks and hasattr(type(each), "_ringfeed_is_marked"):
                walk.find_generators_behind_mark(value)
            else:
                pending += _reads_of_member(walk, walk.unwrapped(each))
    return code.by_name(paths)


def _reads_of_member(walk: Walk, member: object) -> Reads:
    has_no_self = isinstance(member, staticmethod | types.MemberDescriptorType)
    if has_no_self or not hasattr(type(member), "__get__"):
        return frozenset()
    behind = list(map(walk.unwrapped, code.functions_in(member)))
    functions = [each for each in behind if type(each) is types.FunctionType]
    if len(functions) != len(behind):
        return WHOLE
    if not walk.in_library:  # A library's dataset is judged as the user's is.
        walk.found.code.names.update(*(bytecode.usage_of(f.__code__).names for f in functions))
    return frozenset().union(*map(reads_of_self, functions))


def _note_writes(walk: Walk, value: object, place: Place) -> None:
    """Notes the writes of the methods that make a sample, where any method may be called."""
    kind, pending = type(value), list(_ENTRY_POINTS)
    seen = set(pending)
    while pending:
        name, *rest = pending.pop()
        if WRITE in rest or is_mutated({tuple(rest)}):
            walk.found.code.may_write = True
        if rest == [WRITE] and not walk.is_ignored((*place, name)):
            walk.found.code.writes.add((*place, name))
        found = code.definitions(kind, name.removeprefix(SUPER))
        for each in found if name.startswith(SUPER) else found[:1]:
            if type(each) is types.FunctionType and libraries.is_users(str(each.__module__)):
                new = {path for path in reads_of_self(each) if path} - seen
                seen |= new
                pending += new


def _items(walk: Walk, value: Any, place: Place, reads: Reads) -> bytes:
    """The items of a container's subclass, whose own methods might show something else."""
    base: Any = next(each for each in _CONTAINERS if isinstance(value, each))
    if base is collections.deque:
        walk.poll(functools.partial(len, value), 1)
        walk.cannot_watch()
    elif base not in (tuple, frozenset):
        walk.watch_items(value)
    if issubclass(base, dict):
        contents: Any = dict(base.items(value))
    else:
        contents = (set if base in (set, frozenset) else list)(base.__iter__(value))
    walk.note_mutation(place, reads)
    if isinstance(value, collections.defaultdict) and value.default_factory in (list, set, dict):
        contents = _without_defaults(contents, value.default_factory, reads)
    factory = value.default_factory if isinstance(value, collections.defaultdict) else ()
    return join(walk.visit(contents, place), walk.visit(factory, place))


def _without_defaults(items: dict[object, object], empty: type, reads: Reads) -> object:
    """A defaultdict without its empty entries, if code only subscripts it and cannot tell."""
    if any(path[:1] != ("__getitem__",) for path in reads):
        return items
    return {key: each for key, each in items.items() if type(each) is not empty or each}


def _pickled(walk: Walk, value: object, place: Place, is_plain: bool) -> bytes:
    kind = type(value)
    reduce = copyreg.dispatch_table.get(kind)
    state = reduce(value) if reduce else value.__reduce_ex__(5)
    members = _dict_of(value)
    if "__wrapped__" in members and (isinstance(state, str) or hasattr(kind, "py_func")):
        return walk.visit(members["__wrapped__"], place)  # As with Numba.
    if isinstance(state, str):
        home = str(getattr(value, "__module__", None) or kind.__module__)
        return walk.note(place, libraries.versioned_name(home, state))
    arguments, kept, items, pairs = [*state, None, None, None][1:5]
    if is_plain and arguments == (kind,) and _is_copy(kept, members):
        return _attributes(walk, value, place, None)
    if members:
        walk.watch_items(members)
    if is_plain or _is_mutable(kind):
        walk.cannot_watch()
    contents = state[0], arguments, list(items or ()), list(pairs or ())
    digests = [used_class(walk, kind, place), walk.visit(contents, place)]
    if walk.scope is Scope.FULL and not walk.is_of_result:
        digests += [file_at(walk, each, place) for each in _mapped_among(walk, arguments, kept)]
    if type(kept) is dict and walk.bulk is None:
        digests += [code.member(walk, kept, name, place, WHOLE) for name in sorted(kept)]
    else:
        digests.append(walk.visit((kept,), place))
    return join(*digests)


def _mapped_among(walk: Walk, *states: object) -> Iterator[str]:
    """An Arrow table or a font pickles as its file's path, and reads that file through a map."""
    for state in states:
        parts = state.values() if type(state) is dict else state
        for each in itertools.islice(parts, _MOST_PATHS) if isinstance(parts, _PARTS) else ():
            if isinstance(each, str | pathlib.Path) and os.path.isfile(each):
                path = os.path.realpath(each)
                is_mapped = any(os.fsdecode(one.path) == path for one in walk.mappings)
                if is_mapped and not path.startswith(libraries.FOLDERS):
                    yield path


def _is_copy(state: object, members: dict[str, object]) -> bool:
    return (
        type(state) is dict
        and state.keys() == members.keys()
        and all(state[name] is each for name, each in members.items())
    )


@per_class
def _is_dataset(kind: type) -> bool:
    methods = [bool(code.definitions(kind, name)) for name in ("__getitem__", "__call__")]
    return methods == [True, False] and any("Dataset" in each.__name__ for each in kind.__mro__)


@per_class
def _pickles_itself(kind: type) -> bool:
    names = "__reduce_ex__", "__reduce__", "__getstate__"
    return kind in copyreg.dispatch_table or any(code.definitions(kind, name) for name in names)


@per_class
def _has_only_attributes(kind: type) -> bool:
    """Whether an instance's size leaves no room for state in C. pickle uses the same test."""
    pointers = len(_slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    extra_bytes = kind.__basicsize__ - object.__basicsize__
    return not kind.__itemsize__ and extra_bytes <= pointers * _POINTER


@per_class
def _slots_of(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def _dict_of(value: object) -> dict[str, object]:
    try:
        members: dict[str, object] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return members
