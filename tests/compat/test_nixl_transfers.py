"""Reads, writes and notifications of NIXL programs, while all goes well."""

# ruff: noqa: F811

import threading
import time
from concurrent.futures import ThreadPoolExecutor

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

from harness import KiB, MiB, eventually, only, pattern, same


def blocks_of(places, size):
    return np.array(
        [(start + at, size, 0) for start, length, _ in places for at in range(0, length, size)],
        np.uint64,
    )


@pytest.mark.parametrize("verb", ["READ", "WRITE"])
@pytest.mark.parametrize(("count", "size"), [(16, 16 * KiB), (300, 40)])
def test_prepared_blocks_move_across_many_registrations(start_owner, verb, count, size):
    owner, agent = start_owner(*[8 * size] * count), new_agent("agent")
    mine = [pattern(16 * size, 1000 + number) for number in range(count // 2)]
    register(agent, *mine)
    name = agent.add_remote_agent(owner.metadata)
    assert name == b"owner"
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", blocks_of(map(place, mine), size), "DRAM")
    remote = agent.prep_xfer_dlist(name, blocks_of(owner.places, size), "DRAM")
    here = np.concatenate(mine).reshape(-1, size)
    there = np.concatenate(owner.ask(lambda _, arrays: arrays)).reshape(-1, size)
    rng = np.random.default_rng(count)
    for turn in range(3):
        ours, theirs = (rng.permutation(len(here))[: 3 * count] for _ in range(2))
        handle = agent.make_prepped_xfer(verb, local, ours, remote, theirs.tolist(), b"%d" % turn)
        agent.release_xfer_handle(run(agent, handle))
        if verb == "READ":
            here[ours] = there[theirs]
        else:
            there[theirs] = here[ours]
    told, arrays = owner.ask(lambda agent, arrays: (notifications(agent, "agent", 3), arrays))
    assert told == [b"0", b"1", b"2"]
    assert same(np.concatenate(mine), here)
    assert same(np.concatenate(arrays), there)
    agent.release_dlist_handle(local)
    agent.release_dlist_handle(remote)


def test_notification_of_a_write_comes_after_all_its_bytes(start_owner):
    owner, agent, mine = start_owner(*[2 * MiB] * 4), new_agent("agent"), pattern(8 * MiB, 9)
    register(agent, mine)
    agent.add_remote_agent(owner.metadata)

    def check(agent, arrays):
        eventually(lambda: agent.check_remote_xfer_done("agent", b"written"), PATIENCE)
        return same(np.concatenate(arrays), pattern(8 * MiB, 9))

    owner.tell(check)
    quarters = [place(part) for part in np.split(mine, 4)]
    run(agent, request(agent, "WRITE", quarters, owner.places, notif=b"written: 4"))
    assert owner.hear()


@pytest.mark.ours
@only("tcp")
def test_more_registrations_than_lookups_may_be_pending(both):
    mine, theirs = np.zeros((5000, 16), np.uint8), pattern(5000 * 16).reshape(-1, 16)
    here, there = (
        np.array([place(row, size=8) for row in array], np.uint64) for array in (mine, theirs)
    )
    registered = both.agent.register_memory(here, "DRAM"), both.owner.register_memory(there, "DRAM")
    both.agent.add_remote_agent(both.owner.get_agent_metadata())
    run(both.agent, request(both.agent, "READ", here, there))
    assert same(mine[:, :8].copy(), theirs[:, :8].copy())
    assert not mine[:, 8:].any()
    both.agent.deregister_memory(registered[0])
    both.owner.deregister_memory(registered[1])


def test_request_is_posted_again_and_keeps_its_latest_notification(both):
    handle = request(both.agent, "READ", [place(both.mine)], [place(both.theirs)], notif="text")
    for value, notif in enumerate([b"", b"other", b""]):
        both.theirs[:] = value
        run(both.agent, handle, notif)
        assert (both.mine == value).all()
    assert notifications(both.owner, "agent", 3) == [b"text", b"other", b"other"]


def test_runs_of_strided_descriptors_count_block_by_block(both):
    start = both.theirs.ctypes.data
    runs = np.array([(start, 8, 0, 100, 4), (start + 1000, 8, 0, 8, 2)], np.uint64)
    remote = both.agent.prep_xfer_dlist("owner", runs, "DRAM")
    local = both.agent.prep_xfer_dlist("", [place(both.mine, 0, 8), place(both.mine, 8, 8)], "DRAM")
    run(both.agent, both.agent.make_prepped_xfer("READ", local, [0, 1], remote, [3, 5]))
    assert same(both.mine[:16], np.concatenate([both.theirs[300:308], both.theirs[1008:1016]]))
    with pytest.raises(nixl.nixlInvalidParamError):
        both.agent.make_prepped_xfer("READ", local, [0], remote, [6])
    for stride, count in (100, 42), (4, 2), (8, 0):
        with pytest.raises(nixl.nixlNotFoundError):
            both.agent.prep_xfer_dlist("owner", np.array([(start, 8, 0, stride, count)]), "DRAM")


def test_request_outlives_its_prepared_lists(both):
    local = both.agent.prep_xfer_dlist("", [place(both.mine)], "DRAM")
    remote = both.agent.prep_xfer_dlist("owner", [place(both.theirs)], "DRAM")
    handle = both.agent.make_prepped_xfer("READ", local, [0], remote, np.zeros(1, np.int32))
    local.release()
    remote.release()
    run(both.agent, handle)
    assert same(both.mine, both.theirs)


def test_agent_transfers_to_itself_and_notifies_itself(both):
    halves = [place(both.theirs, 0, 2048)], [place(both.theirs, 2048)]
    run(both.owner, request(both.owner, "WRITE", *halves, notif=b"moved"))
    both.owner.send_notif("owner", b"said")
    assert same(both.theirs, np.tile(pattern(2048), 2))
    assert notifications(both.owner, "owner", 2) == [b"moved", b"said"]


def test_empty_descriptors_move_nothing_and_still_notify(both):
    sides = [place(both.mine, 5, 0)], [place(both.theirs, 7, 0)]
    run(both.agent, request(both.agent, "READ", *sides, notif=b"nothing"))
    assert notifications(both.owner, "agent") == [b"nothing"]
    assert not both.mine.any()


def test_descriptor_may_lie_in_any_of_several_registrations_that_overlap(both):
    inner = register(both.owner, both.theirs[100:200], both.theirs[150:160])
    both.agent.add_remote_agent(both.owner.get_agent_metadata())
    sides = [place(both.mine, 0, 8)], [place(both.theirs, 152, 8)]
    run(both.agent, request(both.agent, "READ", *sides))
    assert same(both.mine[:8], both.theirs[152:160])
    both.owner.deregister_memory(inner)


@pytest.mark.ours
@only("shm")
@pytest.mark.parametrize("inner", [slice(100), slice(50, 150), slice(-100, None)], ids=str)
def test_registration_serves_after_one_inside_it_has_gone(both, inner):
    mine, theirs = both.mine[inner], both.theirs[inner]
    registered = register(both.agent, mine), register(both.owner, theirs)
    both.agent.add_remote_agent(both.owner.get_agent_metadata())
    handle = request(both.agent, "READ", [place(mine)], [place(theirs)])
    both.agent.deregister_memory(registered[0])
    both.owner.deregister_memory(registered[1])
    run(both.agent, handle)
    assert same(mine, theirs)


def test_notifications_of_any_size_arrive_whole_and_in_order(both):
    texts = [b"", b"\0", *(pattern(size).tobytes() for size in (32 * KiB - 9, 32 * KiB, MiB)), b"z"]
    for text in texts:
        both.agent.send_notif("owner", text)
    assert notifications(both.owner, "agent", len(texts)) == texts
    sides = [place(both.mine)], [place(both.theirs)]
    run(both.agent, request(both.agent, "READ", *sides, notif=texts[-2]))
    assert notifications(both.owner, "agent") == [texts[-2]]
    assert same(both.mine, both.theirs)
    assert both.owner.get_new_notifs() == {}


@only("shm")
def test_looking_for_a_notification_takes_only_that_one(both):
    for text in b"first one", b"second one", b"third":
        both.agent.send_notif("owner", text)
    eventually(lambda: both.owner.check_remote_xfer_done("agent", b"third"), PATIENCE)
    assert not both.owner.check_remote_xfer_done("agent", b"one")
    assert not both.owner.check_remote_xfer_done("nobody", b"first")
    assert both.owner.check_remote_xfer_done("agent", b"one", tag_is_prefix=False)
    assert both.owner.update_notifs() == {"agent": [b"second one"]}


@only("shm")
def test_telemetry_counts_bytes_time_and_merged_descriptors(both):
    agent = both.agent
    local, remote = (
        agent.prep_xfer_dlist(name, blocks_of([place(array)], 8), "DRAM")
        for name, array in [("", both.mine), ("owner", both.theirs)]
    )
    handle = agent.make_prepped_xfer("WRITE", local, [0, 1, 2, 4], remote, [0, 1, 2, 5])
    with pytest.raises(nixl.nixlNotPostedError):
        agent.get_xfer_telemetry(handle)
    before = time.monotonic_ns() // 1000
    told = agent.get_xfer_telemetry(run(agent, handle))
    after = time.monotonic_ns() // 1000
    assert isinstance(told, nixl._bindings.nixlXferTelemetry)
    assert (told.totalBytes, told.descCount) == (32, 2)
    assert before <= told.startTime <= after
    assert 0 < told.postDuration <= told.xferDuration <= 2 * (after - before)
    assert agent.query_xfer_backend(handle) == "UCX"
    assert len(agent.estimate_xfer_cost(handle)) == 3

    both.owner.add_remote_agent(agent.get_agent_metadata())
    back = request(both.owner, "READ", [place(both.theirs)], [place(both.mine)], "agent")
    with pytest.raises(nixl.nixlNoTelemetryError):
        both.owner.get_xfer_telemetry(run(both.owner, back))


@pytest.mark.ours
def test_threads_register_transfer_and_deregister_side_by_side(both):
    def work(number):
        for turn in range(15):
            into, start = np.zeros(64, np.uint8), 64 * (15 * number + turn)
            descs = register(both.agent, into)
            sides = [place(into)], [place(both.theirs, start, 64)]
            run(both.agent, request(both.agent, "READ", *sides, notif=b"x")).release()
            both.agent.deregister_memory(descs)
            assert same(into, both.theirs[start : start + 64])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(notifications(both.owner, "agent", 60)) == 60


@pytest.mark.ours
def test_transfer_and_its_notification_need_no_polling(both):
    sides = [place(both.mine)], [place(both.theirs)]
    handle = request(both.agent, "WRITE", *sides, notif=b"written")
    both.agent.transfer(handle)
    assert notifications(both.owner, "agent") == [b"written"]
    assert not both.theirs.any()


@pytest.mark.ours
def test_transfer_whose_handle_is_dropped_finishes(both, monkeypatch):
    monkeypatch.setattr(nixl._api, "_GRACE", PATIENCE)
    both.agent.transfer(request(both.agent, "READ", [place(both.mine)], [place(both.theirs)]))
    assert same(both.mine, both.theirs)


@pytest.mark.ours
@pytest.mark.parametrize("ending", ["exits", "drops its agent"])
def test_notification_arrives_although_its_sender_leaves_at_once(both, spawn, ending):
    def notify(_, metadata):
        agent = new_agent("brief")
        agent.send_notif(agent.add_remote_agent(metadata), bytes(100 * KiB))
        if ending == "exits":
            nixl.kept_by_a_test = agent

    spawn(notify, both.owner.get_agent_metadata()).join()
    assert notifications(both.owner, "brief") == [bytes(100 * KiB)]


@pytest.mark.ours
@only("shm")
def test_agent_can_be_collected_while_a_thread_starts(both, spawn):
    def drop(_, metadata):
        agent = new_agent("brief")
        agent.prep_xfer_dlist(agent.add_remote_agent(metadata), [theirs], "DRAM")
        agent.send_notif("owner", b"last")
        # Before Python 3.13, a thread that starts holds this lock, and may collect garbage then.
        with getattr(threading, "_shutdown_locks_lock", threading.Lock()):
            del agent

    theirs = place(both.theirs)
    spawn(drop, both.owner.get_agent_metadata()).join()
    assert notifications(both.owner, "brief") == [b"last"]
