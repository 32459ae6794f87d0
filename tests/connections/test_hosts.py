"""Nodes on different hosts, which are network namespaces."""

import contextlib
import os
import socket
import subprocess

import pytest

import towline
from harness import LARGE, eventually, listening, outcome, pattern, same, within

either_way = pytest.mark.parametrize("way", ["listener", "address"])


def target(server, way, listen):
    if way == "listener":
        return server.run(lambda side: side.node.listen(listen).address)
    return server.run(lambda side: side.node.address)


def transports_after_an_exchange(server, client):
    def echo(side):
        peer = side.node.accept().wait()
        peer.send(peer.recv().wait().data).wait()
        return peer.transports

    def ask(side):
        side.peer.send(pattern(LARGE)).wait()
        assert same(side.peer.recv().wait().data, pattern(LARGE))
        return side.peer.transports

    server.start(echo)
    return {*client.run(ask), *server.hear()}


def failure(client, target, timeout=60):
    def connect(side):
        op = side.node.connect(target, timeout=timeout)
        return outcome(op), str(op.exception())

    return client.run(connect)


def add_dead_end(host, bridge, address):
    """A bridge that is up and leads nowhere, like Docker's."""
    host.run(f"ip link add {bridge} type bridge")
    host.run(f"ip link add {bridge}p master {bridge} up type veth peer name {bridge}q")
    host.run(f"ip link set {bridge}q up")
    host.configure(bridge, address)


@either_way
def test_hosts_talk_over_tcp(network, remote, way):
    a, b = network.two_hosts()
    server = remote(host=a)
    client = remote(target(server, way, "10.7.0.1:0"), host=b)
    assert transports_after_an_exchange(server, client) == {("tcp", "eth0")}


def congestion_controls(side):
    """That of a new socket, and those of this process's."""

    def of(one):
        with one:
            return one.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")

    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(of(socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM)))
    return of(socket.socket()), found


@pytest.mark.parametrize("loopback", [False, True])
def test_congestion_control_is_the_systems_except_on_loopback(network, remote, loopback):
    a, b = network.two_hosts()
    server = remote(host=a, transports="tcp")
    address = target(server, "listener", "127.0.0.1:0" if loopback else "10.7.0.1:0")
    client = remote(address, host=a if loopback else b)
    usual, used = client.run(congestion_controls)
    assert used == {b"reno" if loopback else usual}


@either_way
def test_connection_avoids_bridges_that_lead_nowhere(network, remote, way):
    a, b = network.host(), network.host()
    for host in (a, b):
        add_dead_end(host, "docker0", "172.17.0.1/16")
    add_dead_end(a, "br0", "192.168.5.1/24")
    add_dead_end(b, "br0", "192.168.5.2/24")
    b.run("ip neighbour add 192.168.5.1 lladdr 2:0:0:0:0:1 dev br0")  # So no error ever comes.
    network.cable(a, "10.7.0.1/24", b, "10.7.0.2/24")
    server, client = remote(host=a), remote(host=b)
    address = target(server, way, "10.7.0.1:0")
    with within(10):
        client.run(lambda side: setattr(side, "peer", side.node.connect(address).wait()))
    assert transports_after_an_exchange(server, client) == {("tcp", "eth0")}


@either_way
def test_one_node_reaches_each_peer_by_its_own_interface(network, remote, way):
    hub = network.host()
    hosts = [network.host(), network.host()]
    for number, host in enumerate(hosts):
        network.cable(hub, f"10.{number}.0.1/24", host, f"10.{number}.0.2/24", f"eth{number}")
    server = remote(host=hub)
    addresses = [target(server, way, f"10.{number}.0.1:0") for number in range(2)]
    for number, host in enumerate(hosts):
        client = remote(addresses[number], host=host)
        assert transports_after_an_exchange(server, client) == {("tcp", f"eth{number}")}


@either_way
def test_hosts_with_only_ipv6_talk(network, remote, way):
    a, b = network.host(), network.host()
    network.cable(a, "fd07::1/64", b, "fd07::2/64")
    server = remote(host=a)
    client = remote(target(server, way, "[::]:0"), host=b)
    assert transports_after_an_exchange(server, client) == {("tcp", "eth0")}


