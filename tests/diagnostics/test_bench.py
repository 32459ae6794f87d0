"""`towline bench` as a user runs it, and the parts of bench/compare.py that need no peer."""

import contextlib
import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import towline
from harness import TRANSPORTS, KiB, MiB, eventually, require_modules
from harness.network import require
from towline._bench import session
from towline._bench.calls import NEEDS_TRUST
from towline._bench.payload import Corrupt
from towline._bench.regions import scatter
from towline._bench.scenarios import SCENARIOS
from towline._bench.trial import DATA, Link, Trial, batch_count
from towline._cli import CommandError, main

ROOT = Path(__file__).resolve().parents[2]
QUICK = ("--seconds", "0.01")


class Command(subprocess.Popen):
    def finish(self):
        self.out, self.err = self.communicate(timeout=100)
        return self.returncode

    def address(self):
        """Where `--listen` says that it listens."""
        return self.stdout.readline().split()[-1]


@pytest.fixture
def bench():
    """Starts `towline bench`, in a process group of its own as a shell would."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, prefix=(), **options):
            command = [*prefix, sys.executable, "-m", "towline", "bench", *map(str, arguments)]
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
            process = stack.enter_context(Command(command, text=True, process_group=0, **options))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def refused(capsys):
    """Runs the command in this process, and gives its one line of complaint."""

    def refused(*arguments, status=2):
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        assert out == ""
        assert len(err.splitlines()) == 1
        return err

    return refused


def results_in(path):
    document = json.loads(path.read_text())
    assert document["format"] == 1
    return document["results"]


@pytest.mark.alone
def test_default_run_reports_every_scenario(bench, link, tmp_path):
    sizes = ["--sizes", "1000001"] if link == "tcp" else []
    run = bench(*QUICK, *sizes, "--json", tmp_path / "out.json")
    assert (run.finish(), run.err) == (0, "")
    results = results_in(tmp_path / "out.json")
    assert {result["scenario"] for result in results} == set(SCENARIOS)
    rows = [line.split() for line in run.out.splitlines() if line.split(" ")[0] in SCENARIOS]
    for row, result in zip(rows, results, strict=True):
        assert (row[0], row[-1]) == (result["scenario"], "/".join(TRANSPORTS[link][0]))
        assert result["transports"] == [list(pair) for pair in TRANSPORTS[link]]
        assert 0 < result["median_seconds"] <= result["p99_seconds"]
        assert result["bytes_per_second"] == result["messages_per_second"] * result["size"] > 0


@pytest.mark.alone
def test_options_take_ordinary_spellings(bench, tmp_path):
    path = tmp_path / "my [b]results %s.json"
    options = ["--sizes", "7,1KiB, 2 mib,1024,", "--transports", "TCP", "--json", path]
    assert bench("Large_Array", *QUICK, *options, "ping-pong").finish() == 0
    assert [(r["scenario"], r["size"], r["transports"]) for r in results_in(path)] == [
        (name, size, [["tcp", "lo"]])
        for name in ("large-array", "pingpong")
        for size in (7, KiB, 2 * MiB)
    ]


@pytest.mark.parametrize("name, magic", [("plot.PNG", b"\x89PNG"), ("plot.svg", b"<?xml")])
@pytest.mark.alone
def test_plot_is_written_in_the_format_of_its_name(bench, tmp_path, name, magic):
    assert bench("duplex", "--sizes", "8", *QUICK, "--plot", tmp_path / name).finish() == 0
    assert (tmp_path / name).read_bytes().startswith(magic)


@pytest.mark.alone
def test_progress_bar_shows_on_a_terminal(bench):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "wb") as terminal:
        env = {**os.environ, "TERM": "xterm"}
        assert bench("pingpong", "--sizes", "8,16", *QUICK, stderr=terminal, env=env).finish() == 0
        shown = b""
        while b"pingpong, 16 B" not in shown:
            assert select.select([screen], [], [], 10)[0], shown
            shown += screen.read(65536)


@pytest.mark.alone
@pytest.mark.parametrize("token", ["", "secret"])
def test_two_hosts_measure_over_their_network(bench, network, tmp_path, monkeypatch, token):
    monkeypatch.setenv("TOWLINE_TOKEN", token)
    a, b = network.two_hosts()
    monkeypatch.delenv("TOWLINE_INTERFACES")
    listener = bench("--listen", ":7000", prefix=a.prefix)
    assert listener.address() == "10.7.0.1:7000"
    names = ["broadcast", "actor"] if token else []
    options = ["--sizes", "1MiB", *QUICK, "--json", tmp_path / "out.json"]
    run = bench(*names, "--connect", "10.7.0.1:7000", *options, prefix=b.prefix)
    assert (run.finish(), run.err) == (0, "")
    assert (listener.finish(), listener.err) == (0, "")
    assert [(r["scenario"], r["transports"]) for r in results_in(tmp_path / "out.json")] == [
        (name, [["tcp", "eth0"]]) for name in names or SCENARIOS
    ]


def test_listener_starts_no_actors_for_a_stranger(bench, new_node, monkeypatch):
    monkeypatch.setenv("TOWLINE_ALLOW_ANYONE", "1")
    listener = bench("--listen", "127.0.0.1:0", "--transports", "tcp")
    peer = new_node(token="a guess").connect(listener.address()).wait()
    session.handshake(peer)
    with pytest.raises(CommandError, match="TOWLINE_TOKEN"):
        session.ask(peer, "case", scenario="actor", size=8)
    assert (listener.finish(), listener.err) == (1, f"towline: {NEEDS_TRUST}\n")


class Faulty:
    """A peer that delivers two batches well. Then `spoil(into, stale)` gets at each message."""

    def __init__(self, peer, size, spoil):
        self.peer, self.spoil, self.good = peer, spoil, 2 * batch_count(size)
        self.send, self.transports = peer.send, peer.transports

    def recv(self, into=None, *, tag, **options):
        if tag != DATA:
            return self.peer.recv(into, tag=tag, **options)
        stale = into.copy()
        op = self.peer.recv(into, tag=tag, **options)
        op.wait()
        self.good -= 1
        if self.good < 0:
            self.spoil(into, stale)
        return op


def keep_stale_buffer(into, stale):
    into[:] = stale


def keep_one_stale_byte(into, stale):
    into[len(into) // 2] = stale[len(into) // 2]


def swap_halves(into, stale):
    into[:] = np.roll(into, len(into) // 2)


@pytest.mark.parametrize("spoil", [keep_stale_buffer, keep_one_stale_byte, swap_halves])
@pytest.mark.parametrize("scenario", ["pingpong", "small-messages", "large-array"])
def test_wrong_bytes_at_the_responder_fail_the_run(bench, new_node, tmp_path, scenario, spoil):
    node = new_node()
    options = ["--sizes", "16KiB", "--json", tmp_path / "out.json"]
    run = bench(scenario, *options, "--connect", node.listen().address)
    with pytest.raises(Corrupt):
        session.respond(Link(node, Faulty(node.accept().wait(), 16 * KiB, spoil)))
    assert (run.finish(), run.out) == (1, "")
    assert f"{scenario}, 16 KiB: on the other side: " in run.err
    assert "bytes arrived wrong" in run.err
    assert not (tmp_path / "out.json").exists()


def test_wrong_bytes_at_the_driver_fail_the_run(bench, new_node):
    node = new_node()
    peer = node.connect(bench("--listen", "127.0.0.1:0").address()).wait()
    session.handshake(peer)
    with pytest.raises(Corrupt, match=r"512 of .* the first at offset 8192 of message 0"):
        faulty = Faulty(peer, 16 * KiB, keep_one_stale_byte)
        session.measure(Link(node, faulty), session.Case("pingpong", 16 * KiB), 0.01)


@pytest.mark.parametrize(
    "scenario",
    ["kv-read", "kv-write", "weights", "allreduce", "broadcast", "all-to-all", "call", "actor"],
)
def test_one_stale_byte_fails_any_scenario(new_node, monkeypatch, scenario):
    advance = Trial.advance

    def leave_a_byte_behind(trial):
        advance(trial)
        if trial.driver == (scenario not in ("kv-read", "weights")):
            trial.out[3, -1] -= 1

    monkeypatch.setattr(Trial, "advance", leave_a_byte_behind)
    here, there = new_node(token="secret"), new_node(token="secret")
    peer = here.connect(there.listen().address).wait()
    with ThreadPoolExecutor() as threads, here:
        threads.submit(session.respond, Link(there, there.accept().wait(), "secret"))
        session.handshake(peer)
        with pytest.raises(CommandError, match=r"\b1 of .* arrived wrong, .* of message 3"):
            session.measure(Link(here, peer, "secret"), session.Case(scenario, MiB), 0.01)


@pytest.mark.parametrize("size", [1, 16 * KiB, 16 * KiB + 1, 1000001])
def test_blocks_cover_each_byte_once_on_both_sides(size):
    rows = scatter(size)
    for side in (0, 1):
        offsets = np.concatenate([row[side] + np.arange(row[2]) for row in rows])
        assert np.array_equal(np.sort(offsets), np.arange(size))


@pytest.mark.parametrize(
    "request_",
    [
        b"\xff",
        b"7",
        b"[" * 4000,
        b" " * 5000,
        b'{"do": "batch"}',
        b'{"do": "case", "scenario": "other", "size": 8}',
        b'{"do": "case", "scenario": "duplex", "size": 1099511627776}',
    ],
    ids=["binary", "number", "deep", "long", "no case", "unknown scenario", "huge size"],
)
def test_listener_refuses_a_request_that_makes_no_sense(bench, new_node, request_):
    listener = bench("--listen", "127.0.0.1:0")
    peer = new_node().connect(listener.address()).wait()
    session.handshake(peer)
    peer.send(request_).wait()
    assert session.hear(peer) == {"error": session.NOT_A_BENCH}
    assert (listener.finish(), listener.err) == (1, f"towline: {session.NOT_A_BENCH}\n")


def test_listener_refuses_another_protocol(bench, new_node):
    peer = new_node().connect(bench("--listen", "127.0.0.1:0").address()).wait()
    with pytest.raises(CommandError, match="another version"):
        session.ask(peer, "hello", protocol=session.PROTOCOL + 1)


@contextlib.contextmanager
def responder_of(run):
    """A descriptor of the second process, once that has its 64 MiB arrays and so is at work."""

    def children():
        return Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()

    def resident(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    eventually(lambda: any(resident(pid) > 128 * MiB for pid in children()), 60)
    with open(towline._core._pidfd_open(int(children()[0])), "rb", buffering=0) as pidfd:
        yield pidfd.fileno()


ENDLESS = ("large-array", "--sizes", "64MiB", "--seconds", "600")


def test_ctrl_c_ends_both_processes_and_keeps_the_old_results(bench, link, tmp_path):
    (tmp_path / "out.json").write_text("old")
    run = bench(*ENDLESS, "--json", tmp_path / "out.json")
    with responder_of(run) as responder:
        os.killpg(run.pid, signal.SIGINT)
        assert (run.finish(), run.err) == (130, "towline: interrupted\n")
        assert select.select([responder], [], [], 0)[0]
    assert (tmp_path / "out.json").read_text() == "old"


def test_killed_command_leaves_no_orphan(bench, link):
    run = bench(*ENDLESS)
    with responder_of(run) as responder:
        run.kill()
        assert select.select([responder], [], [], 20)[0]


def test_killed_responder_is_reported_in_one_line(bench, link):
    run = bench(*ENDLESS)
    with responder_of(run) as responder:
        facts = Path(f"/proc/self/fdinfo/{responder}").read_text()
        os.kill(int(facts.partition("Pid:")[2].split()[0]), signal.SIGKILL)
    assert run.finish() == 1
    assert run.err.startswith("towline: ")
    assert len(run.err.splitlines()) == 1


def test_ctrl_c_ends_a_listener(bench):
    listener = bench("--listen", "127.0.0.1:0")
    listener.address()
    listener.send_signal(signal.SIGINT)
    assert (listener.finish(), listener.err) == (130, "towline: interrupted\n")


@pytest.mark.parametrize(
    "arguments, words",
    [
        ([], "COMMAND"),
        (["fly"], "bench"),
        (["bench", "pong"], "small-messages"),
        (["bench", "--sizes", "8,big"], "big"),
        (["bench", "--sizes", "0"], "1 B to 1 GiB"),
        (["bench", "--sizes", "2GiB"], "1 B to 1 GiB"),
        (["bench", "--sizes", ""], "1 B to 1 GiB"),
        (["bench", "--seconds", "nan"], "more than 0"),
        (["bench", "--transports", "pigeon"], "pigeon"),
        (["bench", "--connect", "127.0.0.1:99999"], "99999"),
        (["bench", "--listen", "127.0.0.1:0", "--connect", "127.0.0.1:1"], "not both"),
        (["bench", "--listen", "127.0.0.1:0", "--sizes", "8"], "with --connect"),
        (["bench", *ENDLESS, "--json", "absent/out.json"], "cannot write 'absent/out.json'"),
        (["bench", *ENDLESS, "--json", "."], "cannot write '.'"),
        (["bench", *ENDLESS, "--plot", "absent/out.png"], "cannot write 'absent/out.png'"),
        (["bench", *ENDLESS, "--plot", "out.doc"], ".png"),
        (["bench", *ENDLESS, "--plot", "out.png", "--json", "./out.png"], "same file"),
    ],
)
def test_wrong_usage_is_refused_before_the_run(refused, monkeypatch, tmp_path, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert words in refused(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_missing_matplotlib_is_reported_before_the_run(refused, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "towline._bench.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "towline[plot]" in refused("bench", *ENDLESS, "--plot", tmp_path / "out.png")


def test_refused_port_is_reported_in_one_line(refused):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert address in refused("bench", "--connect", address, status=1)


def test_installed_command_prints_the_version():
    command = [Path(sys.executable).with_name("towline"), "--version"]
    assert subprocess.check_output(command, text=True) == f"towline {towline.__version__}\n"


@pytest.mark.alone
@pytest.mark.parametrize("hosts", [1, 2])
def test_compare_measures_towline_alone(tmp_path, hosts):
    require("unshare", *(["--user", "--map-root-user"] if os.geteuid() else []), "--net", "true")
    rows = ["P1", "P2", "P3", "P8", "P9", "P10", "P13", "P15", "P17", "P21"]
    if hosts == 2:
        require("ip", "link")
        rows = ["P27", "P28", "P29", "P33"]
    options = ["--towline-only", "--rounds", "1", *QUICK, "--json", tmp_path / "out.json"]
    subprocess.run([sys.executable, ROOT / "bench/compare.py", *rows, *options], check=True)
    lines = json.loads((tmp_path / "out.json").read_text())["lines"]
    assert {line["row"] for line in lines} == set(rows)
    assert all(len(line["towline"]) == 1 and line["towline"][0] > 0 for line in lines)


@pytest.mark.parametrize(
    "ours, ratios, verdict",
    [
        ([4, 4, 4], [0.5, 1, 0.75], "MISSED"),
        ([1, 8, 2], [2, 0.5, 1.5], "met"),
        ([1, 1, 1], [2, 4, 3], "goal"),
    ],
)
def test_compare_judges_by_the_median_ratio_to_the_fastest_peer(monkeypatch, ours, ratios, verdict):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from comparison.rounds import Outcome
    from comparison.rows.messages import p4

    outcome = Outcome(list(p4())[1], ours, {"erratic": [1, 9, 9], "steady": [2, 4, 3]}, {})
    assert (outcome.fastest, outcome.ratios, outcome.verdict) == ("steady", ratios, verdict)


def test_no_two_scenarios_look_alike_in_a_plot(monkeypatch, tmp_path):
    require_modules("matplotlib")
    from towline._bench import plot

    figures = []
    monkeypatch.setattr(plot.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    one = {"size": 8, "median_seconds": 1, "p99_seconds": 2, "bytes_per_second": 8}
    plot.write_plot(
        [types.SimpleNamespace(scenario=f"s{n}", transports=[], **one) for n in range(30)], tmp_path
    )
    lines = figures[0].legends[0].legend_handles
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 30
