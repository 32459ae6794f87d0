"""`ucp`: buffers, tags, objects and active messages, with asyncio."""

import array
import asyncio
import inspect
import struct

import numpy as np
import pytest
import ucp
from ucp._libs import utils_test
from ucp.exceptions import UCXMsgTruncated
from ucp_kit import (  # noqa: F401
    SIZES,
    connect,
    connect_child,
    each_transport,
    fresh_worker,
    heard,
    received,
    started,
    until,
)

from harness import MiB, pattern, same


@pytest.mark.usefixtures("each_transport")
async def test_every_size_is_echoed_by_another_process(spawn):
    async def echo(parent, ep):
        for size in SIZES:
            await ep.send(await received(ep, size))
            await ep.am_send(await ep.am_recv())
        await heard(parent)

    ep, child = await connect_child(spawn, echo)
    for size in SIZES:
        await ep.send(pattern(size))
        assert same(await received(ep, size), pattern(size))
        await ep.am_send(pattern(size, 1))
        assert await ep.am_recv() == bytearray(pattern(size, 1))
    child.tell()


@pytest.mark.parametrize(
    "sent",
    [
        np.arange(12.0).reshape(3, 4),
        np.asfortranarray(np.arange(12, dtype=np.int16).reshape(3, 4)),
        np.array(1.5 + 2j),
        np.zeros((0, 3)),
        np.array([(1, 2.5)], "u1,f8"),
        pytest.param(np.array(["2020-02-29"], "datetime64[D]"), marks=pytest.mark.ours),
        pytest.param(np.arange(6).reshape(2, 3).T.astype("m8[s]"), marks=pytest.mark.ours),
    ],
    ids=lambda sent: f"{sent.dtype}{sent.shape}",
)
async def test_any_contiguous_array_travels_in_its_own_order(sent):
    client, server = await connect()
    await client.send(sent)
    await client.send(sent)
    await server.recv(into := np.zeros_like(sent))
    assert np.array_equal(into, sent)
    assert await received(server, sent.nbytes) == sent.tobytes("A")


@pytest.mark.usefixtures("each_transport")
@pytest.mark.parametrize("threshold", ["inf", "2M", "intra:1025kb,inter:8k"])
async def test_send_below_the_threshold_needs_no_receive_and_frees_its_buffer(threshold):
    ucp.init({"RNDV_THRESH": threshold})
    client, server = await connect()
    for seed, ep in enumerate([client, server]):
        await ep.send(data := pattern(MiB, seed))
        data[:] = 0
    utils_test.blocking_send(client._ctx.worker, client._ep, pattern(MiB, 2), tag=5)
    await client.send(b"behind")
    assert same(await received(client, MiB), pattern(MiB, 1))
    closing = await started(client.close())
    assert same(await received(server, MiB), pattern(MiB, 0))
    assert await received(server, 6) == b"behind"
    await ucp.recv(into := bytearray(MiB), 5)
    assert same(into, pattern(MiB, 2))
    await closing


@pytest.mark.ours
@pytest.mark.parametrize("why", ["threshold", "copies"])
async def test_send_waits_for_its_receive_at_the_threshold_or_past_the_limit(monkeypatch, why):
    monkeypatch.setattr("ucp._libs._worker_state._MOST_COPIED", (2 if why == "copies" else 9) * MiB)
    ucp.init({"RNDV_THRESH": "2M" if why == "threshold" else "inf"})
    client, server = await connect()
    with pytest.raises(ValueError, match="Python objects"):
        await client.send(np.empty(10_000, object))
    await client.send(pattern(MiB))
    sending = await started(client.send(pattern(2 * MiB)))
    await client.flush()
    assert not (await asyncio.wait([sending], timeout=0.05))[0]
    for size in MiB, 2 * MiB:
        assert same(await received(server, size), pattern(size))
    await sending


@pytest.mark.ours
@pytest.mark.usefixtures("each_transport")
async def test_close_reports_an_early_send_whose_receiver_has_died(spawn):
    async def idle(parent, ep):
        await heard(parent)

    ucp.init({"RNDV_THRESH": "inf"})
    ep, child = await connect_child(spawn, idle)
    await ep.send(pattern(MiB))
    child.kill()
    await until(ep.closed)
    with pytest.raises(ucp.exceptions.UCXConnectionReset):
        await ep.close()


