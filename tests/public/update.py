"""Rewrites the lists of public names beside this file, from the headers and the installed package.

Tests hold the product to those lists. A name that has been released is never taken out.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODULES = ("towline", "towline.actors", "towline.prometheus", "towline.ray", "towline.weights")


def c_functions() -> list[str]:
    headers = "".join(path.read_text() for path in (HERE.parents[1] / "include").glob("*/*.h"))
    return sorted(re.findall(r"^TOW_API [^(]*\b(tow_\w+)\(", headers, re.MULTILINE))


def members(kind: type) -> Iterator[tuple[str, object]]:
    """Without what it has from Python's own classes."""
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("towline"):
            own = dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
            yield from ((name, value) for name, value in own.items() if name[0] != "_")


def python_names() -> dict[str, object]:
    found: dict[str, object] = {}
    for module in map(importlib.import_module, MODULES):
        found[module.__name__] = module
        for name in module.__all__:
            found[path := f"{module.__name__}.{name}"] = value = getattr(module, name)
            if isinstance(value, type):
                found |= {f"{path}.{inner}": member for inner, member in members(value)}
    return dict(sorted(found.items()))


if __name__ == "__main__":
    for file, names in ("c.txt", c_functions()), ("python.txt", python_names()):
        (HERE / file).write_text("".join(f"{name}\n" for name in names))
