"""Messages and calls with GPU memory at either end."""

import asyncio
import itertools

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    each_protocol,
    every_path,
    fetch,
    gpu_bytes,
    holds,
    main_paths,
    on_gpu,
    place,
    stand_in,
    warm_up,
    zeros,
)

import towline
from harness import EAGER, LARGE, MiB, eventually, only, outcome, pattern, small_and_large

KINDS = ["host", "gpu", "pieces", "mixed"]


def echo(side, where, size):
    buffer = place(where, zeros(size))
    side.peer.recv(buffer).wait()
    assert holds(buffer, pattern(size))
    side.peer.send(buffer).wait()


def round_trip(peer, other, here, there, size):
    other.start(echo, there, size)
    into = place(here, zeros(size + 3))
    peer.send(place(here, pattern(size))).wait()
    assert peer.recv(into).wait().size == size
    other.hear()
    assert holds(into, np.append(pattern(size), zeros(3))), (here, there, size)


def settle(peer, other):
    """Gives both sides every chance to go on."""
    for _ in range(5):
        peer.send(b"", tag=99).wait()
        other.run(lambda side: side.peer.send(side.peer.recv(tag=99).wait().data, tag=99).wait())
        peer.recv(tag=99).wait()


@every_path
def test_any_mix_of_memory_arrives(connected):
    peer, other = connected()
    for here, there in itertools.combinations_with_replacement(KINDS, 2):
        for size in 1, EAGER, EAGER + 1, *[2 * MiB + 1] * (here != there):
            round_trip(peer, other, here, there, size)


@main_paths
def test_long_message_takes_the_expected_way(link, node, connected):
    peer, other = connected()
    size = (65 if link == "ipc" else 9) * MiB + 1
    round_trip(peer, other, "gpu", "gpu", size)
    expected = (0, 2 * size) if link == "ipc" else (2 * size, 0)
    # A sender counts a chunk once the link has let go of it, which may be after the send's end.
    eventually(lambda: min(gpu_bytes(node), other.run(lambda s: gpu_bytes(s.node))) >= 2 * size)
    for stats in node.stats(), other.run(lambda side: side.node.stats()):
        assert (stats["gpu_staged_bytes"], stats["gpu_ipc_bytes"]) == expected


@main_paths
def test_many_messages_cross_both_ways_in_order(connected):
    def exchange(peer):
        sizes = [100, LARGE, 50_000, 3 * MiB, 1] * 3
        intos = [place(KINDS[n % 4], zeros(size)) for n, size in enumerate(sizes)]
        outs = [place(KINDS[n % 3], pattern(size, n)) for n, size in enumerate(sizes)]
        towline.gather([*map(peer.send, outs), *map(peer.recv, intos)]).wait()
        assert all(holds(into, pattern(sizes[n], n)) for n, into in enumerate(intos))

    peer, other = connected()
    other.start(lambda side: exchange(side.peer))
    exchange(peer)
    other.hear()


@only("ipc")
@small_and_large
@each_protocol
def test_send_waits_for_its_stream_and_keeps_its_place(connected, wrap, size):
    def receive(side):
        first = Memory(size)
        second = towline.gather([side.peer.recv(first), side.peer.recv()]).wait()[1]
        assert holds(first, pattern(size)) and bytes(second.data) == b"second"

    peer, other = connected()
    warm_up(peer, other)
    memory, result = on_gpu(zeros(size)), on_gpu(pattern(size))
    other.start(receive)
    with Stream() as stream:
        stream.copy(memory, result)
        sent = peer.send(wrap(memory, stream))
        peer.send(b"second")
        assert outcome(peer.closed(timeout=0.02)) and not sent.done()
    sent.wait()
    other.hear()


