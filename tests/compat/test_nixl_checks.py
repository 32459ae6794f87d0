"""What NIXL programs are refused, and what happens when memory or an agent goes away."""

# ruff: noqa: F811

import threading

import nixl
import numpy as np
import pytest
from nixl_kit import (  # noqa: F401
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
from ports import free_port

from harness import MiB, eventually, only, pattern, same, within

ours = pytest.mark.ours


@only("shm")
def test_descriptor_outside_the_registrations_is_not_found(both):
    spare = np.zeros(64, np.uint8)
    halves = register(both.agent, *np.split(spare, 2))
    here, there = place(both.mine, 0, 8), place(both.theirs, 0, 8)
    for local, remote in [
        (place(both.mine, 4090, 8), there),
        (here, place(both.theirs, 4090, 8)),
        (place(spare, 28, 8), there),
        ((8, 8, 0), there),
        ((*here[:2], 1), there),
    ]:
        with pytest.raises(nixl.nixlNotFoundError, match="NIXL_ERR_NOT_FOUND"):
            request(both.agent, "READ", [here, local], [there, remote])
    for name, descs, memory in [
        ("", [there], "DRAM"),
        ("owner", [here], "DRAM"),
        ("owner", [there], "VRAM"),
        ("nobody", [there], "DRAM"),
    ]:
        with pytest.raises(nixl.nixlNotFoundError):
            both.agent.prep_xfer_dlist(name, descs, memory)
    both.agent.deregister_memory(halves)


@ours
@only("shm")
def test_refusal_names_the_descriptor_and_the_cure(both):
    address, _, _ = place(both.theirs)
    with pytest.raises(nixl.nixlNotFoundError) as refusal:
        both.agent.prep_xfer_dlist("owner", [(address, 8, 0), (address, 2**63 + 8, 0)], "DRAM")
    for part in "descriptor 1", f"at {address:#x}", "'owner'", "register that memory":
        assert part in str(refusal.value)


@ours
@only("shm")
def test_descriptor_whose_end_wraps_around_is_not_found(both):
    address, _, _ = place(both.theirs)
    for descriptor in (2**64 - 4, 8, 0), (2**63, 0, 0), (2**63 - 4, 8, 0), (address, 2**63 - 1, 0):
        with pytest.raises(nixl.nixlNotFoundError):
            both.agent.prep_xfer_dlist("owner", [descriptor], "DRAM")


@only("shm")
def test_sides_that_do_not_pair_up_are_invalid(both):
    agent = both.agent
    local = agent.prep_xfer_dlist("", [place(both.mine, 0, 8), place(both.mine, 8, 4)], "DRAM")
    remote = agent.prep_xfer_dlist("owner", [place(both.theirs, 0, 8)], "DRAM")
    for sides in [
        (local, [2], remote, [0]),
        (local, [-1], remote, [0]),
        (local, [1], remote, [0]),
        (local, [0, 0], remote, [0]),
        (local, [], remote, []),
        (remote, [0], local, [0]),
        (local, [0], local, [0]),
    ]:
        with pytest.raises(nixl.nixlInvalidParamError):
            agent.make_prepped_xfer("READ", *sides)
    with pytest.raises(nixl.nixlInvalidParamError):
        request(agent, "READ", [place(both.mine, 0, 8)], [place(both.theirs, 0, 9)])
    with pytest.raises(nixl.nixlNotPostedError):
        agent.check_xfer_state(agent.make_prepped_xfer("READ", local, [0], remote, [0]))


@only("shm")
def test_only_what_was_registered_can_be_deregistered(both):
    with pytest.raises(nixl.nixlNotFoundError):
        both.agent.deregister_memory(both.agent.get_reg_descs([(*place(both.mine, 8), "")], "DRAM"))
    both.agent.deregister_memory(register(both.agent, both.mine))  # Registered twice.
    run(both.agent, request(both.agent, "READ", [place(both.mine)], [place(both.theirs)]))
    both.agent.deregister_memory(both.my_descs)
    with pytest.raises(nixl.nixlNotFoundError):
        request(both.agent, "READ", [place(both.mine)], [place(both.theirs)])


@ours
@only("shm")
def test_list_with_one_bad_range_registers_nothing(both):
    spare = np.zeros(8, np.uint8)
    with pytest.raises(nixl.nixlBackendError, match="10 bytes at 0x0"):
        both.agent.register_memory([(*place(spare), ""), (0, 10, 0, "")], "DRAM")
    assert not both.agent.check_remote_metadata(
        "agent", both.agent.get_xfer_descs([place(spare)], "DRAM")
    )
    both.agent.deregister_memory(register(both.agent, spare, spare[:0]))


@ours
@pytest.mark.parametrize("verb", ["READ", "WRITE"])
@pytest.mark.parametrize("used", [False, True], ids=["new", "used"])
def test_memory_that_its_owner_has_deregistered_is_not_touched(both, verb, used):
    agent, spare = both.agent, np.full(4096, 7, np.uint8)
    descs = register(both.owner, spare)
    agent.add_remote_agent(both.owner.get_agent_metadata())
    if not used:
        both.owner.deregister_memory(descs)
    local = agent.prep_xfer_dlist("", [place(both.mine)], "DRAM")
    remote = agent.prep_xfer_dlist("owner", [place(spare), place(both.theirs)], "DRAM")
    handle = agent.make_prepped_xfer(verb, local, [0], remote, [0])
    if used:
        run(agent, handle)
        both.owner.deregister_memory(descs)
    both.mine[:], spare[:] = 1, 2
    with pytest.raises(nixl.nixlNotFoundError, match="deregistered"):
        run(agent, handle, b"lost")
    assert (set(both.mine), set(spare)) == ({1}, {2})
    run(agent, agent.make_prepped_xfer("READ", local, [0], remote, [1], b"the rest"))
    assert same(both.mine, both.theirs)
    assert notifications(both.owner, "agent") == [b"the rest"]


@ours
def test_local_memory_that_was_deregistered_is_not_touched(both):
    agent, spare = both.agent, np.zeros(4096, np.uint8)
    descs = register(agent, spare)
    local = agent.prep_xfer_dlist("", [place(spare), place(both.mine)], "DRAM")
    remote = agent.prep_xfer_dlist("owner", [place(both.theirs)], "DRAM")
    handle = agent.make_prepped_xfer("READ", local, [0], remote, [0])
    agent.deregister_memory(descs)
    with pytest.raises(nixl.nixlNotFoundError, match="this agent has deregistered"):
        agent.transfer(handle)
    with pytest.raises(nixl.nixlNotFoundError):
        agent.make_prepped_xfer("READ", local, [0], remote, [0])
    run(agent, agent.make_prepped_xfer("READ", local, [1], remote, [0]))
    assert same(both.mine, both.theirs)
    assert not spare.any()


def reader_of(owner, size):
    """Gives an agent, its memory, and a request to read all of the owner's."""
    agent, mine = new_agent("agent"), np.zeros(size, np.uint8)
    register(agent, mine)
    agent.add_remote_agent(owner.metadata)
    return agent, mine, request(agent, "READ", [place(mine)], owner.places)


@ours
@only("tcp")
@pytest.mark.parametrize("ending", ["release", "deregister"])
@pytest.mark.parametrize("used", [False, True], ids=["connecting", "connected"])
def test_nothing_touches_the_memory_of_a_read_that_was_ended(
    start_owner, monkeypatch, ending, used
):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "600")
    owner = start_owner(8 * MiB)
    if not used:
        owner.freeze()
    agent, mine, handle = reader_of(owner, 8 * MiB)
    if used:
        run(agent, handle)
        owner.freeze()
    assert agent.transfer(handle, b"ended") == "PROC"
    with pytest.raises(nixl.nixlRepostActiveError):
        agent.transfer(handle)
    if ending == "release":
        agent.release_xfer_handle(handle)
    else:
        agent.deregister_memory(agent.get_reg_descs([(*place(mine), "")], "DRAM"))
        with pytest.raises(nixl.nixlCancelledError, match="deregistered"):
            agent.check_xfer_state(handle)
    mine[:] = 0
    owner.thaw()
    later = np.zeros(8 * MiB, np.uint8)
    register(agent, later)
    run(agent, request(agent, "READ", [place(later)], owner.places, notif=b"later"))
    assert same(later, pattern(8 * MiB))
    assert not mine.any()
    assert owner.ask(lambda agent, _: notifications(agent, "agent")) == [b"later"]


