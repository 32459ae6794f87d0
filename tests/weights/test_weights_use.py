"""What publish, pull and manifest promise, between nodes of one process."""

import asyncio
import gc
import re
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from weights_kit import SHAPES, blank, bytes_read, equal, model, node_of, shard, size_of

import towline
from harness import MiB, eventually, only, outcome
from towline import weights
from towline.weights import _announcer, _ops

MANIFESTS = 4096  # Bytes. They are read too.


@pytest.fixture
def publisher(join):
    return weights.Publisher(join(), "m")


@pytest.fixture
def directory(join):
    return join()


@pytest.fixture
def subscriber(directory):
    return weights.Subscriber(directory, "m")


def test_pull_waits_for_a_version_above_after_and_takes_the_newest(publisher, subscriber):
    state = blank()
    first = subscriber.pull(state)
    publisher.publish(model(0), version=0).wait()
    assert first.wait() == 0 and equal(state, model(0))

    def why_none_came(timeout):
        with pytest.raises(towline.Timeout) as caught:
            subscriber.pull(state, after=0, timeout=timeout).wait()
        return str(caught.value)

    # On a busy machine, a short one expires before the store has answered.
    reasons = map(why_none_came, [0.05, 0.2, 1, 5, 30])
    assert any("rank 0 has published up to version 0" in reason for reason in reasons)
    for version in 4, 9:
        publisher.publish(model(version), version=version).wait()
    eventually(lambda: subscriber.pull(state, after=0).wait() == 9)
    assert equal(state, model(9))


def test_trainer_may_change_its_tensors_once_publish_has_ended(publisher, subscriber):
    state, copy = model(1), blank()
    publisher.publish(state, version=1).wait()
    for array in state.values():
        array[...] = 0
    subscriber.pull(copy).wait()
    assert equal(copy, model(1))


def test_version_exists_only_once_every_rank_has_published_it(join, subscriber):
    ranks, state = [weights.Publisher(join(), "m", rank=r, size=2) for r in range(2)], blank()
    for rank, version in (0, 1), (1, 1), (0, 2):
        ranks[rank].publish(model(version), version=version).wait()
    assert subscriber.pull(state).wait() == 1
    assert outcome(subscriber.pull(state, after=1, timeout=0.1)) is towline.Timeout
    assert equal(state, model(1))
    pull = subscriber.pull(state, after=1)
    ranks[1].publish(model(2), version=2).wait()
    assert pull.wait() == 2 and equal(state, model(2))


def test_timeout_of_zero_takes_a_version_that_exists_and_waits_for_none(publisher, subscriber):
    state = blank()
    with pytest.raises(towline.Timeout, match="now: rank 0 has published nothing"):
        subscriber.pull(state, timeout=0).wait()
    publisher.publish(model(1), version=1).wait()
    assert subscriber.manifest().wait() == subscriber.manifest(timeout=0).wait()
    assert subscriber.pull(state, timeout=0).wait() == 1 and equal(state, model(1))
    with pytest.raises(towline.Timeout, match="up to version 1"):
        subscriber.pull(state, after=1, timeout=0).wait()
    waiting = subscriber.pull(state, after=1)
    with pytest.raises(towline.Timeout, match="earlier op"):
        subscriber.pull(state, timeout=0).wait()
    waiting.cancel()


def test_replica_reads_only_the_boxes_that_it_needs(join, directory, subscriber):
    for rank in range(3):
        publisher = weights.Publisher(join(), "m", rank=rank, size=3)
        publisher.publish(shard(model(1), rank, 3), version=1).wait()
    whole = blank()
    state = {"attention": shard(whole, 1, 4, dim=1)["attention"]}
    subscriber.pull(state).wait()
    assert equal(state, shard(model(1), 1, 4, dim=1))
    assert 0 <= bytes_read(directory) - state["attention"].local.nbytes < MANIFESTS


@pytest.mark.parametrize("tied_in_replica", [False, True])
def test_tied_tensors_travel_once(publisher, directory, subscriber, tied_in_replica):
    table = model(1)["embedding"]
    publisher.publish({"embedding": table, "head": table[:]}, version=1).wait()
    mine = np.zeros_like(table)
    state = {"embedding": mine, "head": mine if tied_in_replica else mine.copy()}
    subscriber.pull(state).wait()
    assert equal(state, {"embedding": table, "head": table})
    assert bytes_read(directory) < table.nbytes + MANIFESTS


