"""Delta pulls move little, and always end right."""

import numpy as np
import pytest
from weights_kit import blank, bytes_read, equal, model, size_of

from towline import weights
from towline.weights import _compare


@pytest.fixture
def replies(monkeypatch):
    """The sizes of the answers that replicas have got, with their checksums and patches."""
    sizes, decode = [], _compare.decode_reply
    monkeypatch.setattr(
        _compare, "decode_reply", lambda reply, n: sizes.append(len(reply)) or decode(reply, n)
    )
    return sizes


class Job:
    def __init__(self, join, replies, dtype=np.float32, keep=2):
        self.trained, self.state, self.version = model(0), blank(dtype=dtype), 0
        self.publisher = weights.Publisher(join(), "m", keep=keep)
        self.directory, self.replies = join(), replies
        self.subscriber = weights.Subscriber(self.directory, "m")
        self.publish()
        self.pull()

    def publish(self):
        self.version += 1
        self.publisher.publish(self.trained, version=self.version).wait()

    def change(self, share):
        rng = np.random.default_rng(self.version)
        for array in self.trained.values():
            array += 64 * (rng.random(array.shape) < share)

    def pull(self):
        """Gives what has travelled, as a share of the replica's size."""
        before = bytes_read(self.directory) + sum(self.replies)
        pull = self.subscriber.pull(self.state, after=self.version - 1, delta=True)
        assert pull.wait() == self.version
        expected = {
            name: self.trained[name].astype(each.dtype) for name, each in self.state.items()
        }
        assert equal(self.state, expected)
        return (bytes_read(self.directory) + sum(self.replies) - before) / size_of(self.state)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_only_the_elements_that_changed_travel(join, replies, dtype):
    job = Job(join, replies, dtype)
    for share, least, most in (0.01, 0.01, 0.02), (0, 0, 0.001), (0.2, 0.2, 0.35):
        job.change(share)
        job.publish()
        assert least <= job.pull() < most


def test_change_that_the_replicas_type_cannot_show_does_not_travel(join, replies):
    job = Job(join, replies, np.float16)
    job.trained = {name: array.astype(np.float16).astype("f4") for name, array in model(1).items()}
    job.publish()
    job.pull()
    job.trained["embedding"] *= 1.00001
    job.publish()
    assert job.pull() < 0.001


def test_tensors_that_are_pulled_one_by_one_get_patches_too(join, replies):
    job = Job(join, replies)
    job.change(0.01)
    job.publish()
    whole = job.state
    for name in "embedding", "attention":
        job.state = {name: whole[name]}
        assert job.pull() < 0.02


def test_dense_change_costs_no_more_than_a_plain_pull(join, replies):
    job = Job(join, replies)
    job.change(1)
    job.publish()
    assert 1 <= job.pull() < 1.001


def test_replica_that_touched_its_tensors_fetches_those_parts_whole(join, replies):
    job = Job(join, replies)
    job.state["attention"][300, 5] += 1
    job.change(0.001)
    job.publish()
    assert 0.05 < job.pull() < 0.2
    job.state = blank()
    assert job.pull() >= 1


@pytest.mark.parametrize(("keep", "least", "most"), [(2, 0.3, 0.5), (3, 0, 0.02)])
def test_replica_that_skipped_a_version_gets_patches_if_its_own_is_kept(
    join, replies, keep, least, most
):
    """Otherwise it is still spared the tensors that have not changed."""
    job = Job(join, replies, keep=keep)
    for _ in range(2):
        job.trained["attention"][::10, ::10] += 64
        job.publish()
    assert least < job.pull() < most


def test_delta_from_a_version_of_an_earlier_trainer_ends_right(join, replies):
    job = Job(join, replies)
    job.publisher.close().wait()
    job.publisher, job.trained, job.version = weights.Publisher(join(), "m"), model(77), 0
    job.publish()
    job.change(0.01)
    job.publish()
    assert job.pull() >= 1
