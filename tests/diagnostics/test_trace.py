"""TOWLINE_TRACE, and `towline trace`."""

import json
import os
import stat
import time

import numpy as np
import pytest

import towline
from harness import LARGE, TRANSPORTS, eventually, outcome
from towline import _cli


@pytest.fixture
def merged(tmp_path):
    """The ops in tmp_path/traces, each with the time of its `end`, and the processes' names."""

    def merged():
        output = tmp_path / "merged.json"
        assert _cli.main(["trace", str(tmp_path / "traces"), "-o", str(output)]) == 0
        events = json.loads(output.read_text())["traceEvents"]
        ends = {(e["pid"], e["id"]): e["ts"] for e in events if e["ph"] == "e"}
        ops = [
            e | e["args"] | {"end": ends.pop((e["pid"], e["id"]))} for e in events if e["ph"] == "b"
        ]
        assert not ends
        return ops, {e["pid"]: e["args"]["name"] for e in events if e["ph"] == "M"}

    return merged


def test_each_op_has_its_peer_size_link_and_time(connected, node, link, merged, tmp_path):
    def work(side):
        side.peer.send(b"abc", tag=1).wait()
        side.peer.send(bytes(LARGE), tag=2).wait()
        side.peer.call("echo", b"12345").wait()
        side.node.recv().wait()
        outcome(side.peer.recv(tag=9, timeout=0.01))
        side.node.close().wait()
        return side.peer.remote_address

    node.serve("echo", lambda message: bytes(message.data)[:4])
    began = time.time() - 30
    peer, other = connected(env={"TOWLINE_TRACE": f" {tmp_path}/traces\r\n"})
    other.start(work)
    peer.recv(tag=2).wait()
    peer.send(b"hello!").wait()
    name = other.hear()
    ops, _ = merged()
    assert [(op["name"], op["tag"], op["size"], op["received"], op["status"]) for op in ops] == [
        ("connect", None, 0, 0, "Ok"),
        ("send", 1, 3, 0, "Ok"),
        ("send", 2, LARGE, 0, "Ok"),
        ("call", None, 5, 4, "Ok"),
        ("recv", None, 0, 6, "Ok"),
        ("recv", 9, 0, 0, "Timeout"),
        ("close", None, 0, 0, "Ok"),
    ]
    assert {(op["peer"], op["link"]) for op in ops[:-1]} == {(name, TRANSPORTS[link][0][0])}
    times = [began, *(op[key] / 1e6 for op in ops for key in ("ts", "end")), time.time() + 30]
    assert times == sorted(times)
    assert ops[5]["end"] - ops[5]["ts"] >= 9_999
    (path,) = (tmp_path / "traces").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_wait_for_the_first_op_has_no_size(remote, merged, tmp_path):
    def work(side):
        ops = [side.node.accept(), side.node.accept(timeout=0)]
        assert towline.first(ops).wait() is ops[1]
        side.node.close().wait()

    remote(env={"TOWLINE_TRACE": str(tmp_path / "traces")}).run(work)
    assert [(op["tag"], op["size"]) for op in merged()[0] if "first" in op["name"]] == [(None, 0)]


def test_ranks_and_their_nodes_merge_into_one_timeline(spawn, merged, tmp_path):
    def be_rank(parent, rank):
        with towline.Group(towline.open_store((tmp_path / "store").as_uri()), rank, 2) as group:
            group.allreduce(np.ones(100)).wait()
        with towline.Node() as node:
            for _ in range(1000):  # More than one buffer takes.
                outcome(node.accept(timeout=0))

    env = {"TOWLINE_TRACE": str(tmp_path / "traces")}
    for child in [spawn(be_rank, rank, env=env | {"RANK": str(rank)}) for rank in (0, 1)]:
        child.join()
    ops, names = merged()
    assert sorted(name[:7] for name in names.values()) == ["rank 0:", "rank 1:"]
    for pid in names:
        own = [op for op in ops if op["pid"] == pid]
        assert [op["size"] for op in own if op["name"] == "allreduce"] == [800]
        assert sum(op["name"] == "accept" for op in own) == 1000


def test_trace_of_a_killed_process_is_whole_but_for_a_cut_line(remote, merged, tmp_path, capsys):
    other = remote(env={"TOWLINE_TRACE": str(tmp_path / "traces")})
    other.run(lambda side: outcome(side.node.accept(timeout=0)))
    (path,) = (tmp_path / "traces").iterdir()
    eventually(lambda: '"ph":"e"' in path.read_text())
    other.kill()
    with path.open("a") as file:
        file.write('{"ph":"b","ca')
    assert [op["name"] for op in merged()[0]] == ["accept"]
    assert "no events: 1" in capsys.readouterr().err
    assert _cli.main(["trace", str(path.parent), "-o", str(path)]) == 2
    assert "accept" in path.read_text()


def test_trace_stops_at_its_limit_and_the_node_goes_on(remote, tmp_path):
    def work(side):
        with errors.open("a") as file:
            os.dup2(file.fileno(), 2)
        return {outcome(side.node.accept(timeout=0)) for _ in range(1000)}

    errors = tmp_path / "errors"
    other = remote(env={"TOWLINE_TRACE": str(tmp_path)})
    (path,) = tmp_path.iterdir()
    with path.open("r+") as file:
        file.truncate(1 << 30)
    assert other.run(work) == {towline.Timeout}
    eventually(lambda: "its file has 1 GiB" in errors.read_text(), 60)
    assert path.stat().st_size <= (1 << 30) + (64 << 10)
    path.unlink()


def test_folder_that_cannot_be_written_or_has_no_trace_is_an_error(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOWLINE_TRACE", str(tmp_path / "file"))
    with pytest.raises(ValueError, match=r"TOWLINE_TRACE.*name a folder"):
        towline.Node()
    assert _cli.main(["trace", str(tmp_path), "-o", str(tmp_path / "out")]) == 1
    assert "there is no trace" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