@pytest.mark.parametrize("wildcard", [":0", "0.0.0.0:0"])
def test_wildcard_listener_names_an_interface_that_others_reach(network, remote, wildcard):
    a, b = network.host(), network.host()
    add_dead_end(a, "docker0", "172.17.0.1/16")
    network.cable(a, "10.7.0.1/24", b, "10.7.0.2/24")
    a.run("ip route add default via 10.7.0.2")
    address = target(remote(host=a), "listener", wildcard)
    assert address.startswith("10.7.0.1:")
    assert remote(address, host=b).run(lambda side: side.peer.transports) == [("tcp", "eth0")]
    assert remote(address, host=a).run(lambda side: side.peer.transports) == [("shm", "memory")]


def test_interfaces_keeps_a_node_off_the_others(network, remote):
    a, b = network.two_hosts()
    network.cable(a, "10.8.0.1/24", b, "10.8.0.2/24", "eth1")
    server = remote(host=a, interfaces="eth1")
    client = remote(target(server, "address", None), host=b)
    assert transports_after_an_exchange(server, client) == {("tcp", "eth1")}
    open_on = server.run(lambda side: {str(ip) for ip, _ in listening() if not ip.is_loopback})
    assert open_on == {"10.8.0.1"}


def test_node_that_listens_on_loopback_has_no_port_open_elsewhere(link, network, remote):
    def serve(side):
        side.node.connect(side.node.listen().address).wait().send(b"x").wait()
        side.node.connect(side.node.address).wait().send(b"x").wait()
        return listening()

    a, _ = network.two_hosts()
    server = remote(host=a)
    assert server.run(lambda side: listening()) == []
    ports = server.run(serve)
    assert ports
    assert all(ip.is_loopback for ip, _ in ports), ports


def test_other_host_is_told_that_a_node_listens_only_on_loopback(network, remote):
    a, b = network.two_hosts()
    address = remote(host=a).run(lambda side: (side.node.listen(), side.node.address)[1])
    error, text = failure(remote(host=b), address)
    assert error is towline.ConnectError
    assert "loopback" in text


def test_host_without_a_route_is_an_error_with_cause(network, remote):
    client = remote(host=network.host())
    with within(10):
        error, text = failure(client, "10.7.0.1:7000")
    assert error is towline.ConnectError
    assert "10.7.0.1:7000" in text
    assert "unreachable" in text


def test_unknown_name_is_an_error_that_names_it(network, remote):
    error, text = failure(remote(host=network.host()), "no-such-host.invalid:7000")
    assert error is towline.ConnectError
    assert "no-such-host.invalid" in text


def test_retry_waits_for_a_name_that_is_not_known_yet(network, remote, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.touch()

    def why_it_times_out(node):
        with pytest.raises(towline.Timeout) as error:
            node.connect("late.invalid:7000", retry=True, timeout=0.5).wait()
        return str(error.value)

    def connect(side):
        # A process on a host has a mount namespace of its own.
        subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
        side.node.listen("127.0.0.1:7000")
        with towline.Node() as node:
            early = node.connect("late.invalid:7000", retry=True, timeout=100)
            # The timeout may come before the first lookup has ended.
            eventually(lambda: '"late.invalid" is not known' in why_it_times_out(node), 30)
            assert not early.done()
            hosts.write_text("127.0.0.1 late.invalid\n")
            early.wait().send(b"found").wait()
            return bytes(side.node.accept().wait().recv().wait().data)

    assert remote(host=network.host()).run(connect) == b"found"


def test_host_that_drops_packets_is_a_timeout_with_cure(network, remote):
    a, b = network.two_hosts()
    a.drop_packets()
    client = remote(host=b)
    with within(10, at_least=0.3):
        error, text = failure(client, "10.7.0.1:7000", timeout=0.3)
    assert error is towline.Timeout
    assert "10.7.0.1:7000" in text
    assert "firewall" in text


def test_firewall_that_admits_only_the_listener_is_no_obstacle(network, remote):
    a, b = network.two_hosts()
    server = remote(host=a)
    address = target(server, "listener", "10.7.0.1:7000")
    a.drop_packets()
    a.run("nft add rule inet cut in tcp dport 7000 accept")
    assert transports_after_an_exchange(server, remote(address, host=b)) == {("tcp", "eth0")}