@ours
@only("tcp")
def test_deregistering_ends_a_transfer_that_another_thread_is_posting(start_owner, monkeypatch):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "600")
    owner = start_owner(4096)
    agent, mine, handle = reader_of(owner, 4096)
    run(agent, handle)
    owner.freeze()
    descs = agent.get_reg_descs([(*place(mine), "")], "DRAM")
    other = threading.Thread(target=agent.deregister_memory, args=[descs])
    transfer = agent.agent._transfers[handle._handle]
    check = transfer._check_local
    # The other thread gets its turn just after the memory was found to be registered.
    transfer._check_local = lambda: check() or other.start() or other.join(0.2)
    with pytest.raises(nixl.nixlCancelledError, match="deregistered"):
        [agent.transfer(handle), other.join(), agent.check_xfer_state(handle)]
    other.join()
    owner.thaw()


@ours
def test_nothing_of_a_write_lands_after_its_release(both):
    mine, theirs = np.ones(32 * MiB, np.uint8), np.zeros(32 * MiB, np.uint8)
    registered = register(both.agent, mine), register(both.owner, theirs)
    both.agent.add_remote_agent(both.owner.get_agent_metadata())
    handle = request(both.agent, "WRITE", [place(mine)], [place(theirs)])
    both.agent.transfer(handle)
    eventually(lambda: theirs[0], PATIENCE)
    handle.release()
    theirs[:] = 0
    run(both.agent, request(both.agent, "READ", [place(mine)], [place(theirs)]))
    assert not theirs.any()
    with pytest.raises(nixl.nixlInvalidParamError, match="released"):
        both.agent.transfer(handle)
    both.agent.deregister_memory(registered[0])
    both.owner.deregister_memory(registered[1])


