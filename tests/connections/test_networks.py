"""Wherever a plain TCP connection to one port works, towline works."""

import array
import asyncio
import fcntl
import os
import resource
import signal
import socket
import struct
import time

import numpy as np
import pytest

import towline
from harness import LARGE, MiB, eventually, only, pattern, require, same, within
from harness.confinement import drop_root, forbid_socket_family
from harness.proxy import Proxy
from harness.system import reserved
from towline import actors


def serve(side):
    """Echoes messages until an empty one, with a region exposed."""
    region = side.node.expose("bytes", pattern(2 * MiB))
    peer = side.node.accept().wait()
    while (message := peer.recv().wait()).size:
        peer.send(message.data).wait()
    region.close().wait()


def use(side, sizes):
    for size in sizes:
        side.peer.send(pattern(size)).wait()
        assert same(side.peer.recv().wait().data, pattern(size))
    read = bytearray(min(max(sizes), 2 * MiB))
    side.peer.region("bytes").wait().read(read).wait()
    assert same(read, pattern(2 * MiB)[: len(read)])
    side.peer.send(b"").wait()
    return side.peer.transports


def exchange(server, client, sizes=(8, LARGE, 4 * MiB)):
    server.start(serve)
    transports = client.run(use, sizes)
    server.hear()
    return transports


def listen(server, address=":7000"):
    return server.run(lambda side: side.node.listen(address).address)


def address_of(server):
    return server.run(lambda side: side.node.address)


either_way = pytest.mark.parametrize("target", [listen, address_of])


@either_way
def test_caller_behind_nat(network, remote, target):
    inner, _, outer = network.behind_nat()
    server = remote(host=outer)
    assert exchange(server, remote(target(server), host=inner)) == [("tcp", "in0")]


@either_way
def test_node_behind_a_published_port(network, remote, target):
    inner, router, outer = network.behind_nat()
    router.publish(30000, 7000)
    server = remote(host=inner, port=7000, advertise="10.7.0.1:30000")
    assert exchange(server, remote(target(server), host=outer)) == [("tcp", "eth0")]


def test_listener_and_address_share_the_one_port_that_a_firewall_admits(network, remote):
    a, b = network.two_hosts()
    a.admit_only(7000)
    server = remote(host=a, env={"TOWLINE_PORT": "7000"})
    for target in listen(server, ":0"), address_of(server):
        exchange(server, remote(target, host=b))


def test_all_traffic_takes_the_proxy_that_a_node_advertises(remote):
    with Proxy() as proxy:
        server = remote(transports="tcp", advertise=f"localhost:{proxy.port}")
        with reserved() as address:
            proxy.target = int(address.rpartition(":")[2])
            assert listen(server, address) == f"localhost:{proxy.port}"
        client = remote(address_of(server))
        exchange(server, client, [100] * 1000 + [4 * MiB] * 2)
        assert sum(each.passed for each in proxy.connections) > 18 * MiB + 200_000
        client.run(lambda side: side.node.close().wait())


def on_a_bridge(network, a, b):
    a.run("ip address flush dev eth0")
    a.run("ip link add br0 type bridge")
    a.run("ip link set eth0 master br0")
    a.configure("br0", "10.7.0.1/24")
    eventually(lambda: "state UP" in a.run("ip link show br0"))
    return "10.7.0.1"


def with_replies_by_another_interface(network, a, b):
    network.cable(a, "10.8.0.1/24", b, "10.8.0.2/24", "eth1")
    a.run("ip route add 10.7.0.2/32 via 10.8.0.2")
    for device in "all", "eth0", "eth1":
        for host in a, b:
            host.run(f"sh -c 'echo 0 >/proc/sys/net/ipv4/conf/{device}/rp_filter'")
    return "10.7.0.1"


def on_loopback_with_two_routes(network, a, b):
    network.cable(a, "10.8.0.1/24", b, "10.8.0.2/24", "eth1")
    a.run("ip address add 10.9.9.9/32 dev lo")
    b.run("ip route add 10.9.9.9/32 nexthop via 10.7.0.1 nexthop via 10.8.0.1")
    return "10.9.9.9"


def of_no_interface(network, a, b):
    a.run("ip route add local 10.9.0.0/16 dev lo")
    b.run("ip route add 10.9.0.0/16 via 10.7.0.1")
    return "10.9.3.4"


def link_local(network, a, b):
    a.configure("eth0", "fe80::1/64")
    b.configure("eth0", "fe80::2/64")
    return "[fe80::1%eth0]"


