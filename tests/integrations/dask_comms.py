"""Dask's comms over towline://. test_dask.py runs these tests, on a host of their own."""

import asyncio
import errno
import gc
import ipaddress

import numpy as np
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import to_serialize

from harness import LARGE, MiB, only, pattern, same, within
from towline import _dask

ANYWHERE = "towline://127.0.0.1:0"


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setenv("TOWLINE_TOKEN", "dask")
    _dask.calling_node.cache_clear()
    yield
    _dask.calling_node.cache_clear()


def with_comms(body):
    """Awaits body(caller, called), the ends of a connection whose listener has stopped."""

    async def main():
        accepted = asyncio.Queue()
        async with listen(ANYWHERE, accepted.put) as listener:
            caller, called = await connect(listener.contact_address), await accepted.get()
        try:
            await body(caller, called)
        finally:
            await asyncio.gather(caller.close(), called.close())

    asyncio.run(main())


async def carried(sender, receiver, message):
    return (await asyncio.gather(sender.write(message), receiver.read()))[1]


def test_frames_of_every_size_arrive_in_order_writable_and_aligned(link):
    arrays = [pattern(size, size) for size in (LARGE, 0, 1, _dask.LARGE, _dask.LARGE - 1, 8 * MiB)]
    arrays += [np.arange(1e6).reshape(1000, -1).T, np.arange(1e5)[::3], np.arange(3.0)]

    async def body(caller, called):
        assert caller.extra_info["transports"][0][0] == link
        assert caller.peer_address == called.local_address
        for sender, receiver in (caller, called), (called, caller):
            got = await carried(sender, receiver, {"data": [to_serialize(a) for a in arrays]})
            for received, sent in zip(got["data"], arrays, strict=True):
                np.testing.assert_array_equal(received, sent, strict=True)
                assert received.flags.writeable
                assert received.flags.aligned

    with_comms(body)


@only("shm")
def test_array_above_dasks_shard_size_is_copied_by_the_link_alone(link, monkeypatch):
    array, seen = pattern(65 * MiB), []

    def spy(name, frames_at):
        def note(*args, **options):
            largest = max(args[frames_at], key=len)
            seen.append(np.frombuffer(largest, np.uint8))
            return real(*args, **options)

        real = getattr(_dask, name)
        monkeypatch.setattr(_dask, name, note)

    async def body(caller, called):
        spy("send_frames", 1)
        spy("from_frames", 0)
        got = (await carried(caller, called, {"data": to_serialize(array)}))["data"]
        assert same(got, array)
        assert [frame.ctypes.data for frame in seen] == [array.ctypes.data, got.ctypes.data]

    with_comms(body)


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_what_was_written_is_read_before_the_end_is_reported(link, ending):
    async def body(caller, called):
        await caller.write({"last": "words"})
        if ending == "close":
            await caller.close()
        else:
            caller.abort()
        assert caller.closed()
        assert not called.closed()
        assert await called.read() == {"last": "words"}
        for comm in called, caller:
            with pytest.raises(CommClosedError):
                await comm.read()
            with pytest.raises(CommClosedError):
                await comm.write({})
            assert comm.closed()

    with_comms(body)


def test_write_that_finds_the_peer_gone_leaves_its_last_words_readable(link):
    async def body(caller, called):
        await caller.write({"last": "words"})
        await caller.close()
        await called._peer.closed()
        with pytest.raises(CommClosedError):
            await called.write({})
        assert await called.read() == {"last": "words"}
        assert called.closed()

    with_comms(body)


@only("shm")
def test_listener_gives_its_bound_address_and_turns_callers_away_when_it_stops(link, new_node):
    async def main():
        listener = await listen("towline://localhost:0", print)
        host, port = listener.get_host_port()
        assert ipaddress.ip_address(host).is_loopback
        caller = new_node().connect((host, port)).wait()  # The listener's task has not run yet.
        listener.stop()
        await caller.closed(timeout=60)

    asyncio.run(main())


def large(seed):
    return {"data": to_serialize(pattern(LARGE, seed))}


@pytest.mark.parametrize("ending", ["close", "abort", "drop"])
def test_large_writes_do_not_wait_for_their_reader_and_outlast_the_end(link, ending):
    async def main():
        accepted = asyncio.Queue()
        async with listen(ANYWHERE, accepted.put) as listener:
            writer, reader = await connect(listener.contact_address), await accepted.get()
        for seed in range(3):
            await writer.write(large(seed))
        closing = asyncio.create_task(writer.close() if ending == "close" else asyncio.sleep(0))
        if ending == "abort":
            writer.abort()
        await asyncio.sleep(0)
        assert writer.closed() is (ending != "drop")
        del writer
        gc.collect()
        for seed in range(3):
            assert same((await reader.read())["data"], pattern(LARGE, seed))
        await closing
        with pytest.raises(CommClosedError):
            await reader.read()

    asyncio.run(main())


