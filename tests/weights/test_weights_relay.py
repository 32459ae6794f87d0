"""Replicas pass a version on, and none depends on another."""

import ctypes
import threading

import numpy as np
import pytest
from weights_kit import blank, equal, model, node_of, publish, replica, size_of, start_trainer

import towline
from harness import eventually, only, outcome, within
from towline import weights
from towline.weights import _relay, _tracker, _transfer

pytestmark = only("tcp")

LONG = 600.0  # Seconds that no test waits out.


@pytest.fixture
def from_ranks(monkeypatch):
    """The sizes of what this process's replicas have read from ranks."""
    sizes, read = [], _transfer.Transfer._read

    def counted(transfer, parts, rank):
        sizes.append(sum(transfer.targets.view(part)[0].nbytes for part in parts))
        return read(transfer, parts, rank)

    monkeypatch.setattr(_transfer.Transfer, "_read", counted)
    return sizes


@pytest.fixture
def patient(monkeypatch):
    """A busy machine must not pass for a slow replica."""
    monkeypatch.setattr(_relay, "PATIENCE", LONG)
    monkeypatch.setattr(_relay, "TRACKER_PATIENCE", LONG)


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("at_once", [True, False], ids=["at once", "in turn"])
def test_trainer_sends_a_version_once_to_many_replicas(
    url, join, spawn, from_ranks, patient, at_once, layout
):
    ranks = [start_trainer(spawn, url, rank, 2) for rank in range(2)]
    subscribers = [weights.Subscriber(join(), "m") for _ in range(5)]
    states = [{k: v.copy(layout) for k, v in blank(dtype=np.float64).items()} for _ in subscribers]
    for version in 1, 2:
        publish(version, *ranks)
        pulls = []
        for subscriber, state in zip(subscribers, states, strict=True):
            pulls.append(subscriber.pull(state, after=version - 1))
            at_once or pulls[-1].wait()
        assert towline.gather(pulls).wait() == [version] * 5
        assert all(equal(state, model(version)) for state in states)
        assert sum(from_ranks) == version * size_of(states[0])


def test_replica_without_relay_neither_serves_nor_is_served(url, join, spawn, from_ranks, patient):
    publish(1, start_trainer(spawn, url))
    subscribers = [weights.Subscriber(join(), "m", relay=relay) for relay in (False, True, False)]
    for subscriber in subscribers:
        subscriber.pull(blank()).wait()
    assert sum(from_ranks) == 3 * size_of(blank())


def test_replica_that_changed_its_tensors_misleads_nobody(url, join, spawn, patient):
    publish(1, start_trainer(spawn, url))
    first, touched = weights.Subscriber(join(), "m"), blank()
    first.pull(touched).wait()
    touched["embedding"][-1, -1] += 1
    touched["bias"][:] = touched["bias"][::-1].copy()
    assert weights.Subscriber(join(), "m").pull(state := blank()).wait() == 1
    assert equal(state, model(1))


@pytest.mark.parametrize("fate", ["freeze", "kill"])
def test_frozen_or_dead_replica_holds_up_neither_the_trainer_nor_the_others(
    url, join, spawn, monkeypatch, fate
):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", str(LONG))
    trainer, other = start_trainer(spawn, url), spawn(replica, url)
    subscriber, state = weights.Subscriber(join(), "m"), blank()
    for version in 1, 2:  # In the second round, the two replicas are connected.
        publish(version, trainer)
        other.tell(version - 1)
        assert other.hear() == version
        if version == 2:
            getattr(other, fate)()
        with within(60):
            assert subscriber.pull(state, after=version - 1).wait() == version
        assert equal(state, model(version))
    with within(60):
        for version in range(3, 7):
            publish(version, trainer)


