"""`towline inspect` on programs that are stuck."""

import contextlib
import ctypes
import io
import json
import os
import resource
import socket
import subprocess
import sys

import numpy as np
import pytest

import towline
from harness import LARGE, TRANSPORTS, descriptors, eventually, only, outcome
from harness.confinement import NOBODY
from harness.system import listening_unix
from towline import _cli
from towline._inspect import command

PATIENT = "--timeout", "60"


@pytest.fixture(autouse=True)
def _quick_rates(monkeypatch):
    monkeypatch.setattr(command, "RATE_SECONDS", 0)


def inspect(*arguments, status=0):
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        assert _cli.main(["inspect", *map(str, arguments)]) == status, output.getvalue()
    return output.getvalue()


def nodes_of(child):
    (process,) = json.loads(inspect(child.pid, "--json", *PATIENT))["processes"]
    assert (process["pid"], process["silent_nodes"]) == (child.pid, 0)
    return process["nodes"]


def waits_of(child, key="pending"):
    return [row["waits_for"] for node in nodes_of(child) for row in node[key]]


def test_each_pending_op_says_what_it_waits_for_while_the_gil_is_held(connected, node, link):
    def get_stuck(side):
        peer = side.peer
        side.ops = [
            peer.recv(bytearray(8), tag=2**64 - 1),
            side.node.recv(),
            peer.send(bytes(LARGE), tag=5),
            peer.region("absent", wait=True),
            side.node.accept(),
        ]
        side.region = side.node.expose('k"v\n\\é', bytearray(4096), writable=True)
        side.parent.tell((peer.remote_address, side.node.listen().address))
        ctypes.PyDLL(None).sleep(1000)

    _, other = connected()
    name, address = other.run(get_stuck)
    (state,) = nodes_of(other)
    assert [(op["kind"], op["tag"], op["size"], op["waits_for"]) for op in state["pending"]] == [
        ("recv", 2**64 - 1, 8, f"a message from {name}"),
        ("recv", None, 0, "a message from any peer"),
        ("send", 5, LARGE, f"{name} to start a matching receive"),
        ("region", None, 0, f'{name} to expose "absent"'),
        ("accept", None, 0, "a caller"),
    ]
    assert state["listeners"] == [address]
    assert state["regions"] == [{"name": 'k"v\n\\é', "size": 4096, "writable": True}]
    assert [(peer["link"], peer["device"]) for peer in state["peers"]] == TRANSPORTS[link]
    text = inspect(other.pid, *PATIENT)
    assert "to start a matching receive" in text
    assert repr('k"v\n\\é') in text
    other.kill()


@only("shm")
def test_gather_waits_for_no_peer_whose_op_has_ended(connected):
    def gather(side):
        ops = [side.peer.recv(tag=1), side.node.accept(), side.node.accept()]
        side.ops = [towline.gather(ops), towline.first(ops[1:])]
        side.parent.tell()
        ops[0].wait()

    peer, other = connected()
    other.run(gather)
    peer.send(b"", tag=1).wait()
    other.hear()
    assert waits_of(other) == ["a caller", "a caller", "2 of its ops", "1 of its ops"]


def be_rank(parent, url, rank, size):
    with towline.Node() as node:
        parent.tell()
        parent.hear()
        with towline.Group(towline.open_store(url), rank, size, node=node) as group:
            parent.tell()
            parent.hear()
            group.allreduce(np.ones(1 << 16)).wait()
            parent.tell()


def test_every_rank_of_a_stuck_job_names_the_one_that_is_late(spawn, link, tmp_path):
    ranks = [spawn(be_rank, tmp_path.as_uri(), rank, 4) for rank in range(4)]
    late, prompt = ranks[2], [*ranks[:2], ranks[3]]
    for child in ranks:
        child.hear()
    for child in prompt:
        child.tell()
    eventually(lambda: waits_of(ranks[0], "groups") == ["rank 2 to arrive"], 60)
    eventually(lambda: waits_of(ranks[3], "groups"), 60)
    assert "waits for rank 0, which waits for all to arrive" in inspect(ranks[3].pid, *PATIENT)
    late.tell()
    for child in ranks:
        child.hear()
    for child in prompt:
        child.tell()
    for child in prompt:
        eventually(lambda c=child: "rank 2, which has not started it" in waits_of(c), 60)
    (group,) = nodes_of(ranks[3])[0]["groups"]
    assert (group["name"], group["rank"], group["size"]) == ("default", 3, 4)
    late.tell()
    for child in ranks:
        child.hear()


