"""What an attribute, a subscript and an operator do to things."""

import abc
import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._duck_typing import attribute, binds
from ..._fingerprint.code import StandIn
from ..._fingerprint.libraries import is_users
from ..marked import Marked
from . import libraries
from .libraries import Nature
from .things import (
    ABSENT,
    NOTHING,
    READS,
    Body,
    Bound,
    Function,
    How,
    Key,
    Member,
    Object,
    Step,
    Thing,
    Things,
    Touch,
    World,
    is_ours,
    own_attributes,
    union,
)

_CALLED_BY_LIBRARIES = (
    *("__len__", "__str__", "__repr__", "__format__", "__array__", "__fspath__", "__index__"),
    *("__eq__", "__add__", "__mul__", "read", "readinto", "readline", "seek", "write"),
)
_DATA = Nature.CONTAINER, Nature.BUFFER


class Constant(frozenset[Thing]):
    """No thing, but a value that may be a name or a key."""

    value: object


def constant(value: object) -> Constant:
    made = Constant()
    made.value = value
    return made


def key_in(things: Things) -> object:
    is_key = isinstance(things, Constant) and isinstance(things.value, str | int)
    return things.value if isinstance(things, Constant) and is_key else ABSENT


class Arguments(NamedTuple):
    positional: Sequence[Things] = ()
    keywords: Sequence[tuple[str, Things]] = ()
    loose: Things = NOTHING
    """May be given for any parameter."""

    def every(self) -> Things:
        return union((*self.positional, *(each for _, each in self.keywords), self.loose))

    def after(self, *first: Things) -> "Arguments":
        return self._replace(positional=(*first, *self.positional))


NO_ARGUMENTS = Arguments()


def only(thing: Thing) -> Things:
    return frozenset({thing})


def objects_in(things: Things) -> Iterator[Object]:
    return (each for each in things if isinstance(each, Object))


