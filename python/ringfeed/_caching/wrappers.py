"""`ringfeed.cache`: what a user's function or dataset is wrapped in."""

import copy
import functools
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    overload,
)

from .._duck_typing import attribute, binds
from .._errors import BadType, BadValue
from .._fingerprint import BY_INDEX, CALLED, Place, Reads, Walk
from .._fingerprint.code import StandIn
from .._options import size_option
from .._overlap import marked
from .._tables import storing
from .batches import Batches
from .cache import Cache
from .disk.folder import open_folder
from .keys import Key, key_of
from .table_finder import Options
from .table_slot import call_site

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value", covariant=True)


class Indexed(Protocol[Value]):
    def __getitem__(self, index: Any, /) -> Value: ...


class _Cached:
    """The source's attributes can be read and set through this wrapper."""

    __wrapped__: Any
    _ringfeed: Cache  # Not `_cache`, which would hide an attribute that many datasets have.

    def __init__(self, source: object, cache: Cache) -> None:
        self.__setstate__({"__wrapped__": source, "_ringfeed": cache})

    def stats(self) -> dict[str, int]:
        """`hits`, `misses`, `entries`, `bytes` and `capacity`, of all processes together."""
        return self._ringfeed.stats()

    def clear(self) -> None:
        """Forgets every value, in all the processes that share them."""
        self._ringfeed.clear()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_ringfeed" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__"):
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __setstate__(self, members: dict[str, object]) -> None:
        vars(self).update(members)
        self._ringfeed.source = self.__wrapped__

    def __copy__(self) -> "Self":
        """Copies the source too, so that setting a copy's attribute leaves the original alone."""
        return self._with(copy.copy(self.__wrapped__))

    def _with(self, source: object) -> "Self":
        is_the_same = source is self.__wrapped__
        return type(self)(source, self._ringfeed if is_the_same else copy.copy(self._ringfeed))

    def _ringfeed_digest(self, walk: Walk, place: Place, reads: Reads) -> bytes:
        walk.found.caches.append(self._ringfeed)
        return walk.visit(self.__wrapped__, place, reads)

    def __repr__(self) -> str:
        return f"ringfeed.cache({self.__wrapped__!r})"


class CachedFunction(_Cached, Generic[Arguments, Value]):
    def __init__(self, source: Callable[Arguments, Value], cache: Cache) -> None:
        super().__init__(source, cache)
        names = (each for each in functools.WRAPPER_ASSIGNMENTS if hasattr(source, each))
        vars(self).update({name: getattr(source, name) for name in names})
        if isinstance(source, types.MethodType):
            _rebind_in_copies(source)

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        function: Callable[Arguments, Value] = self.__wrapped__
        whole = (arguments, keywords) if keywords else [arguments]
        get = self._ringfeed.get
        if marked.in_use:
            get = functools.partial(marked.call_cached, function, self._ringfeed.has_marked, get)
        return get(
            key_of(whole, self._ringfeed.keys),
            lambda: function(*arguments, **keywords),
            (*arguments, *keywords.values()) if keywords else arguments,
            lambda: key_of(whole, self._ringfeed.keys),
        )

    def __copy__(self) -> "Self":
        is_method = isinstance(self.__wrapped__, types.MethodType)
        return self if is_method else super().__copy__()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and binds(self.__wrapped__)
        return types.MethodType(self, instance) if is_method else self

    def _ringfeed_with_marked_source(self, limit: int | None) -> "Self":
        """What `overlap` makes of a cached function. The two share their values."""
        return type(self)(marked.overlap(self.__wrapped__, limit=limit), self._ringfeed)

    def __reduce_ex__(self, protocol: object) -> str | tuple[object, ...]:
        # A decorated function cannot be pickled, as the wrapper has taken its name.
        module: object = sys.modules.get(vars(self).get("__module__", ""))
        name: str = vars(self).get("__qualname__", "<")
        if functools.reduce(attribute, name.split("."), module) is self:
            return name
        source = self.__wrapped__
        if isinstance(source, types.MethodType):
            source = _Method(source)
        return object.__new__, (type(self),), vars(self) | {"__wrapped__": source}

    def __deepcopy__(self, memo: dict[int, object]) -> "Self":
        twin = memo[id(self)] = object.__new__(type(self))
        source = copy.deepcopy(self.__wrapped__, memo)
        is_the_same = source is self.__wrapped__
        CachedFunction.__init__(
            twin, source, self._ringfeed if is_the_same else copy.copy(self._ringfeed)
        )
        return twin