@ours
@pytest.mark.parametrize("used", [False, True], ids=["new", "used"])
def test_transfer_to_a_dead_agent_fails_and_its_successor_is_reached(start_owner, used):
    owner = start_owner(4096)
    if not used:
        owner.kill()
    agent, mine, handle = reader_of(owner, 4096)
    if used:
        run(agent, handle)
        owner.kill()
    successor = start_owner(4096)
    mine[:] = 0
    with pytest.raises(nixl.nixlRemoteDisconnectError, match="'owner'"):
        run(agent, handle)
    assert not mine.any()
    assert not agent.check_remote_metadata("owner")
    agent.add_remote_agent(successor.metadata)
    with pytest.raises(nixl.nixlNotFoundError, match="removed or lost"):
        agent.transfer(handle)
    run(agent, request(agent, "READ", [place(mine)], successor.places))
    assert same(mine, pattern(4096))


@ours
@only("tcp")
def test_agent_that_restarts_on_the_same_port_does_not_answer_for_the_old_one(start_owner):
    first = free_port()
    port = {"TOWLINE_PORT": f"{first}-{first + 50}"}  # Both take the first that is free.
    old = start_owner(4096, env=port)
    old.kill()
    start_owner(4096, env=port)
    agent, mine, handle = reader_of(old, 4096)
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        run(agent, handle)
    assert not mine.any()


@ours
@pytest.mark.parametrize("used", [False, True], ids=["connecting", "connected"])
def test_transfer_to_a_frozen_agent_fails_after_peer_timeout(start_owner, monkeypatch, used):
    owner = start_owner(4096)
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "1")
    agent, mine = new_agent("agent"), np.zeros(4096, np.uint8)
    register(agent, mine)

    def writes(count):
        agent.add_remote_agent(owner.metadata)
        return [request(agent, "WRITE", [place(mine)], owner.places) for _ in range(count)]

    def succeeds():
        """A busy machine may keep the owner from answering for that one second."""
        try:
            return run(agent, *writes(1))
        except nixl.nixlRemoteDisconnectError:
            return None

    if used:
        eventually(succeeds, PATIENCE)
    owner.freeze()
    with within(30):  # Less than a timeout for each notification that waits before the write.
        (handle,) = writes(1)
        for _ in range(60):
            agent.send_notif("owner", b"heartbeat")
        with pytest.raises(nixl.nixlRemoteDisconnectError, match=r"\b1 s"):
            run(agent, handle)
    assert not agent.check_remote_metadata("owner")
    owner.thaw()
    eventually(succeeds, PATIENCE)


@ours
@only("tcp")
def test_agent_that_was_frozen_while_unused_is_reached_again(start_owner):
    owner = start_owner(4096)
    agent, mine, handle = reader_of(owner, 4096)
    run(agent, handle)
    # Dropping the connection has the effect of a long freeze, without a short timeout.
    backend = agent.agent._backend()
    backend.agent("owner").latest.peer().close(abort=True).wait()
    mine[:] = 0
    run(agent, handle)
    assert same(mine, pattern(4096))
