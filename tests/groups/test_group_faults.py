"""Ranks that disagree, die, freeze, come late or flood."""

import os
import re
import signal
import time

import numpy as np
import pytest

import towline
from harness import KiB, MiB, eventually, only, outcome, within
from harness.checks import short_timeout, stretched


def join(children):
    return [child.join() for child in children]


def failure(op):
    with pytest.raises(towline.Error) as caught:
        op.wait()
    return type(caught.value), str(caught.value)


def sum_of_ranks(group, count=1):
    data = np.full(count, group.rank, np.int64)
    group.allreduce(data).wait()
    assert (data == data[0]).all()
    return int(data[0])


def ones(count, dtype="float32"):
    return np.ones(count, dtype)


# What most ranks call, what rank 2 calls, and what the error must show.
DISAGREEMENTS = [
    (lambda g: g.allreduce(ones(4)), lambda g: g.barrier(), ["allreduce(4 x float32", "barrier()"]),
    (lambda g: g.allreduce(ones(4)), lambda g: g.allreduce(ones(5)), ["(4 x", "(5 x"]),
    (lambda g: g.allreduce(ones(0)), lambda g: g.allreduce(ones(MiB)), ["(0 x", "(1048576 x"]),
    (lambda g: g.allreduce(ones(4)), lambda g: g.allreduce(ones(4, "i4")), ["float32", "int32"]),
    (lambda g: g.allreduce(ones(4)), lambda g: g.allreduce(ones(4), op="max"), ["sum", "max"]),
    (
        lambda g: g.allreduce(ones(4)),
        lambda g: g.allreduce(ones(4), algorithm="ring"),
        ["algorithm ring"],
    ),
    (lambda g: g.broadcast(ones(4)), lambda g: g.broadcast(ones(4), root=1), ["root 0", "root 1"]),
    (lambda g: g.reduce(ones(4)), lambda g: g.reduce(ones(4), root=2), ["root 0", "root 2"]),
    (
        lambda g: g.allgather(ones([1, 2, 3][g.rank]), ones(6), counts=[1, 2, 3]),
        lambda g: g.allgather(ones(3), ones(6), counts=[2, 1, 3]),
        ["other counts"],
    ),
    (
        lambda g: g.gather(ones(4), ones(12)),
        lambda g: g.gather(ones(MiB)),
        ["sends 1048576 elements to rank 0, which expects 4"],
    ),
    (
        lambda g: g.scatter(ones(12), ones(4)),
        lambda g: g.scatter(None, ones(5)),
        ["sends 4 elements to rank 2, which expects 5"],
    ),
    (
        lambda g: g.all_to_all(ones(3), ones(3)),
        lambda g: g.all_to_all(ones(2), ones(3), send_counts=[0, 1, 1]),
        ["sends 0 elements to rank 0, which expects 1"],
    ),
]


@pytest.mark.tls
def test_ranks_that_disagree_get_a_mismatch_that_names_them(link, ranks):
    def disagree(_, group):
        texts = []
        for usual, odd, _ in DISAGREEMENTS:
            # A rank that needs nothing from the odd one may finish, and learns of it next time.
            op = (odd if group.rank == 2 else usual)(group)
            kind, text = failure(op if outcome(op) else group.barrier())
            assert kind is towline.Mismatch, text
            assert failure(group.barrier())[0] is towline.Mismatch
            texts.append(text)
            group = group.shrink().wait()
            assert sum_of_ranks(group) == 3
        group.close().wait()
        return texts

    for texts in join(ranks(3, disagree)):
        for text, (_, _, parts) in zip(texts, DISAGREEMENTS, strict=True):
            assert all(part in text for part in ["rank 2", *parts]), text


@only("shm")
def test_mismatch_is_found_when_the_other_rank_is_far_ahead(link, ranks):
    def run_ahead(parent, group):
        if group.rank == 1:
            parent.hear()
            return failure(group.broadcast(ones(2), tag=1))
        for _ in range(300):
            group.broadcast(ones(1), tag=1).wait()
        parent.tell()
        return failure(group.barrier())

    ahead, behind = ranks(2, run_ahead)
    ahead.hear()
    behind.tell()
    for kind, text in join([ahead, behind]):
        assert kind is towline.Mismatch
        assert "rank 1 called broadcast(2 x float32, root 0), where rank 0 has long" in text


