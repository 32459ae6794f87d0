"""How NIXL agents learn of each other: whole and partial metadata, and the listen thread."""

# ruff: noqa: F811

import logging
import socket

import nixl
import numpy as np
import pytest
from nixl_kit import (  # noqa: F401
    HOST,
    PATIENCE,
    both,
    new_agent,
    notifications,
    place,
    register,
    request,
    route,
    run,
    start_owner,
)
from ports import reserved_port

from harness import descriptors, eventually, only, pattern, same

ours = pytest.mark.ours


def listening(name):
    """Gives the agent and its port."""
    with reserved_port() as port:
        return new_agent(name, enable_listen_thread=True, listen_port=port), port


@pytest.fixture
def complaints(caplog):
    """NIXL's loggers do not pass their records on."""
    logging.getLogger("nixl").addHandler(caplog.handler)
    yield lambda: caplog.text
    logging.getLogger("nixl").removeHandler(caplog.handler)


def read(two, array, start=0):
    sides = [place(two.mine, 0, 8)], [place(array, start, 8)]
    run(two.agent, request(two.agent, "READ", *sides)).release()
    return same(two.mine[:8], array[start : start + 8])


@only("shm")
def test_later_registrations_are_known_once_the_metadata_is_loaded_again(both):
    later = pattern(64, 1)
    descs = register(both.owner, later)
    assert not both.agent.check_remote_metadata("owner", descs.trim())
    both.agent.add_remote_agent(both.owner.get_agent_metadata())
    assert both.agent.check_remote_metadata(b"owner", descs.trim())
    assert read(both, later)
    assert read(both, both.theirs)
    both.owner.deregister_memory(descs)


def test_removed_agent_is_unknown_until_it_is_added_again(both):
    handle = request(both.agent, "READ", [place(both.mine)], [place(both.theirs)])
    both.agent.make_connection("owner")
    both.agent.remove_remote_agent("owner")
    both.agent.remove_remote_agent("owner")
    assert not both.agent.check_remote_metadata("owner")
    for use in (
        lambda: both.agent.transfer(handle),
        lambda: both.agent.send_notif("owner", b"hello"),
        lambda: both.agent.make_connection("owner"),
    ):
        with pytest.raises(nixl.nixlNotFoundError):
            use()
    both.agent.add_remote_agent(both.owner.get_agent_metadata())
    assert read(both, both.theirs)


@only("shm")
def test_partial_metadata_adds_only_its_registrations(both):
    agent, owner, later = both.agent, both.owner, pattern(64, 1)
    descs = register(owner, later)
    agent.remove_remote_agent("owner")
    with pytest.raises(nixl.nixlNotFoundError):
        agent.add_remote_agent(owner.get_partial_agent_metadata(descs))
    agent.add_remote_agent(owner.get_partial_agent_metadata(nixl.nixlRegDList(nixl.DRAM_SEG)))
    assert agent.check_remote_metadata("owner")
    assert not agent.check_remote_metadata("owner", descs.trim())
    agent.add_remote_agent(owner.get_partial_agent_metadata(descs))
    assert not agent.check_remote_metadata("owner", both.their_descs.trim())
    agent.add_remote_agent(owner.get_partial_agent_metadata(both.their_descs, inc_conn_info=True))
    assert read(both, later)
    assert read(both, both.theirs)
    owner.deregister_memory(descs)
    with pytest.raises(nixl.nixlNotFoundError):
        owner.get_partial_agent_metadata(descs)


@ours
@only("shm")
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "partial"])
def test_registration_that_has_gone_does_not_hide_a_later_one_inside_it(both, whole):
    owner, descs = both.owner, both.their_descs
    for start in range(0, 400, 100):
        owner.deregister_memory(descs)
        descs = register(owner, both.theirs[start : 4096 - start])
        metadata = owner.get_agent_metadata() if whole else owner.get_partial_agent_metadata(descs)
        both.agent.add_remote_agent(metadata)
        assert read(both, both.theirs, 1000 + start)
    assert not both.agent.check_remote_metadata("owner", both.their_descs.trim())


@only("shm")
def test_metadata_that_cannot_be_loaded_is_refused(both):
    for junk in b"", b"junk":
        with pytest.raises(nixl.nixlMismatchError):
            both.agent.add_remote_agent(junk)
    with pytest.raises(nixl.nixlInvalidParamError):
        both.agent.add_remote_agent(both.agent.get_agent_metadata())
    assert read(both, both.theirs)
    with pytest.raises(nixl.nixlNotAllowedError):
        both.agent.add_remote_agent(new_agent("owner").get_agent_metadata())


@ours
@only("shm")
def test_damaged_metadata_is_refused(both):
    metadata = both.owner.get_agent_metadata()
    for at in range(0, len(metadata), 7):
        for damaged in (
            metadata[:at],
            metadata[:at] + bytes([metadata[at] ^ 1]) + metadata[at + 1 :],
        ):
            with pytest.raises(nixl.nixlMismatchError, match="towline compat"):
                both.agent.add_remote_agent(damaged)


