"""Who gets in, who is trusted, and the user's token file."""

import logging
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import towline
from harness import eventually, only, outcome, require, within
from harness.confinement import NOBODY, drop_root

TRUSTED, ADMITTED, REFUSED = "trusted", "admitted", "refused"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """home(name) moves the token file of later nodes, and gives its path. None leaves no room."""

    def home(name):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / name) if name else os.devnull)
        return tmp_path / (name or "") / "towline/token"

    return home


def meet(caller, callee, way="listener"):
    """What both sides make of each other, which must be the same."""
    op = caller.connect(callee.address if way == "address" else callee.listen().address)
    if outcome(op) is towline.AuthError:
        assert "TOWLINE_TOKEN" in str(op.exception())
        assert caller.peers == callee.peers == []
        return REFUSED
    out, back = op.wait(), callee.accept().wait()
    out.send(b"hello")
    assert bytes(back.recv().wait().data) == b"hello"
    assert out.trusted == back.trusted
    return TRUSTED if out.trusted else ADMITTED


@pytest.mark.parametrize("way", ["listener", "address"])
def test_one_user_needs_no_set_up(link, new_node, home, way):
    file = home("fresh")
    caller, callee = new_node(), new_node()
    assert not file.exists(), "it is made when it is first needed"
    assert meet(caller, callee, way) == TRUSTED
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert stat.S_IMODE(file.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("homes", [("one", "two"), ("one", None), (None, "one"), (None, None)])
@pytest.mark.parametrize("way", ["listener", "address"])
def test_without_a_common_file_it_takes_the_address_or_the_same_user(
    link, new_node, home, homes, way
):
    caller, callee = [home(name) and new_node() for name in homes]
    over_tcp = ADMITTED if way == "address" else REFUSED
    assert meet(caller, callee, way) == (TRUSTED if link == "shm" else over_tcp)


@pytest.mark.parametrize("tokens", [("given", None), (None, "given"), ("given", "another")])
@pytest.mark.parametrize("way", ["listener", "address"])
def test_nothing_stands_in_for_a_given_token(link, new_node, tokens, way):
    assert meet(*(new_node(token=token) for token in tokens), way) == REFUSED


def test_the_files_token_can_be_given_elsewhere(link, new_node, home):
    file = home("here")
    callee = new_node()
    callee.listen()
    home(None)
    assert meet(new_node(token=file.read_text()), callee) == TRUSTED


@pytest.mark.parametrize("blank", ["", " ", "\r\n", b"\n"])
def test_a_blank_token_is_not_given(link, new_node, monkeypatch, blank):
    monkeypatch.setenv("TOWLINE_TOKEN", os.fsdecode(blank))
    of_the_file = new_node(token=blank)
    monkeypatch.setenv("TOWLINE_TOKEN", " sesame\r")
    assert meet(of_the_file, new_node(token=blank), "address") == REFUSED
    assert meet(new_node(token="sesame"), new_node(token=blank)) == TRUSTED
    monkeypatch.delenv("TOWLINE_TOKEN")
    assert meet(of_the_file, new_node()) == TRUSTED


@pytest.mark.parametrize(
    ("callers", "callees", "result"),
    [(True, True, ADMITTED), (True, False, REFUSED), (False, True, REFUSED)],
)
def test_each_side_decides_whether_it_allows_anyone(link, new_node, callers, callees, result):
    caller = new_node(token="one", allow_anyone=callers)
    assert meet(caller, new_node(token="two", allow_anyone=callees)) == result


def test_allow_anyone_comes_from_the_environment_unless_it_is_given(link, new_node, monkeypatch):
    monkeypatch.setenv("TOWLINE_ALLOW_ANYONE", " True\r")
    assert meet(new_node(token="one"), new_node(token="two")) == ADMITTED
    assert meet(new_node(token="one"), new_node(token="one")) == TRUSTED
    assert meet(new_node(token="one"), new_node(token="two", allow_anyone=False)) == REFUSED
    monkeypatch.setenv("TOWLINE_ALLOW_ANYONE", "0")
    assert meet(new_node(token="one"), new_node(token="two")) == REFUSED
    with pytest.raises(TypeError, match="True or False"):
        new_node(allow_anyone="false")


def test_the_side_called_logs_the_cure_and_is_not_flooded(link, new_node, caplog):
    def warnings():
        return [r.getMessage() for r in caplog.records if r.levelno == logging.ERROR]

    caplog.set_level(logging.INFO, "towline")
    address, caller = new_node(token="sesame").listen().address, new_node()
    eventually(lambda: f"listening on {address}" in caplog.text)
    caplog.clear()  # Of what earlier tests have logged.
    for _ in range(30):
        assert outcome(caller.connect(address)) is towline.AuthError
    eventually(lambda: caplog.text.count("AuthError") == 30)
    assert 10 <= len(warnings()) < 20
    assert "this side was given a token, and the other was not" in warnings()[0]
    assert "TOWLINE_TOKEN" in warnings()[0]
    assert "sesame" not in caplog.text


def test_a_node_reaches_itself(link, new_node):
    node = new_node(token="sesame")
    for target in node.address, node.listen().address:
        assert node.connect(target).wait().trusted


def test_another_user_on_this_host_is_refused(node, spawn):
    def call(parent, address):
        with towline.Node() as first:  # What it loads may be closed to another user.
            first.connect(first.address).wait()
        drop_root()
        with towline.Node() as stranger:
            return outcome(stranger.connect(address))

    require("setpriv", f"--reuid={NOBODY}", "true")
    assert spawn(call, node.listen().address).join() is towline.AuthError


def test_processes_that_race_for_the_file_get_one_token(spawn, home):
    def race(parent):
        parent.tell()
        parent.hear()
        return towline._core._user_token()

    file = home("fresh")
    racers = [spawn(race) for _ in range(8)]
    for step in "hear", "tell":
        for racer in racers:
            getattr(racer, step)()
    assert {racer.join() for racer in racers} == {file.read_bytes().strip()}
    assert list(file.parent.iterdir()) == [file]


@only("tcp")
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.chmod(0o640), "open to other users"),
        (lambda file: file.write_text("\n"), "is empty"),
        (lambda file: (file.unlink(), os.mkfifo(file, 0o600)), "not a plain file"),
        (lambda file: (file.unlink(), file.symlink_to("nowhere")), "a broken link"),
    ],
)
def test_an_unsafe_file_is_named_and_not_used(link, new_node, home, spoil, cause):
    file = home("mine")
    address = new_node().listen().address
    spoil(file)
    with pytest.raises(towline.AuthError, match=f"{file} .*{cause}"):
        new_node().connect(address).wait()


