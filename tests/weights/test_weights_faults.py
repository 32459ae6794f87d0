"""Ranks that die, restart and withdraw versions under a pull, and a store that goes away."""

import asyncio

import pytest
from weights_kit import blank, equal, model, publish, start_trainer

import towline
from harness import only, outcome
from towline import weights
from towline.weights import _announcer, _listing, _transfer


@pytest.fixture
def interrupt(monkeypatch):
    """interrupt(action) runs it in the next pull, once a part of the state has arrived.

    Reads take turns, so that no other is under way then.
    """
    actions, read, turn = [], _transfer.Transfer._read, asyncio.Lock()

    async def read_and_act(transfer, parts, rank):
        async with turn:
            await read(transfer, parts, rank)
            if actions:
                actions.pop()()

    monkeypatch.setattr(_transfer.Transfer, "_read", read_and_act)
    return actions.append


def test_pull_moves_to_a_newer_version_when_its_own_is_withdrawn(url, join, spawn, interrupt):
    ranks = [start_trainer(spawn, url, rank, 2) for rank in range(2)]
    publish(1, *ranks)
    interrupt(lambda: (publish(2, *ranks), publish(3, *ranks)))
    subscriber, state = weights.Subscriber(join(), "m"), blank()
    version = subscriber.pull(state).wait()
    assert version > 1 and equal(state, model(version))


def test_poll_that_breaks_off_is_not_taken_for_one_that_found_nothing(url, join, spawn, interrupt):
    ranks = [start_trainer(spawn, url, rank, 2) for rank in range(2)]
    publish(1, *ranks)
    interrupt(lambda: [publish(version, ranks[version % 2]) for version in range(2, 6)])
    subscriber, state = weights.Subscriber(join(), "m"), blank()
    subscriber.manifest().wait()
    with pytest.raises(towline.NotFound, match=r"broke off.*several versions"):
        subscriber.pull(state, timeout=0).wait()
    publish(6, *ranks)
    assert subscriber.pull(state).wait() == 6 and equal(state, model(6))


def test_restarted_trainer_is_found_and_never_mixed_with_the_old(url, join, spawn, interrupt):
    """Its version has the same number, and other values."""
    old = start_trainer(spawn, url)
    publish(1, old)
    subscriber, state = weights.Subscriber(join(), "m"), blank()

    def restart():
        old.kill()
        publish(1, start_trainer(spawn, url, offset=50))

    interrupt(restart)
    assert subscriber.pull(state).wait() == 1
    # On one host, the old trainer's memory can be read until its death has been noticed.
    assert equal(state, model(51)) or equal(state, model(1))
    assert subscriber.pull(state).wait() == 1 and equal(state, model(51))


def test_waiting_pull_outlasts_a_restart_with_another_size(url, join, spawn):
    ranks = [start_trainer(spawn, url, rank, 3) for rank in range(3)]
    publish(1, *ranks)
    subscriber, state = weights.Subscriber(join(), "m"), blank()
    pull = subscriber.pull(state, after=subscriber.pull(state).wait())
    for rank in ranks:
        rank.kill()
    publish(2, *(start_trainer(spawn, url, rank, 2) for rank in range(2)))
    assert pull.wait() == 2 and equal(state, model(2))


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("victim", [0, 1])
def test_what_ranks_publish_alike_is_read_from_one_that_lives(
    url, join, spawn, interrupt, when, victim
):
    ranks = [start_trainer(spawn, url, rank, 2, alike=True) for rank in range(2)]
    publish(1, *ranks)
    subscriber, state = weights.Subscriber(join(), "m"), blank()
    subscriber.manifest().wait()
    ranks[victim].kill() if when == "before" else interrupt(ranks[victim].kill)
    assert subscriber.pull(state).wait() == 1 and equal(state, model(1))


def test_part_of_a_dead_rank_is_waited_for_and_not_called_unknown(url, join, spawn):
    ranks = [start_trainer(spawn, url, rank, 2) for rank in range(2)]
    publish(1, *ranks)
    ranks[1].kill()
    subscriber, state = weights.Subscriber(join(), "m"), blank()
    assert outcome(subscriber.pull(state, timeout=0.3)) is towline.Timeout
    pull = subscriber.pull(state)
    publish(1, start_trainer(spawn, url, 1, 2))
    assert pull.wait() == 1 and equal(state, model(1))


@only("tcp")
def test_rank_that_is_listed_and_out_of_reach_is_reported(join, new_node, monkeypatch):
    gone = new_node()
    address = gone.address.hex()
    gone.close().wait()
    monkeypatch.setattr(
        _announcer,
        "Listing",
        lambda id, _, size, lease, *rest: _listing.Listing(id, address, size, 0.05, *rest),
    )
    weights.Publisher(join(), "m").publish(model(1), version=1).wait()
    with pytest.raises(towline.ConnectError, match="cannot get 'm', since rank 0 cannot be read"):
        weights.Subscriber(join(peer_timeout=0.1), "m").pull(blank()).wait()


@only("tcp")
def test_trainer_and_replica_outlast_an_outage_of_the_store(link, new_node, spawn, monkeypatch):
    def serve(parent):
        with towline.serve_store() as store:
            parent.tell(store.url)
            parent.hear()

    monkeypatch.setattr(_announcer, "STORE_PATIENCE", 0.05)
    server = spawn(serve)
    url, state = server.hear(), blank()
    publisher = weights.Publisher(new_node().join(url), "m")
    subscriber = weights.Subscriber(new_node().join(url), "m")
    server.freeze()
    with pytest.raises(towline.Timeout, match=" s: the store"):
        subscriber.pull(state, timeout=0.05).wait()
    pull = subscriber.pull(state, after=2)
    for version in 1, 2, 3:
        publisher.publish(model(version), version=version).wait()
    server.thaw()
    assert pull.wait() == 3 and equal(state, model(3))
