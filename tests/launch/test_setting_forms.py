"""Settings as users type or save them: with white space or a CR around, and numbers in any form."""

import json
import math

import pytest

import towline
from harness import TRANSPORTS, KiB, MiB, only, outcome, pattern, same
from harness.ucx import wheel_library
from towline import _cli

PADS = [" {}", "{}\r", "\t{} \r\n"]


def exchange(a, b):
    out, back = b.connect(a.listen().address).wait(), a.accept().wait()
    out.send(pattern(MiB))
    assert same(back.recv().wait().data, pattern(MiB))
    out.close().wait()
    return out.transports


@pytest.mark.parametrize("pad", PADS)
def test_variables_are_read_with_white_space_around(link, spawn, pad):
    def run(parent):
        with towline.Node() as a, towline.Node(token="sesame") as b:
            return exchange(a, b)

    clean = {
        "TOWLINE_TOKEN": "sesame",
        "TOWLINE_INTERFACES": "all",
        "TOWLINE_TRANSPORTS": link,
        "TOWLINE_PEER_TIMEOUT": "20",
        "TOWLINE_UNEXPECTED_LIMIT": "64MiB",
        "TOWLINE_SINGLE_COPY": "auto",
        "TOWLINE_ALLOW_ANYONE": "no",
        "TOWLINE_UCX": "MAX_RNDV_RAILS=1",
        "TOWLINE_UCX_LIBRARY": wheel_library(),
        "UCX_NET_DEVICES": "lo",
    }
    env = {name: pad.format(value) for name, value in clean.items()}
    assert spawn(run, env=env).join() == TRANSPORTS[link]


@pytest.mark.parametrize("pad", PADS)
def test_options_are_read_with_white_space_around(link, new_node, pad):
    clean = {"token": "sesame", "interfaces": "lo", "transports": link, "unexpected_limit": "8M"}
    padded = new_node(**{name: pad.format(value) for name, value in clean.items()})
    assert exchange(padded, new_node(**clean)) == TRANSPORTS[link]
    host, port = padded.listen(pad.format("127.0.0.1:0")).address.split(":")
    assert new_node(**clean).connect((pad.format(host), pad.format(port))).wait().alive


def test_blank_options_are_not_given(link, new_node):
    names = "token", "interfaces", "transports", "peer_timeout", "unexpected_limit", "ucx"
    assert exchange(new_node(**dict.fromkeys(names, " \r")), new_node()) == TRANSPORTS[link]


@pytest.mark.parametrize("number", ["inf", " Infinity\r", "1e9", "2.5E+7"])
def test_inf_and_exponents_are_numbers(link, new_node, monkeypatch, number):
    given = new_node(peer_timeout=float(number), unexpected_limit=float(number))
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", number)
    monkeypatch.setenv("TOWLINE_UNEXPECTED_LIMIT", number)
    assert exchange(new_node(), new_node(unexpected_limit=number)) == TRANSPORTS[link]
    assert exchange(given, new_node(peer_timeout=math.inf)) == TRANSPORTS[link]


@only("shm")
def test_an_exponent_has_its_value(link, new_node, monkeypatch):
    monkeypatch.setenv("TOWLINE_UNEXPECTED_LIMIT", "1e6")
    peer = new_node().connect(new_node().listen().address).wait()
    assert outcome(towline.gather([peer.send(bytes(KiB)) for _ in range(200)])) is None
    flood = towline.gather([peer.send(bytes(KiB)) for _ in range(1000)], timeout=0.2)
    assert outcome(flood) is towline.Timeout
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "5e-3")
    with pytest.raises(ValueError, match=r"peer_timeout is 0\.005"):
        new_node()


def test_a_ucx_setting_is_refused_and_not_cut_short(new_node):
    new_node(ucx={"A": "b", "C": "d" * 1021})
    with pytest.raises(ValueError, match="at most 1023 bytes"):
        new_node(ucx={"A": "b", "C": "d" * 1022})


def test_a_script_that_was_saved_with_crlf_runs_its_commands(new_node, tmp_path, capsys):
    new_node().join(tmp_path, scope="ours", name="member")
    command = ["members", tmp_path.as_uri(), "--timeout", "inf"]
    for rest in ["--json", "--scope", "ours\r"], ["--json\r"], ["--json", "\r"]:
        assert _cli.main(command + rest) == 0
        assert '"member"' in json.dumps(json.loads(capsys.readouterr().out))
