"""The things that code handles, and what each may hold."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import numbers
import pathlib
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._duck_typing import attribute
from ..._fingerprint import Fingerprint
from ..._fingerprint.generators import is_generator
from ..._fingerprint.libraries import is_users_file
from . import libraries
from .libraries import CONTAINERS, Nature

ABSENT = object()
_SCALARS = (
    *(str, bytes, numbers.Number, np.number, np.bool_, np.dtype, pathlib.PurePath, range),
    *(types.NoneType, enum.Enum, types.CodeType, contextvars.ContextVar),
)
_FEW_ITEMS, _MANY_ITEMS = 8, 256
_MOST_SEARCHED = 20_000

Thing: TypeAlias = "Object | Function | Bound | Member | Body"
Things: TypeAlias = frozenset[Thing]
NOTHING: Things = frozenset()
"""Any value that no one can change. A generator is one too, as the lender looks after those."""


class Key(enum.Enum):
    """Names a cell, as an attribute's name does, and a constant subscript in a tuple."""

    ITEMS = enum.auto()
    LOOSE_ITEMS = enum.auto()  # Those whose subscripts are not known.
    ATTRIBUTES = enum.auto()
    PENDING = enum.auto()  # Code that runs as the object is iterated, awaited or entered.


@dataclass
class Cell:
    """The things that code may have stored in one place."""

    things: Things = NOTHING
    readers: "set[Body]" = field(default_factory=set)


_cells = functools.partial(collections.defaultdict[object, Cell], Cell)


@dataclass(eq=False)
class Object:
    name: str
    nature: Nature = Nature.STATELESS
    package: str = "builtins"
    kind: type | None = None
    value: object = ABSENT
    """ABSENT stands for all the objects that one instruction makes."""
    is_lasting: bool = False
    is_namespace: bool = False
    """Whether `value` is a dict of globals or a closure's cell."""
    outer: "Object | None" = None
    """The library's object of which this is a part."""
    cells: collections.defaultdict[object, Cell] = field(default_factory=_cells)

    @property
    def is_users(self) -> bool:
        return self.kind is not None and libraries.is_users_class(self.kind)

    def peek(self, name: str) -> object:
        """The real object's own attribute."""
        value = self.value
        if self.is_namespace and isinstance(value, dict):
            return value.get(name, ABSENT)
        with contextlib.suppress(AttributeError, ValueError):
            if isinstance(value, types.CellType):
                return value.cell_contents
            if isinstance(slot := attribute(type(value), name), types.MemberDescriptorType):
                return slot.__get__(value)
        return own_attributes(value).get(name, ABSENT)

    def spell(self, name: str | None) -> str:
        return ".".join(each for each in (self.name, name) if each)


@dataclass(eq=False)
class Function:
    code: types.CodeType
    globals: dict[str, object]
    closure: dict[str, Object]
    """The holder of each free variable."""
    attributes: Object = field(default_factory=lambda: Object(""))
    defaults: collections.defaultdict[object, Cell] = field(default_factory=_cells)


class Bound(NamedTuple):
    function: Thing
    owner: Object


class Member(NamedTuple):
    """A library's method or property, or with no name, a result that may lead back to `owner`."""

    owner: Object
    name: str


class How(enum.Enum):
    READ = enum.auto()
    ASK = enum.auto()  # Whether a container has a key.
    LOOK_UP = enum.auto()  # A read of one item, which shows nothing of the other keys.
    GROW = enum.auto()  # A dict gets a key that it lacked.
    STORE = enum.auto()  # An attribute is replaced, or an item under a key that varies.
    FILL = enum.auto()  # A library that is not known has been given the array or the container.
    ADD = enum.auto()  # A change that shows nothing of the thing, as append() or `+= 1` does.
    CHANGE = enum.auto()


READS = How.READ, How.ASK, How.LOOK_UP


class Touch(NamedTuple):
    thing: Object
    name: str | None
    """An attribute, or None for all of the thing."""
    how: How


@dataclass(eq=False)
class Step:
    """What one instruction may do."""

    touches: set[Touch] = field(default_factory=set)
    callees: "set[Body]" = field(default_factory=set)
    marked: "Step | None" = None
    """What the marked call does, if the sample may be suspended here."""
    repeats: bool = False
    """Whether a library makes the calls, in an order that is not known."""
    calls_library: bool = False
    looks_outside: bool = False
    writes_in_c: bool = False


@dataclass(eq=False)
class Body:
    """A function, as it is called from one place."""

    function: Function
    is_in_call: bool
    scope: Object = field(default_factory=lambda: Object(""))
    """Holds the arguments, and the variables of nested functions."""
    results: Cell = field(default_factory=Cell)
    steps: dict[int, Step] = field(default_factory=dict)


def own_attributes(value: object) -> Mapping[str, object]:
    if isinstance(value, threading.local):
        return vars(value)
    try:
        members: Mapping[str, object] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return members


def is_scalar(value: object) -> bool:
    kind = type(value)
    return value is ABSENT or issubclass(kind, _SCALARS) or is_generator(kind)