def test_what_ranks_publish_alike_travels_once(join, directory, subscriber):
    for rank in range(3):
        weights.Publisher(join(), "m", rank=rank, size=3).publish(model(1), version=1).wait()
    subscriber.pull(state := blank()).wait()
    assert equal(state, model(1))
    assert bytes_read(directory) < size_of(state) + MANIFESTS


@only("shm")
def test_manifest_gives_the_whole_tensors_of_all_ranks(join, subscriber):
    manifest = subscriber.manifest()
    for rank, extra in enumerate([{}, {"steps\n\0é/": np.arange(3, dtype=np.int16)}]):
        publisher = weights.Publisher(join(), "m", rank=rank, size=2)
        publisher.publish(shard(model(1), rank, 2) | extra, version=1).wait()
    expected = {name: (shape, "float32") for name, shape in SHAPES.items()}
    assert manifest.wait() == expected | {"steps\n\0é/": ((3,), "int16")}
    assert manifest.result()["bias"].dtype == "float32"


@only("shm")
@pytest.mark.parametrize(
    ("name", "value", "error", "text"),
    [
        ("nothing", np.zeros(1), towline.NotFound, "no rank has published 'nothing'"),
        ("module.bias", np.zeros(512), towline.NotFound, "but there is 'bias'"),
        ("bias", np.zeros(511), towline.Mismatch, "shape (512,), and the state's has (511,)"),
        ("bias", np.zeros((512, 1)), towline.Mismatch, "shape (512,)"),
        ("bias", np.zeros(512, np.int32), towline.Mismatch, "as float32, and the state's is int32"),
        ("bias", np.zeros(512, ">f4"), towline.Mismatch, "the state's is >f4"),
        ("half", np.zeros(8), towline.NotFound, "no rank has published 'half'[4:8]"),
    ],
)
def test_state_that_does_not_fit_is_refused_before_a_byte_moves(
    publisher, subscriber, name, value, error, text
):
    half = weights.Shard(np.ones(4), [0], [8])
    publisher.publish(model(1) | {"half": half}, version=1).wait()
    state = blank()
    with pytest.raises(error, match=re.escape(text)):
        subscriber.pull(state | {name: value}).wait()
    assert equal(state, blank())
    assert subscriber.pull(state).wait() == 1


@only("shm")
def test_ranks_that_disagree_are_reported(join, subscriber):
    for rank in range(2):
        publisher = weights.Publisher(join(), "m", rank=rank, size=2)
        publisher.publish({"w": np.zeros(3 + rank)}, version=1).wait()
    for op in subscriber.pull({"w": np.zeros(3)}), subscriber.manifest():
        with pytest.raises(towline.Mismatch, match=r"rank 0 .* \(3,\), and rank 1 .* \(4,\)"):
            op.wait()


@only("shm")
def test_ranks_with_different_sizes_are_reported_after_a_lease(join):
    for rank in range(2):
        weights.Publisher(join(lease=0.5), "m", rank=rank, size=2 + rank)
    with pytest.raises(towline.Mismatch, match="rank 0 was given size=2, and rank 1 size=3"):
        weights.Subscriber(join(peer_timeout=0.1), "m").manifest().wait()


