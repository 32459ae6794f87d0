"""Each layer uses only those below it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# From the bottom.
LAYERS = "core array gpu link peer bulk message rpc region store discovery collective node doctor"
HEIGHTS = {layer: height for height, layer in enumerate(LAYERS.split())}

COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|"(\\.|[^"\\\n])*"', re.DOTALL)
DEFINITION = re.compile(r"^\w[^;{}()=]*\b(tow_\w+)\([^;{}]*\)\n{", re.MULTILINE)


def includes(*folders):
    found = [
        (path.relative_to(ROOT), header)
        for folder in folders
        for path in sorted((ROOT / folder).rglob("*.[ch]"))
        for header in re.findall(r'^\s*#\s*include\s*[<"](.+)[>"]', path.read_text(), re.MULTILINE)
    ]
    assert found
    return found


def test_no_include_goes_upward():
    upward = [
        f"{path}: {header}"
        for path, header in includes("src")
        if HEIGHTS.get(header.split("/")[0], 0) > HEIGHTS[path.parts[1]]
    ]
    assert upward == []


def test_no_call_goes_upward():
    """Every layer sees the public headers, for their types. A TCP store has a node of its own."""
    code = {
        path.relative_to(ROOT): COMMENT_OR_STRING.sub("", path.read_text())
        for path in (ROOT / "src").rglob("*.[ch]")
    }
    heights = {
        name: HEIGHTS[path.parts[1]]
        for path in sorted(code, key=lambda path: -HEIGHTS[path.parts[1]])
        for name in DEFINITION.findall(code[path])
    }
    callers = {
        str(path)
        for path, text in code.items()
        for name in re.findall(r"\b(tow_\w+)\(", text)
        if heights.get(name, 0) > HEIGHTS[path.parts[1]]
    }
    assert callers == {"src/store/client.c", "src/store/server.c"}


def test_no_include_hides_its_layer_behind_a_relative_path():
    assert [(path, header) for path, header in includes("src", "python") if ".." in header] == []


def test_only_the_ucx_link_includes_ucx():
    users = {
        path.parent
        for path, header in includes("src", "include", "python", "examples", "bench")
        if re.match("uc[mpst]/|link/ucx/library.h", header)
    }
    assert users == {Path("src/link/ucx")}


def test_messages_calls_and_regions_leave_the_gpu_to_the_bulk_layer():
    users = {path.parts[1] for path, header in includes("src") if header == "gpu/gpu.h"}
    assert "bulk" in users
    assert not users & {"message", "rpc", "region"}


def test_only_public_headers_are_used_outside_the_library():
    private = [
        f"{path}: {header}"
        for path, header in includes("include", "python", "examples", "bench")
        if (ROOT / "src" / header).exists()
    ]
    assert private == []


def test_compatibility_layers_import_nothing_private():
    imported = set()
    for path in (ROOT / "python/towline/compat").glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    ours = {name for name in imported if re.match(r"towline\b(?!\.compat)", name)}
    assert "towline" in ours
    assert not {name for name in ours if "._" in name}


@pytest.mark.parametrize(
    ("folder", "part", "owner"),
    [
        ("", "backlog", "peer/backlog.c"),
        ("", "liveness", "peer/liveness.c"),
        ("link/shm", "sender", "link/shm/sender.c"),
        ("link/shm", "reader", "link/shm/reader.c"),
        ("link/shm", "windows", "link/shm/window.c"),
        ("link/tcp", "sender", "link/tcp/send.c"),
        ("link/tcp", "chunking", "link/tcp/send.c"),
        ("link/tcp", "health", "link/tcp/liveness.c"),
    ],
)
def test_only_its_own_file_reaches_into_a_part_of_a_shared_struct(folder, part, owner):
    users = {
        str(path.relative_to(ROOT / "src"))
        for path in (ROOT / "src" / folder).rglob("*.[ch]")
        if re.search(rf"(->|\.){part}\.", COMMENT_OR_STRING.sub("", path.read_text()))
    }
    assert users == {owner}
