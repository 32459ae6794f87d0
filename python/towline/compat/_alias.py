"""Gives a layer the name of the library that it stands in for.

For each library, a file of its name in _path/ calls `stand_in`. A layer's modules are loaded once,
under `towline.compat`: loading them again by the other name would double their classes and state.
"""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

LAYERS = Path(__file__).with_name("_path")


class _Submodules(MetaPathFinder, Loader):
    def __init__(self, library: str) -> None:
        self._prefix = f"{library}."

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith(self._prefix) and importlib.util.find_spec(f"towline.compat.{name}"):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        _replace(module.__name__)


def _replace(name: str) -> None:
    # An import gives whatever sys.modules holds once the module has run.
    sys.modules[name] = importlib.import_module(f"towline.compat.{name}")


def stand_in(library: str) -> None:
    _replace(library)
    sys.meta_path.insert(0, _Submodules(library))
