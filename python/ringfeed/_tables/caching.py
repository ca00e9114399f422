"""`ringfeed.cache`: what a user's function or dataset is wrapped in."""

import copy
import functools
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, ParamSpec, Protocol, TypeVar, overload

from .._errors import BadType
from .._loading.source import attribute
from .._options import size_option
from . import sites, storing
from .keys import key_of
from .memo import Memo

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value", covariant=True)


class Indexed(Protocol[Value]):
    def __getitem__(self, index: Any, /) -> Value: ...


class _Cached:
    """Its source's attributes can be read through it."""

    __wrapped__: Any
    _memo: Memo

    def __init__(self, source: Any, memo: Memo) -> None:
        vars(self).update(__wrapped__=source, _memo=memo)

    def stats(self) -> dict[str, int]:
        """`hits`, `misses`, `entries`, `bytes` and `capacity`, of all processes together."""
        return self._memo.table.stats()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_memo" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, *_: Any) -> NoReturn:
        raise BadType(
            f"{name} cannot be changed through ringfeed.cache, as the values made so far would "
            "stay as they are; set it on the dataset or function first, and then cache that"
        )

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        return f"ringfeed.cache({self.__wrapped__!r})"


class CachedFunction(_Cached, Generic[Arguments, Value]):
    def __init__(self, source: Callable[Arguments, Value], memo: Memo) -> None:
        super().__init__(source, memo)
        names = (each for each in functools.WRAPPER_ASSIGNMENTS if hasattr(source, each))
        vars(self).update({name: getattr(source, name) for name in names})

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        function = self.__wrapped__
        key = key_of((arguments, keywords) if keywords else [arguments])
        owner = getattr(function, "__self__", function)
        value: Value = self._memo.get(key, lambda: function(*arguments, **keywords), owner)
        return value

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # As a decorator it has taken its function's name, so that cannot be pickled.
        module: Any = sys.modules.get(vars(self).get("__module__", ""))
        name = vars(self).get("__qualname__", "<")
        if functools.reduce(attribute, name.split("."), module) is self:
            return name
        source = self.__wrapped__
        if isinstance(source, types.MethodType):
            source = _Method(source)
        return object.__new__, (type(self),), vars(self) | {"__wrapped__": source}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        source = copy.deepcopy(self.__wrapped__, memo)
        is_the_same = source is self.__wrapped__
        CachedFunction.__init__(twin, source, self._memo if is_the_same else copy.copy(self._memo))
        return twin


@dataclass
class _Method:
    """A bound method pickles as its owner's attribute of that name, which may be the cache now."""

    method: types.MethodType

    def __reduce__(self) -> Any:
        owner, name = self.method.__self__, self.method.__name__
        if getattr(type(owner), name, None) is not self.method.__func__:
            return self.method.__reduce__()
        return _bind, (self.method.__func__, owner)


def _bind(function: Callable[..., Any], owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)


class CachedDataset(_Cached, Generic[Value]):
    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, index: Any) -> Value:
        dataset = self.__wrapped__
        value: Value = self._memo.get(_key_of_index(index), lambda: dataset[index], dataset)
        return value

    def __add__(self, other: Any) -> Any:
        from torch.utils.data import ConcatDataset

        return ConcatDataset([self, other])  # type: ignore[list-item]

    @property
    def __getitems__(self) -> Callable[[list[Any]], list[Value]]:
        """A loader asks for a whole batch at once if this is there."""
        if not callable(attribute(self.__wrapped__, "__getitems__")):
            raise AttributeError("__getitems__")
        return self._get_many

    def _get_many(self, indices: list[Any]) -> list[Value]:
        dataset = self.__wrapped__

        def make(places: list[int]) -> list[Any]:
            samples = dataset.__getitems__([indices[each] for each in places])
            if not isinstance(samples, list) or len(samples) != len(places):
                raise BadType(
                    f"{type(dataset).__name__}.__getitems__ does not give a list of samples, so it "
                    "cannot be cached by index; cache the function that loads one sample instead"
                )
            return samples

        return self._memo.get_many([_key_of_index(each) for each in indices], make, dataset)


def _key_of_index(index: Any) -> int | bytes:
    return index if type(index) is int and 0 <= index < 2**63 else key_of(index)


Size = int | str | None
Version = str | int | None


@overload
def cache(
    source: Callable[Arguments, Value],
    *,
    capacity: Size = None,
    name: str | None = None,
    version: Version = None,
) -> CachedFunction[Arguments, Value]: ...
@overload
def cache(
    source: Indexed[Value],
    *,
    capacity: Size = None,
    name: str | None = None,
    version: Version = None,
) -> CachedDataset[Value]: ...
@overload
def cache(
    *, capacity: Size = None, name: str | None = None, version: Version = None
) -> Callable[[Callable[Arguments, Value]], CachedFunction[Arguments, Value]]: ...
def cache(
    source: Any = storing.MISSING,
    *,
    capacity: Size = None,
    name: str | None = None,
    version: Version = None,
) -> Any:
    """Keeps what a function returns, by its arguments, or a dataset's samples, by index, in memory
    that every worker shares. Whatever is random must come after it.

    When it has reached `capacity` it admits no more. With a `name`, other processes on the machine
    share it, and must give the same `version`. With no source, this is a decorator.
    """
    if source is storing.MISSING:
        return functools.partial(cache, capacity=capacity, name=name, version=version)
    is_dataset = _is_dataset(source)
    if not is_dataset and not callable(source):
        raise BadType(
            f"a {type(source).__name__} cannot be cached; give a function, or a dataset that is "
            "read by index. For a stream, cache the function that decodes its samples"
        )
    site = None if is_dataset or name else sites.current()
    memo = Memo(*storing.name_option(name, version), size_option("capacity", capacity), site)
    return (CachedDataset if is_dataset else CachedFunction)(source, memo)


def _is_dataset(source: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    if data is not None and isinstance(source, data.IterableDataset):
        return False
    kind = type(source)
    if not callable(source):
        return hasattr(kind, "__getitem__")
    # nn.Sequential has all that a dataset has.
    return data is not None and isinstance(source, data.Dataset)
