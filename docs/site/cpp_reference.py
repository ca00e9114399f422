"""The C++ reference: a section for each public header, from Doxygen's reading of it."""

import itertools
import re
import shutil
import subprocess
import textwrap
from pathlib import Path
from xml.etree import ElementTree

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.util import logging

Element = ElementTree.Element


def _headers(app: Sphinx) -> list[Path]:
    return sorted(app.srcdir.glob("*/include/ringfeed/*.hpp"), key=lambda path: path.name)


def _output(app: Sphinx) -> Path:
    return app.doctreedir / "doxygen"


def run_doxygen(app: Sphinx, config: Config) -> None:
    shutil.rmtree(_output(app), ignore_errors=True)
    _output(app).mkdir(parents=True)
    inputs = " ".join(f'"{header}"' for header in _headers(app))
    settings = Path(__file__).with_name("Doxyfile").read_text() + f"INPUT = {inputs}\n"
    subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=_output(app), check=True)
    # How a lambda works out a constant is of no use to a reader, and Sphinx cannot parse it.
    for path in _output(app).glob("xml/namespace*.xml"):
        path.write_bytes(
            re.sub(rb"(?s)<initializer>= \[\].*?</initializer>", b"", path.read_bytes())
        )
    config.breathe_projects = {"ringfeed": str(_output(app) / "xml")}


def page(app: Sphinx) -> str:
    public, hidden = [], []
    for name, entry in _outer_names(_output(app) / "xml"):
        (hidden if "::detail::" in name else public).append((name, entry))
    documented = {name for name, entry in public if _has_comment(entry)}
    for name in sorted({name for name, _ in public} - documented):
        logging.getLogger(__name__).warning(f"{name} is public, and has no /// comment")

    shown = public + _lending_members(public, hidden)
    shown.sort(key=lambda each: int(_location(each[1])["line"]))
    text = ""
    for header in _headers(app):
        here = [each for each in shown if Path(_location(each[1])["file"]).name == header.name]
        directives = "".join(_directive(name, entry, here) for name, entry in here)
        text += f"\n## {header.name}\n\n{_opening(header)}\n"
        text += f"\n```{{eval-rst}}\n{directives}```\n" if directives else ""
    return text


def _outer_names(folder: Path) -> list[tuple[str, Element]]:
    """All that is declared straight in a namespace."""
    compounds = {
        each.get("id"): each
        for path in sorted(folder.glob("*.xml"))
        for each in ElementTree.parse(path).iter("compounddef")
    }
    found = []
    for compound in compounds.values():
        name, kind = compound.findtext("compoundname"), compound.get("kind")
        if kind == "concept":
            found.append((name, compound))
        elif kind == "namespace":
            found += [
                (each.text, compounds[each.get("refid")]) for each in compound.iter("innerclass")
            ]
            found += [
                (f"{name}::{each.findtext('name')}", each) for each in compound.iter("memberdef")
            ]
    return found


def _lending_members(
    users: list[tuple[str, Element]], hidden: list[tuple[str, Element]]
) -> list[tuple[str, Element]]:
    """The classes in `detail` that a public one is an alias of or derives from."""
    used = {
        reference.get("refid")
        for _, entry in users
        for reference in entry.findall(
            "type/ref" if entry.get("kind") == "typedef" else "basecompoundref"
        )
    }
    found = [each for each in hidden if each[1].get("id") in used]
    return found and found + _lending_members(found, [each for each in hidden if each not in found])


def _location(entry: Element) -> dict[str, str]:
    return entry.find("location").attrib


def _has_comment(entry: Element) -> bool:
    return any(entry.find(f"{part}description/para") is not None for part in ("brief", "detailed"))


def _directive(name: str, entry: Element, beside: list[tuple[str, Element]]) -> str:
    kind = entry.get("kind")
    if kind == "function" and [other for other, _ in beside].count(name) > 1:
        name += entry.findtext("argsstring")
    options = "   :members:\n   :undoc-members:\n" if kind in ("class", "struct") else ""
    return f".. doxygen{kind}:: {name}\n{options}\n"


def _opening(header: Path) -> str:
    """The comment at the top, which ends in an example."""
    lines = itertools.takewhile(lambda line: line.startswith("//"), header.read_text().splitlines())
    comment = "".join(line[3:] + "\n" for line in lines)
    return re.sub(
        r"(?m)(^    .*\n)+", lambda code: f"```cpp\n{textwrap.dedent(code[0])}```\n", comment
    )
