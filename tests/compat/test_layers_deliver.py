"""In every layer, what was sent, flushed and closed without an error arrives."""

import asyncio
import contextlib
import gc
import os

import dlslime
import pytest
import starway
import ucp
from dlslime_kit import chunk, url  # noqa: F401
from ucp._libs import ucx_api, utils_test
from ucp_kit import Calls, fresh_worker, link_child, started, until  # noqa: F401

import towline
from harness import LARGE, KiB, eventually, pattern, same

pytestmark = pytest.mark.ours

HOST = "127.0.0.1"
COUNT, SIZE = 24, 16 * KiB  # Together 1.6 s at 2 Mbit/s.
left_open = []


def messages():
    return [pattern(SIZE, seed) for seed in range(COUNT)]


async def hear(parent):
    return await asyncio.to_thread(parent.hear)


class Starway:
    async def listen(self, host):
        self.server = starway.Server()
        return self.server.listen_address()

    async def connect(self, target):
        self.client = starway.Client()
        await self.client.aconnect_address(target)

    async def send(self, data):
        await self.client.asend(data, 1)

    async def recv(self, into):
        await self.server.arecv(into, 0, 0)

    async def flush(self):
        await self.client.aflush()

    async def close(self):
        await self.client.aclose()


class Ucp:
    async def listen(self, host):
        self.accepted = asyncio.Queue()
        self.listener = ucp.create_listener(self.accepted.put_nowait)
        self.ep = None
        return host, self.listener.port

    async def connect(self, target):
        self.ep = await ucp.create_endpoint(*target)

    async def send(self, data):
        await self.ep.send(data)

    async def recv(self, into):
        self.ep = self.ep or await self.accepted.get()
        await self.ep.recv(into)

    async def flush(self):
        await self.ep.flush()

    async def close(self):
        await self.ep.close()


class UcpWorkerFlush(Ucp):
    async def flush(self):
        await ucp.flush()


class Dlslime:
    async def listen(self, host):
        self.store = towline.serve_store(f"{host}:0")
        self.agent = dlslime.PeerAgent(self.store.url.replace("tcp://", "http://"), "receiver")
        self.link = None
        return self.agent.nanoctrl_url

    async def connect(self, target):
        self.agent = dlslime.PeerAgent(target, "sender")
        self.agent.connect_to("receiver").wait()

    async def send(self, data):
        assert self.agent.send("receiver", chunk(data)).wait() == 0

    async def recv(self, into):
        self.link = self.link or self.agent.connect_to("sender").wait()
        assert self.agent.recv("sender", chunk(into)).wait() == 0

    async def close(self):
        self.agent.shutdown()


def receive(parent, layer, host, sizes):
    """Posts no receive until it is told to."""

    async def main():
        end = layer()
        parent.tell(await end.listen(host))
        await hear(parent)
        received = [pattern(size, 99) for size in sizes]
        for into in received:
            await end.recv(into)
        parent.tell(received)
        await hear(parent)

    asyncio.run(main())


def send(parent, layer, target, ending):
    async def main():
        left_open.append(end := layer())
        await end.connect(target)
        for message in messages():
            await end.send(message)
        if ending == "close":
            await end.close()

    asyncio.run(main())


def check_arrival(spawn, layer, ending, address=HOST, hosts=(None, None)):
    receiver = spawn(receive, layer, address, [SIZE] * COUNT, host=hosts[0])
    sender = spawn(send, layer, receiver.hear(), ending, fresh=ending == "exit", host=hosts[1])
    sender.join()
    receiver.tell()
    assert all(same(*both) for both in zip(receiver.hear(), messages(), strict=True))


every_layer = pytest.mark.parametrize("layer", [Starway, Ucp, Dlslime])
layers_that_flush = pytest.mark.parametrize("layer", [Starway, Ucp, UcpWorkerFlush])


@every_layer
@pytest.mark.parametrize("ending", ["close", "end of a forked child"])
def test_messages_can_be_received_after_their_sender_has_gone(link, spawn, layer, ending):
    check_arrival(spawn, layer, ending)


