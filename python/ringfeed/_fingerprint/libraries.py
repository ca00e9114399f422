"""Tells libraries, which count by their version, from the user's code, which is read."""

import functools
import importlib.util
import os
import site
import sys
import sysconfig

OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_FOLDERS = {*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages()}
FOLDERS = tuple(os.path.join(each, "") for each in (*_FOLDERS, OURS))
_MAIN = "__main__", "__mp_main__"


def is_users_file(file: str) -> bool:
    """Code that has no file, as in a notebook, is the user's."""
    is_installed = file.startswith(FOLDERS) or "/site-packages/" in file
    return not is_installed and not file.startswith("<frozen") and not file.endswith(".so")


@functools.lru_cache(maxsize=4096)
def is_users(module: str) -> bool:
    if module in _MAIN:
        return True
    if module in sys.builtin_module_names:
        return False
    if file := _file_of(module):
        return is_users_file(file)
    package = module.rpartition(".")[0]
    return is_users(package) if package else True


def package_of(value: object) -> str:
    """The top-level package of a class or a function."""
    return str(getattr(value, "__module__", "")).partition(".")[0]


def versioned_name(module: str, name: str = "") -> bytes:
    """What stands in a digest for a module, or for a member that is not looked into."""
    if module in _MAIN:  # A spawned process runs the main script under another name.
        module = _MAIN[0]
    version = "" if is_users(module) else _version_of(module.partition(".")[0])
    return f"{module} {name} {version}".encode(errors="surrogateescape")


@functools.lru_cache(maxsize=4096)
def _version_of(package: str) -> str:
    """The stamp of the package's file: known before the import, and changed by any upgrade."""
    file = _file_of(package)
    if file is None or not os.path.isfile(file):
        return ""
    status = os.stat(file)
    return f"{file} {status.st_size} {status.st_mtime_ns}"


def _file_of(name: str) -> str | None:
    """A module's file, or the folder of a namespace package."""
    if name in sys.modules:
        members = getattr(sys.modules[name], "__dict__", {})
        file, folders = members.get("__file__"), members.get("__path__")
    elif name.isidentifier() and (spec := importlib.util.find_spec(name)):
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    else:
        return None
    return file if isinstance(file, str) else next(iter(folders or ()), None)
