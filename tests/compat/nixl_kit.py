"""What the tests of the NIXL layer share."""

import types

import nixl
import numpy as np
import pytest

from harness import eventually, pattern

HOST = "127.0.0.1"
PATIENCE = 60  # Seconds, for what is sure to come.


@pytest.fixture
def route(link, monkeypatch):
    """Makes the real library take the link too."""
    if link == "tcp":
        monkeypatch.setenv("UCX_TLS", "tcp")
    return link


def new_agent(name, **options):
    return nixl.nixl_agent(name, nixl.nixl_agent_config(**options))


def place(array, start=0, size=None):
    """The descriptor of some of its bytes."""
    return array.ctypes.data + start, array.nbytes - start if size is None else size, 0


def register(agent, *arrays):
    return agent.register_memory([(*place(array), "") for array in arrays], "DRAM")


def request(agent, verb, here, there, owner="owner", notif=b""):
    lists = (agent.get_xfer_descs(side, "DRAM") for side in (here, there))
    return agent.initialize_xfer(verb, *lists, owner, notif)


def finish(agent, handle):
    eventually(lambda: agent.check_xfer_state(handle) == "DONE", PATIENCE)


def run(agent, handle, notif=b""):
    assert agent.transfer(handle, notif) in ("DONE", "PROC")
    finish(agent, handle)
    return handle


def notifications(agent, sender, count=1):
    """All from `sender`, once there are `count`."""
    eventually(lambda: len(agent.update_notifs().get(sender, [])) >= count, PATIENCE)
    return agent.notifs.pop(sender)


@pytest.fixture
def both(route):
    """Two agents of this process with 4 KiB each. `agent` knows `owner`."""
    two = types.SimpleNamespace(mine=np.zeros(4096, np.uint8), theirs=pattern(4096))
    two.agent, two.owner = new_agent("agent", capture_telemetry=True), new_agent("owner")
    two.my_descs, two.their_descs = register(two.agent, two.mine), register(two.owner, two.theirs)
    two.agent.add_remote_agent(two.owner.get_agent_metadata())
    yield two
    del two.agent, two.owner  # Before their memory goes.


def own(parent, sizes, name):
    """A child whose agent registers pattern(size, number) for each size. It then runs each
    `function(agent, arrays)` that it is told."""
    arrays = [pattern(size, number) for number, size in enumerate(sizes)]
    agent = new_agent(name)
    register(agent, *arrays)
    parent.tell((agent.get_agent_metadata(), [place(array) for array in arrays]))
    try:
        while True:
            parent.tell(parent.hear()(agent, arrays))
    finally:
        del agent


@pytest.fixture
def start_owner(route, spawn):
    """Gives a child with `metadata`, the descriptors of its arrays in `places`, and ask()."""

    def start_owner(*sizes, name="owner", **options):
        child = spawn(own, sizes, name, **options)
        child.metadata, child.places = child.hear()
        child.ask = lambda function: child.tell(function) or child.hear()
        return child

    return start_owner
