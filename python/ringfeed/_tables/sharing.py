"""`ringfeed.share`: of a container, of a dataset's containers, and of what one rank builds."""

import copy
import io
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from .._errors import BadType, BadValue
from .._native import Table
from . import storing
from .containers import Shared, container_of
from .members import Found, Search, changeable_items
from .read_only import guard
from .store import LARGE, Part, Writer, why_not_shared
from .storing import MISSING

Data = TypeVar("Data")
_OUTLINE = b"outline"


@overload
def share(data: Data, *, exclude: str | Iterable[str] = (), quiet: bool = False) -> Data: ...
@overload
def share(
    *,
    name: str,
    make: Callable[[], Data],
    version: str | int | None = None,
    exclude: str | Iterable[str] = (),
    quiet: bool = False,
) -> Data: ...
def share(
    data: Any = MISSING,
    *,
    name: str | None = None,
    make: Callable[[], Any] | None = None,
    version: str | int | None = None,
    exclude: str | Iterable[str] = (),
    quiet: bool = False,
) -> Any:
    """Puts Python data in shared memory, so that a loader's workers do not each end with a copy.

    For a list, tuple or dict, it returns a read-only equal. In a dataset, it replaces the large
    containers but for the attributes in `exclude`, and says which unless `quiet`. With a `name`,
    one of the machine's processes calls `make`, and all get what that returned.
    """
    address, version = storing.name_option(name, version)
    is_named = name is not None and callable(make) and data is MISSING
    if not is_named and (data is MISSING or name is not None or make is not None):
        raise BadType("give share either the data, or both name= and a function as make=")
    exclusions = [exclude] if isinstance(exclude, str) else list(exclude)
    if not all(isinstance(each, str) for each in exclusions):
        raise BadType('exclude takes the names of attributes, as in exclude=["samples"]')
    if make is not None:
        return _share_once(address, version, lambda: _build(make(), version, exclusions, quiet))
    if isinstance(data, Shared):
        return data
    if _is_container(data):
        writer, part = _write_container(data, "", exclusions)
        return container_of(writer.table, part)

    plan = _Plan(data, "", exclusions, is_named=False)
    plan.replace()
    if not quiet:
        plan.tell()
    return data


def _share_once(name: str, version: str, build: Callable[[], Table]) -> Any:
    def take_turn() -> Table:
        storing.remove_name_after_use(Table(f"{name}~turns", "turns"))  # See build_once.cpp.
        return build()

    table = Table.build_once(name, "share", version, take_turn)
    if table.is_creator():
        storing.remove_name_after_use(table)
    return _OutlineReader(table).load()


def _is_container(data: Any) -> bool:
    """Otherwise it is a dataset, or some other object that has containers."""
    if isinstance(data, list | tuple | dict):
        return True
    is_array = hasattr(type(data), "__array__")
    has_members = hasattr(data, "__dict__") or hasattr(data, "__slots__")
    if is_array or not has_members or isinstance(data, type | types.FunctionType):
        raise BadType(
            f"a {type(data).__name__} cannot be shared; give a list, a tuple, a dict or a dataset"
            + (". Forked workers do not copy an array of numbers" if is_array else "")
        )
    return False


def _write_container(data: Any, version: str, exclusions: list[str]) -> tuple[Writer, Part]:
    if exclusions:
        raise BadValue("exclude is for a dataset's attributes; leave it out for a container")
    if reason := why_not_shared(data):
        raise BadType(f"this cannot be shared, as {reason}; convert it with list() or dict() first")
    writer = Writer([data], version)
    part = writer.add(data)
    if writer.unguarded:
        warnings.warn(f"{_unguarded(writer)}; copy such an item before a change", RuntimeWarning, 3)
    return writer, part


def _unguarded(writer: Writer) -> str:
    name = writer.unguarded[0].__name__
    return f"the class {name} cannot be made read-only, so a change would be lost"