def fail_and_shrink(parent, group, count):
    sum_of_ranks(group, count)
    parent.tell()
    with pytest.raises(towline.PeerLost) as caught:
        while True:
            sum_of_ranks(group, count)
    parent.tell((time.monotonic(), str(caught.value)))
    with group.shrink().wait() as survivors:
        return survivors.rank, survivors.size, sum_of_ranks(survivors, count)


@pytest.mark.alone
@pytest.mark.parametrize(("victim", "count"), [(0, 1), (3, 200_000)])
@pytest.mark.tls
def test_killed_rank_is_named_within_a_second_and_the_rest_shrink(link, ranks, victim, count):
    children = ranks(6, fail_and_shrink, count)
    for child in children:
        child.hear()
    killed_at = time.monotonic()
    children.pop(victim).kill()
    for child in children:
        failed_at, text = child.hear()
        assert failed_at - killed_at < 1
        assert f"rank {victim} " in text, text
    assert join(children) == [(rank, 5, 10) for rank in range(5)]


@pytest.mark.tls
def test_frozen_rank_is_lost_after_peer_timeout(link, ranks, monkeypatch):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", str(stretched(short_timeout())))
    children = ranks(3, fail_and_shrink, 200_000)
    for child in children:
        child.hear()
    children.pop(1).freeze()
    assert all("rank 1 is lost: nothing came" in child.hear()[1] for child in children)
    assert join(children) == [(0, 2, 1), (1, 2, 1)]


@only("shm")
def test_rank_that_thaws_after_its_loss_takes_no_other_with_it(link, ranks, monkeypatch):
    def thaw_late(parent, group):
        parent.tell()
        parent.hear()
        assert outcome(group.recv(bytearray(1))) is towline.PeerLost
        if group.rank == 3:
            # It blames ranks 1 and 2, and says so on the connection to rank 0 that this opens.
            assert "waits for rank 0" in failure(group.shrink(timeout=0.5))[1]
        parent.tell()
        parent.hear()
        if group.rank < 3:
            with group.shrink().wait() as survivors:
                return survivors.size, sum_of_ranks(survivors)

    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", str(stretched(short_timeout())))
    *healthy, frozen = children = ranks(4, thaw_late)
    for child in children:
        child.hear()
    frozen.freeze()
    for child in healthy:
        child.tell()
    for child in healthy:
        child.hear()
    frozen.thaw()
    frozen.tell()
    frozen.hear()
    for child in healthy:
        child.tell()
    assert join(healthy) == [(3, 3)] * 3
    frozen.tell()


def test_shrink_goes_on_when_ranks_die_during_it(link, ranks):
    def shrink_when_told(parent, group):
        parent.tell()
        parent.hear()
        op = group.shrink()
        parent.tell()
        with op.wait() as survivors:
            return survivors.size, sum_of_ranks(survivors)

    children = ranks(5, shrink_when_told)
    for child in children:
        child.hear()
    for child in children[:-1]:
        child.tell()
        child.hear()
    children.pop(0).kill()
    children.pop().kill()
    assert join(children) == [(3, 3)] * 3


def test_death_fails_those_that_wait_for_a_rank_that_is_still_computing(link, ranks):
    def wait_or_compute(parent, group):
        op = None if group.rank in (1, 3) else group.barrier()
        mail = group.recv(bytearray(1))
        parent.tell()
        if op:
            parent.tell(failure(op))
        parent.hear()
        return failure(mail)

    children = ranks(4, wait_or_compute)
    for child in children:
        child.hear()
    children.pop().kill()
    news = [children[0].hear(), children[2].hear()]
    for child in children:
        child.tell()
    for kind, text in news + join(children):
        assert kind is towline.PeerLost
        assert "rank 3 " in text


@pytest.mark.parametrize("dies", ["before", "after"])
def test_small_message_that_outlives_a_dead_ranks_large_one_is_no_mismatch(members, dies):
    def start(side):
        counts = [MiB, 1, 1]  # Round a ring, rank 0 sends rank 1 its own share and then rank 2's.
        own = ones(counts[side.group.rank])
        side.op = side.group.allgather(own, ones(MiB + 2), counts=counts, tag=2)

    def count(side, name, wanted):
        eventually(lambda: side.node.stats()[name] == wanted)

    victim, late, other = members(3)
    victim.run(start)
    other.run(start)
    late.run(count, "unexpected_messages", 2)
    victim.freeze()
    if dies == "after":
        late.run(start)
        late.run(count, "unexpected_messages", 1)
    victim.kill()
    if dies == "before":
        late.run(count, "peers_lost", 1)
        late.run(start)
    kind, text = late.run(lambda side: failure(side.op))
    assert kind is towline.PeerLost and "rank 0 is lost" in text


