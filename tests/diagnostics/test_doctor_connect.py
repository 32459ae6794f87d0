"""`towline doctor --connect`, between two hosts."""

import json
import os
import subprocess
import sys

import pytest

from harness.checks import short_timeout


@pytest.fixture
def hosts(network, remote):
    a, b = network.two_hosts()
    server = remote(host=a, token="sesame")
    server.run(lambda side: side.node.listen(":7000").port)
    return a, b, server


def findings(host, target, **variables):
    env = {**os.environ, "TOWLINE_TOKEN": "sesame", "TOWLINE_PEER_TIMEOUT": "30", **variables}
    command = [
        *host.prefix,
        sys.executable,
        "-m",
        "towline",
        "doctor",
        "--json",
        "--connect",
        target,
    ]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=100, check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["works"])
    return report["findings"]


def obstacle(*args, **variables):
    *passed, last = findings(*args, **variables)
    assert [each["verdict"] for each in (*passed, last)] == ["ok"] * len(passed) + ["failed"]
    return f"{last['topic']}: {last['text']}. {last['cure']}"


def test_path_that_works_leaves_no_trace_in_the_listeners_program(hosts):
    _, b, server = hosts
    found = findings(b, "10.7.0.1:7000")
    assert [each["topic"] for each in found] == ["name", "port", "handshake", "packets"]
    assert {each["verdict"] for each in found} == {"ok"}
    assert "tcp on eth0" in found[2]["text"]
    stats = server.run(lambda side: side.node.stats())
    assert stats["unaccepted_peers"] == stats["peers_lost"] == stats["refused_handshakes"] == 0


@pytest.mark.timeout(300)
def test_each_obstacle_is_named(hosts):
    a, b, _ = hosts
    assert obstacle(b, "10.7.0.1").startswith("name: ")
    assert "is not known" in obstacle(b, "no-such-host.invalid:7000")
    assert "ip route" in obstacle(b, "10.8.0.1:7000")
    assert "nothing listens" in obstacle(b, "10.7.0.1:7001")
    assert "tokens differ" in obstacle(b, "10.7.0.1:7000", TOWLINE_TOKEN="guess")
    a.admit_only(7001)
    assert "firewall drops" in obstacle(b, "10.7.0.1:7000", TOWLINE_PEER_TIMEOUT="1")


def test_path_that_drops_full_packets_is_blamed_on_the_mtu(hosts):
    a, b, _ = hosts
    a.drop_packets()
    a.run("nft add rule inet cut in meta length lt 1200 accept")
    assert "MTU" in obstacle(b, "10.7.0.1:7000", TOWLINE_PEER_TIMEOUT=str(short_timeout()))