def test_close_waits_for_no_read_and_the_arrays_are_then_free(link):
    crumbs = [pattern(1000, seed) for seed in range(200)]  # These make the head a large message.

    async def body(writer, reader):
        arrays = [pattern(4 * MiB, seed) for seed in range(3)]
        for array in arrays:
            await writer.write({"data": to_serialize(array)})
        await writer.write({"data": [to_serialize(crumb) for crumb in crumbs]})
        await asyncio.wait_for(writer.close(), 60)
        for array in arrays:
            array[:] = 0
        for seed in range(3):
            assert same((await reader.read())["data"], pattern(4 * MiB, seed))
            assert not reader.closed()
        assert all(map(same, (await reader.read())["data"], crumbs))
        with pytest.raises(CommClosedError):
            await reader.read()

    with_comms(body)


def test_close_waits_for_reads_until_the_rest_can_be_read_ahead(link, monkeypatch):
    monkeypatch.setattr(_dask, "READ_AHEAD", LARGE * 3 // 2)

    async def body(writer, reader):
        for seed in range(3):
            await writer.write(large(seed))
        closing = asyncio.create_task(writer.close())
        for seed in range(3):
            if seed < 2:
                assert not (await asyncio.wait([closing], timeout=0.1))[0]
            else:
                await asyncio.wait_for(closing, 60)
            assert same((await reader.read())["data"], pattern(LARGE, seed))

    with_comms(body)


@pytest.mark.parametrize("writers", [1, 2])
def test_both_sides_can_close_with_large_writes_unread(link, writers, monkeypatch):
    monkeypatch.setattr(_dask, "READ_AHEAD", 1)
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "600")

    async def body(*comms):
        for comm in comms[:writers]:
            await comm.write(large(0))

    with within(60):
        with_comms(body)


def test_read_that_is_cancelled_closes_the_comm(link):
    async def body(caller, called):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(caller.read(), 0.01)
        assert caller.closed()
        with pytest.raises(CommClosedError):
            await called.read()

    with_comms(body)


def run_out():
    raise EOFError


@only("shm")
def test_message_that_ends_too_soon_for_its_deserializer_closes_the_comm(link):
    class Truncated:
        def __reduce__(self):
            return run_out, ()

    async def body(caller, called):
        await caller.write({"data": to_serialize(Truncated())})
        with pytest.raises(CommClosedError, match="cut short"):
            await called.read()
        assert called.closed()

    with_comms(body)


@pytest.mark.parametrize("size", [1, LARGE])
@pytest.mark.parametrize("read", [False, True])
def test_close_reports_a_lost_write_unless_a_read_has(link, connected, read, size):
    async def main():
        peer, other = connected()
        comm = _dask.Comm(peer, deserialize=True)
        other.freeze()
        await comm.write({"lost": bytes(size)})
        other.kill()
        with pytest.raises(CommClosedError, match="is lost"):
            await (comm.read() if read else comm.close())
        await comm.close()

    asyncio.run(main())


@only("shm")
def test_comm_that_nobody_keeps_is_closed(link):
    async def main():
        accepted = asyncio.Queue()
        async with listen(ANYWHERE, accepted.put) as listener:
            await connect(listener.contact_address)
            gc.collect()
            with pytest.raises(CommClosedError):
                await (await accepted.get()).read()

    asyncio.run(main())


@only("tcp")
def test_nothing_is_unpickled_for_a_peer_that_is_not_trusted(link, monkeypatch, new_node, caplog):
    monkeypatch.delenv("TOWLINE_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", "/dev/null")
    monkeypatch.setenv("TOWLINE_ALLOW_ANYONE", "1")

    async def main():
        handled = []
        async with listen(ANYWHERE, handled.append) as listener:
            with pytest.raises(OSError, match="Set the same TOWLINE_TOKEN"):
                await connect(listener.contact_address)
            stranger = await new_node().connect(listener.get_host_port())
            await stranger.closed()
            assert stranger.probe() is None
        assert not handled
        assert "not trusted" in caplog.text

    asyncio.run(main())


@only("shm")
def test_wrong_token_taken_port_and_required_encryption_are_reported_at_once(link, monkeypatch):
    async def main():
        async with listen(ANYWHERE, print) as listener:
            monkeypatch.setenv("TOWLINE_TOKEN", "another")
            with pytest.raises(CommClosedError, match="token"):
                await connect(listener.contact_address, timeout=600)
            with pytest.raises(OSError, match="in use") as failure:
                await listen(listener.contact_address, print)
            assert failure.value.errno == errno.EADDRINUSE
            with pytest.raises(RuntimeError, match="use tls://"):
                await connect(listener.contact_address, require_encryption=True)
        with pytest.raises(RuntimeError, match="use tls://"):
            listen(ANYWHERE, print, require_encryption=True)

    asyncio.run(main())