@pytest.mark.tls
def test_rank_that_never_calls_is_named_by_the_timeout(link, ranks):
    def skip_it(parent, group):
        if group.rank == 3:
            parent.hear()
        return failure(group.allreduce(ones(4), timeout=stretched(short_timeout())))

    *punctual, late = ranks(4, skip_it)
    news = join(punctual)
    late.tell()
    for kind, text in [*news, late.join()]:
        assert kind is towline.Timeout
        assert "waits for rank 3, which has not started it" in text


@pytest.mark.parametrize("how", ["closes", "exits"])
def test_rank_may_leave_as_soon_as_its_part_is_done(link, ranks, how):
    def leave_early(parent, group):
        if group.rank:
            parent.hear()
        data = np.full(4, group.rank)
        group.broadcast(data, tag=1).wait()
        if group.rank == 0 and how == "exits":
            os._exit(0)
        return data.sum() or (group.rank and failure(group.barrier()))

    first, second = ranks(2, leave_early)
    first.join()
    second.tell()
    kind, text = second.join()
    assert kind is (towline.PeerClosed if how == "closes" else towline.PeerLost)
    assert "rank 0 " in text


def test_failure_spares_the_collectives_before_it(link, ranks):
    def fall_behind(parent, group):
        data = np.full((3, 4), group.rank)
        if group.rank:
            parent.hear()
            assert outcome(group.recv(bytearray(1))) is towline.Cancelled
        # With tag 0 on one host, no rank can be ahead.
        for row, tag in zip(data, [1, 2, 0 if link == "tcp" else 3], strict=True):
            group.broadcast(row, tag=tag).wait()
        op = group.barrier(tag=1)
        if not group.rank:
            op.cancel()
            assert outcome(op) is towline.Cancelled
            parent.tell()
            parent.hear()
        return data.sum(), failure(op)

    ahead, behind = ranks(2, fall_behind)
    ahead.hear()
    behind.tell()
    total, (kind, text) = behind.join()
    ahead.tell()
    assert (total, kind) == (0, towline.Cancelled)
    assert "rank 0 cancelled its barrier" in text
    ahead.join()


def test_spared_collective_fails_once_a_rank_shrinks_instead(link, ranks):
    def skip_ahead(_, group):
        if group.rank:
            assert outcome(group.recv(bytearray(1))) is towline.Cancelled
        else:
            spared = group.barrier()
            group.barrier().cancel()
            assert outcome(spared) is towline.Cancelled
        with group.shrink().wait() as again:
            return sum_of_ranks(again)

    assert join(ranks(2, skip_ahead)) == [1, 1]


def test_buffers_rest_once_a_cancelled_collective_has_ended(link, ranks):
    def cancel_midway(_, group):
        for turn in range(6):
            data = ones(MiB)
            op = group.allreduce(data, tag=turn % 2)
            for _ in range(turn * 3):
                op.poll()
            if group.rank == turn % group.size:
                op.cancel()
            outcome(op)
            data[:] = -1
            group = group.shrink().wait()
            assert sum_of_ranks(group) == 3
            assert (data == -1).all()
        group.close().wait()

    join(ranks(3, cancel_midway))


def test_ctrl_c_ends_a_wait_and_the_forming(link, spawn, ranks, store_url):
    def be_interrupted(parent, call):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            call()

    def wait_alone(parent, group):
        if group.rank:
            return outcome(group.recv(bytearray(1)))
        return be_interrupted(parent, lambda: group.barrier().wait())

    def form_alone(rank):
        return lambda: towline.Group(towline.open_store(store_url), rank, 2, name=str(rank))

    loners = [spawn(be_interrupted, form_alone(rank)) for rank in range(2)]
    assert join(ranks(2, wait_alone))[1] in (towline.Cancelled, towline.PeerClosed)
    join(loners)