@pytest.mark.parametrize(
    "place",
    [
        on_a_bridge,
        with_replies_by_another_interface,
        on_loopback_with_two_routes,
        of_no_interface,
        link_local,
    ],
)
def test_unusual_address(network, remote, place):
    a, b = network.two_hosts()
    host = place(network, a, b)
    server = remote(host=a)
    listen(server)
    exchange(server, remote(f"{host}:7000", host=b))


def test_sandbox_that_forbids_listing_interfaces(network, spawn):
    def talk(parent, calls):
        forbid_socket_family("AF_NETLINK")
        with towline.Node() as node:
            if not calls:
                node.listen(":7000")
            peer = (node.connect("10.7.0.1:7000", retry=True) if calls else node.accept()).wait()
            sending = peer.send(pattern(LARGE))
            assert same(peer.recv().wait().data, pattern(LARGE))
            sending.wait()
            return peer.transports

    sides = [spawn(talk, calls, host=host) for calls, host in enumerate(network.two_hosts())]
    assert [side.join() for side in sides] == [[("tcp", "unknown")]] * 2


@pytest.mark.alone
def test_slow_link_with_a_short_peer_timeout(network, remote):
    a, b = network.two_hosts()
    for host in a, b:
        host.throttle("8mbit")
    server = remote(host=a, peer_timeout=1)
    exchange(server, remote(listen(server), host=b, peer_timeout=1), [8, LARGE])


@pytest.mark.alone
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_outage_just_shorter_than_peer_timeout_loses_nobody(network, remote, busy):
    def use_until_told(side):
        side.parent.tell()
        while busy and not side.parent.has_news():
            side.peer.send(pattern(LARGE)).wait()
            assert same(side.peer.recv().wait().data, pattern(LARGE))
        side.parent.hear()
        return use(side, [8, LARGE])

    a, b = network.two_hosts()
    server = remote(host=a, peer_timeout=4)
    client = remote(listen(server), host=b, peer_timeout=4)
    server.start(serve)
    client.run(use_until_told)
    time.sleep(0.7)  # Most of a heartbeat's interval, which is the worst moment.
    a.drop_packets()
    time.sleep(3.3)  # Retransmissions come after 3 s, and then after 6.2.
    a.admit_all()
    client.tell()
    client.hear(), server.hear()


def set_speed(parent, device, megabits):
    """As `ethtool -s` does."""
    ethtool, get, put = 0x8946, 1, 2
    settings = array.array("H", bytes(44))
    request = struct.pack("16sP16x", device.encode(), settings.buffer_info()[0])
    with socket.socket() as any_socket:
        for settings[0] in get, put:
            settings[6] = megabits
            fcntl.ioctl(any_socket, ethtool, request)


def test_estimate_follows_the_speed_of_the_interface(network, remote, spawn):
    a, b = network.two_hosts()
    require(*b.prefix, "ip", "tuntap", "add", "tap0", "mode", "tap")
    spawn(set_speed, "tap0", 100, host=b).join()
    b.configure("tap0", "10.9.0.2/32")
    b.run("ip route replace 10.7.0.1 dev eth0 src 10.9.0.2")
    a.run("ip route add 10.9.0.2 via 10.7.0.2")
    client = remote(listen(remote(host=a)), host=b)
    assert client.run(lambda side: side.peer.estimate(125_000_000)) == pytest.approx(10, rel=0.01)


def test_group_and_store_behind_firewalls_and_nat(network, spawn):
    def rank(parent):
        with towline.Group.from_env() as group:
            total = np.full(MiB, group.rank + 1.0)
            group.allreduce(total).wait()
            return set(total)

    inner, router, outer = network.behind_nat()
    router.publish(30000, 7000), router.publish(29500, 29500)
    outer.admit_only(7000)
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.7.0.1", "TOWLINE_PORT": "7000"}
    ranks = [
        spawn(rank, host=inner, env={**env, "RANK": "0", "TOWLINE_ADVERTISE": "10.7.0.1:30000"}),
        spawn(rank, host=outer, env={**env, "RANK": "1"}),
    ]
    assert [each.join() for each in ranks] == [{3.0}] * 2


def run_pool(parent, address):
    class Where(actors.Actor):
        def pid(self):
            return os.getpid()

        async def pid_of(self, other):
            return await other.pid()

    async def main():
        async with await actors.start_pool(address, processes=2) as pool:
            for process in 0, 1, "owner":
                await pool.spawn(Where, name=str(process), process=process)
            parent.tell(pool.address)
            await asyncio.to_thread(parent.hear)

    asyncio.run(main())