class Operations(abc.ABC):
    """Each method notes its effects in `step`, and returns the things that its result may be."""

    def __init__(self, world: World, roots: Sequence[Body]) -> None:
        self.world = world
        self.body, self.at, self.step = roots[0], 0, Step()
        self._roots = roots
        self.is_in_call = False
        self.variables: dict[str, Things] = {}
        self._made: dict[tuple[object, ...], Object] = {}

    def make(self, nature: Nature, package: str = "builtins", kind: type | None = None) -> Object:
        key = self.body, self.at, self.is_in_call, nature, package, kind
        if key not in self._made:
            self._made[key] = Object("", nature, package, kind)
        return self._made[key]

    def container_of(self, items: Things) -> Things:
        self.world.put_item(made := self.make(Nature.CONTAINER), items)
        return only(made)

    def touch(self, thing: Object, how: How, name: str | None = None) -> None:
        if thing.is_lasting:
            self.step.touches.add(Touch(thing, name, how))
        if thing.outer is not None and how in (How.STORE, How.ADD, How.CHANGE):
            self.touch(thing.outer, How.CHANGE)
        if thing.value is os.environ and how not in READS:
            self.touch(self.world.process, How.CHANGE, "os.environ")

    def module(self, name: str) -> Things:
        """For an import inside a function. The user's module is imported now, to be read."""
        if name not in sys.modules:
            if not is_users(name):
                return only(self.make(Nature.STATELESS, name.partition(".")[0], types.ModuleType))
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        return self.world.lift(sys.modules.get(name), name)

    # Attributes

    def load(self, owners: Things, name: str) -> Things:
        return union(self._load(each, name) for each in owners or only(self.world.scalar))

    def _load(self, thing: Thing, name: str, after: type | None = None) -> Things:
        """With `after`, as through super() in that class."""
        world = self.world
        if isinstance(thing, Member):
            return only(Member(thing.owner, name))
        if isinstance(thing, Bound) and name in ("__self__", "__func__"):
            return only(thing.owner if name == "__self__" else thing.function)
        if isinstance(thing, Function):
            return self.variable(thing.attributes, name)
        if not isinstance(thing, Object):
            return NOTHING
        value = thing.value
        if isinstance(value, types.ModuleType):
            if is_users(value.__name__):
                return self.variable(world.namespace(vars(value)), name)
            return world.lift(attribute(value, name), f"{value.__name__}.{name}")
        if thing.kind is super:
            classes = [each.value for each in objects_in(world.items(thing, 0))]
            pairs = ((each, kind) for each in world.items(thing, 1) for kind in classes)
            return union(self._load(each, name, k) for each, k in pairs if isinstance(k, type))
        if name in ("__dict__", "__class__"):
            return only(thing) if name == "__dict__" else world.lift(thing.kind, "")
        if is_cache(thing) and name not in ("__call__", "__wrapped__"):
            return self.load(self._wrapped(thing), name)
        kind = value if isinstance(value, type) else thing.kind
        bases = list(kind.__mro__) if kind else []
        bases = bases[bases.index(after) + 1 :] if after in bases else bases
        definer = next((each for each in bases if name in vars(each)), None)
        member = vars(definer)[name] if definer else ABSENT
        if after is not None or isinstance(member, property):
            return self._bind(thing, definer, name) if definer else NOTHING
        is_class = isinstance(value, type)
        if not is_class and thing.peek(name) is not ABSENT:
            return self.variable(thing, name)
        # To look up a method is no use of the object, as in decoder.run(fetch(url)).
        if is_open(thing) and not inspect.isroutine(member):
            self.touch(thing, How.READ, name)
        found = world.stored(thing, name, thing.spell(name))
        for each in bases if thing.is_users or is_class else ():
            if libraries.is_users_class(each):
                found |= self.variable(world.class_of(each), name, is_real=False)
        if definer is not None:
            return found | self._bind(thing, definer, name)
        return found | self._missing(thing, name)

    def variable(self, holder: Object, name: str, is_real: bool = True) -> Things:
        """An object's own attribute, a global, or a variable of a closure."""
        self.touch(holder, How.READ, name)
        spelled, is_part = holder.spell(name), not holder.is_namespace and not is_open(holder)
        real = holder.peek(name) if is_real else ABSENT
        lifted = self.world.lift(real, spelled, holder if is_part else None)
        return lifted | self.world.stored(holder, name, spelled)

    def _bind(self, thing: Object, definer: type, name: str) -> Things:
        world, member = self.world, vars(definer)[name]
        member = member.function if isinstance(member, StandIn) else member
        is_class = isinstance(thing.value, type)
        is_read = libraries.is_users_class(definer) or libraries.is_dataset(definer)
        if isinstance(member, types.MemberDescriptorType) and is_read:
            return NOTHING
        if not is_read and is_class:
            return world.lift(attribute(thing.value, name), name)
        if isinstance(thing.kind, type) and name in getattr(thing.kind, "_fields", ()):
            return world.items(thing)
        if not is_read:
            if not callable(member):
                self.touch(thing, How.READ, name)
            is_view = thing.nature is Nature.BUFFER and name in ("T", "data", "flat", "real")
            return only(thing if is_view else Member(thing, name))
        if isinstance(member, staticmethod):
            return only(world.entered(member.__func__))
        if isinstance(member, classmethod):
            owner = thing if is_class else world.class_of(thing.kind or definer)
            return only(Bound(world.entered(member.__func__), owner))
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            got = self.call(only(world.entered(getter)), Arguments([only(thing)]))
            if isinstance(member, property):
                return got
            world.add(thing.cells[name], got)
            return world.stored(thing, name, thing.spell(name))
        if not hasattr(type(member), "__get__") or (is_ours(member) and not binds(member)):
            return world.lift(member, f"{definer.__name__}.{name}")
        function = world.entered(member)
        if isinstance(function, Object) and function.is_users:
            return self.call_method(only(function), "__get__", Arguments([only(thing)]))
        return only(function if is_class else Bound(function, thing))

    def _missing(self, thing: Object, name: str) -> Things:
        if defines(thing, "__getattr__") and name != "__getattr__":
            return self.call_method(only(thing), "__getattr__", Arguments([constant(name)]))
        # torch's modules keep their parts in dicts, and some dicts show their items as attributes.
        tables = (thing.value, *own_attributes(thing.value).values())
        if thing.kind is not None and hasattr(thing.kind, "__getattr__"):
            for each in tables:
                if isinstance(each, dict) and name in each:
                    return self.world.lift(dict.get(each, name), thing.spell(name))
        if thing.kind is None and thing.nature is Nature.BUFFER and name in ("T", "data", "flat"):
            return only(thing)
        return NOTHING if is_open(thing) else only(Member(thing, name))

    def every_attribute(self, thing: Object) -> Things:
        self.touch(thing, How.READ)
        real = (self.variable(thing, name) for name in list(own_attributes(thing.value)))
        return union(real) | self.world.stored(thing, Key.ATTRIBUTES, thing.name)

    def store(self, owners: Things, name: str, things: Things) -> None:
        for each in owners:
            if isinstance(each, Member):
                self.touch(each.owner, How.CHANGE)
            elif isinstance(each, Function):
                self.assign(each.attributes, name, things)
            elif isinstance(each, Object):
                self._store(each, name, things)

    def _store(self, thing: Object, name: str, things: Things) -> None:
        value, world = thing.value, self.world
        member = inspect.getattr_static(thing.kind, name, None) if thing.is_users else None
        if isinstance(value, types.ModuleType):
            if not is_users(value.__name__):
                setting = name, things.value if isinstance(things, Constant) else ABSENT
                how = How.READ if setting in libraries.LENIENT_SETTINGS else How.CHANGE
                self.touch(world.library(value.__name__.partition(".")[0]), how)
            self.assign(world.namespace(vars(value)), name, things)
        elif is_cache(thing):
            self.store(self._wrapped(thing), name, things)
        elif isinstance(member, property) and member.fset is not None:
            self.call(only(world.entered(member.fset)), Arguments([only(thing), things]))
        else:
            self.assign(thing, name, things)
            if defines(thing, "__setattr__"):
                self.call_method(only(thing), "__setattr__", Arguments([NOTHING, things]))
            if not is_open(thing) and not isinstance(value, type):
                self.touch(thing, How.CHANGE)  # The library's methods may read the attribute.

    def assign(self, holder: Object, name: str, things: Things) -> None:
        self.touch(holder, How.STORE, name)
        self.world.add(holder.cells[name], things)
        self.world.add(holder.cells[Key.ATTRIBUTES], things)

    # Items

    def subscript(self, owners: Things, key: Things, how: How = How.LOOK_UP) -> Things:
        missing = union(self._missing_item(each, key) for each in objects_in(owners))
        how = How.READ if self.world.slice in key else how
        return missing | union(self._subscript(each, key, how) for each in owners)

    def _missing_item(self, thing: Object, key: Things) -> Things:
        """A dict may run code for a key that it lacks."""
        if defines(thing, "__missing__"):
            return self.call_method(only(thing), "__missing__", Arguments([key]))
        factories = self.world.lift(thing.peek("default_factory"), thing.name)
        factories |= self.world.stored(thing, "default_factory", thing.name)
        if factories:
            self.touch(thing, How.GROW)
            self.world.put_item(thing, self.call(factories, NO_ARGUMENTS))
        return NOTHING

    def _subscript(self, thing: Thing, key: Things, how: How) -> Things:
        world = self.world
        if isinstance(thing, Member):  # As in frame.iloc[i], or in a row that a query has given.
            if thing.name == "shape":
                return NOTHING
            return self._use(thing.owner, "__getitem__") if thing.name else only(thing)
        if not isinstance(thing, Object) or isinstance(thing.value, type):
            return NOTHING
        if is_cache(thing):
            self.subscript(self._wrapped(thing), key)
            return only(self.make(Nature.CONTAINER))
        if defines(thing, "__getitem__"):
            return self.call_method(only(thing), "__getitem__", Arguments([key]))
        if is_open(thing) and not hasattr(thing.kind, "__getitem__"):  # As for vars(thing).
            return self.every_attribute(thing)
        if thing.nature not in _DATA:
            is_column = thing.nature is Nature.STATELESS and isinstance(key_in(key), str)
            return only(thing) if is_column else self._use(thing, "__getitem__")
        self.touch(thing, how)
        if thing.nature is Nature.BUFFER:
            is_number = _has_one_axis(thing.value) and world.slice not in key
            return world.items(thing) | (NOTHING if is_number else only(thing))
        if world.slice in key:
            return self.container_of(world.items(thing))
        return world.items(thing, key_in(key))

    def ask(self, owners: Things, key: Things) -> None:
        """For `key in owner`."""
        for each in owners:
            if isinstance(each, Object) and each.nature is Nature.CONTAINER:
                self.touch(each, How.ASK)
            elif isinstance(each, Object) and not each.is_users:
                self._use(each, "__contains__", Arguments([key]))
            elif isinstance(each, Member | Object):
                self.call_method(only(each), "__contains__", Arguments([key]))

    def store_item(self, owners: Things, key: Things, things: Things, how: How) -> None:
        for each in owners:
            if isinstance(each, Member):
                self.touch(each.owner, How.CHANGE)
            elif isinstance(each, Object) and defines(each, "__setitem__"):
                self.call_method(only(each), "__setitem__", Arguments([key, things]))
            elif isinstance(each, Object):
                is_keyed = each.nature is Nature.CONTAINER and not isinstance(key, Constant)
                self.touch(each, how if is_keyed and self.world.slice not in key else How.CHANGE)
                if each.nature is Nature.BUFFER:
                    self.look_at(things)
                else:
                    self.world.put_item(each, things, key_in(key))
                if each.is_users and isinstance(name := key_in(key), str):
                    self.world.add(each.cells[name], things)

    def iterate(self, things: Things) -> Things:
        return union(map(self._iterate, things))

    def _iterate(self, thing: Thing) -> Things:
        if isinstance(thing, Member):
            return self._use(thing.owner, "__iter__")
        if not isinstance(thing, Object):
            return NOTHING
        if defines(thing, "__next__"):
            return self.call_method(only(thing), "__next__", NO_ARGUMENTS)
        if defines(thing, "__iter__"):
            iterators = self.call_method(only(thing), "__iter__", NO_ARGUMENTS)
            return self.iterate(iterators - only(thing))
        if thing.nature in _DATA or defines(thing, "__getitem__") or is_cache(thing):
            return self._subscript(thing, NOTHING, How.READ) | self.resume(thing)
        return self._use(thing, "__iter__")

    def resume(self, thing: Object) -> Things:
        """Runs a generator, a coroutine, or what a library has put off calling."""
        results = NOTHING
        for each in self.world.read(thing.cells[Key.PENDING]):
            if isinstance(each, Body):
                self.step.callees.add(each)
                results |= self.world.read(each.results)
            else:
                self.step.repeats = True
                results |= self._call(each, Arguments(loose=self.world.items(thing)))
        return results

    def wait_for(self, things: Things) -> Things:
        """For `await`. Any await but that of the user's own coroutine is a turn."""
        if self.body in self._roots:
            return self.finish_coroutines(things)
        if (not things or things != _coroutines_in(things)) and not self.is_in_call:
            self.step.marked = self.step.marked or Step()
        return self.finish_coroutines(things) | union(map(self.resume, objects_in(things)))

    def finish_coroutines(self, things: Things) -> Things:
        coroutines = _coroutines_in(things)
        return (things - coroutines) | union(map(self.resume, coroutines))

    def combine(self, things: Things) -> Things:
        """For an operator, or a formatted string."""
        return self.container_of(self.show_to_library(things)) if things else NOTHING

    def change_in_place(self, things: Things, by: Things) -> Things:
        """For `+=` and its kin."""
        if not things:
            return self.combine(by)
        items = self.look_at(by)
        for each in objects_in(things):
            if defines(each, "__iadd__"):
                self.call_method(only(each), "__iadd__", Arguments([by]))
            elif each.nature in _DATA and not isinstance(each.value, tuple):
                self.touch(each, How.ADD)
                self.world.put_item(each, items)
            else:
                items |= self.look_at(only(each))
        return things | self.container_of(items | union(map(self.world.items, objects_in(things))))

    def look_at(self, things: Things) -> Things:
        """Reads the things and all that they hold. Returns the items of the containers."""
        seen, pending = set(things), list(things)
        while pending:
            if isinstance(each := pending.pop(), Object):
                self.touch(each, How.READ)
                inner = self.world.items(each) - seen
                seen |= inner
                pending += inner
        containers = (each for each in objects_in(things) if each.nature is Nature.CONTAINER)
        return union(map(self.world.items, containers))

    def show_to_library(self, things: Things) -> Things:
        """As look_at(), where the user's methods may be called too."""
        for each in objects_in(things):
            for name in _CALLED_BY_LIBRARIES if each.is_users else ():
                if defines(each, name, in_datasets=False):
                    self.call_method(only(each), name, Arguments(loose=things))
        return self.look_at(things)

    # Calls

    def call_method(self, owners: Things, name: str, arguments: Arguments) -> Things:
        return self.call(self.load(owners, name), arguments)

    def call(self, callees: Things, arguments: Arguments) -> Things:
        return union(self._call(each, arguments) for each in callees)

    def _wrapped(self, thing: Object) -> Things:
        return self.world.lift(thing.peek("__wrapped__"), thing.name)

    @abc.abstractmethod
    def _call(self, thing: Thing, arguments: Arguments) -> Things: ...

    @abc.abstractmethod
    def _use(self, owner: Object, name: str, arguments: Arguments = NO_ARGUMENTS) -> Things:
        """Calls a method that a library defines."""