@dataclass
class _Method:
    """A bound method pickles as its owner's attribute of that name, which may be the cache now."""

    method: types.MethodType

    def __reduce__(self) -> str | tuple[object, ...]:
        owner, name = self.method.__self__, self.method.__name__
        if getattr(type(owner), name, None) is not self.method.__func__:
            return self.method.__reduce__()
        return _bind, (self.method.__func__, owner)


def _bind(function: Callable[..., object], owner: object) -> types.MethodType:
    method = types.MethodType(function, owner)
    _rebind_in_copies(method)
    return method


class _Rebinder(StandIn):
    """After `self.load = cache(self.load)`, a shallow copy of the owner has a cache that is bound
    to the original. Only the class can see through which of the two the cache is reached. So this
    takes the method's place in the class, and gives the copy a cache of its own."""

    def __init__(self, name: str, function: object) -> None:
        self._name, self.function = name, function

    def __get__(self, instance: object, kind: type | None = None) -> object:
        members = {} if instance is None else vars(instance)
        if self._name not in members or _definer(type(instance), self._name)[1] is not self:
            return self.function.__get__(instance, kind)  # The latter is a call through super().
        value = members[self._name]
        if self._is_anothers(value, instance):
            value = members[self._name] = value._with(types.MethodType(self.function, instance))
        return value

    def __set__(self, instance: object, value: Callable[..., object]) -> None:
        is_meant = self._is_anothers(value, instance)  # A partial hides it from __get__().
        vars(instance)[self._name] = functools.partial(value) if is_meant else value

    def __delete__(self, instance: object) -> None:
        if self._name not in vars(instance):
            raise AttributeError(self._name)
        del vars(instance)[self._name]

    def cache_in(self, instance: object) -> Cache | None:
        value = self.__get__(instance)
        is_own = isinstance(value, CachedFunction) and self._owner_of(value) is instance
        return vars(value)["_ringfeed"] if is_own else None

    def _is_anothers(self, value: object, instance: object) -> bool:
        return (owner := self._owner_of(value)) is not None and owner is not instance

    def _owner_of(self, value: object) -> object:
        """What `function` is bound to, if `value` is a cache of that method."""
        method = vars(value).get("__wrapped__") if type(value) is CachedFunction else None
        is_ours = isinstance(method, types.MethodType) and method.__func__ is self.function
        return attribute(method, "__self__") if is_ours else None


def _rebind_in_copies(method: types.MethodType) -> None:
    owner, name = method.__self__, method.__name__
    kind, member = _definer(type(owner), name)
    if kind is not None and member is method.__func__ and type(owner).__dictoffset__:
        type.__setattr__(kind, name, _Rebinder(name, member))


def _definer(kind: type, name: str) -> tuple[type | None, object]:
    definers = ((each, vars(each)[name]) for each in kind.__mro__ if name in vars(each))
    return next(definers, (None, None))


class CachedDataset(_Cached, Generic[Value]):
    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, index: object) -> Value:
        dataset: Indexed[Value] = self.__wrapped__
        get = self._ringfeed.get
        if marked.in_use:
            get = functools.partial(marked.call_cached, dataset, self._ringfeed.has_marked, get)
        return get(self._key_of(index), lambda: dataset[index], (index,))

    def __add__(self, other: object) -> Any:
        from torch.utils.data import ConcatDataset

        return ConcatDataset([self, other])  # type: ignore[list-item]

    @property
    def __getitems__(self) -> Callable[[list[object]], list[object]]:
        """A loader asks for a whole batch at once if the dataset has this attribute."""
        inner = self.__wrapped__
        while type(inner).__module__.startswith("torch.") and type(inner).__name__ == "Subset":
            inner = inner.dataset
        if not callable(attribute(inner, "__getitems__")):
            raise AttributeError("__getitems__")
        return self._get_many

    def _get_many(self, indices: list[object]) -> list[object]:
        get = self._batches.get
        if marked.in_use:
            get = functools.partial(marked.call_cached, None, self._ringfeed.has_marked, get)
        return get([self._key_of(each) for each in indices], indices)

    @functools.cached_property
    def _batches(self) -> Batches:
        return Batches(self.__wrapped__, self._ringfeed)

    def _key_of(self, index: object) -> Key:
        if type(index) is int and 0 <= index < 2**63:
            return index
        return key_of(index, self._ringfeed.keys)


