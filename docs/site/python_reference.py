"""A page for each public module, which autodoc fills from the installed package's docstrings."""

import importlib
import itertools
import sys
from pathlib import Path
from typing import Any

from prose import code_block, heading, index, prose
from sphinx.application import Sphinx

MODULES = ("towline", "towline.actors", "towline.weights", "towline.ray", "towline.prometheus")
# Only towline makes these, so their constructors' parameters are private.
GIVEN = {"BufferRef", "Directory", "FileRef", "Listener", "Message", "Op", "Peer", "Pool"}
GIVEN |= {"Region", "RemoteRegion"}


def is_error(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


def restore_module(kind: type) -> None:
    """A class may give its public module as its own. autodoc needs the one with its source, since
    only that has the docstrings of its fields."""
    for name, module in list(sys.modules.items()):
        if name.startswith("towline.") and vars(module).get(kind.__name__) is kind:
            source = Path(module.__file__)
            if source.suffix == ".py" and f"\nclass {kind.__name__}" in source.read_text():
                kind.__module__ = name


def entry(name: str, value: object) -> str:
    if isinstance(value, type):
        restore_module(value)
    if is_error(value):
        return f".. autoexception:: {name}\n   :show-inheritance:\n\n"
    return f".. auto{'class' if isinstance(value, type) else 'function'}:: {name}\n\n"


def module_page(name: str) -> str:
    module = importlib.import_module(name)
    text = f"{heading(name)}.. module:: {name}\n\n"
    # In a module's docstring, what does not end like a sentence is an example.
    paragraphs = module.__doc__.strip().split("\n\n")
    for is_prose, run in itertools.groupby(paragraphs, lambda part: part.endswith((".", ":"))):
        part = "\n\n".join(run)
        text += (prose(part) if is_prose else code_block("python", part)) + "\n\n"
    members = sorted(module.__all__, key=lambda member: is_error(getattr(module, member)))
    return text + "".join(entry(member, getattr(module, member)) for member in members)


def pages() -> dict[str, str]:
    introduction = "Every public name, with the text that ``help()`` also shows."
    found = {f"reference/python/{name}.rst": module_page(name) for name in MODULES}
    names = [f"python/{name}" for name in MODULES]
    return found | {"reference/python.rst": index("Python API", introduction, names)}


def convert_docstring(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    lines[:] = [*prose("\n".join(lines).strip()).splitlines(), ""]


def tidy_signature(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, signature: str | None, result: str
) -> tuple[str, str] | None:
    if kind == "class" and name.rpartition(".")[2] in GIVEN:
        return "", ""
    return (signature.replace("=Ellipsis", "=..."), result) if signature else None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", convert_docstring)
    app.connect("autodoc-process-signature", tidy_signature)