def union(groups: Iterable[Things]) -> Things:
    return NOTHING.union(*groups)


class World:
    """Keeps one thing for each object, and the bodies that must be run again as cells grow."""

    def __init__(self, found: Fingerprint) -> None:
        self.due: dict[Body, None] = {}
        self.reader: Body | None = None
        self.scalar = Object("")
        self.slice = Object("")
        self.process = Object("", package="", is_lasting=True)
        """Has the settings that any code may read."""
        self.database = Object("an SQLite database", package="sqlite3", is_lasting=True)
        """Stands for every table, as any connection or cursor may lead to the same one."""
        self.server = Object("a server's data", package="http", is_lasting=True)
        """Stands for every server, as any client or URL may lead to the same one."""
        self.parts: dict[Object, set[int]] = {}
        """For each library's object that is used, the id() of all that it holds."""
        self._kinds_in = {key: kinds for key, (_, _, kinds) in found.plain_bulk.items()}
        self._checked_locks = {id(each) for _, each in found.locks}  # At each marked call.
        self._known: dict[int, tuple[object, Things]] = {}
        self._namespaces: dict[int, Object] = {}
        self._kept: dict[Thing, Thing] = {}
        self._entered = functools.cache(self.function)
        self._real_items = functools.cache(self._find_items)
        self.code_in: Callable[[Object], Things] = functools.cache(self._find_code)
        self.library = functools.cache(lambda name: Object(name, package="", is_lasting=True))

    def read(self, cell: Cell) -> Things:
        if self.reader is not None:
            cell.readers.add(self.reader)
        return cell.things

    def add(self, cell: Cell, things: Things) -> None:
        if not things <= cell.things:
            cell.things = cell.things | things
            self.due.update(dict.fromkeys(cell.readers))

    def stored(self, holder: Object, key: object, name: str) -> Things:
        things = self.read(holder.cells[key])
        # A sample has an object to itself until it stores that. Later samples find a lasting twin.
        return frozenset(self._keep(each, name) for each in things) if holder.is_lasting else things

    def put_item(self, holder: Object, things: Things, key: object = ABSENT) -> None:
        self.add(holder.cells[Key.ITEMS], things)
        self.add(holder.cells[Key.LOOSE_ITEMS if key is ABSENT else (key,)], things)

    def items(self, holder: Object, key: object = ABSENT) -> Things:
        if key is ABSENT or (isinstance(key, int) and key < 0):
            name = f"{holder.name}[...]"
            return self.stored(holder, Key.ITEMS, name) | self._real_items(holder)
        name, value = f"{holder.name}[{key!r}]", holder.value
        if isinstance(value, dict):
            real = self.lift(dict.get(value, key), name)
        elif isinstance(value, tuple) and isinstance(key, int) and key < len(value):
            real = self.lift(tuple.__getitem__(value, key), name)
        else:
            real = self._real_items(holder)
        return real | self.stored(holder, (key,), name) | self.stored(holder, Key.LOOSE_ITEMS, name)

    def lift(self, value: object, name: str, outer: Object | None = None) -> Things:
        """The thing for a real object."""
        if is_scalar(value):
            return NOTHING
        if isinstance(value, slice | types.EllipsisType):
            return frozenset({self.slice})
        if id(value) not in self._known:
            self._known[id(value)] = value, frozenset({self._thing_for(value, name, outer)})
        return self._known[id(value)][1]

    def namespace(self, members: object) -> Object:
        made = Object("", value=members, is_lasting=True, is_namespace=True)
        return self._namespaces.setdefault(id(members), made)

    def class_of(self, kind: type) -> Object:
        (thing,) = self.lift(kind, kind.__name__)
        assert isinstance(thing, Object)
        return thing

    def function(self, value: types.FunctionType) -> Function:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closure = {name: self.namespace(cell) for name, cell in cells}
        made = Function(value.__code__, value.__globals__, closure, self.namespace(vars(value)))
        names = reversed(value.__code__.co_varnames[: value.__code__.co_argcount])
        given = dict(zip(names, reversed(value.__defaults__ or ()), strict=False))
        for name, default in (given | (value.__kwdefaults__ or {})).items():
            made.defaults[name].things = self.lift(default, name)
        return made

    def _thing_for(self, value: object, name: str, outer: Object | None) -> Thing:
        kind = type(value)
        if isinstance(value, types.FunctionType) and is_users_file(value.__code__.co_filename):
            return self.function(value)
        owner = attribute(value, "__self__") if _is_method(kind) else None
        if owner is not None and not isinstance(owner, types.ModuleType | type):
            holders = (each for each in self.lift(owner, name) if isinstance(each, Object))
            holder, inner = next(holders, self.scalar), attribute(value, "__func__")
            if inner is not None and (is_code(inner) or libraries.is_dataset(type(owner))):
                return Bound(self.entered(inner), holder)
            return Member(holder, str(attribute(value, "__name__")))
        if isinstance(owner, type) and isinstance(value, types.MethodType) and is_code(value):
            return Bound(self.entered(value.__func__), self.class_of(owner))
        package = libraries.package_named(libraries.library_base(kind))
        is_inert = isinstance(value, type | types.ModuleType) or is_library_function(value)
        is_inert |= id(value) in self._checked_locks
        nature = Nature.STATELESS if is_inert else libraries.nature_of(value)
        return Object(name, nature, package, kind, value, is_lasting=True, outer=outer)

    def entered(self, value: object) -> Thing:
        """The thing for a function whose code is to be read, even if that is a library's."""
        if not isinstance(value, types.FunctionType) or is_code(value):
            return next(iter(self.lift(value, "")))
        return self._entered(value)

    def _keep(self, thing: Thing, name: str) -> Thing:
        if thing not in self._kept:
            twin = thing
            if isinstance(thing, Object):
                twin = self._lasting(thing, name)
            elif isinstance(thing, Bound | Member):
                twin = thing._replace(owner=self._lasting(thing.owner, name))
            elif isinstance(thing, Function) and thing.closure:
                closure = {key: self._lasting(each, "") for key, each in thing.closure.items()}
                is_new = closure != thing.closure
                twin = dataclasses.replace(thing, closure=closure) if is_new else thing
            self._kept[thing] = twin
        return self._kept[thing]

    def _lasting(self, thing: Object, name: str) -> Object:
        if thing.is_lasting or thing in (self.scalar, self.slice):
            return thing
        twin = self._kept.setdefault(thing, dataclasses.replace(thing, name=name, is_lasting=True))
        assert isinstance(twin, Object)
        return twin

    def _find_items(self, holder: Object) -> Things:
        """A few rows of a large table of data stand for all its rows."""
        value, name = holder.value, f"{holder.name}[...]"
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.flat[:_FEW_ITEMS].tolist()
        if not isinstance(value, CONTAINERS):
            return NOTHING
        every = _items_of(value)
        items = list(itertools.islice(every, _MANY_ITEMS))
        if len(items) == _MANY_ITEMS:
            kinds = self._kinds_in.get(id(value))
            is_data = kinds is not None and all(map(_is_data, kinds))
            others = () if is_data else {type(each): each for each in (*items, *every)}.values()
            items = [*items[:_FEW_ITEMS], *others]
        elif all(type(each) in (tuple, str, int) for each in items) and not _has_objects(items):
            items = items[:_FEW_ITEMS]
        return union(self.lift(each, name) for each in items)

    def _find_code(self, holder: Object) -> Things:
        """What a library's object may call, of the user's or of a library that is not known."""
        found, seen, pending = NOTHING, {id(holder.value)}, collections.deque([holder.value])
        while pending and len(seen) < _MOST_SEARCHED:
            for each in _parts_of(pending.popleft()):
                if id(each) in seen or is_scalar(each) or isinstance(each, type | types.ModuleType):
                    continue
                seen.add(id(each))
                if callable(each) and (is_code(each) or _is_unknown_callable(each)):
                    found |= self.lift(each, holder.name)
                else:
                    pending.append(each)
        self.parts[holder] = seen
        return found


