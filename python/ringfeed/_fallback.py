"""The package without its native part, as on macOS and Windows. `torch/_stock.py` has the loader.

Nothing here may import a module that needs that part, or a call that only Linux has.
"""

import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from ._errors import BadType, NeedsLinux

# A module that is there and fails to load is an error, and no reason to fall back.
HAS_NATIVE = importlib.util.find_spec("ringfeed._native") is not None


def needs_linux(what: str) -> str:
    remedy = (
        "This copy of ringfeed lacks its native module; build it, or install the wheel for Linux"
        if sys.platform == "linux"
        else "Here, only ringfeed.torch.DataLoader, install(), share and cache can be used"
    )
    return f"{what} needs Linux and ringfeed's native module. {remedy}"


def share(data: Any = ..., *, make: Callable[[], Any] | None = None, **options: Any) -> Any:
    """Returns the data as it is, or what `make` returns."""
    if (data is ...) == (make is None):
        raise BadType("give share either the data, or both name= and a function as make=")
    return data if make is None else make()


def cache(source: Any = None, **options: Any) -> Any:
    """Returns the function or dataset as it is."""
    return cache if source is None else source


def installed_version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("ringfeed")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


class _StandIn(type):
    """Can be imported, subclassed and named in an annotation, and raises when it is used."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NeedsLinux(needs_linux(vars(cls.__mro__[-2])["_stands_for"]))

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _stand_in(f"{cls.__module__}.{cls.__name__}", name)

    def __getitem__(cls, parameters: Any) -> Any:
        return cls


def _stand_in(owner: str, name: str) -> type:
    return _StandIn(name, (), {"__module__": owner, "_stands_for": f"{owner}.{name}"})


class _StandInModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _stand_in(self.__name__, name))


def stand_in_for_the_rest(package_name: str) -> None:
    """For each name in the package's `__all__` that it lacks, and each public module in it."""
    import pkgutil

    package = sys.modules[package_name]
    for name in package.__all__:
        vars(package).setdefault(name, _stand_in(package_name, name))
    for each in pkgutil.iter_modules(package.__path__):
        if not each.ispkg and not each.name.startswith("_"):
            module = _StandInModule(f"{package_name}.{each.name}")
            sys.modules[module.__name__] = vars(package)[each.name] = module