@only("shm")
def test_rates_are_what_moved_between_two_looks(connected, monkeypatch):
    peer, other = connected()

    def move(seconds):
        peer.send(bytes(1000))
        other.run(lambda side: side.peer.recv().wait().size)

    move(0)
    monkeypatch.setattr(command, "time", type("Time", (), {"sleep": move}))
    (state,) = nodes_of(other)
    rates = {name: rate for name, rate in state["rates"].items() if rate}
    assert list(rates) == ["bytes_received"]
    assert state["peers"][0]["rates"]["bytes_received"] == rates["bytes_received"]
    assert state["counters"]["bytes_received"] == 2000


def test_long_lists_are_cut_and_say_so(remote):
    other = remote()
    other.run(lambda side: setattr(side, "ops", [side.node.recv() for _ in range(1003)]))
    (state,) = nodes_of(other)
    assert (len(state["pending"]), state["pending_omitted"]) == (1000, 3)
    assert "and 3 more" in inspect(other.pid, *PATIENT)


def test_stopped_process_is_reported_however_often_it_is_asked(remote):
    other = remote()
    other.freeze()
    for _ in range(12):  # More callers than its backlog holds.
        assert f"kill -CONT {other.pid}" in inspect(other.pid)
    other.thaw()
    eventually(lambda: "no bytes are moving" in inspect(other.pid, *PATIENT), 60)


def test_node_without_descriptors_answers_again_once_it_has_some(remote):
    def limit(side, files):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (files or hard, hard))

    other = remote()
    before = other.run(lambda side: descriptors())
    other.run(limit, 3)
    for _ in range(12):  # More callers than its backlog holds.
        assert "out of descriptors" in inspect(other.pid, "--timeout", "0.01")
    other.run(limit, None)
    eventually(lambda: "no bytes are moving" in inspect(other.pid, *PATIENT), 60)
    eventually(lambda: other.run(lambda side: descriptors()) == before)


def test_process_without_a_node_and_no_process_are_errors(remote):
    other = remote()
    other.run(lambda side: outcome(side.node.close()))
    assert "has no node" in inspect(other.pid, status=1)
    assert "there is no process" in inspect(2**22 + 1, status=1)
    assert "--timeout is nan" in inspect("--timeout", "nan", status=2)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user_gets_no_answer(remote, spawn):
    def ask_as(parent, user, name, pid):
        os.setuid(user)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(name)
            answers = len(socket.recv_fds(connection, 1, 1)[1])
        try:
            command.query.find_sockets(pid)
        except towline.AccessDenied as error:
            return answers, str(error)
        return answers, ""

    other = remote()
    (name,) = other.run(lambda side: listening_unix(inspectors=True))
    assert spawn(ask_as, 0, name, other.pid).join() == (1, "")
    answers, error = spawn(ask_as, 1, name, other.pid).join()
    assert answers == 0
    assert "belongs to user 0" in error
    answers, error = spawn(ask_as, NOBODY, name, other.pid).join()
    assert answers == 0
    assert "no node answers the user nobody" in error


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_process_that_has_given_up_root_answers_its_new_user(spawn):
    def serve(parent):
        os.setuid(1)
        with towline.Node(token="t" * 32):
            parent.tell()
            parent.hear()

    def ask(parent, pid):
        os.setuid(1)
        (process,) = command.query.ask(command.query.find_sockets(pid), pid, 60)
        return len(process.nodes)

    server = spawn(serve)
    server.hear()
    assert spawn(ask, server.pid).join() == 1


def test_list_has_the_processes_of_this_host_and_watch_goes_on(remote, network):
    host = network.host()
    first, second = remote(host=host), remote(host=host)
    second.run(lambda side: setattr(side, "op", side.node.recv()))
    assert "another network namespace" in inspect(first.pid, status=1)
    words = [*host.prefix, sys.executable, "-m", "towline", "inspect", "--watch", *PATIENT]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as watch:
        try:
            rows = [watch.stdout.readline().split()[:5] for _ in range(8)]
        finally:
            watch.kill()
    table = [[str(first.pid), "1", "0", "0", "-"], [str(second.pid), "1", "0", "1", "-"]]
    table.sort(key=lambda row: int(row[0]))
    assert rows == 2 * [[], ["PID", "NODES", "PEERS", "PENDING", "RANK"], *table]