def _items_of(container: object) -> Iterator[object]:
    """A subclass's own methods might run the user's code."""
    if isinstance(container, dict):
        return iter(dict.values(container))
    base = next(each for each in CONTAINERS if isinstance(container, each))
    items: Iterator[object] = vars(base)["__iter__"](container)
    return items


def _is_method(kind: type) -> bool:
    return "function" in kind.__name__ or "method" in kind.__name__


def is_library_function(value: object) -> bool:
    kind = type(value)
    if not callable(value) or libraries.is_users_class(kind):
        return False
    return kind is functools.partial or isinstance(attribute(value, "__name__"), str)


def is_code(value: object) -> bool:
    """Whether calling the value runs the user's code, as far as the value's class shows."""
    if isinstance(value, types.FunctionType) and is_users_file(value.__code__.co_filename):
        return True
    if isinstance(value, types.MethodType):
        return is_code(value.__func__)
    inner = own_attributes(value).get("__wrapped__")
    is_own = is_ours(value) or libraries.is_users_class(type(value))
    return is_own or (inner is not None and is_code(inner))


def is_ours(value: object) -> bool:
    return libraries.package_named(type(value)) == "ringfeed"


def _is_unknown_callable(value: object) -> bool:
    is_routine = _is_method(type(value)) or is_library_function(value)
    is_pythons = libraries.package_named(type(value)) in libraries.PYTHONS
    return not is_routine and not is_pythons and libraries.nature_of(value) is Nature.UNKNOWN


def _is_data(kind: type) -> bool:
    return issubclass(kind, (*_SCALARS, *CONTAINERS, np.ndarray))


def _has_objects(rows: Iterable[object]) -> bool:
    return not all(is_scalar(each) for row in rows if type(row) is tuple for each in row)


def _parts_of(value: object) -> Iterable[object]:
    if isinstance(value, types.FunctionType):
        return *(value.__closure__ or ()), *(value.__defaults__ or ())
    if isinstance(value, CONTAINERS) and len(value) > _MANY_ITEMS:
        return ()
    return gc.get_referents(value) if libraries.may_hold_code(value) else ()