def use_pool(parent, address):
    async def main():
        pool = await actors.connect(address)
        refs = [await pool.get(name) for name in ("0", "1", "owner")]
        pids = [await ref.pid() for ref in refs]
        assert [await refs[0].pid_of(ref) for ref in refs[1:]] == pids[1:]
        await actors.kill(refs[1])
        return len({*pids, await refs[1].pid()})

    return asyncio.run(main())


@pytest.mark.parametrize("advertise", [None, "10.7.0.1:30000"])
def test_pool_behind_published_ports(network, spawn, advertise):
    inner, router, outer = network.behind_nat()
    first = 30000 if advertise else 7000
    for offset in range(3):
        router.publish(first + offset, 7000 + offset)
    env = {"TOWLINE_PORT": "7000-7002", "TOWLINE_ADVERTISE": advertise}
    pool = spawn(run_pool, ":0", host=inner, env=env)
    assert pool.hear() == (advertise or "172.30.0.2:7000")
    assert spawn(use_pool, f"10.7.0.1:{first}", host=outer).join() == 4
    pool.tell()
    pool.join()


def test_pool_on_loopback_ignores_what_the_environment_advertises(spawn):
    pool = spawn(run_pool, "127.0.0.1:0", env={"TOWLINE_ADVERTISE": "127.0.0.9"})
    assert spawn(use_pool, pool.hear()).join() == 4
    pool.tell()
    pool.join()


def test_two_pools_that_go_by_one_address_are_not_mixed_up(network, spawn):
    def use_both(parent):
        async def main():
            await actors.connect("10.0.0.1:7000")
            with pytest.raises(towline.ConnectError, match="TOWLINE_ADVERTISE"):
                await actors.connect("10.1.0.1:7000")

        asyncio.run(main())

    caller, pools = network.host(), []
    for number in range(2):
        host = network.host()
        network.cable(host, "172.30.0.2/24", network.host(), "172.30.0.1/24", "in0")
        network.cable(host, f"10.{number}.0.1/24", caller, f"10.{number}.0.2/24", f"eth{number}")
        host.run("ip route add default via 172.30.0.1")
        pools.append(spawn(run_pool, ":7000", host=host))
    assert [pool.hear() for pool in pools] == ["172.30.0.2:7000"] * 2
    spawn(use_both, host=caller).join()
    for pool in pools:
        pool.tell()
        pool.join()


@only("tcp")
def test_forked_child_makes_tcp_peers_after_its_parent_has(link, spawn):
    def talk():
        with towline.Node() as a, towline.Node() as b:
            sending = b.connect(a.listen().address).wait().send(pattern(LARGE))
            assert same(a.recv().wait().data, pattern(LARGE))
            sending.wait()

    def fork(parent):
        talk()
        with towline.Node() as kept:
            kept.connect(kept.listen().address).wait()
            if not (child := os.fork()):
                try:
                    talk()
                    os._exit(0)
                finally:
                    os._exit(1)
            return os.waitpid(child, 0)[1]

    assert spawn(fork).join() == 0


@only("tcp")
def test_node_with_no_spare_thread_connects_by_name_and_moves_large_data(link, spawn):
    def talk(parent):
        with towline.Node(token="t") as a, towline.Node(token="t") as b:
            port, data = a.listen().port, pattern(8 * MiB)
            if os.getuid() == 0:
                drop_root()
            resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
            with pytest.raises(towline.LimitExceeded):
                towline.Node()
            sending = b.connect(f"localhost:{port}").wait().send(data)
            assert same(a.recv().wait().data, data)
            sending.wait()

    spawn(talk).join()


@pytest.mark.usefixtures("patient")
def test_callers_that_are_dropped_to_make_room_call_again(link, remote, spawn):
    def call(parent, address):
        with towline.Node() as node:
            connects = [node.connect(address, timeout=100) for _ in range(400)]
            os.kill(os.getpid(), signal.SIGSTOP)
            with within(60):
                return len(towline.gather(connects).wait())

    server = remote()
    address = address_of(server)
    server.freeze()
    caller = spawn(call, address)
    eventually(caller.stopped, 30)
    server.thaw()
    eventually(lambda: server.run(lambda side: side.node.stats()["refused_handshakes"]) >= 100, 30)
    caller.thaw()
    assert caller.join() == 400