@only("shm")
def test_bad_arguments_are_refused_at_the_call(directory, publisher, subscriber):
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    broadcast = np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,))
    publisher.publish({"a": frozen, "b": broadcast, "c": np.float32(2)}, version=3).wait()
    for call, error, text in [
        (lambda: publisher.publish({}, version=3), ValueError, "versions must grow"),
        (lambda: publisher.publish({}, version=4.0), TypeError, "version must be an integer"),
        (lambda: publisher.publish([1], version=4), TypeError, "pass model.state_dict()"),
        (lambda: publisher.publish({1: frozen}, version=4), TypeError, "must be strings"),
        (lambda: publisher.publish({"a": [1]}, version=4), TypeError, "'a': it is a list"),
        (lambda: publisher.publish({"a": np.array([None])}, version=4), TypeError, "plain bytes"),
        (lambda: publisher.publish({"a": np.ma.zeros(2)}, version=4), TypeError, "mask"),
        (lambda: subscriber.pull({"a": frozen}), ValueError, "read-only"),
        (lambda: subscriber.pull({"b": broadcast}), ValueError, "broadcast"),
        (
            lambda: subscriber.pull({"a": weights.Shard(np.zeros(2), [2], [3])}),
            ValueError,
            "lie in",
        ),
        (lambda: subscriber.pull({"a": weights.Shard(np.zeros(2), [], [3])}), ValueError, "lie in"),
        (lambda: subscriber.pull({}, after="1"), TypeError, "after must be an integer"),
        (lambda: subscriber.pull({}, timeout=-1), ValueError, "timeout"),
        (lambda: weights.Shard(frozen, 1, 3), TypeError, "offsets must be an integer for each"),
        (lambda: weights.Publisher(directory, "m"), towline.AccessDenied, "is rank 0 of 'm'"),
        (lambda: weights.Publisher(directory, "n", rank=1), ValueError, "rank must be from 0 to 0"),
        (lambda: weights.Publisher(directory, "n", keep=0), ValueError, "keep must be from 1"),
        (lambda: weights.Subscriber(directory, "x" * 300), ValueError, "240 bytes"),
        (lambda: weights.Subscriber("tcp://h:1", "m"), TypeError, "node.join"),
    ]:
        with pytest.raises(error, match=re.escape(text)):
            call()
    state = {"a": np.ones(3), "b": np.ones(3), "c": np.ones(())}
    assert subscriber.pull(state).wait() == 3
    assert equal(state, {"a": np.zeros(3), "b": np.zeros(3), "c": np.array(2)})


def test_names_and_scopes_are_apart_and_leave_the_directory_alone(new_node):
    node, store = new_node(), towline.open_store("memory://")
    places = [(node.join(store, scope=s, metadata={"mine": 1}), n) for s in "ab" for n in "mn"]
    for version, place in enumerate(places):
        weights.Publisher(*place).publish(model(version), version=version).wait()
    for version, place in enumerate(places):
        assert weights.Subscriber(*place).pull(state := blank()).wait() == version
        assert equal(state, model(version))
        assert [member.metadata for member in place[0].members().values()] == [{"mine": 1}] * 2


@only("shm")
def test_close_withdraws_the_versions_and_frees_the_rank(join, publisher, subscriber):
    publisher.publish(model(5), version=5).wait()
    subscriber.pull(state := blank()).wait()
    towline.gather([publisher.close(), publisher.close()]).wait()
    assert outcome(publisher.publish(model(6), version=6)) is towline.Closed
    assert outcome(subscriber.pull(state, timeout=0.1)) is towline.Timeout
    weights.Publisher(join(), "m").publish(model(2), version=2).wait()
    assert subscriber.pull(state).wait() == 2 and equal(state, model(2))


@only("shm")
def test_close_that_is_cancelled_before_it_has_begun_still_closes(publisher):
    publisher.publish(model(1), version=1).wait()
    cancelled = threading.Event()
    _ops._get_loop().call_soon_threadsafe(cancelled.wait)
    try:
        closing = publisher.close()
        closing.cancel()
    finally:
        cancelled.set()
    assert outcome(closing) in (None, towline.Cancelled)
    assert outcome(publisher.publish(model(2), version=2)) is towline.Closed


@only("shm")
def test_publish_that_no_replica_can_see_since_its_store_is_closed_fails(
    url, new_node, monkeypatch
):
    monkeypatch.setattr(_announcer, "STORE_PATIENCE", 600)
    with towline.open_store(url, timeout=60) as store:
        directory = new_node().join(store)
        publisher = weights.Publisher(directory, "m")
    for version in 1, 2:
        with pytest.raises(towline.Closed, match="keep the store open"):
            publisher.publish(model(version), version=version).wait()
    assert outcome(weights.Subscriber(directory, "m").pull({})) is towline.Closed


@only("shm")
def test_publisher_and_subscriber_end_with_their_node(directory, subscriber):
    publisher = weights.Publisher(directory, "m")
    publisher.publish(model(1), version=1).wait()
    subscriber.pull(blank()).wait()
    node_of(directory).close().wait()
    assert outcome(publisher.publish(model(2), version=2)) is towline.Closed
    assert outcome(subscriber.pull(blank())) is towline.Closed
    towline.gather([publisher.close(), subscriber.close()]).wait()