async def test_other_buffers_count_in_bytes():
    client, server = await connect()
    await client.send(array.array("i", [1, 2, 3]))
    await server.recv(memoryview(into := array.array("i", [0] * 3)))
    assert list(into) == [1, 2, 3]


async def test_strided_and_read_only_buffers_are_refused():
    client, _server = await connect()
    strided = np.zeros(8)[::2]
    frozen = np.frombuffer(b"abcd", np.uint8)
    for call in client.send, client.recv, client.am_send:
        with pytest.raises(ValueError):
            await call(strided)
    for destination in b"abcd", frozen:
        with pytest.raises(ValueError):
            await client.recv(destination)
        with pytest.raises(ValueError):
            await ucp.recv(destination, 1)


async def test_receive_wants_the_exact_size():
    client, server = await connect()
    for message in b"short", b"far too long", b"just so.":
        await client.send(message)
    with pytest.raises(UCXMsgTruncated, match=r"length mismatch: 5 \(got\) != 8 \(expected\)"):
        await server.recv(np.zeros(1))
    with pytest.raises(ucp.UCXError, match="Message truncated"):
        await server.recv(np.zeros(1))
    assert await received(server, 8) == b"just so."


async def test_worker_receive_wants_the_exact_size():
    client, _server = await connect()
    for message in b"a", b"abc":
        await client.send(message, tag=1, force_tag=True)
    with pytest.raises(UCXMsgTruncated, match=r"1 \(got\) != 2 \(expected\)"):
        await ucp.recv(bytearray(2), 1)
    with pytest.raises(ucp.UCXError, match="Message truncated"):
        await ucp.recv(bytearray(2), 1)


async def test_private_tags_keep_connections_and_directions_apart():
    ends = [*await connect(), *await connect()]
    for number, ep in enumerate(ends):
        await ep.send(bytes([number]))
        await ep.send(bytes([number + 10]), tag=5)
    for number, ep in reversed(list(enumerate(ends))):
        assert await received(ep, 1, tag=5) == bytes([(number ^ 1) + 10])
        assert await received(ep, 1) == bytes([number ^ 1])


async def test_any_hashable_is_a_tag_that_matches_only_its_equal():
    tags = [None, 0, 1, -3, 2**70, 2.5, "a", (1, "a"), frozenset({1, 2}), object()]
    client, server = await connect()
    for number, tag in enumerate([*tags, np.int32(9)]):
        await client.send(bytes([number]), tag=tag)
    for number, tag in reversed(list(enumerate([*tags, 9]))):
        assert await received(server, 1, tag=tag) == bytes([number])
    with pytest.raises(TypeError):
        await client.send(b"", tag=[])


@pytest.mark.ours
async def test_text_tags_match_across_processes(spawn):
    tags = ["left", b"right", ("step", None, 3), frozenset("abc")]

    async def send(parent, ep):
        for number, tag in enumerate(tags):
            await ep.send(bytes([number]), tag=tag)

    ep, _ = await connect_child(spawn, send, fresh=True, env={"PYTHONHASHSEED": "7"})
    for number, tag in reversed(list(enumerate(tags))):
        assert await received(ep, 1, tag=tag) == bytes([number])


@pytest.mark.parametrize("tag", [0, 1, 2, 2**63, 2**64 - 1])
async def test_raw_tags_match_on_the_worker_in_the_order_sent(tag):
    (client, _server), (stranger, _other) = await connect(), await connect()
    await client.am_send(b"not tagged")
    for number in range(4):
        await client.send(bytes([number]), tag=tag, force_tag=True)
    for number in 0, 2:
        assert await received(stranger, 1, tag=tag, force_tag=True) == bytes([number])
        await ucp.recv(into := bytearray(1), tag)
        assert into == bytes([number + 1])


async def test_awaited_methods_are_coroutines():
    client, server = await connect()
    for name in ["send", "recv", "send_obj", "recv_obj", "am_send", "am_recv", "close", "flush"]:
        assert inspect.iscoroutinefunction(getattr(client, name))
    intos = [bytearray(1) for _ in range(100)]
    receives = [asyncio.create_task(server.recv(into)) for into in intos]
    await asyncio.gather(*(client.send(bytes([number])) for number in range(100)), *receives)
    assert b"".join(intos) == bytes(range(100))