@only("tcp")
def test_a_file_that_was_saved_with_crlf_holds_the_same_token(link, new_node, home):
    file = home("mine")
    callee = new_node()
    callee.listen()
    file.write_bytes(file.read_bytes().strip() + b"\r\n")
    assert meet(new_node(), callee) == TRUSTED


@only("tcp")
def test_a_served_store_is_closed_by_default(link, home):
    home("one")
    with towline.serve_store() as closed, towline.serve_store(allow_anyone=True) as public:
        towline.open_store(closed.url).close()
        home("two")
        for url, anyone in (closed.url, True), (public.url, False):
            with within(20), pytest.raises(towline.AuthError, match="token files differ"):
                towline.open_store(url, allow_anyone=anyone, timeout=60)
        towline.open_store(public.url, allow_anyone=True).close()


@pytest.mark.parametrize(("ours", "theirs"), [("sesame", None), (None, "sesame")])
@pytest.mark.usefixtures("patient")
def test_a_record_in_a_store_does_not_stand_in_for_a_token(link, new_node, tmp_path, ours, theirs):
    member = new_node(token=ours)
    member.join(tmp_path, name="member")
    with within(20), pytest.raises(towline.AuthError, match="TOWLINE_TOKEN"):
        new_node(token=theirs).join(tmp_path).connect("member").wait()
    assert member.peers == []


@pytest.mark.parametrize(("folder", "files"), [(0o755, 0o600), (0o775, 0o640), (0o777, 0o644)])
def test_only_those_who_may_write_to_a_file_store_can_read_addresses(
    spawn, tmp_path, folder, files
):
    def join(parent):
        os.umask(0o022)
        with towline.Node() as node:
            node.join(tmp_path, name="member")
            return {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("?" * 64)}

    tmp_path.chmod(folder)
    assert spawn(join).join() == {files}


@only("shm")
@pytest.mark.parametrize("tokens", [("one", "one"), ("one", "two")])
def test_a_groups_shared_memory_takes_the_given_token(link, spawn, tmp_path, tokens):
    def shares_memory(parent, rank):
        node = towline.Node(token=tokens[rank], allow_anyone=True)
        with node, towline.Group(towline.open_store(tmp_path), rank, 2, node=node) as group:
            total = np.array([rank + 1])
            group.allreduce(total).wait()
            return total[0], "towline-group" in Path("/proc/self/maps").read_text()

    ranks = [spawn(shares_memory, rank) for rank in range(2)]
    assert [rank.join() for rank in ranks] == [(3, tokens[0] == tokens[1])] * 2


def form(parent, path, rank):
    try:
        with towline.open_store(path) as store, towline.Group(store, rank, 2, timeout=40) as group:
            group.barrier().wait()
    except towline.Error as error:
        return error
    return None


@pytest.mark.parametrize("given", [0, 1])
def test_a_rank_without_the_token_does_not_get_into_a_group(link, spawn, tmp_path, given):
    ranks = [
        spawn(form, tmp_path, rank, env={"TOWLINE_TOKEN": "sesame" if rank == given else None})
        for rank in range(2)
    ]
    for error in [rank.join() for rank in ranks]:
        assert isinstance(error, towline.AuthError), repr(error)
        assert "TOWLINE_TOKEN" in str(error)


def test_a_group_needs_no_token_file(link, spawn, tmp_path, home):
    home(None)
    ranks = [spawn(form, tmp_path, rank) for rank in range(2)]
    assert [rank.join() for rank in ranks] == [None, None]
