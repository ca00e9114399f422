"""What a call does to things. The user's code is entered, and a library's is guessed at."""

import collections
import functools
import inspect
import os
import types
from collections.abc import Sequence

import numpy as np

from ..._duck_typing import attribute
from ..._fingerprint.libraries import is_users
from ..marked import Marked, overlap
from . import libraries
from .libraries import Nature
from .operations import (
    NO_ARGUMENTS,
    Arguments,
    Operations,
    defines,
    is_cache,
    is_open,
    key_in,
    objects_in,
    only,
)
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
    World,
    is_code,
    is_library_function,
    union,
)

_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class UnreadableError(Exception):
    """The code does something that cannot be followed."""


class Calls(Operations):
    def __init__(self, world: World, roots: Sequence[Body]) -> None:
        super().__init__(world, roots)
        self._bodies: dict[tuple[object, ...], Body] = {}
        self._active: set[tuple[object, ...]] = set()

    def _call(self, thing: Thing, arguments: Arguments) -> Things:
        # Libraries' objects may hold each other in a circle.
        if (key := (thing, self.is_in_call)) in self._active:
            return NOTHING
        self._active.add(key)
        try:
            if isinstance(thing, Function):
                return self._enter(thing, arguments)
            if isinstance(thing, Bound):
                return self._call(thing.function, arguments.after(only(thing.owner)))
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
        world.add(made.cells[Key.PENDING], only(body))
        return only(made)

    def _call_object(self, thing: Object, arguments: Arguments) -> Things:
        value, world = thing.value, self.world
        if thing.kind is Marked:
            return self._call_marked(self._wrapped(thing) | world.items(thing), arguments)
        if value is overlap:
            world.put_item(
                made := self.make(Nature.STATELESS, "ringfeed", Marked), arguments.every()
            )
            return only(made)
        if is_cache(thing):
            self.call(self._wrapped(thing), arguments)
            return only(self.make(Nature.CONTAINER))  # What a cache gives is the caller's own.
        if isinstance(value, type):
            return self._construct(value, arguments)
        if isinstance(value, functools.partial):
            first = [world.lift(each, thing.name) for each in value.args]
            named = [(key, world.lift(each, key)) for key, each in value.keywords.items()]
            arguments = arguments._replace(keywords=(*named, *arguments.keywords))
            return self.call(world.lift(value.func, thing.name), arguments.after(*first))
        if thing.is_users:
            return self.call_method(only(thing), "__call__", arguments)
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
                return union(self._use(each, name, others) for each in objects_in(first_given))
        if isinstance(value, np.ufunc):  # Its outputs may follow its inputs with no keyword.
            outputs = (("out", each) for each in arguments.positional[value.nin :])
            arguments = arguments._replace(keywords=(*arguments.keywords, *outputs))
        package = libraries.package_of_function(value)
        if package == "builtins" and (got := self._call_builtin(name, arguments)) is not None:
            return got
        return self._call_function(package, name, arguments, world.code_in(thing))

    def _call_marked(self, functions: Things, arguments: Arguments) -> Things:
        step, was_in_call = self.step, self.is_in_call
        if not was_in_call:
            self.step = step.marked = step.marked or Step()
        self.is_in_call = True
        results = self.finish_coroutines(self.call(functions, arguments))
        self.step, self.is_in_call = step, was_in_call
        return results

    def _construct(self, kind: type, arguments: Arguments) -> Things:
        world, package = self.world, libraries.package_named(libraries.library_base(kind))
        if kind is type:
            return union(world.lift(each.kind, "") for each in objects_in(arguments.every()))
        if kind is slice:
            return only(world.slice)
        if kind is super:
            return self.make_super(arguments)
        if not libraries.is_users_class(kind):
            results = self._call_function(package, kind.__name__, arguments, NOTHING, kind)
            if kind is collections.defaultdict and arguments.positional:
                made = self.make(Nature.CONTAINER, package)
                world.add(made.cells["default_factory"], arguments.positional[0])
            return results
        made = self.make(libraries.nature_of_class(kind), package, kind)
        if issubclass(kind, libraries.CONTAINERS):
            world.put_item(made, arguments.every())
        self.call_method(only(made), "__init__", arguments)
        return only(made)

    def make_super(self, arguments: Arguments) -> Things:
        function, made = self.body.function, self.make(Nature.STATELESS, kind=super)
        given = arguments.positional or (
            self.variable(function.closure["__class__"], "__class__"),
            self.world.stored(self.body.scope, function.code.co_varnames[0], ""),
        )
        for at, things in enumerate(given):
            self.world.put_item(made, things, at)
        return only(made)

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
            for each in objects_in(first):
                if defines(each, "__len__"):
                    self.call_method(only(each), "__len__", NO_ARGUMENTS)
                elif not each.is_users or each.nature is Nature.CONTAINER:
                    self.touch(each, How.READ)
            return NOTHING
        if name == "getattr" and isinstance(named, str):
            return self.load(first, named) | third
        if name == "getattr":
            return union(map(self._any_attribute, objects_in(first))) | third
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
        own = self.every_attribute(thing) if is_open(thing) else only(Member(thing, "?"))
        return own | union(self._load(thing, name) for name in names)

    def _call_function(
        self, package: str, name: str, arguments: Arguments, held: Things, kind: type | None = None
    ) -> Things:
        if name in libraries.RUN_UNSEEN_CODE and package in ("builtins", "importlib"):
            if not self.is_in_call:
                raise UnreadableError(f"the samples call {name}(), which may do anything")
            self.step.writes_in_c = True
            return NOTHING
        if name in libraries.SETTINGS:
            self.touch(self.world.process, How.CHANGE, f"what {name}() sets")
        how = How.CHANGE if libraries.keeps_state(package, name) else How.READ
        self.touch(self.world.library(package), how)
        self._note_request(package, name, arguments)
        nature = libraries.nature_of_result(package, name)
        if kind is not None and not issubclass(kind, str | bytes | int | float):
            nature = libraries.nature_of_class(kind)
        return self._hand_over(self.make(nature, package), name, arguments, held)

    def _use(self, owner: Object, name: str, arguments: Arguments = NO_ARGUMENTS) -> Things:
        world, every = self.world, arguments.every()
        if owner.kind is types.ModuleType and owner.value is ABSENT:
            return self._call_function(owner.package, name, arguments, NOTHING)
        if name == "__call__" and defines(owner, "forward"):
            return self.call_method(only(owner), "forward", arguments)
        if name == "enter_context":  # An ExitStack leaves the context when it is next used.
            world.add(owner.cells[Key.PENDING], self.load(every, "__exit__"))
            return self.call_method(every, "__enter__", NO_ARGUMENTS)
        changes = libraries.changes_owner(owner.nature, name)
        changes |= not {"inplace", "write"}.isdisjoint(dict(arguments.keywords))
        self.step.writes_in_c |= "write" in dict(arguments.keywords)  # As in lmdb's begin().
        self._note_use(owner, name, arguments.positional, changes)
        if owner.nature is not Nature.CONTAINER:
            self._note_request(owner.package, name, arguments, may_be_reply=not owner.is_lasting)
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
            return results | only(owner)
        if changes:
            world.put_item(owner, frozenset(filter(_is_callback, every)))
        return results | self._way_back(owner, name)

    def _note_use(self, owner: Object, name: str, given: Sequence[Things], changes: bool) -> None:
        is_container, first = owner.nature is Nature.CONTAINER, key_in((*given, NOTHING)[0])
        if is_container and name in ("append", "add"):
            self.touch(owner, How.ADD)
        elif is_container and name == "setdefault" and first is ABSENT:
            self.touch(owner, How.ASK)
            self.touch(owner, How.STORE)
        else:
            is_asking = name == "get" and len(given) == 1
            self.touch(owner, How.CHANGE if changes else How.ASK if is_asking else How.READ)
        if name in libraries.RELEASE and libraries.keeps_state(owner.package, name):
            self.touch(self.world.library(owner.package), How.CHANGE)  # As a lock on a file does.
        if owner.package == "sqlite3" and not is_container:
            is_change = libraries.changes_database(name, first)
            self.touch(self.world.database, How.CHANGE if is_change else How.READ)

    def _note_request(
        self, package: str, name: str, arguments: Arguments, may_be_reply: bool = False
    ) -> None:
        if not libraries.may_ask_server(package, name, self.is_in_call):
            return
        keywords = dict(arguments.keywords)
        words = {*keywords, *map(key_in, (*arguments.positional, *keywords.values()))}
        if libraries.changes_server(package, name, len(arguments.positional), words):
            self.touch(self.world.server, How.CHANGE)
        elif self.is_in_call or not may_be_reply:
            self.touch(self.world.server, How.READ)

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
        world.put_item(made, world.items(owner) | (only(made) if name == "items" else NOTHING))
        return only(made) if changes else self._hand_over(made, name, given, NOTHING)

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
        return only(Member(owner, "")) if leads_back and not libraries.gives_data(name) else NOTHING

    def _hand_over(self, made: Object, name: str, arguments: Arguments, held: Things) -> Things:
        """A library's function gets the arguments, and returns `made`, or a way back to those."""
        world, every, package = self.world, arguments.every(), made.package
        self.step.calls_library = True
        self.step.looks_outside |= libraries.looks_outside(package, name)
        self.step.writes_in_c |= libraries.may_write_in_c(package, name)
        items = self.show_to_library(every)
        fresh = (each for each in objects_in(every) if not each.is_lasting)
        inner = every | union(map(world.items, fresh))
        results = only(made) | union(self._lend(each, package, name) for each in inner)
        written = union(each for key, each in arguments.keywords if key in ("out", "dst"))
        if libraries.writes_arguments(name) and arguments.positional:
            written |= arguments.positional[0] | (every if "into" in name else NOTHING)
        for each in objects_in(written):
            self.touch(each, How.CHANGE)

        pending = frozenset(o for o in objects_in(inner) if world.read(o.cells[Key.PENDING]))
        sequences = frozenset(o for o in objects_in(every) if _is_sequence(o))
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
            nested = only(made) if name in ("zip", "enumerate", "product") else NOTHING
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
        if is_library_function(function := thing.value):  # As in to_thread(cv2.imwrite, ...).
            named = libraries.package_of_function(function), str(attribute(function, "__name__"))
            self.step.writes_in_c |= libraries.may_write_in_c(*named)
        if thing.package == "sqlite3" and thing.nature is Nature.STATELESS:  # A connection.
            is_query = name.startswith(("read", "closing"))
            self.touch(self.world.database, How.READ if is_query else How.CHANGE)
        is_fillable = thing.nature is Nature.CONTAINER and not isinstance(thing.value, tuple)
        may_be_filled = thing.nature is Nature.BUFFER or (is_fillable and not self.is_in_call)
        if thing.nature is Nature.UNKNOWN:
            self.touch(thing, How.CHANGE)
        elif may_be_filled and libraries.may_fill(package, thing.nature):
            self.touch(thing, How.FILL)
        return self._way_back(thing, name)


def _is_sequence(thing: Object) -> bool:
    return defines(thing, "__iter__") or defines(thing, "__next__")


def _is_callback(thing: Thing) -> bool:
    if not isinstance(thing, Object):
        return isinstance(thing, Function | Bound)
    if thing.value is ABSENT:
        return thing.kind is Marked or defines(thing, "__call__") or defines(thing, "forward")
    is_partial = isinstance(thing.value, functools.partial)
    return callable(thing.value) and (is_partial or is_code(thing.value))
