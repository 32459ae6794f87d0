"""Every code block of the manual runs, in an empty folder, on a host that has only loopback.

python  A whole program. One that needs ranks runs under `towline run`, and one that imports another
        library's name under `towline compat`. If its first line is `# NAME.py`, it is saved there,
        for the page's shell blocks to run.
sh      Runs under `bash -e`. Parts that follow `# On 10.7.0.1` and `# On 10.7.0.2` run on two
        hosts, the second as soon as the first listens; what precedes them runs on both.
c       Statements, which must compile with a node, a store, a rank and a size at hand.
text    Output or a diagram.

A comment after a `print()` is a line of the output, and so is the X of a later "Both print `X`".

`<!-- not run: needs WHAT -->` before a block says what CI lacks, and `<!-- not run: see FILE -->`
what else runs those commands. Such a block must still parse, and name only targets that exist.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import eventually, require_modules
from harness.manual import PAGES, ROOT, blocks

LAYERS = ROOT / "python/towline/compat"
EXTRAS = {"dask", "distributed", "prometheus_client", "torch"}
CODE = [block for page in PAGES for block in blocks(page) if block.language != "text"]
EXCUSED = [block for block in CODE if block.excuse]
FILES = {b: found[1] for b in CODE if (found := re.match(r"# (\w+\.py)\n", b.code))}
RUN = [block for block in CODE if not block.excuse and block not in FILES]


def files_of(block):
    return {name: f for f, name in FILES.items() if f.page == block.page and name in block.code}


def script_of(block, folder):
    if block.language == "sh":
        return block.code
    assert block.language == "python", "a block's language is python, sh or text"
    (folder / "program.py").write_text(block.code)
    if re.search(r"from_env\(|init_process_group\(", block.code):
        return "towline run -n 2 -- python program.py"
    if re.search(r"^(from|import) (nixl|starway|ucp|dlslime|xoscar)\b", block.code, re.MULTILINE):
        return "towline compat -- python program.py"
    return "python program.py"


@contextlib.contextmanager
def started(script, host, folder, log):
    environment = {k: v for k, v in os.environ.items() if k != "TOWLINE_INTERFACES"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    # Namespaces that a block makes go away with it.
    command = [*host.prefix, "bash", "-ec", f"mount -t tmpfs tmpfs /run/netns\n{script}"]
    with log.open("a") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        shell = subprocess.Popen(command, cwd=folder, env=environment, process_group=0, **streams)
    try:
        yield shell
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


def promised(block):
    for program in [block] if block.language == "python" else files_of(block).values():
        yield from re.findall(r"print\(.*\)  # (.*)", program.code)
        yield from re.findall(r"Both print `(.*?)`", program.rest)[:1]


@pytest.mark.parametrize("block", RUN, ids=str)
def test_block_runs_and_prints_what_the_page_says(block, network, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, file in files_of(block).items():
        (tmp_path / name).write_text(file.code)
    imported = re.findall(r"^(?:from|import) (\w+)", block.code, re.MULTILINE)
    require_modules(*EXTRAS.intersection(imported))
    both, *parts = re.split(r"^# On 10\.7\.0\.[12]\b.*", script_of(block, tmp_path), flags=re.M)
    hosts = network.two_hosts() if parts else [network.host()]
    logs = [tmp_path / f"log-{number}" for number in range(len(hosts))]

    with contextlib.ExitStack() as stack:
        shells = []
        for part, host, log in zip(parts or [""], hosts, logs, strict=True):
            if shells:
                eventually(lambda: shells[0].poll() or hosts[0].run("ss -Hltn"), seconds=60)
            shells.append(stack.enter_context(started(both + part, host, tmp_path, log)))
        failed = any(shell.wait() for shell in reversed(shells))
    output = "\n".join(log.read_text() for log in logs)
    assert not failed, output
    assert "Traceback" not in output
    lines = [re.sub(r"^\[\d+\] ", "", line) for line in output.splitlines()]
    assert not [line for line in promised(block) if line not in lines], output


def test_each_saved_program_is_run():
    used = {file for block in RUN for file in files_of(block).values()}
    assert used == FILES.keys()


@pytest.mark.parametrize("block", EXCUSED, ids=str)
def test_block_that_is_not_run_has_a_reason_and_parses(block):
    kind, _, what = block.excuse.partition(" ")
    assert kind == "needs" or (kind == "see" and (ROOT / what).is_file())
    if block.language == "python":
        compile(block.code, str(block), "exec")
    if block.language == "c":
        given = "tow_node *node, tow_store *store, int rank, int size"
        source = f"#include <towline/towline.h>\nvoid block({given}) {{\n{block.code}}}"
        compiler = ["cc", "-fsyntax-only", "-Werror", "-I", ROOT / "include", "-xc", "-"]
        subprocess.run(compiler, input=source, text=True, check=True)
    if block.language == "sh":
        subprocess.run(["bash", "-n", "-c", block.code], check=True)
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert set(re.findall(r"^make ([\w-]+)", block.code, re.MULTILINE)) <= set(targets)
        paths = [word for word in shlex.split(block.code, comments=True) if "/" in word]
        ours = ("bench/", "examples/", "tests/", ".ci/")
        assert all((ROOT / path).exists() for path in paths if path.startswith(ours))


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]

    broken, from_readme = [], set()
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        prose = re.sub(r"`+[^`]*`+", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            if page.name == "README.md":
                from_readme.add(target)
    assert not broken
    assert set(PAGES[1:]) <= from_readme


def test_table_of_variables_has_those_that_the_source_reads():
    files = [*ROOT.glob("src/**/*.[ch]"), *ROOT.glob("python/**/*.c"), *ROOT.glob("python/**/*.py")]
    source = "".join(file.read_text() for file in files)
    page = (ROOT / "docs/environment.md").read_text()
    ours = re.findall(r"^\| `(TOWLINE_\w+)` \|", page, re.MULTILINE)
    assert sorted(ours) == sorted(set(re.findall(r'"(TOWLINE_[A-Z0-9_]+)"', source)))

    # Which of its library's variables a layer follows is for the layer's own page to say.
    source = "".join(file.read_text() for file in files if LAYERS not in file.parents)
    named = re.findall(r"`([A-Z0-9_]+)`", page)
    families = tuple(name for name in named if name.endswith("_"))
    read = re.findall(r'(?:getenv|environb?\.get|setting)\(b?"([A-Z0-9_]+)"', source)
    assert "MASTER_ADDR" in read
    assert not {name for name in read if name not in named and not name.startswith(families)}


def test_readme_shows_only_figures_of_the_performance_page(tmp_path):
    require_modules("matplotlib")
    subprocess.run([sys.executable, ROOT / "bench/draw_ratios.py", tmp_path / "a.svg"], check=True)
    kept, fresh = (
        re.search("<dc:description>([^<]+)", plot.read_text())[1]
        for plot in (ROOT / "docs/ratios.svg", tmp_path / "a.svg")
    )
    assert kept == fresh, "run bench/draw_ratios.py"

    def figures(text):
        return set(re.findall(r"\| \**([\d.,]+ (?:[nµm]?s|[kMG]B?/s))\b", text))

    headlines = figures((ROOT / "README.md").read_text())
    assert headlines
    assert headlines <= figures((ROOT / "docs/performance.md").read_text())