def test_floods_of_messages_stall_no_collective(link, spawn, store_url):
    def flood(_, rank):
        with towline.Node(unexpected_limit=MiB) as node:
            group = towline.Group(towline.open_store(store_url), rank, 2, node=node, timeout=50)
            addresses = np.zeros((2, len(node.address)), np.uint8)
            group.allgather(np.frombuffer(node.address, np.uint8), addresses).wait()
            peer = node.connect(addresses[1 - rank].tobytes()).wait()
            sends = [peer.send(bytes(4 * KiB)) for _ in range(500)]
            mail = [group.send(bytes(4 * KiB), 1 - rank) for _ in range(500)]
            assert outcome(peer.flush(timeout=0.2)) is towline.Timeout
            for count in [1, 4000, 200_000] * 3:
                data = ones(count)
                group.allreduce(data, tag=count % 3).wait()
                assert (data == 2).all()
            assert not sends[-1].done()
            assert not mail[-1].done()
            group.barrier().wait()
            for _ in mail:
                group.recv(bytearray(4 * KiB)).wait()
            towline.gather(mail).wait()
            for send in sends:
                send.cancel()

    join([spawn(flood, rank) for rank in range(2)])


@pytest.mark.alone
def test_ranks_on_one_core_do_not_lose_a_time_slice_for_each_step(link, ranks):
    def crowd(_, group, core):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {core})
        group.barrier().wait()
        # With a slice of 3 ms for each of six ranks, this would take at least 5 s.
        with within(3):
            for _ in range(300):
                assert sum_of_ranks(group) == 15

    join(ranks(6, crowd, min(os.sched_getaffinity(0))))


def form(_, url, rank, size, timeout):
    try:
        with towline.Group(towline.open_store(url), rank, size, timeout=timeout) as group:
            return sum_of_ranks(group)
    except towline.Error as error:
        return type(error), str(error)


def absent_in(result):
    kind, text = result
    assert kind is towline.Timeout
    return re.search(r"cannot form: (.*) did not arrive within 0.5 s", text)[1]


def test_rank_0_that_never_arrives_is_named(spawn, store_url):
    children = [spawn(form, store_url, rank, 4, 0.5) for rank in (1, 2, 3)]
    assert list(map(absent_in, join(children))) == ["rank 0"] * 3


def test_ranks_that_never_arrive_are_named_by_another_that_gives_up(spawn, store_url):
    first = spawn(form, store_url, 0, 4, 100)
    towline.open_store(store_url).get("towline/group/default/call", timeout=60)
    assert absent_in(spawn(form, store_url, 2, 4, 0.5).join()) == "rank 1, rank 3"
    first.kill()


def test_ranks_that_never_arrive_are_named_to_all_when_rank_0_gives_up(spawn, store_url):
    store = towline.open_store(store_url)

    class AwaitsRank2(towline.Store):
        def get(self, key, *, timeout=0):
            return store.get(key)

        def set(self, key, value, *, ttl=None):
            store.set(key, value)
            eventually(lambda: any(each.endswith("/2") for each in store.keys("towline/")), 60)

    third = spawn(form, store_url, 2, 4, 100)
    with pytest.raises(towline.Timeout) as caught:
        towline.Group(AwaitsRank2(), 0, 4, timeout=0.5)
    assert absent_in((caught.type, str(caught.value))) == "rank 1, rank 3"
    assert absent_in(third.join()) == "rank 1, rank 3"


def test_ranks_that_disagree_on_the_size_are_told(spawn, store_url):
    children = [spawn(form, store_url, rank, size, 30) for rank, size in enumerate([3, 3, 4])]
    for kind, text in join(children):
        assert kind is towline.Mismatch
        assert "rank 0 gives its size as 3, but rank 2 as 4" in text


@pytest.mark.parametrize("last_run", ["finished", "killed", "larger"])
@pytest.mark.tls
def test_restart_on_the_keys_of_the_last_run_forms_a_fresh_group(spawn, store_url, last_run):
    store = towline.open_store(store_url)

    def rank_infos(rank):
        return [store.get(key) for key in store.keys("towline/") if key.endswith(f"/{rank}")]

    if last_run == "killed":
        children = [spawn(form, store_url, rank, 3, 30) for rank in range(2)]
        eventually(lambda: rank_infos(1), 30)
        for child in children:
            child.kill()
    else:
        size = 3 if last_run == "finished" else 4
        join([spawn(form, store_url, rank, size, 30) for rank in range(size)])
    stale = rank_infos(1)
    children = [spawn(form, store_url, rank, 3, 30) for rank in (1, 2)]
    eventually(lambda: rank_infos(1) != stale, 30)
    assert join([*children, spawn(form, store_url, 0, 3, 30)]) == [3, 3, 3]