async def test_object_is_a_size_and_then_the_buffer():
    client, server = await connect()
    for tag in None, None, "numbers":
        await client.send_obj(np.arange(3), tag=tag)
    assert await received(server, 8) == struct.pack("Q", 24)
    assert await received(server, 24) == np.arange(3).tobytes()
    made = await server.recv_obj(tag="numbers", allocator=lambda size: np.empty(size // 8, int))
    assert made.tolist() == [0, 1, 2]
    plain = await server.recv_obj()
    assert (type(plain), plain) == (bytearray, np.arange(3).tobytes())
    with pytest.raises(TypeError):
        await client.send_obj({"not": "a buffer"})


async def test_active_messages_queue_on_their_endpoint_in_the_allocators_objects():
    ucp.register_am_allocator(lambda size: np.empty(size, np.uint8), "host")
    ucp.register_am_allocator(print, "cuda")
    (first, first_end), (second, second_end) = await connect(), await connect()
    await first.am_send(pattern(2 << 20))  # It ends though nobody has asked for it.
    await second.am_send(b"two")
    for ep, expected in (second_end, b"two"), (first_end, pattern(2 << 20)):
        message = await ep.am_recv()
        assert type(message) is np.ndarray
        assert same(message, expected)
    with pytest.raises(ucp.UCXError):
        ucp.register_am_allocator(bytearray, "tape")


@pytest.mark.ours
async def test_cancelled_receives_lose_no_message():
    client, server = await connect()
    given_up = [await started(server.am_recv()), await started(received(server, 1))]
    waiting = [await started(server.am_recv()) for _ in range(2)]
    for task in given_up:
        task.cancel()
    for message in b"1", b"2":
        await client.am_send(message)
    await client.send(b"3")
    assert await asyncio.gather(*waiting, received(server, 1)) == [b"1", b"2", b"3"]
    assert all(task.cancelled() for task in given_up)


@pytest.mark.ours
@pytest.mark.parametrize(
    "allocator",
    [lambda size: 1 / 0, lambda size: bytearray(1), bytes, lambda size: np.empty(size, object)],
)
async def test_failing_allocator_costs_only_its_message(allocator):
    client, server = await connect()
    ucp.register_am_allocator(allocator, "host")
    await client.am_send(pattern(1 << 20))
    with pytest.raises(ucp.UCXError, match="allocator failed"):
        await server.am_recv()
    ucp.register_am_allocator(bytearray, "host")
    await client.am_send(b"next")
    assert await server.am_recv() == b"next"


@pytest.mark.ours
async def test_endpoints_work_in_uvloop(spawn):
    def main(parent):
        import uvloop

        async def exchange():
            client, server = await connect()
            await client.am_send(b"abc")
            await client.close()
            await until(server.closed)
            return await server.am_recv()

        return uvloop.run(exchange())

    assert spawn(main).join() == b"abc"


@pytest.mark.ours
async def test_active_message_that_its_sender_takes_back_leaves_no_trace(spawn):
    async def send(parent, ep):
        parent.hear()
        sending = await started(ep.am_send(pattern(1 << 20)))
        parent.tell()
        parent.hear()
        sending.cancel()
        await asyncio.wait([sending])
        await ep.am_send(b"short")
        await ep.flush()
        parent.tell()

    def allocate(size):
        if size > 5:
            child.tell()
            child.hear()
        return bytearray(size)

    ucp.register_am_allocator(allocate, "host")
    ep, child = await connect_child(spawn, send)
    child.tell()
    child.hear()
    assert await ep.am_recv() == b"short"


@pytest.mark.ours
def test_tasks_share_an_endpoints_active_messages_in_one_loop_after_another():
    async def exchange():
        waiting = [await started(server.am_recv()) for _ in range(2)]
        for message in b"1", b"2":
            await client.am_send(message)
        return await asyncio.gather(*waiting)

    client, server = asyncio.run(connect())
    assert [asyncio.run(exchange()) for _ in range(2)] == [[b"1", b"2"]] * 2