_Folder = str | os.PathLike[str] | Literal[False] | None


class _Keywords(TypedDict, total=False):
    capacity: int | str | None
    name: str | None
    version: str | int | None
    ignore: str | Iterable[str]
    dir: _Folder


@overload
def cache(
    source: Callable[Arguments, Value], **options: "Unpack[_Keywords]"
) -> CachedFunction[Arguments, Value]: ...
@overload
def cache(source: Indexed[Value], **options: "Unpack[_Keywords]") -> CachedDataset[Value]: ...
@overload
def cache(
    **options: "Unpack[_Keywords]",
) -> Callable[[Callable[Arguments, Value]], CachedFunction[Arguments, Value]]: ...
def cache(
    source: Any = storing.MISSING,
    *,
    capacity: int | str | None = None,
    name: str | None = None,
    version: str | int | None = None,
    ignore: str | Iterable[str] = (),
    dir: str | os.PathLike[str] | Literal[False] | None = None,
) -> object:
    """Keeps what a function returns, by its arguments, or a dataset's samples, by index, in memory
    that every worker shares. Whatever is random must come after it.

    When it has reached `capacity` it admits no more. With a `name`, other jobs on the machine share
    it, if they run the same code on the same data and give the same `version`. `ignore` names what
    changes and yet changes no value, like a counter. With no source, this is a decorator.

    With a `dir`, or with RINGFEED_CACHE_DIR set, the values are kept in that folder, for later runs
    too. `capacity` is then that of the whole `dir`. `dir=False` keeps this cache in memory.
    """
    if source is storing.MISSING:
        return functools.partial(
            cache, capacity=capacity, name=name, version=version, ignore=ignore, dir=dir
        )
    is_dataset = _is_dataset(source)
    if not is_dataset and not callable(source):
        raise BadType(
            f"a {type(source).__name__} cannot be cached; give a function, or a dataset that is "
            "read by index. For a stream, cache the function that decodes its samples"
        )
    ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    if not all(isinstance(each, str) and each for each in ignored):
        raise BadType('ignore takes the names of attributes or globals, as in ignore=["reads"]')
    # A version needs no name, as RINGFEED_CACHE_DIR may be set in some runs and not in others.
    address, version = storing.name_option("-" if name is None else name, version)
    options = Options(
        "" if name is None else address, version, size_option("capacity", capacity), ignored
    )
    options = _with_folder(options, dir)
    made = Cache(options, BY_INDEX) if is_dataset else Cache(options, CALLED, call_site())
    made.stats()  # Opens a table, which checks the options.
    return (CachedDataset if is_dataset else CachedFunction)(source, made)


def _with_folder(options: Options, given: object) -> Options:
    if given is None and (wish := os.getenv("RINGFEED_CACHE_DIR")):
        try:
            open_folder(wish)
        except BadValue as error:
            warnings.warn(f"RINGFEED_CACHE_DIR is ignored, as {error}", RuntimeWarning, 3)
            return options
        # The capacity was chosen for this cache, and must not evict the folder's other tables.
        return options._replace(folder=os.path.abspath(wish))
    if given is None or given is False:
        return options
    if not isinstance(given, str | os.PathLike) or not (path := os.fsdecode(given)):
        raise BadType(f"dir is {given!r}; give the path of a folder")
    open_folder(path := os.path.abspath(os.path.expanduser(path)))
    return options._replace(
        capacity=None, folder=path, folder_capacity=options.capacity, is_folder_asked_for=True
    )


def _is_dataset(source: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    if data is not None and isinstance(source, data.IterableDataset):
        return False
    kind = type(source)
    if not callable(source):
        return hasattr(kind, "__getitem__")
    # nn.Sequential has all that a dataset has.
    return data is not None and isinstance(source, data.Dataset)
