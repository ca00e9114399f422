"""What a call, an attribute and a subscript do to things."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._duck_typing import attribute, binds
from ..._fingerprint.code import StandIn
from ..._fingerprint.libraries import is_users
from ..marked import Marked, overlap
from . import libraries
from .libraries import Nature
from .things import (
    ABSENT,
    NOTHING,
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
    is_code,
    is_library_function,
    own_attributes,
    union,
)

_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CALLED_BY_LIBRARIES = (
    *("__len__", "__str__", "__repr__", "__format__", "__array__", "__fspath__", "__index__"),
    *("__eq__", "__add__", "__mul__", "read", "readinto", "readline", "seek", "write"),
)
_DATA = Nature.CONTAINER, Nature.BUFFER


class UnreadableError(Exception):
    """The code does something that cannot be followed."""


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


_NONE = Arguments()


def _one(thing: Thing) -> Things:
    return frozenset({thing})


def _objects(things: Things) -> Iterator[Object]:
    return (each for each in things if isinstance(each, Object))


class Operations:
    """Each method notes its effects in `step`, and returns the things that its result may be."""

    def __init__(self, world: World, roots: Sequence[Body]) -> None:
        self.world = world
        self.body, self.at, self.step = roots[0], 0, Step()
        self._roots = roots
        self.is_in_call = False
        self.variables: dict[str, Things] = {}
        self._bodies: dict[tuple[object, ...], Body] = {}
        self._made: dict[tuple[object, ...], Object] = {}
        self._active: set[tuple[object, ...]] = set()

    def make(self, nature: Nature, package: str = "builtins", kind: type | None = None) -> Object:
        key = self.body, self.at, self.is_in_call, nature, package, kind
        if key not in self._made:
            self._made[key] = Object("", nature, package, kind)
        return self._made[key]

    def container_of(self, items: Things) -> Things:
        self.world.put_item(made := self.make(Nature.CONTAINER), items)
        return _one(made)

    def touch(self, thing: Object, how: How, name: str | None = None) -> None:
        if thing.is_lasting:
            self.step.touches.add(Touch(thing, name, how))
        if thing.outer is not None and how in (How.STORE, How.CHANGE):
            self.touch(thing.outer, How.CHANGE)
        if thing.value is os.environ and how is not How.READ and how is not How.ASK:
            self.touch(self.world.process, How.CHANGE, "os.environ")

    def module(self, name: str) -> Things:
        """For an import inside a function. The user's module is imported now, to be read."""
        if name not in sys.modules:
            if not is_users(name):
                return _one(self.make(Nature.STATELESS, name.partition(".")[0], types.ModuleType))
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        return self.world.lift(sys.modules.get(name), name)

    # Attributes

    def load(self, owners: Things, name: str) -> Things:
        return union(self._load(each, name) for each in owners or _one(self.world.scalar))

    def _load(self, thing: Thing, name: str, after: type | None = None) -> Things:
        """With `after`, as through super() in that class."""
        world = self.world
        if isinstance(thing, Member):
            return _one(Member(thing.owner, name))
        if isinstance(thing, Bound) and name in ("__self__", "__func__"):
            return _one(thing.owner if name == "__self__" else thing.function)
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
            classes = [each.value for each in _objects(world.items(thing, 0))]
            pairs = ((each, kind) for each in world.items(thing, 1) for kind in classes)
            return union(self._load(each, name, k) for each, k in pairs if isinstance(k, type))
        if name in ("__dict__", "__class__"):
            return _one(thing) if name == "__dict__" else world.lift(thing.kind, "")
        if _is_cache(thing) and name not in ("__call__", "__wrapped__"):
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
        if _is_open(thing) and not inspect.isroutine(member):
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
        spelled, is_part = holder.spell(name), not holder.is_namespace and not _is_open(holder)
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
            return _one(thing if is_view else Member(thing, name))
        if isinstance(member, staticmethod):
            return _one(world.entered(member.__func__))
        if isinstance(member, classmethod):
            owner = thing if is_class else world.class_of(thing.kind or definer)
            return _one(Bound(world.entered(member.__func__), owner))
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            got = self.call(_one(world.entered(getter)), Arguments([_one(thing)]))
            if isinstance(member, property):
                return got
            world.add(thing.cells[name], got)
            return world.stored(thing, name, thing.spell(name))
        if not hasattr(type(member), "__get__") or (_is_ours(member) and not binds(member)):
            return world.lift(member, f"{definer.__name__}.{name}")
        function = world.entered(member)
        if isinstance(function, Object) and function.is_users:
            return self.call_method(_one(function), "__get__", Arguments([_one(thing)]))
        return _one(function if is_class else Bound(function, thing))

    def _missing(self, thing: Object, name: str) -> Things:
        if _defines(thing, "__getattr__") and name != "__getattr__":
            return self.call_method(_one(thing), "__getattr__", Arguments([constant(name)]))
        # torch's modules keep their parts in dicts, and some dicts show their items as attributes.
        tables = (thing.value, *own_attributes(thing.value).values())
        if thing.kind is not None and hasattr(thing.kind, "__getattr__"):
            for each in tables:
                if isinstance(each, dict) and name in each:
                    return self.world.lift(dict.get(each, name), thing.spell(name))
        if thing.kind is None and thing.nature is Nature.BUFFER and name in ("T", "data", "flat"):
            return _one(thing)
        return NOTHING if _is_open(thing) else _one(Member(thing, name))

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
                self.touch(world.library(value.__name__.partition(".")[0]), How.CHANGE)
            self.assign(world.namespace(vars(value)), name, things)
        elif _is_cache(thing):
            self.store(self._wrapped(thing), name, things)
        elif isinstance(member, property) and member.fset is not None:
            self.call(_one(world.entered(member.fset)), Arguments([_one(thing), things]))
        else:
            self.assign(thing, name, things)
            if _defines(thing, "__setattr__"):
                self.call_method(_one(thing), "__setattr__", Arguments([NOTHING, things]))
            if not _is_open(thing) and not isinstance(value, type):
                self.touch(thing, How.CHANGE)  # The library's methods may read the attribute.

    def assign(self, holder: Object, name: str, things: Things) -> None:
        self.touch(holder, How.STORE, name)
        self.world.add(holder.cells[name], things)
        self.world.add(holder.cells[Key.ATTRIBUTES], things)

    # Items

    def subscript(self, owners: Things, key: Things, how: How = How.READ) -> Things:
        return union(self._subscript(each, key, how) for each in owners)

    def _subscript(self, thing: Thing, key: Things, how: How) -> Things:
        world = self.world
        if isinstance(thing, Member):  # As in frame.iloc[i], or in a row that a query has given.
            if thing.name == "shape":
                return NOTHING
            return self._use(thing.owner, "__getitem__") if thing.name else _one(thing)
        if not isinstance(thing, Object) or isinstance(thing.value, type):
            return NOTHING
        if _is_cache(thing):
            self.subscript(self._wrapped(thing), key)
            return _one(self.make(Nature.CONTAINER))
        if _defines(thing, "__getitem__"):
            return self.call_method(_one(thing), "__getitem__", Arguments([key]))
        if _is_open(thing) and not hasattr(thing.kind, "__getitem__"):  # As for vars(thing).
            return self.every_attribute(thing)
        if thing.nature not in _DATA:
            is_column = thing.nature is Nature.STATELESS and isinstance(key_in(key), str)
            return _one(thing) if is_column else self._use(thing, "__getitem__")
        self.touch(thing, how)
        if thing.nature is Nature.BUFFER:
            is_number = _has_one_axis(thing.value) and world.slice not in key
            return world.items(thing) | (NOTHING if is_number else _one(thing))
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
            elif isinstance(each, Member) or (isinstance(each, Object) and each.is_users):
                self.call_method(_one(each), "__contains__", Arguments([key]))

    def store_item(self, owners: Things, key: Things, things: Things, how: How) -> None:
        for each in owners:
            if isinstance(each, Member):
                self.touch(each.owner, How.CHANGE)
            elif isinstance(each, Object) and _defines(each, "__setitem__"):
                self.call_method(_one(each), "__setitem__", Arguments([key, things]))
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
        if _defines(thing, "__next__"):
            return self.call_method(_one(thing), "__next__", _NONE)
        if _defines(thing, "__iter__"):
            iterators = self.call_method(_one(thing), "__iter__", _NONE)
            return self.iterate(iterators - _one(thing))
        if thing.nature in _DATA or _defines(thing, "__getitem__") or _is_cache(thing):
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
        coroutines = frozenset(o for o in _objects(things) if o.kind is types.CoroutineType)
        is_turn = not things or things != coroutines
        if self.body in self._roots:
            return (things - coroutines) | union(map(self.resume, coroutines))
        if is_turn and not self.is_in_call:
            self.step.marked = self.step.marked or Step()
        return (things - coroutines) | union(map(self.resume, _objects(things)))

    def combine(self, things: Things) -> Things:
        """For an operator, or a formatted string."""
        return self.container_of(self.show_to_library(things)) if things else NOTHING

    def change_in_place(self, things: Things, by: Things) -> Things:
        """For `+=` and its kin."""
        if not things:
            return self.combine(by)
        items = self.look_at(by)
        for each in _objects(things):
            if _defines(each, "__iadd__"):
                self.call_method(_one(each), "__iadd__", Arguments([by]))
            elif each.nature in _DATA and not isinstance(each.value, tuple):
                self.touch(each, How.CHANGE)
                self.world.put_item(each, items)
        return things | self.container_of(items | self.look_at(things))

    def look_at(self, things: Things) -> Things:
        """Reads the things and all that they hold. Returns the items of the containers."""
        seen, pending = set(things), list(things)
        while pending:
            if isinstance(each := pending.pop(), Object):
                self.touch(each, How.READ)
                inner = self.world.items(each) - seen
                seen |= inner
                pending += inner
        containers = (each for each in _objects(things) if each.nature is Nature.CONTAINER)
        return union(map(self.world.items, containers))

    def show_to_library(self, things: Things) -> Things:
        """As look_at(), where the user's methods may be called too."""
        for each in _objects(things):
            for name in _CALLED_BY_LIBRARIES if each.is_users else ():
                if _defines(each, name, in_datasets=False):
                    self.call_method(_one(each), name, Arguments(loose=things))
        return self.look_at(things)

    # Calls

    def call_method(self, owners: Things, name: str, arguments: Arguments) -> Things:
        return self.call(self.load(owners, name), arguments)

    def call(self, callees: Things, arguments: Arguments) -> Things:
        return union(self._call(each, arguments) for each in callees)

    def _call(self, thing: Thing, arguments: Arguments) -> Things:
        # Libraries' objects may hold each other in a circle.
        if (key := (thing, self.is_in_call)) in self._active:
            return NOTHING
        self._active.add(key)
        try:
            if isinstance(thing, Function):
                return self._enter(thing, arguments)
            if isinstance(thing, Bound):
                return self._call(thing.function, arguments.after(_one(thing.owner)))
            if isinstance(thing, Member):
                return self._use(thing.owner, thing.name, arguments)
            return self._call_object(thing, arguments) if isinstance(thing, Object) else NOTHING
        finally:
            self._active.remove(key)

    def _enter(self, function: Function, arguments: Arguments) -> Things:
        world, code = self.world, function.code
        key = function, self.is_in_call, id(self.body.function.code), self.at
        if (body := self._bodies.get(key)) is None:
            body = self._bodies[key] = Body(function, self.is_in_call)
            world.due[body] = None
        count = code.co_argcount + code.co_kwonlyargcount
        given = dict(zip(code.co_varnames[: code.co_argcount], arguments.positional, strict=False))
        given.update(arguments.keywords)
        for name in code.co_varnames[:count]:
            default = world.read(function.defaults[name]) | world.read(function.defaults[None])
            world.add(body.scope.cells[name], given.pop(name, default | arguments.loose))
        extra = union((*arguments.positional[code.co_argcount :], *given.values(), arguments.loose))
        stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        for name in code.co_varnames[count : count + stars]:
            world.add(body.scope.cells[name], self.container_of(extra))
        if not code.co_flags & _RUNS_LATER:
            self.step.callees.add(body)
            return world.read(body.results)
        is_coroutine = code.co_flags & inspect.CO_COROUTINE
        made = self.make(Nature.UNKNOWN, kind=types.CoroutineType if is_coroutine else None)
        world.add(made.cells[Key.PENDING], _one(body))
        return _one(made)

    def _call_object(self, thing: Object, arguments: Arguments) -> Things:
        value, world = thing.value, self.world
        if thing.kind is Marked:
            return self._call_marked(self._wrapped(thing) | world.items(thing), arguments)
        if value is overlap:
            world.put_item(
                made := self.make(Nature.STATELESS, "ringfeed", Marked), arguments.every()
            )
            return _one(made)
        if _is_cache(thing):
            self.call(self._wrapped(thing), arguments)
            return _one(self.make(Nature.CONTAINER))  # What a cache gives is the caller's own.
        if isinstance(value, type):
            return self._construct(value, arguments)
        if isinstance(value, functools.partial):
            first = [world.lift(each, thing.name) for each in value.args]
            named = [(key, world.lift(each, key)) for key, each in value.keywords.items()]
            arguments = arguments._replace(keywords=(*named, *arguments.keywords))
            return self.call(world.lift(value.func, thing.name), arguments.after(*first))
        if thing.is_users:
            return self.call_method(_one(thing), "__call__", arguments)
        if is_code(value):  # A library's decorator is around the user's function.
            results = self.call(self._wrapped(thing), arguments)
            code = attribute(value, "__code__")
            maker = code.co_filename if code else type(value).__name__
            is_memo = "cache" in os.path.basename(os.path.dirname(maker)) + os.path.basename(maker)
            if not is_memo:
                return results
            world.add(thing.cells[Key.ITEMS], results)
            return world.stored(thing, Key.ITEMS, f"{thing.name}(...)")
        if not is_library_function(value):
            return self._use(thing, "__call__", arguments)
        name = str(attribute(value, "__name__"))
        if isinstance(home := attribute(value, "__objclass__"), type) and arguments.positional:
            first_given, *rest = arguments.positional  # As in list.append(items, x).
            if home is not object or name == "__setattr__":
                others = arguments._replace(positional=rest)
                return union(self._use(each, name, others) for each in _objects(first_given))
        package = libraries.package_of_function(value)
        if package == "builtins" and (got := self._call_builtin(name, arguments)) is not None:
            return got
        return self._call_function(package, name, arguments, world.code_in(thing))

    def _wrapped(self, thing: Object) -> Things:
        return self.world.lift(thing.peek("__wrapped__"), thing.name)

    def _call_marked(self, functions: Things, arguments: Arguments) -> Things:
        step, was_in_call = self.step, self.is_in_call
        if not was_in_call:
            self.step = step.marked = step.marked or Step()
        self.is_in_call = True
        results = self.call(functions, arguments)
        coroutines = frozenset(o for o in _objects(results) if o.kind is types.CoroutineType)
        results = (results - coroutines) | union(map(self.resume, coroutines))
        self.step, self.is_in_call = step, was_in_call
        return results

    def _construct(self, kind: type, arguments: Arguments) -> Things:
        world, package = self.world, libraries.package_named(libraries.library_base(kind))
        if kind is type:
            return union(world.lift(each.kind, "") for each in _objects(arguments.every()))
        if kind is slice:
            return _one(world.slice)
        if kind is super:
            return self.make_super(arguments)
        if not libraries.is_users_class(kind):
            return self._call_function(package, kind.__name__, arguments, NOTHING, kind)
        made = self.make(libraries.nature_of_class(kind), package, kind)
        if issubclass(kind, libraries.CONTAINERS):
            world.put_item(made, arguments.every())
        self.call_method(_one(made), "__init__", arguments)
        return _one(made)

    def make_super(self, arguments: Arguments) -> Things:
        function, made = self.body.function, self.make(Nature.STATELESS, kind=super)
        given = arguments.positional or (
            self.variable(function.closure["__class__"], "__class__"),
            self.world.stored(self.body.scope, function.code.co_varnames[0], ""),
        )
        for at, things in enumerate(given):
            self.world.put_item(made, things, at)
        return _one(made)

    def _call_builtin(self, name: str, arguments: Arguments) -> Things | None:
        first, second, third = (*arguments.positional, NOTHING, NOTHING, NOTHING)[:3]
        named = key_in(second)
        if name in libraries.LOOK_AT_TYPE:
            return NOTHING
        if name == "locals" or (name == "vars" and not arguments.positional):
            return self.container_of(union(self.variables.values()))
        if name == "vars":
            return first
        if name == "len":
            for each in _objects(first):
                if _defines(each, "__len__"):
                    self.call_method(_one(each), "__len__", _NONE)
                elif not each.is_users or each.nature is Nature.CONTAINER:
                    self.touch(each, How.READ)
            return NOTHING
        if name == "getattr" and isinstance(named, str):
            return self.load(first, named) | third
        if name == "getattr":
            return union(map(self._any_attribute, _objects(first))) | third
        if name in ("setattr", "delattr") and isinstance(named, str):
            self.store(first, named, third)
            return NOTHING
        if name in ("setattr", "delattr"):
            self.store_item(first, NOTHING, third, How.CHANGE)
            return NOTHING
        return self.iterate(first) | second if name == "next" else None

    def _any_attribute(self, thing: Object) -> Things:
        kind = thing.value if isinstance(thing.value, type) else thing.kind
        homes: list[type | types.ModuleType]
        homes = [thing.value] if isinstance(thing.value, types.ModuleType) else []
        homes += kind.__mro__ if kind and not homes else ()
        users = (h for h in homes if is_users(str(attribute(h, "__module__") or h.__name__)))
        names = {name for each in users for name in vars(each) if not name.startswith("__")}
        own = self.every_attribute(thing) if _is_open(thing) else _one(Member(thing, "?"))
        return own | union(self._load(thing, name) for name in names)

    def _call_function(
        self, package: str, name: str, arguments: Arguments, held: Things, kind: type | None = None
    ) -> Things:
        if name in libraries.RUN_UNSEEN_CODE and package in ("builtins", "importlib"):
            if not self.is_in_call:
                raise UnreadableError(f"the samples call {name}(), which may do anything")
            return NOTHING
        if name in libraries.SETTINGS:
            self.touch(self.world.process, How.CHANGE, f"what {name}() sets")
        how = How.CHANGE if libraries.keeps_state(package, name) else How.READ
        self.touch(self.world.library(package), how)
        nature = libraries.nature_of_result(package, name)
        if kind is not None and not issubclass(kind, str | bytes | int | float):
            nature = libraries.nature_of_class(kind)
        return self._hand_over(self.make(nature, package), name, arguments, held)

    def _use(self, owner: Object, name: str, arguments: Arguments = _NONE) -> Things:
        """Calls a method that a library defines."""
        world, every = self.world, arguments.every()
        if owner.kind is types.ModuleType and owner.value is ABSENT:
            return self._call_function(owner.package, name, arguments, NOTHING)
        if name == "__call__" and _defines(owner, "forward"):
            return self.call_method(_one(owner), "forward", arguments)
        is_asking = name == "get" and len(arguments.positional) == 1
        changes = libraries.changes_owner(owner.nature, name) or "inplace" in dict(
            arguments.keywords
        )
        self.touch(owner, How.CHANGE if changes else How.ASK if is_asking else How.READ)
        if owner.nature is Nature.CONTAINER or name == "__init__":
            return self._use_container(owner, name, arguments, changes)
        held = world.code_in(owner) if owner.value is not ABSENT else NOTHING
        if name in ("__getitem__", "__iter__"):
            results, held = held | world.items(owner) | self.resume(owner), NOTHING
        else:
            results = self.resume(owner)
            held |= frozenset(filter(_is_callback, world.items(owner))) | self._overrides(owner)
        made = self.make(libraries.nature_of_result(owner.package, name), owner.package)
        results |= self._hand_over(made, name, arguments, held)
        is_view = name == "__enter__" or (
            owner.nature is Nature.BUFFER and name in libraries.GIVE_VIEWS
        )
        if is_view and not world.read(owner.cells[Key.PENDING]):
            return results | _one(owner)
        if changes:
            world.put_item(owner, frozenset(filter(_is_callback, every)))
        return results | self._way_back(owner, name)

    def _use_container(self, owner: Object, name: str, given: Arguments, changes: bool) -> Things:
        world, every = self.world, given.every()
        if name in ("extend", "update", "extendleft"):
            world.put_item(owner, self.iterate(every) | union(each for _, each in given.keywords))
        elif changes or name in ("setdefault", "__init__"):
            world.put_item(owner, every)
        if name in libraries.PICK_ITEMS:
            key = key_in(given.positional[0]) if given.positional else ABSENT
            return world.items(owner, key if name == "get" else ABSENT) | every
        made = self.make(Nature.CONTAINER)
        world.put_item(made, world.items(owner) | (_one(made) if name == "items" else NOTHING))
        return _one(made) if changes else self._hand_over(made, name, given, NOTHING)

    def _overrides(self, owner: Object) -> Things:
        """The user's methods, which a library's base class may call."""
        bases = owner.kind.__mro__ if owner.kind and owner.is_users else ()
        members = (
            pair for each in bases if libraries.is_users_class(each) for pair in vars(each).items()
        )
        methods = (m for name, m in members if callable(m) and not name.startswith("__"))
        return frozenset(Bound(self.world.entered(each), owner) for each in methods)

    def _way_back(self, owner: Object, name: str) -> Things:
        """A query may return its cursor. What a marked call returns is the caller's own."""
        leads_back = owner.is_lasting and owner.nature is Nature.UNKNOWN and not self.is_in_call
        return _one(Member(owner, "")) if leads_back and not libraries.gives_data(name) else NOTHING

    def _hand_over(self, made: Object, name: str, arguments: Arguments, held: Things) -> Things:
        """A library's function gets the arguments, and returns `made`, or a way back to those."""
        world, every, package = self.world, arguments.every(), made.package
        self.step.calls_library = True
        self.step.looks_outside |= libraries.looks_outside(package, name)
        items = self.show_to_library(every)
        fresh = (each for each in _objects(every) if not each.is_lasting)
        inner = every | union(map(world.items, fresh))
        results = _one(made) | union(self._lend(each, package, name) for each in inner)
        written = union(each for key, each in arguments.keywords if key in ("out", "dst"))
        if libraries.writes_arguments(name) and arguments.positional:
            written |= arguments.positional[0] | (every if "into" in name else NOTHING)
        for each in _objects(written):
            self.touch(each, How.CHANGE)

        pending = frozenset(o for o in _objects(inner) if world.read(o.cells[Key.PENDING]))
        sequences = frozenset(o for o in _objects(every) if _is_sequence(o))
        holds = package in libraries.HOLD_ARGUMENTS and name not in libraries.GIVE_COPIES
        items |= self.iterate(pending | (sequences if holds else NOTHING))
        is_caller = name not in libraries.GIVE_COPIES
        callbacks = held | frozenset(filter(_is_callback, inner if is_caller else ()))
        if callbacks or pending:
            self.step.repeats = True
            loose = (every - callbacks) | items | world.items(made)
            items |= (got := self.call(callbacks, Arguments(loose=loose)))
            results |= got
            world.put_item(made, got | (callbacks - held))
        if name in libraries.RUN_LATER or package in ("itertools", "asyncio"):
            later = union(world.read(each.cells[Key.PENDING]) for each in pending)
            world.add(made.cells[Key.PENDING], later | callbacks)
        if holds:
            nested = _one(made) if name in ("zip", "enumerate", "product") else NOTHING
            is_given = name in ("partial", "repeat") or package == "asyncio"
            named = union(each for _, each in arguments.keywords)
            world.put_item(made, items | nested | named | (every if is_given else NOTHING))
        if name in libraries.PICK_ITEMS:
            results |= items
        return results | written | (every if name in libraries.GIVE_VIEWS else NOTHING)

    def _lend(self, thing: Thing, package: str, name: str) -> Things:
        """What a library may do to one of its arguments."""
        if isinstance(thing, Member):
            if self.is_in_call and package != "builtins":  # Such as a URL that an index has given.
                return NOTHING
            thing = thing.owner
            if thing.nature is not Nature.UNKNOWN:
                return NOTHING
        if not isinstance(thing, Object):
            return NOTHING
        is_buffer = thing.nature is Nature.BUFFER
        may_be_filled = is_buffer or (thing.nature is Nature.CONTAINER and not self.is_in_call)
        if thing.nature is Nature.UNKNOWN:
            self.touch(thing, How.CHANGE)
        elif may_be_filled and libraries.may_write_arguments(package):
            self.touch(thing, How.FILL)
        return self._way_back(thing, name)


