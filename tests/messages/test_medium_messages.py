"""Messages just past the eager limit, which go eagerly once the receiver has taken one."""

import random

import pytest

import towline
from harness import EAGER, MEDIUM, KiB, MiB, every_path, pattern, same

SIZE = 48 * KiB


def widen(sender, receiver):
    towline.gather([sender.send(pattern(SIZE)), receiver.recv()]).wait()
    sender.flush().wait()  # The credit comes before the answer.


@pytest.mark.parametrize("link", ["shm", "tcp"], indirect=True)
def test_medium_send_needs_no_receive_once_one_has_been_received(pair):
    sender, receiver = pair
    widen(sender, receiver)
    sender.send(pattern(SIZE, 1), timeout=30).wait()
    assert same(receiver.recv().wait().data, pattern(SIZE, 1))


@every_path
def test_medium_messages_keep_their_order_among_others(pair):
    sender, receiver = pair
    widen(sender, receiver)
    rng = random.Random(1)
    sizes = rng.choices([8, EAGER, EAGER + 1, SIZE, MEDIUM, MEDIUM + 1], [3, 1, 3, 3, 2, 1], k=300)
    sends, received = [], 0
    for number, size in enumerate(sizes):
        sends.append(sender.send(pattern(size, number)))
        while received < len(sends) and (rng.random() < 0.6 or len(sends) == len(sizes)):
            assert same(receiver.recv().wait().data, pattern(sizes[received], received))
            received += 1
    towline.gather(sends).wait()


@pytest.mark.parametrize("link", ["shm", "tcp"], indirect=True)
def test_unreceived_medium_messages_leave_room_for_small_ones(link, new_node):
    limit, data = 8 * MiB, pattern(SIZE)
    node = new_node(unexpected_limit=limit)
    sender = new_node().connect(node.listen().address).wait()
    receiver = node.accept().wait()
    widen(sender, receiver)
    sends = []
    for _ in range(2 * limit // SIZE):
        sends.append(sender.send(data, tag=1))
        sender.flush(timeout=30).wait()
    assert SIZE < node.stats()["unexpected_bytes"] <= limit // 2
    sender.send(pattern(EAGER), tag=2, timeout=30).wait()
    assert same(receiver.recv(tag=2).wait().data, pattern(EAGER))
    assert all(same(receiver.recv().wait().data, data) for _ in sends)
    towline.gather(sends).wait()
