"""The Python reference: each name in the `__all__` of each public module, with its members."""

import importlib
import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.ext.autodoc.mock import mock
from sphinx.ext.napoleon import Config, GoogleDocstring
from sphinx.util import logging

import ringfeed


def page() -> str:
    inner = (each.name for each in pkgutil.iter_modules(ringfeed.__path__))
    modules = ["ringfeed", *(f"ringfeed.{name}" for name in inner if not name.startswith("_"))]
    with mock(["lightning", "ray"]):
        return "".join(map(_section, modules))


def _section(name: str) -> str:
    module = importlib.import_module(name)
    text = f"\n## {name}\n\n```{{eval-rst}}\n.. automodule:: {name}\n"
    values = {each: getattr(module, each) for each in module.__all__ if each[0] != "_"}
    for each in sorted(values, key=lambda each: _is_error(values[each])):
        value = values[each]
        kind = (
            "exception" if _is_error(value) else "class" if inspect.isclass(value) else "function"
        )
        text += f"\n.. auto{kind}:: {each}\n"
        if kind != "function":
            _restore_module(value)
        if kind == "exception":
            text += "   :show-inheritance:\n"
        if kind != "function" and (members := _members(value)):
            text += f"   :members: {', '.join(members)}\n   :undoc-members:\n"
    return text + "```\n"


def _restore_module(kind: type) -> None:
    """The package claims its classes, but Sphinx must find their attributes in the source."""
    for name, module in list(sys.modules.items()):
        is_there = name.startswith("ringfeed.") and vars(module).get(kind.__name__) is kind
        if is_there and f"\nclass {kind.__name__}".encode() in Path(module.__file__).read_bytes():
            kind.__module__ = name


def _is_error(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, BaseException)


def _members(kind: type) -> list[str]:
    """Those that are ours, and not another library's. An error's bases show their own."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ringfeed")]
    theirs = [base for base in kind.__mro__ if base not in ours]
    if any(hasattr(base, "__sphinx_mock__") for base in theirs):
        return []  # A framework's hooks.
    names: set[str] = set()
    for base in ours[:1] if _is_error(kind) else ours:
        names |= vars(base).keys() | inspect.get_annotations(base).keys()
    if _is_error(kind) and kind is not ringfeed.Error:
        names.discard("code")
    return sorted(
        name for name in names if name[0] != "_" and not any(hasattr(it, name) for it in theirs)
    )


def take_docstring(
    app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    # As an extension, Napoleon fails on the native module's methods.
    lines[:] = GoogleDocstring(lines, Config(napoleon_use_param=False)).lines()


def require_text(app: Sphinx, domain: str, kind: str, content: nodes.Element) -> None:
    prose = (it.astext() for it in content.children if isinstance(it, nodes.paragraph))
    if domain == "py" and not any(not text.startswith(("Bases: ", "(self)")) for text in prose):
        name = content.parent[0]["ids"][0]
        logging.getLogger(__name__).warning(f"{name} is public, and has no docstring")
