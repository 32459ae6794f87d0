"""What errors call a peer, the log on standard error, and variables that nothing reads."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import towline
from harness import only

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["trainer0", "é" * 100], ids=["short", "long"])
@pytest.mark.parametrize("lost", ["caller", "callee"])
def test_lost_member_is_called_by_its_name_on_either_side(link, new_node, tmp_path, lost, name):
    nodes = {"caller": new_node(), "callee": new_node()}
    names = {side: f"x{name}" if side == lost else "other" for side in nodes}
    directories = {s: nodes[s].join(tmp_path.as_uri(), name=names[s]) for s in nodes}
    peers = {"callee": directories["caller"].connect(names["callee"]).wait()}
    peers["caller"] = nodes["callee"].accept().wait()
    nodes[lost].close(abort=True).wait()
    with pytest.raises(towline.PeerLost) as error:
        peers[lost].recv().wait()
    assert f"the peer x{name[:17]} (node " in str(error.value)


LOGGING = """
import towline
from towline import _log
with towline.Node() as node:
    node.listen()
    _log.emit(30, "two\\nlines")
    try:
        node.accept(timeout=0.01).wait()
    except towline.Timeout:
        pass
    _log.emit(40, "bad")
"""


def logged(setting):
    environment = {**os.environ, "TOWLINE_LOG": setting}
    done = subprocess.run([sys.executable, "-c", LOGGING], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    prefix = r"^towline\[\d+\] \d\d:\d\d:\d\d\.\d{3}Z "
    return [re.sub(prefix, "", line) for line in done.stderr.decode().splitlines()]


def test_log_variable_shows_its_level_and_above_once():
    assert logged("") == ["towline: bad"]
    assert logged(" Warning\r\n") == ["warning: two?lines", "error: bad"]
    starts = sorted(" ".join(line.split()[:2]) for line in logged("debug"))
    assert starts == [
        "debug: Timeout:",
        "debug: node",
        "error: bad",
        "info: listening",
        "warning: two?lines",
    ]


def test_wrong_log_level_is_refused(monkeypatch):
    monkeypatch.setenv("TOWLINE_LOG", "verbose")
    with pytest.raises(ValueError, match="use debug, info, warning or error"):
        towline.Node()


@only("shm")
def test_doctor_flags_the_variables_that_nothing_reads_and_no_others(link):
    sources = [*(ROOT / "src").rglob("*.c"), *(ROOT / "python/towline").rglob("*.py")]
    texts = [path.read_text() for path in sources if path.name != "doctor.c"]
    read = set(re.findall(r'"(TOWLINE_[A-Z_]+)"', "".join(texts)))
    environment = {name: value for name, value in os.environ.items() if "TOWLINE_" not in name}
    environment |= dict.fromkeys(read, "") | {
        "TOWLINE_INTERFACES": "lo",
        "TOWLINE_TRANSPORTS": link,
    }
    environment |= {"TOWLINE_TOKN": "sesame", "towline_port": "1"}
    command = [sys.executable, "-m", "towline", "doctor", "--json"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    findings = [each for each in json.loads(output)["findings"] if each["topic"] == "variable"]
    assert "TOWLINE_TOKEN" in read
    assert [(each["verdict"], each["text"].split()[0]) for each in findings] == [
        ("warning", "TOWLINE_TOKN"),
        ("warning", "towline_port"),
    ]
    assert "sesame" not in output