def test_listen_threads_exchange_metadata_and_take_it_back(route):
    theirs, mine = pattern(64), np.zeros(64, np.uint8)
    (owner, port), (agent, _) = listening("owner"), listening("agent")
    their_descs, my_descs = register(owner, theirs), register(agent, mine)
    agent.fetch_remote_metadata("owner", HOST, port)
    agent.send_local_metadata(HOST, port)
    eventually(lambda: owner.check_remote_metadata("agent", my_descs.trim()), PATIENCE)
    owner.send_notif("agent", owner.get_serialized_descs(their_descs.trim()))
    remote = agent.deserialize_descs(*notifications(agent, "owner"))
    eventually(lambda: agent.check_remote_metadata("owner", remote), PATIENCE)
    run(agent, agent.initialize_xfer("READ", my_descs.trim(), remote, "owner")).release()
    assert same(mine, theirs)

    spare = np.zeros(8, np.uint8)
    later = register(agent, spare)
    agent.send_partial_agent_metadata(later, ip_addr=HOST, port=port)
    eventually(lambda: owner.check_remote_metadata("agent", later.trim()), PATIENCE)
    agent.invalidate_local_metadata(HOST, port)
    eventually(lambda: not owner.check_remote_metadata("agent"), PATIENCE)


def test_port_that_is_taken_raises():
    with socket.create_server(("", 0)) as holder, pytest.raises(RuntimeError, match="bind"):
        new_agent("agent", enable_listen_thread=True, listen_port=holder.getsockname()[1])


@ours
def test_listen_thread_neither_gives_to_nor_takes_from_a_stranger(monkeypatch, complaints):
    monkeypatch.setenv("TOWLINE_TOKEN", "the owner's")
    owner, port = listening("owner")
    monkeypatch.setenv("TOWLINE_TOKEN", "another")
    stranger = new_agent("stranger")
    stranger.fetch_remote_metadata("owner", HOST, port)
    stranger.send_local_metadata(f" {HOST}\n", port)
    eventually(lambda: complaints().count("the exchange of metadata") == 2, PATIENCE)
    assert "TOWLINE_TOKEN" in complaints()
    assert not stranger.check_remote_metadata("owner")
    assert not owner.check_remote_metadata("stranger")


@ours
def test_metadata_does_not_stand_in_for_a_token_that_was_given(start_owner):
    owner, agent = start_owner(64, env={"TOWLINE_TOKEN": "the owner's"}), new_agent("agent")
    register(agent, mine := np.zeros(64, np.uint8))
    agent.add_remote_agent(owner.metadata)
    with pytest.raises(nixl.nixlNotAllowedError, match="TOWLINE_TOKEN"):
        run(agent, request(agent, "READ", [place(mine)], owner.places))
    assert not mine.any()


@ours
@only("tcp")
def test_metadata_lets_in_an_agent_of_a_host_with_another_token_file(start_owner, tmp_path):
    owner, agent = start_owner(64, env={"XDG_CONFIG_HOME": str(tmp_path)}), new_agent("agent")
    register(agent, mine := np.zeros(64, np.uint8))
    agent.add_remote_agent(owner.metadata)
    run(agent, request(agent, "READ", [place(mine)], owner.places))
    assert same(mine, pattern(64))


@ours
def test_notification_for_a_dead_agent_is_logged_and_not_raised(start_owner, complaints):
    owner, agent = start_owner(64, name="dead"), new_agent("agent")
    owner.kill()
    agent.add_remote_agent(owner.metadata)
    for count in range(1, 6):  # Each makes a new connection, which may be refused at once.
        agent.send_notif("dead", b"heartbeat")
        eventually(lambda n=count: complaints().count("reach the agent 'dead'") == n, PATIENCE)


def test_metadata_server_must_be_named(monkeypatch):
    monkeypatch.delenv("NIXL_ETCD_ENDPOINTS", raising=False)
    agent = new_agent("agent")
    for use in agent.send_local_metadata, agent.invalidate_local_metadata:
        with pytest.raises(nixl.nixlInvalidParamError):
            use()


@ours
def test_etcd_is_a_missing_plugin(monkeypatch):
    monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", f"http://{HOST}:1")
    with pytest.raises(nixl.nixlNotFoundError, match="no plug-in for etcd"):
        new_agent("agent").fetch_remote_metadata("owner")


@ours
def test_agent_that_is_dropped_gives_back_its_port_and_its_descriptors(route, spawn):
    def come_and_go(_):
        def once():
            (owner, port), agent = listening("owner"), new_agent("agent")
            agent.fetch_remote_metadata("owner", HOST, port)
            eventually(lambda: agent.check_remote_metadata("owner"), PATIENCE)
            agent.send_notif("owner", b"hello")
            assert notifications(owner, "agent") == [b"hello"]

        once()
        before = descriptors()
        once()
        eventually(lambda: descriptors() <= before, PATIENCE)

    spawn(come_and_go).join()