@only("shm")
@pytest.mark.parametrize("what", ["op", "subscriber", "directory", "node"])
def test_waiting_pull_ends_when_it_is_cancelled_or_closed(directory, subscriber, what):
    pulls = [subscriber.pull(blank()), subscriber.pull(blank()), subscriber.manifest()]
    if what == "op":
        assert all(pull.cancel() for pull in pulls)
    else:
        {"subscriber": subscriber, "directory": directory, "node": node_of(directory)}[what].close()
    expected = towline.Cancelled if what == "op" else towline.Closed
    assert list(map(outcome, pulls)) == [expected] * 3


def test_nothing_touches_the_tensors_after_a_cancel(publisher, subscriber):
    shapes = {"large": (4 * MiB,)}
    publisher.publish(model(1, shapes), version=1).wait()
    state = blank(shapes, np.float64)
    for _ in range(3):
        pull = subscriber.pull(state)
        eventually(lambda pull=pull: pull.done() or state["large"][0] != -1)
        pull.cancel()
        assert outcome(pull) in (None, towline.Cancelled)
        state["large"][:] = -1
        subscriber.manifest().wait()
        assert (state["large"] == -1).all()
    assert subscriber.pull(state).wait() == 1 and equal(state, model(1, shapes))


@only("shm")
def test_ops_are_awaited_and_cancelled_as_others_are(join):
    async def main():
        state = blank()
        async with (
            weights.Publisher(join(), "m") as trainer,
            weights.Subscriber(join(), "m") as replica,
        ):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(replica.pull(state), 0.01)
            pull = replica.pull(state)
            assert isinstance(pull, towline.Op)
            assert await asyncio.gather(pull, trainer.publish(model(1), version=1)) == [1, None]
            with pytest.raises(towline.NotFound, match="'other'"):
                await towline.gather([replica.pull({"other": np.zeros(1)})])
        assert equal(state, model(1))

    asyncio.run(main())


def snapshots():
    """The inodes of the shared memory that this process has allocated or mapped."""
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return {row[4] for row in rows if "towline-allocate" in row[-2]}


@pytest.mark.parametrize("keep", [1, 3])
def test_publisher_holds_keep_copies_and_frees_them_at_its_close(join, subscriber, keep):
    gc.collect()
    before, publisher = snapshots(), weights.Publisher(join(), "m", keep=keep)
    for version in range(8):
        shapes = {"w": (1000 + version // 5,)}
        publisher.publish(model(version, shapes), version=version).wait()
        subscriber.pull(blank(shapes), after=version - 1, delta=True).wait()
        eventually(lambda v=version: len(snapshots() - before) == min(v + 1, keep))
    publisher.close().wait()
    eventually(lambda: not snapshots() - before)


def test_subscriber_that_is_closed_or_dropped_lets_go_of_the_tensors(publisher, directory):
    publisher.publish(model(1), version=1).wait()
    for close in True, False:
        subscriber, state = weights.Subscriber(directory, "m"), blank()
        subscriber.pull(state).wait()
        kept = weakref.ref(state["bias"])
        del state
        if close:
            subscriber.close().wait()
        else:
            del subscriber
        eventually(lambda kept=kept: gc.collect() < 0 or kept() is None)
    eventually(lambda: not node_of(directory).peers)


PROGRAM = """
import os, numpy as np, towline
from towline import weights

def use():
    directory = towline.Node().join("memory://")
    publisher, subscriber = weights.Publisher(directory, "m"), weights.Subscriber(directory, "m")
    publisher.publish({"w": np.ones(1 << 20)}, version=1).wait()
    assert subscriber.pull({"w": np.empty(1 << 20, np.float32)}).wait() == 1
    return publisher, subscriber

publisher, subscriber = use()
waiting = subscriber.pull({}, after=5)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    publisher.publish({"w": np.ones(1 << 22)}, version=2)
else:
    try:
        publisher.publish({}, version=2)
    except towline.Closed:
        use()
        print("the child has its own")
"""


def test_program_forks_and_exits_quietly_with_ops_pending():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "the child has its own\n", "")
