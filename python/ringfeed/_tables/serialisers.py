"""Serialisers in C ask for an object's real class, so they give a shared container to the caller's
hook for unknown objects. That is often `default=str`, which would write the container as text."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable

ENTRY_POINTS = {
    "orjson": "dumps",
    "ujson": "dumps dump encode",
    "rapidjson": "dumps dump",
    "simplejson": "JSONEncoder",
    "ormsgpack": "packb",
    "msgpack": "Packer",
    "msgspec": "to_builtins json.encode msgpack.encode",
    "pydantic_core": "to_json to_jsonable_python",
}
_HOOKS = "default", "enc_hook", "fallback"
_HOOK_IS_SECOND = "orjson", "ormsgpack"

_IsShared = Callable[[object], bool]


def wrap(library: str, is_shared: _IsShared) -> None:
    """From now on, the library's hooks give an ordinary copy of whatever `is_shared`."""
    wrappers = {}
    for name in ENTRY_POINTS[library].split():
        module, _, member = f"{library}.{name}".rpartition(".")
        if callable(entry := getattr(sys.modules.get(module), member, None)):
            wrappers[id(entry)] = _wrapper(entry, is_shared, library in _HOOK_IS_SECOND)
    for each in list(sys.modules.values()):  # Any module may have imported an entry point.
        members = vars(each) if type(each) is types.ModuleType else {}
        if not wrappers.keys().isdisjoint(map(id, list(members.values()))):
            members |= {n: wrappers[id(v)] for n, v in list(members.items()) if id(v) in wrappers}


def _wrapper(entry: Callable[..., object], is_shared: _IsShared, has_second: bool) -> object:
    def convert(hook: Callable[[object], object], value: object) -> object:
        return copy.deepcopy(value) if is_shared(value) else hook(value)

    function: Callable[..., object] = (
        inspect.getattr_static(entry, "__init__") if isinstance(entry, type) else entry
    )

    @functools.wraps(function)
    def call(*given: object, **named: object) -> object:
        if has_second and len(given) > 1 and callable(given[1]):
            given = given[0], functools.partial(convert, given[1]), *given[2:]
        for name in _HOOKS if named else ():
            if callable(hook := named.get(name)):
                named[name] = functools.partial(convert, hook)
        return function(*given, **named)

    if not isinstance(entry, type):
        return call
    try:
        type.__setattr__(entry, "__init__", call)
    except TypeError:  # A class in C cannot be changed.
        return type(entry.__name__, (entry,), {"__init__": call, "__module__": entry.__module__})
    return entry