class _Plan:
    """A dataset's large containers, written to a table. The dataset has not been changed yet."""

    def __init__(
        self, dataset: Any, version: str, exclusions: list[str], *, is_named: bool
    ) -> None:
        search = Search(dataset, exclusions)
        self._title = type(dataset).__name__
        if search.unused_exclusions:
            raise BadValue(
                f"the {self._title} has no attribute {min(search.unused_exclusions)!r} to exclude; "
                f"its large ones are: {', '.join(each.title for each in search.found.values())}"
            )
        self._skipped: list[str] = []
        wanted, kept = [], set()
        for found in search.found.values():
            if isinstance(found.container, Shared) and not is_named:
                continue
            reason = why_not_shared(found.container)
            if id(found.container) in search.excluded:
                reason = "it is excluded"
            elif any(place.assign is None for place in found.places):
                reason = "it is in a tuple, which cannot be changed"
            if reason:
                self._skipped.append(f"{found.title}: {reason}")
                kept |= changeable_items(found.container)
            else:
                wanted.append(found)

        self.writer = Writer([each.container for each in wanted], version)
        self.written: list[tuple[Found, Part]] = []
        self.aliases: dict[int, Found] = {}
        """Shared items that are somewhere else too, where a write must be refused as well."""
        kept |= search.excluded
        for found in wanted:
            items = changeable_items(found.container)
            if not kept.isdisjoint(items):
                self._skipped.append(f"{found.title}: its items are also in what is not shared")
            elif part := self._write(found):
                self.written.append((found, part))
                self.aliases |= {each: search.small[each] for each in items & search.small.keys()}

    def _write(self, found: Found) -> Part | None:
        try:
            part = self.writer.add(found.container)
        except BadType as error:
            self._skipped.append(f"{found.title}: {error}")
            return None
        if self.writer.unguarded:
            self._skipped.append(f"{found.title}: {_unguarded(self.writer)}")
            return None
        return part

    def replace(self) -> None:
        """All or, if it is interrupted, none."""
        changes = [(found, container_of(self.writer.table, part)) for found, part in self.written]
        changes += [(each, guard(copy.deepcopy(each.container))) for each in self.aliases.values()]
        try:
            for found, value in changes:
                _assign(found, value)
        except BaseException:
            for found, _ in changes:
                _assign(found, found.container)
            raise

    def tell(self) -> None:
        lines = [f"shared {found.title}" for found, _ in self.written]
        lines += [f"skipped {each}" for each in self._skipped]
        for line in lines or [f"found no list, tuple or dict of {LARGE:,} items or more to share"]:
            text = line if line.isprintable() else ascii(line)[1:-1]
            print(f"ringfeed.share({self._title}): {text}", file=sys.stderr)


def _assign(found: Found, value: Any) -> None:
    for place in found.places:
        if place.assign is not None:
            place.assign(value)


def _build(data: Any, version: str, exclusions: list[str], quiet: bool) -> Table:
    """A table that also holds an outline: a pickle of `data`, without its shared containers."""
    if _is_container(data):
        writer, part = _write_container(data, version, exclusions)
        parts: dict[int, Part | bytes] = {id(data): part}
    else:
        plan = _Plan(data, version, exclusions, is_named=True)
        writer, parts = plan.writer, {id(found.container): part for found, part in plan.written}
        parts |= {key: pickle.dumps(each.container) for key, each in plan.aliases.items()}
        if not quiet:
            plan.tell()

    outline = io.BytesIO()
    pickler = pickle.Pickler(outline)
    pickler.persistent_id = lambda value: parts.get(id(value))  # type: ignore[method-assign]
    try:
        pickler.dump(data)
    except Exception as error:
        raise BadType(
            f"what make returned cannot go to other processes, as it cannot be pickled ({error}); "
            "return only its data"
        ) from error
    writer.put(_OUTLINE, outline.getvalue())
    return writer.table


class _OutlineReader(pickle.Unpickler):
    def __init__(self, table: Table) -> None:
        super().__init__(io.BytesIO(table.get(_OUTLINE, storing.RESTORER, False, None)))
        self._table = table
        self._containers: dict[Part, Any] = {}

    def persistent_load(self, part: Part | bytes) -> Any:
        if isinstance(part, bytes):
            return guard(pickle.loads(part))
        return self._containers.setdefault(part, container_of(self._table, part))