def test_replica_that_freezes_with_a_chunk_in_hand_holds_nobody_up(url, join, spawn, monkeypatch):
    def stall(parent):
        async def fetch(transfer, number):
            parent.tell()
            parent.hear()

        _transfer.Transfer.fetch = fetch
        replica(parent, url)

    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", str(LONG))
    publish(1, start_trainer(spawn, url))
    other = spawn(stall, env={"TOWLINE_PEER_TIMEOUT": str(LONG)})
    other.tell(None)
    other.hear()
    other.freeze()
    with within(60):
        assert weights.Subscriber(join(), "m").pull(state := blank()).wait() == 1
    assert equal(state, model(1))


def test_replica_on_a_slow_link_holds_nobody_up(link, network, spawn):
    """It would need over three minutes for a version."""

    def on_the_fast_host(parent):
        with towline.serve_store("10.7.0.1:0") as store, towline.Node() as a, towline.Node() as b:
            publisher = weights.Publisher(a.join(store), "m")
            publisher.publish(model(1), version=1).wait()
            parent.tell(store.url)
            parent.hear()
            subscriber = weights.Subscriber(b.join(store), "m")
            for version in 1, 2, 3:
                assert subscriber.pull(state := blank(), after=version - 1).wait() == version
                assert equal(state, model(version))
                publisher.publish(model(version + 1), version=version + 1).wait()
            parent.tell()
            parent.hear()

    def on_the_slow_host(parent, url):
        fetch = _transfer.Transfer.fetch
        _transfer.Transfer.fetch = lambda *arguments: parent.tell() or fetch(*arguments)
        replica(parent, url)

    fast, slow = network.two_hosts()
    fast.throttle("100kbit")
    trainer = spawn(on_the_fast_host, host=fast)
    other = spawn(on_the_slow_host, trainer.hear(), host=slow)
    other.tell(None)
    other.hear()
    with within(60):
        trainer.tell()
        trainer.hear()
    other.kill()
    trainer.kill()


@pytest.mark.parametrize("victim", ["replica", "trainer"])
def test_node_closes_without_an_error_after_the_other_side_died_in_mid_call(
    url, join, spawn, victim, monkeypatch
):
    """Calls and replies that a dead peer lacks are none of the program's messages."""
    directory = join()
    if victim == "replica":
        answer, asked = _tracker.Tracker.answer, threading.Event()

        async def freeze_and_answer(tracker, message):
            if not asked.is_set():
                other.freeze()
            asked.set()
            return await answer(tracker, message)

        def patient_replica(parent):
            _relay.TRACKER_PATIENCE = LONG  # Or its call could be dropped before it is answered.
            replica(parent, url)

        monkeypatch.setattr(_tracker.Tracker, "answer", freeze_and_answer)
        publisher = weights.Publisher(directory, "m")
        publisher.publish(model(1), version=1).wait()
        other = spawn(patient_replica)
        other.tell(None)
        asked.wait()
        publisher.publish(model(2), version=2).wait()
    else:
        other, ask, asked = start_trainer(spawn, url), _relay.Swarm._ask, threading.Event()

        def freeze_and_ask(*arguments):
            other.freeze()
            asked.set()
            return ask(*arguments)

        monkeypatch.setattr(_relay.Swarm, "_ask", freeze_and_ask)
        publish(1, other)
        subscriber = weights.Subscriber(directory, "m")
        pull = subscriber.pull(blank())
        asked.wait()
        pull.cancel()
        outcome(pull)
    other.kill()
    eventually(lambda: not node_of(directory).peers)
    node_of(directory).close().wait()


def test_pull_ends_while_the_trainer_holds_the_gil(url, join, spawn, monkeypatch):
    def hold(parent):
        with towline.Node() as node:
            weights.Publisher(node.join(url), "m").publish(model(1), version=1).wait()
            parent.hear()
            parent.tell()
            ctypes.PyDLL(None).pause()

    monkeypatch.setattr(_relay, "TRACKER_PATIENCE", 0.1)
    trainer, subscriber = spawn(hold), weights.Subscriber(join(), "m")
    subscriber.manifest().wait()
    trainer.tell()
    trainer.hear()
    assert subscriber.pull(state := blank()).wait() == 1
    assert equal(state, model(1))
    trainer.kill()