def _is_ours(value: object) -> bool:
    return libraries.package_named(type(value)) == "ringfeed"


def _is_cache(thing: Object) -> bool:
    is_wrapper = thing.package == "ringfeed" and thing.peek("__wrapped__") is not ABSENT
    return is_wrapper and thing.kind is not Marked


def _is_open(thing: Object) -> bool:
    """Whether all the code that uses the object's attributes is read."""
    kind = thing.kind
    is_bag = kind is not None and kind.__name__.endswith(("Namespace", "_local"))
    return thing.is_users or is_bag or (kind is not None and libraries.is_dataset(kind))


def _defines(thing: Object, name: str, in_datasets: bool = True) -> bool:
    """Whether the object has such a method, in code that is read."""
    definer = next((k for k in (thing.kind.__mro__ if thing.kind else ()) if name in vars(k)), None)
    if definer is None:
        return False
    return libraries.is_users_class(definer) or (in_datasets and libraries.is_dataset(definer))


def _is_sequence(thing: Object) -> bool:
    return _defines(thing, "__iter__") or _defines(thing, "__next__")


def _is_callback(thing: Thing) -> bool:
    if not isinstance(thing, Object):
        return isinstance(thing, Function | Bound)
    if thing.value is ABSENT:
        return thing.kind is Marked or _defines(thing, "__call__") or _defines(thing, "forward")
    is_partial = isinstance(thing.value, functools.partial)
    return callable(thing.value) and (is_partial or is_code(thing.value))


def _has_one_axis(value: object) -> bool:
    """A number from a NumPy array or from bytes is a copy. One from a tensor is a view."""
    is_tensor = libraries.package_named(type(value)) == "torch"
    return value is not ABSENT and not is_tensor and (attribute(value, "ndim") or 1) == 1
