"""The harness must notice what goes wrong in a child, or no other test means anything."""

import os
import signal
from pathlib import Path

import pytest

from harness import eventually

either_start = pytest.mark.parametrize("fresh", [False, True], ids=["forked", "fresh"])


def add(parent, a):
    return a + parent.hear() + int(os.environ["ADDEND"])


@either_start
def test_child_gets_arguments_messages_and_environment(spawn, fresh):
    child = spawn(add, 1, env={"ADDEND": "4"}, fresh=fresh)
    child.tell(2)
    assert child.join() == 7


@either_start
def test_child_that_raises_fails_with_its_traceback(spawn, fresh):
    child = spawn(lambda parent: 1 / 0, fresh=fresh)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        child.finish()


def test_child_that_dies_fails_with_its_status(spawn):
    child = spawn(lambda parent: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(AssertionError, match="status -15"):
        child.finish()


def test_frozen_child_answers_once_thawed(spawn):
    child = spawn(lambda parent: parent.hear())
    child.freeze()
    child.tell("awake")
    assert "stopped" in Path(f"/proc/{child.pid}/status").read_text()
    child.thaw()
    eventually(child.has_news)
    assert child.join() == "awake"


def test_host_has_only_its_own_interfaces(network, spawn):
    host, _ = network.two_hosts()
    assert spawn(lambda parent: set(os.listdir("/sys/class/net")), host=host).join() == {
        "eth0",
        "lo",
    }
