"""The Walker: which rule each class has, and the way through containers."""

import ctypes
import enum
import functools
import io
import mmap
import os
import pathlib
import pickle
import random
import sys
import threading
import types
import weakref
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from socket import SocketType
from typing import Any, TypeGuard

import numpy as np

from .. import _native
from .._errors import is_interruption
from .._foreign import in_clients
from . import arrays, clients, code, generators, handles, instances, libraries
from .bytecode import ANY_KEY, KEY, PRESENCE, WHOLE, WRITE, Path, Reads
from .fingerprint import Fingerprint, Place
from .walk import ABSENT, Members, Scope, Walk, forget_classes, join, per_class

Rule = Callable[["Walker", Any, Place, Reads], bytes]
"""Gives the digest of a value of one class, as far as the value is read."""

_Container = Collection[object]
_DEEPEST = 60  # Objects, one inside another.
_MOST_NAMED = 256  # Items of a container that each have a place.
_MOST_PARTS = 2048
_LARGE, _SMALL = 1000, 16  # The items above which a container is large: at first, and
_MOST_ITEMS = 4000  # after this many items have been walked.
_SCALARS = {str, int, float, bool, bytes, types.NoneType}
_CONTAINERS = {dict, list, tuple, set, frozenset}
_NEVER_NAMED = _SCALARS - {types.NoneType} | {tuple}


def fingerprint_of(
    roots: Mapping[str, tuple[object, Reads]],
    scope: Scope = Scope.FULL,
    ignored: Collection[str] = (),
    earlier: Fingerprint | None = None,
) -> Fingerprint:
    """The fingerprint of the roots, each under its name, which may be empty. An object that was
    unknown to `earlier` counts as unchanged if it is still the same object."""
    walk = Walker(scope, ignored, earlier)
    digests = [walk.visit(root, (n,) if n else (), reads) for n, (root, reads) in roots.items()]
    if scope is Scope.FULL:
        digests += code.settings(walk)
    if Scope.WORKER_STATE in scope:  # The roots' digests would show a library's attribute names.
        digests = [b"%r %b" % part for part in sorted(walk.found.parts.items()) if part[1]]
    known = {id(each) for _, each in walk.found.generators}
    walk.found.generators += [each for each in walk.behind_marks if id(each[1]) not in known]
    if "getpid" in walk.found.code.names:  # The code reopens its handles in each process.
        walk.found.refilled |= walk.pids
        walk.found.handles |= walk.pids
    forget_classes()
    walk.found.digest = join(*digests, *sorted(each.encode() for each in ignored))
    walk.found.watch.is_whole = walk.native.is_complete and not walk.found.watch.gaps
    return walk.found


def digest_of_value(value: object) -> bytes | None:
    """For comparing two results. None if part of the value cannot be looked into."""
    walk = Walker(Scope.FULL, (), None)
    walk.is_of_result, walk.native.is_watching = True, False
    digest = walk.visit((value,), ())
    forget_classes()
    return None if walk.found.unknown else digest


