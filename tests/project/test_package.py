"""The package as a whole: what importing it does, its public names, its types and its extras."""

import importlib.metadata
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import towline
from harness import require_modules
from public import update

IMPORT = """
import os, sys

def state():
    return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")

before = state()
import towline
assert state() == before, (before, state())
heavy = {"asyncio", "logging", "numpy", "rich", "threading", "torch", "libucx"} & set(sys.modules)
assert not heavy, heavy
with open("/proc/self/maps") as maps:
    assert "libuc" not in maps.read()
"""


def test_import_starts_no_thread_opens_nothing_and_loads_no_library():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)


def test_import_brings_in_only_modules_that_are_quick_to_load():
    # This keeps it under 30 ms, which `typing` alone can take.
    program = f"""
import sys
sys.path.append({str(Path(towline.__file__).parents[1])!r})
import __future__, atexit, math, numbers, operator, os, weakref
before = set(sys.modules)
import towline
print(*(name for name in sys.modules if name not in before and not name.startswith("towline")))
"""
    # Without `site`, through which other packages import what they like.
    assert not subprocess.check_output([sys.executable, "-S", "-c", program], text=True).split()


def test_public_names_are_those_of_the_list():
    pytest.importorskip("prometheus_client")
    listed = (update.HERE / "python.txt").read_text().split()
    assert list(update.python_names()) == listed, "if that is meant, run tests/public/update.py"


def test_package_shows_no_name_beyond_its_all():
    shown = {name for name, value in vars(towline).items() if type(value) is not types.ModuleType}
    assert {name for name in shown if name[0] != "_"} == set(towline.__all__)


def test_every_public_name_has_a_docstring():
    def is_documented(path, value):
        owner, _, name = path.rpartition(".")
        if not inspect.isclass(kind := names.get(owner)):
            return value.__doc__
        if hasattr(value, "__get__"):  # A method or a property, which may inherit its docstring.
            return inspect.getdoc(getattr(kind, name))
        # A plain value's docstring is only in the source.
        source = Path(inspect.getfile(next(filter(inspect.isfunction, vars(kind).values()))))
        return re.search(rf'^    {name}\b.*\n    """', source.read_text(), re.MULTILINE)

    pytest.importorskip("prometheus_client")
    names = update.python_names()
    assert not [path for path, value in names.items() if not is_documented(path, value)]


@pytest.mark.parametrize(
    ("extra", "module", "use"),
    [
        ("dask", "distributed", "import towline._dask"),
        ("plot", "matplotlib", "from towline._cli import main; main(['bench', '--plot', 'x.svg'])"),
        ("prometheus", "prometheus_client", "import towline.prometheus"),
        ("redis", "redis", "import towline; towline.open_store('redis://127.0.0.1:1')"),
    ],
    ids=lambda text: text.split()[0],
)
def test_missing_extra_is_named(extra, module, use, tmp_path):
    assert extra in importlib.metadata.metadata("towline").get_all("Provides-Extra")
    command = [sys.executable, "-c", f"import sys; sys.modules[{module!r}] = None; {use}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"pip install 'towline[{extra}]'" in done.stderr.splitlines()[-1]


def test_stub_agrees_with_the_extension(tmp_path):
    require_modules("mypy")
    # The stub's parts are no modules at run time. What they declare is checked in the whole.
    parts = (Path(towline.__file__).parent / "_core").glob("[!_]*.pyi")
    (tmp_path / "absent").write_text("".join(f"towline._core.{part.stem}\n" for part in parts))
    command = [sys.executable, "-m", "mypy.stubtest", "--allowlist=absent", "towline._core"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