@main_paths
@small_and_large
def test_receive_waits_for_its_stream_and_holds_up_nothing_else(connected, size):
    peer, other = connected()
    warm_up(peer, other)
    memory, reader, later = on_gpu(pattern(size, 1)), Memory(size), Memory(LARGE)
    with Stream() as stream:
        stream.copy(reader, memory)
        received = peer.recv(Interface(memory, stream), tag=1)
        other.run(lambda side: side.peer.send(on_gpu(pattern(size, 2)), tag=1) and None)
        other.run(lambda side: side.peer.send(on_gpu(pattern(LARGE)), tag=2) and None)
        peer.recv(later, tag=2).wait()
        settle(peer, other)
        assert not received.done()
    received.wait()
    assert holds(reader, pattern(size, 1)) and holds(memory, pattern(size, 2))


@only("shm")
@small_and_large
def test_send_that_waits_for_its_stream_can_be_cancelled(pair, size):
    memory = Memory(size)
    with Stream() as stream:
        assert outcome(pair[0].send(Interface(memory, stream), timeout=0.01)) is towline.Timeout
        pair[0].send(b"next").wait()
        assert bytes(pair[1].recv().wait().data) == b"next"


@only("shm")
@small_and_large
def test_receive_that_fails_leaves_buffer_and_message(pair, size):
    memory = on_gpu(zeros(size))
    assert outcome(pair[1].recv(memory, timeout=0)) is towline.Timeout
    sent = pair[0].send(on_gpu(pattern(size)))
    assert outcome(pair[1].recv(memory[1:])) is towline.Truncated
    assert holds(memory, zeros(size))
    towline.gather([pair[1].recv(memory), sent]).wait()
    assert holds(memory, pattern(size))