def _coroutines_in(things: Things) -> frozenset[Object]:
    return frozenset(each for each in objects_in(things) if each.kind is types.CoroutineType)


def is_cache(thing: Object) -> bool:
    is_wrapper = thing.package == "ringfeed" and thing.peek("__wrapped__") is not ABSENT
    return is_wrapper and thing.kind is not Marked


def is_open(thing: Object) -> bool:
    """Whether all the code that uses the object's attributes is read."""
    kind = thing.kind
    is_bag = kind is not None and (kind.__name__.endswith("Namespace") or kind is threading.local)
    return thing.is_users or is_bag or (kind is not None and libraries.is_dataset(kind))


def defines(thing: Object, name: str, in_datasets: bool = True) -> bool:
    """Whether the object has such a method, in code that is read."""
    definer = next((k for k in (thing.kind.__mro__ if thing.kind else ()) if name in vars(k)), None)
    if definer is None:
        return False
    return libraries.is_users_class(definer) or (in_datasets and libraries.is_dataset(definer))


def _has_one_axis(value: object) -> bool:
    """A number from a NumPy array or from bytes is a copy. One from a tensor is a view."""
    is_tensor = libraries.package_named(type(value)) == "torch"
    return value is not ABSENT and not is_tensor and (attribute(value, "ndim") or 1) == 1