class Walker(Walk):
    def __init__(self, scope: Scope, ignored: Collection[str], earlier: Fingerprint | None) -> None:
        super().__init__(scope, ignored, earlier)
        self._met: dict[tuple[object, ...], tuple[object, Place, bytes]] = {}
        self._nesting = self._items_walked = 0
        self._pid = os.getpid()
        self.pids: set[Place] = set()

    def visit(self, value: object, place: Place, reads: Reads = WHOLE) -> bytes:
        kind = type(value)
        if value is None or value is ABSENT:
            self.note(place, b"")
            return b"" if self.is_skipping else b"None" if value is None else b"absent"
        if kind in _SCALARS:
            if kind is int and value == self._pid:
                self.pids.add(place)
            return self.note(place, self.contents_of(value))
        if reads == {(PRESENCE,)}:
            return self.note(place, b"present")
        rule = rule_for(kind)
        if kind in _CONTAINERS or rule is _generator:
            return self._apply(rule, value, place, reads)
        key = id(value), reads, self.bulk is None, self.is_skipping
        if met := self._met.get(key):
            if met[1] in self.found.handles:
                self.found.handles.add(place)
            self.note(place, b"again")
            return met[2]
        self._met[key] = value, place, b"%d" % self._nesting  # In case of a cycle.
        digest = self._apply(rule, value, place, reads)
        self._met[key] = value, place, digest
        return digest

    def _apply(self, rule: Rule, value: object, place: Place, reads: Reads) -> bytes:
        in_library, was_complete = self.in_library, self.native.is_complete
        self._nesting += 1
        self.native.is_complete = True
        try:
            if self._nesting <= _DEEPEST:
                return rule(self, value, place, reads)
        except Exception as error:  # What cannot be walked is unknown.
            if is_interruption(error):
                raise
        finally:
            self._nesting -= 1
            self.in_library = in_library
            if not self.native.is_complete:
                self.found.watch.gaps.add(place)
            self.native.is_complete = was_complete
        return self.opaque(value, place)

    def container(self, value: _Container, place: Place, reads: Reads) -> bytes:
        self.note_mutation(place, reads)
        if self.bulk is not None:
            return self.contents_of(value)
        if type(value) is dict and (keys := _keys_in(reads)) is not None:
            return self._some_keys(value, place, keys)
        if not self._has_places(value, place):
            return self.note(place, self._bulk(value, place))
        if type(value) is not tuple:
            self.watch_items(value)
        is_indexed = all(path[:2] == ("__getitem__", ANY_KEY) for path in reads)
        rest = frozenset(path[2:] for path in reads) if is_indexed else WHOLE
        digests = [self.note(place, type(value).__name__.encode())]
        items = list(value.items() if type(value) is dict else enumerate(value))
        if self.in_library and _is_table_of_methods(items):
            items.sort(key=lambda each: str(each[0]))
        for key, item in items:
            label = repr(key) if type(key) in _SCALARS else str(len(digests))
            inner = (*place, f"[{label}]")
            digests += self.visit((key,), (*inner, "[key]")), self.visit(item, inner, rest)
        return join(*digests)

    def _has_places(self, value: _Container, place: Place) -> bool:
        """Whether each item is worth a place of its own, as transforms and handles are."""
        if len(value) > _MOST_NAMED or len(self.found.parts) > _MOST_PARTS or self.is_of_result:
            return False
        if type(value) in (set, frozenset) or (place and place[-1].startswith("[")):
            return False
        items = value.values() if type(value) is dict else value
        return not value or not _NEVER_NAMED.issuperset(map(type, items))

    def _some_keys(self, value: Members, place: Place, keys: dict[str, Reads]) -> bytes:
        digests: list[bytes] = []
        for key, reads in keys.items():
            inner = (*place, f"[{key!r}]")
            if (WRITE,) in reads and not self.in_library:
                self.found.code.writes.add(inner)
            digests += repr(key).encode(), self.visit(self.watched_member(value, key), inner, reads)
        return join(*digests)

    def _bulk(self, value: _Container, place: Place) -> bytes:
        self.bulk, was_watching = place, self.native.is_watching
        self.native.is_watching &= not self.is_skipping
        try:
            may_skip = Scope.NO_BULK in self.scope and self._is_large(value)
            if may_skip and self._is_plain(value, place):
                return b"%d" % self.poll(functools.partial(len, value), 1)
            return self.contents_of(value)
        finally:
            self.bulk, self.native.is_watching = None, was_watching

    def _is_large(self, value: _Container) -> bool:
        """Counts nested items too. Once many items have been walked, the limit is lower."""
        most = _LARGE if self._items_walked < _MOST_ITEMS else _SMALL
        pending, count = [value], 0
        while pending:
            inner = pending.pop()
            count += len(inner)
            if count > most:
                return True
            items = inner.values() if type(inner) is dict else inner
            pending += filter(_is_container, items)
        self._items_walked += count
        return False

    def _is_plain(self, value: _Container, place: Place) -> bool:
        """Whether no item leads to a generator, except through the item's class."""
        known = self.earlier.plain_bulk.get(id(value))
        kinds = known[2] if known and known[1] == len(value) else _native.kinds_in(value)
        if kinds is None or any(rule_for(each) in (_generator, code.function) for each in kinds):
            return False
        self.found.plain_bulk[id(value)] = value, len(value), kinds
        for kind in sorted(kinds, key=lambda each: each.__qualname__):
            instances.used_class(self, kind, place)
        return True

    def _describe(self, value: object) -> bytes:
        """Called by the native walk, which keeps its own record of the objects met."""
        kind = type(value)
        place = self.bulk or ()
        if kind in _CONTAINERS:  # The container is nested too deeply.
            return self.opaque(value, place)
        if value is ABSENT:
            return b"absent"
        if kind in self.plain_kinds and not self.in_library:
            return instances.in_bulk(self, value, self.plain_kinds[kind])
        quickly = _quick_rule_for(kind)
        if quickly is None or (digest := quickly(value)) is None:
            return self._apply(rule_for(kind), value, place, WHOLE)
        if quickly is not _spell_path and self.native.is_watching:
            cost = 1500 if kind is np.ndarray else 6000
            self.watch(functools.partial(quickly, value), digest, cost=cost + len(digest) // 8)
        return digest

    def contents_of(self, value: object) -> bytes:
        return self.native.digest(value, self._describe)


def _is_container(value: object) -> TypeGuard[_Container]:
    return type(value) in _CONTAINERS


def _is_table_of_methods(items: Collection[tuple[object, object]]) -> bool:
    """Albumentations fills such a dict from a set, so its order differs in each run."""
    owners = {id(each.__self__) if type(each) is types.MethodType else 0 for _, each in items}
    return len(owners) == 1 and 0 not in owners and all(type(key) is str for key, _ in items)


def _keys_in(reads: Reads) -> dict[str, Reads] | None:
    """The keys, if a dict is read by constant keys alone, as a configuration is."""
    paths: list[tuple[str, Path]] = []
    for path in reads:
        if path[:1] == ("__getitem__",) and len(path) > 1 and path[1].startswith(KEY):
            paths.append((path[1][1:], path[2:]))
        elif path[:2] == ("get", "__call__") and len(path) > 2:
            paths.append((path[2][1:], ()))
        elif path != (PRESENCE,):
            return None
    keys = sorted({key for key, _ in paths})
    return {key: frozenset(rest for each, rest in paths if each == key) for key in keys}


def _generator(walk: Walk, value: generators.Generator, place: Place, reads: Reads) -> bytes:
    walk.found.code.names.update(f"generator:{path[0]}" for path in reads if path)
    if ("spawn", "__call__") in reads:  # spawn() counts the children that it has made.
        walk.found.cursors.append(place)
    if isinstance(value, random.SystemRandom):
        walk.found.code.names.add("SystemRandom")
    elif walk.is_of_result:
        return walk.visit(generators.state_of(value), place)
    elif not generators.is_global(value):
        walk.found.generators.append((place, value))
    return walk.note(place, type(value).__name__.encode())


def _cursor(walk: Walk, value: object, place: Place, _: Reads) -> bytes:
    if not walk.in_library:
        walk.found.cursors.append(place)
    return walk.opaque(value, place)


def _seed_sequence(walk: Walk, value: np.random.SeedSequence, place: Place, reads: Reads) -> bytes:
    if any("spawn" in path for path in reads):
        return _cursor(walk, value, place, reads)
    return walk.visit((value.entropy, value.spawn_key), place)


def _spell_path(value: object) -> bytes:
    return b"path " + str(value).encode(errors="surrogatepass")


def _member_of_enum(walk: Walk, value: enum.Enum, place: Place, _: Reads) -> bytes:
    named = walk.visit((value._name_, value._value_), place)
    return join(named, instances.used_class(walk, type(value), place))


def _partial(walk: Walk, value: "functools.partial[object]", place: Place, _: Reads) -> bytes:
    inner = walk.visit(value.func, place), walk.visit(value.args, (*place, "args"))
    return join(*inner, walk.visit(value.keywords, (*place, "keywords")))


def _constant(walk: Walk, value: object, place: Place, _: Reads) -> bytes:
    return walk.note(place, repr(value).encode())


def _reference(walk: Walk, value: Callable[[], object], place: Place, _: Reads) -> bytes:
    return walk.visit(walk.poll(value, 0), place)


def _view(walk: Walk, value: Mapping[object, object], place: Place, _: Reads) -> bytes:
    walk.cannot_watch()
    return walk.visit(dict(value), place)


def _by_own_rule(walk: Walk, value: Any, place: Place, reads: Reads) -> bytes:
    digest: bytes = type(value)._ringfeed_digest(value, walk, place, reads)
    return digest


_RULES: dict[type, Rule] = {
    **dict.fromkeys(_CONTAINERS, Walker.container),
    types.FunctionType: code.function,
    types.MethodType: code.method,
    types.ModuleType: code.module,
    type: code.a_class,
    code.StandIn: lambda walk, value, place, reads: walk.visit(value.function, place, reads),
    instances.KindOf: instances.kind_of,
    type(os.environ): lambda walk, _, __, reads: code.environment(walk, reads),
    **dict.fromkeys((property, functools.cached_property), code.decorator),
    **dict.fromkeys((staticmethod, classmethod), code.decorator),
    **dict.fromkeys((types.BuiltinFunctionType, types.MethodWrapperType), code.builtin),
    **dict.fromkeys((types.MethodDescriptorType, types.WrapperDescriptorType), _constant),
    **dict.fromkeys((types.MemberDescriptorType, types.GetSetDescriptorType), _constant),
    **dict.fromkeys((types.EllipsisType, types.NotImplementedType, complex, range), _constant),
    functools.partial: _partial,
    type(functools.cache(id)): handles.lru_cache,
    threading.local: handles.thread_local,
    **dict.fromkeys((type(threading.Lock()), type(threading.RLock())), handles.lock),
    SocketType: clients.unread,
    pathlib.PurePath: lambda walk, value, place, _: walk.note(place, _spell_path(value)),
    enum.Enum: _member_of_enum,
    weakref.ref: _reference,
    types.MappingProxyType: _view,
    np.ndarray: arrays.array,
    **dict.fromkeys((np.number, np.bool_, np.character, np.datetime64), arrays.scalar),
    np.dtype: _constant,
    **dict.fromkeys((bytearray, array, memoryview, mmap.mmap, pickle.PickleBuffer), arrays.buffer),
    ctypes.c_int.__mro__[-2]: arrays.buffer,
    io.IOBase.__base__ or io.IOBase: handles.file,
}
_RULES_BY_NAME: dict[tuple[str, str], Rule] = {
    ("torch", "Tensor"): arrays.tensor,
    ("torch", "SobolEngine"): _cursor,
    ("numpy", "SeedSequence"): _seed_sequence,
    ("h5py", "HLObject"): handles.hdf5,
    ("builtins", "Environment"): handles.lmdb,
    ("lmdb", "Environment"): handles.lmdb,
    ("sqlite3", "Connection"): handles.sqlite,
    ("sqlite3", "Cursor"): handles.sqlite,
    ("threading", "Event"): handles.event,
    ("multiprocessing", "Event"): handles.event,
    ("multiprocessing", "SynchronizedBase"): handles.synchronized,
    ("multiprocessing", "BaseProxy"): handles.proxy,
    # A pool's processes read files unseen.
    ("multiprocessing", "Pool"): Walker.opaque,
    ("concurrent", "ProcessPoolExecutor"): Walker.opaque,
    ("torch", "StorageBase"): Walker.opaque,  # A storage's pickle holds its address.
    ("torch", "TypedStorage"): Walker.opaque,
    ("ctypes", "CDLL"): Walker.opaque,
    ("cv2", "Algorithm"): handles.opencv_algorithm,
    ("sqlalchemy", "Pool"): clients.unread,  # Its Engine has the URL.
    **dict.fromkeys(in_clients.READERS, clients.client),
}
for _package, _names in handles.BY_TYPE.items():
    _RULES_BY_NAME.update({(_package, name): handles.by_type for name in _names.split()})


@per_class
def _quick_rule_for(kind: type) -> Callable[[Any], bytes | None] | None:
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return arrays.small_tensor
    if rule_for(kind) is _RULES[pathlib.PurePath]:
        return _spell_path
    return arrays.small_array if kind is np.ndarray else None


@per_class
def rule_for(kind: type) -> Rule:
    if generators.is_generator(kind):
        return _generator
    for each in kind.__mro__:
        if "_ringfeed_digest" in vars(each):
            return _by_own_rule
        rule = _RULES.get(each) or _RULES_BY_NAME.get((libraries.package_of(each), each.__name__))
        if rule and (each is kind or each not in _CONTAINERS):
            return rule
    is_cursor = issubclass(kind, Iterator) and not libraries.is_users(kind.__module__)
    return _cursor if is_cursor else instances.instance