@only("shm")
@small_and_large
def test_message_of_a_task_cancelled_too_late_is_put_back(pair, size):
    async def wait(op):
        await op

    async def main():
        received = pair[1].recv(place("mixed", zeros(size)))
        task = asyncio.create_task(wait(received))
        await asyncio.sleep(0)
        pair[0].send(pattern(size)).wait()
        eventually(received.done, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert holds((await pair[1].recv(Memory(size), timeout=30)).data, pattern(size))

    asyncio.run(main())


@only("shm")
def test_closing_a_node_ends_a_receive_that_waits_for_its_stream(node, pair):
    memory = on_gpu(zeros(8))
    with Stream() as stream:
        received = pair[0].recv(Interface(memory, stream))
        pair[1].send(pattern(8)).wait()
        pair[1].flush().wait()
        node.close().wait()
        assert outcome(received) is towline.Closed
    assert holds(memory, zeros(8))


@only("shm")
def test_message_of_a_peer_that_has_left_reaches_the_gpu(pair):
    pair[1].send(pattern(8)).wait()
    pair[1].close().wait()
    memory = Memory(8)
    with Stream() as stream:
        received = pair[0].recv(Interface(memory, stream))
    assert received.wait().size == 8 and holds(memory, pattern(8))


@main_paths
@pytest.mark.parametrize("ending", ["kill", "abort"])
@pytest.mark.parametrize("sending", [False, True], ids=["recv", "send"])
def test_buffer_is_left_alone_once_a_broken_transfer_has_ended(
    link, node, connected, ending, sending
):
    size = (96 if link == "ipc" else 32) * MiB

    def start(side):
        side.memory = Memory(size)
        if not sending:
            side.memory.store(np.ones(size, np.uint8))
        side.op = side.peer.recv(side.memory) if sending else side.peer.send(side.memory)

    peer, other = connected()
    other.run(start)
    memory = Memory(size)
    op = peer.send(memory) if sending else peer.recv(memory)
    eventually(lambda: gpu_bytes(node), 60)
    other.kill() if ending == "kill" else peer.close(abort=True)
    ended = outcome(op)
    assert ended in (None, towline.PeerLost if ending == "kill" else towline.Closed)
    if ended is None and not sending:
        assert fetch(memory).all()
    del memory, op  # The stand-in crashes a copy that still has the address.
    round_trip(*connected(), "gpu", "gpu", LARGE)


@only("ipc")
def test_receiver_that_was_given_up_on_takes_nothing_from_the_reused_share(node, connected):
    size = 17 * MiB

    def start(side):
        side.op = side.peer.recv(Memory(size))

    peer, other = connected()
    warm_up(peer, other)
    other.run(start)
    memory = on_gpu(np.ones(size, np.uint8))
    with Stream() as stream:
        sent = peer.send(Interface(memory, stream))
        settle(peer, other)
        other.freeze()
    assert outcome(peer.closed(timeout=0.2))  # Meanwhile it is told of both chunks.
    peer.close(abort=True).wait()
    assert outcome(sent) is towline.Closed
    round_trip(*connected(), "gpu", "gpu", 16 * MiB)
    other.thaw()
    assert other.run(lambda side: outcome(side.op)) is towline.PeerLost


@stand_in
@pytest.mark.parametrize("link", ["ipc", "shm"], indirect=True)
def test_small_pieces_cost_few_driver_calls_and_bounded_memory(connected):
    peer, other = connected()
    warm_up(peer, other)
    memory, pieces = on_gpu(pattern(4 * MiB)), 5000
    buffer = [memory[800 * n : 800 * n + 400] for n in range(pieces)]
    calls, pinned = count("calls"), count("pinned_bytes")
    other.start(lambda side: side.peer.recv(Memory(400 * pieces)).wait().data.fetch())
    peer.send(buffer).wait()
    assert count("calls") - calls < 30
    assert holds(other.hear(), pattern(800 * pieces).reshape(-1, 800)[:, :400].copy())
    round_trip(peer, other, "gpu", "gpu", 20 * MiB)
    assert count("pinned_bytes") - pinned <= 17 * MiB


@stand_in
@only("ipc")
@pytest.mark.parametrize("lack", ["export", "import", "compiler"])
def test_what_the_driver_cannot_do_is_done_another_way(node, connected, lack):
    peer, other = connected(env={"STAND_IN_LACKS": lack})
    for _ in range(2):
        round_trip(peer, other, "pieces", "pieces", LARGE)
    assert (node.stats()["gpu_staged_bytes"] > 0) == (lack != "compiler")


@stand_in
@only("ipc")
def test_share_is_mapped_once_and_unmapped_without_holding_up_the_node(connected):
    peer, other = connected()
    eventually(lambda: count("imports") == 0, 30)
    with Stream():  # To unmap waits for it, also if the mapping expires between two messages.
        for _ in range(3):
            round_trip(peer, other, "gpu", "gpu", 100_000)  # Too few to lend.
        other.kill()
        assert outcome(peer.recv()) is towline.PeerLost
        peer.closed().wait()
        assert count("imports") == 1
    eventually(lambda: count("imports") == 0, 30)


@stand_in
@only("shm")
@small_and_large
@pytest.mark.parametrize(
    ("fault", "text"), [("short", "CUDA_ERROR_INVALID_VALUE"), ("pinning", "out of memory")]
)
def test_failure_of_the_gpu_ends_the_send_and_says_why(connected, size, fault, text):
    def send(side):
        array = Interface(Memory(size - (fault == "short")), shape=(size,))
        with pytest.raises(towline.PeerLost, match=text):
            side.peer.send(array).wait()

    peer, other = connected(env={"STAND_IN_LACKS": fault})
    received = peer.recv()
    other.run(send)
    assert outcome(received) is towline.PeerLost


@main_paths
@small_and_large
def test_call_and_reply_come_from_the_gpu(connected, size):
    def serve(side):
        side.node.serve("flip", lambda request: on_gpu(~np.asarray(request.data)))

    peer, other = connected()
    warm_up(peer, other)
    other.run(serve)
    memory, result = on_gpu(zeros(size)), on_gpu(pattern(size))
    with Stream() as stream:
        stream.copy(memory, result)
        called = peer.call("flip", Interface(memory, stream))
        settle(peer, other)
    assert holds(np.asarray(called.wait()), ~pattern(size))


@main_paths
def test_pieces_may_be_allocations_that_adjoin(connected):
    peer, other = connected()
    halves = [on_gpu(half) for half in np.split(pattern(4 * MiB), 2)]
    other.start(lambda side: side.peer.recv(Memory(4 * MiB)).wait().data.fetch())
    peer.send([halves[0][MiB:], halves[1]]).wait()
    assert holds(other.hear()[: 3 * MiB], pattern(4 * MiB)[MiB:])