@pytest.fixture
def slow_hosts(network, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setenv("UCXPY_IFNAME", "eth0")
    monkeypatch.setenv("TOWLINE_TOKEN", "slow")

    def slow_hosts(rate):
        hosts = network.two_hosts()
        hosts[1].throttle(rate)
        return hosts

    return slow_hosts


@every_layer
@pytest.mark.parametrize("ending", ["exit", "end of a forked child"])
def test_ending_waits_for_a_slow_link(spawn, slow_hosts, layer, ending):
    check_arrival(spawn, layer, ending, "10.7.0.1", slow_hosts("2mbit"))


def test_active_messages_between_worker_addresses_outlast_a_slow_exit(spawn, slow_hosts):
    sent = messages()[:6]  # Each send finishes at once, and together they take 4 s.

    def worker(parent, sends):
        async def main():
            parent.tell(bytes(ucp.get_worker_address()))
            address = ucp.get_ucx_address_from_buffer(await hear(parent))
            left_open.append(ep := await ucp.create_endpoint_from_worker_address(address))
            parent.tell()
            await hear(parent)
            if not sends:
                return [await ep.am_recv() for _ in sent]
            for message in sent:
                await ep.am_send(message)

        return asyncio.run(main())

    hosts = slow_hosts("200kbit")
    both = [spawn(worker, sends, host=hosts[sends]) for sends in (False, True)]
    for child, address in zip(reversed(both), [child.hear() for child in both], strict=True):
        child.tell(address)
    assert [child.hear() for child in both] == [None, None]
    for child in both:
        child.tell()
    assert all(same(*pair) for pair in zip(both[0].join(), sent, strict=True))


async def flush_a_large_send(end):
    sending = await started(end.send(pattern(LARGE)))
    await end.flush()
    assert not sending.done()
    return sending


@layers_that_flush
async def test_close_waits_for_the_receive_of_a_large_message_that_was_flushed(link, spawn, layer):
    receiver, end = spawn(receive, layer, HOST, [LARGE]), layer()
    await end.connect(receiver.hear())
    sending = await flush_a_large_send(end)
    closing = await started(end.close())
    assert not (await asyncio.wait([closing], timeout=0.1))[0]
    receiver.tell()
    assert same(receiver.hear()[0], pattern(LARGE))
    await asyncio.gather(closing, sending)


async def test_close_fails_if_a_flushed_message_is_never_received(link, spawn, monkeypatch):
    """The receivers must stay alive for the whole timeout, so the layers wait it out together."""

    async def check(end, sending):
        with pytest.raises(Exception, match=r"timed out|Endpoint timeout"):
            await end.close()
        with pytest.raises(Exception, match=r"canceled|closed on this side"):
            await sending

    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "6")
    ends = []
    for layer in Starway, UcpWorkerFlush, Ucp:  # The worker's flush would cover an earlier send.
        receiver, end = spawn(receive, layer, HOST, []), layer()
        await end.connect(receiver.hear())
        ends.append((end, await flush_a_large_send(end)))
    await asyncio.gather(*(check(*pair) for pair in ends))


async def send_to_a_peer_that_dies(spawn, layer):
    receiver, end = spawn(receive, layer, HOST, []), layer()
    await end.connect(receiver.hear())
    receiver.freeze()
    await end.send(pattern(100))
    receiver.kill()
    return end


@layers_that_flush
async def test_flush_reports_a_lost_message_and_the_close_then_succeeds(link, spawn, capfd, layer):
    gc.collect()  # What earlier tests have left may print a loss.
    capfd.readouterr()
    end = await send_to_a_peer_that_dies(spawn, layer)
    if layer is not Starway:
        await until(end.ep.closed)
    with pytest.raises(Exception, match="Connection reset by remote peer"):
        await end.flush()
    await end.close()
    assert "towline:" not in capfd.readouterr().err


async def test_ucps_close_reports_a_lost_message_once(link, spawn):
    end = await send_to_a_peer_that_dies(spawn, Ucp)
    with pytest.raises(ucp.exceptions.UCXConnectionReset):
        await end.close()
    await end.close()


async def test_starways_close_without_a_flush_prints_the_loss(link, spawn, capfd):
    end = await send_to_a_peer_that_dies(spawn, Starway)
    await end.close()
    assert "may lack the last messages" in capfd.readouterr().err


@pytest.mark.parametrize("fresh", [True, False], ids=["exit", "end of a forked child"])
def test_ucp_prints_at_the_end_what_a_lost_peer_lacks(link, spawn, tmp_path, fresh):
    def send_and_leave(parent, target):
        os.dup2(os.open(tmp_path / "stderr", os.O_WRONLY | os.O_CREAT), 2)

        async def main():
            left_open.append(end := Ucp())
            await end.connect(target)
            parent.tell()
            parent.hear()
            await end.send(b"lost")
            parent.tell()
            await until(end.ep.closed)

        asyncio.run(main())

    receiver = spawn(receive, Ucp, HOST, [])
    sender = spawn(send_and_leave, receiver.hear(), fresh=fresh)
    sender.hear()
    receiver.freeze()
    sender.tell()
    sender.hear()
    receiver.kill()
    sender.join()
    assert (tmp_path / "stderr").read_text().count("may lack the last messages") == 1


@pytest.mark.parametrize("call", ["worker flush", "close"])
def test_low_level_ucp_reports_a_lost_message_once(link, spawn, call):
    with contextlib.closing(ucx_api.UCXContext()) as context:
        worker, calls = ucx_api.UCXWorker(context), Calls()
        ep, child = link_child(worker, spawn, lambda parent, *_: parent.hear())
        child.freeze()
        utils_test.blocking_send(worker, ep, b"lost")
        child.kill()
        if call == "close":
            with pytest.raises(ucp.exceptions.UCXConnectionReset):
                ep.close()
        else:
            worker.flush(calls)
            eventually(lambda: worker.progress() or calls)
            assert isinstance(calls[0][1], ucp.exceptions.UCXConnectionReset)
            utils_test.blocking_flush(worker)
        ep.close()


@pytest.mark.parametrize("awaits_notice", [False, True])
def test_dlslimes_shutdown_reports_a_lost_notice_once(link, spawn, url, awaits_notice):  # noqa: F811
    def owner(parent):
        with dlslime.PeerAgent(url, "owner"):
            parent.hear()

    child, agent = spawn(owner), dlslime.PeerAgent(url)
    connection = agent.connect_to("owner").wait()
    notice = awaits_notice and agent.imm_recv("owner")
    child.freeze()
    assert agent.write_with_imm("owner", [], 7).wait() == 0
    child.kill()
    eventually(lambda: not connection.is_connected())
    with pytest.raises(RuntimeError, match="may lack the last messages"):
        agent.shutdown()
    assert not notice or notice.wait() == 403
    agent.shutdown()
