"""Hosts on one machine: network namespaces, joined by veth pairs and by nothing else."""

import ctypes
import importlib.util
import itertools
import os
import shlex
import shutil
import subprocess

import pytest

from harness.checks import eventually

_numbers = itertools.count()
_NEWNET, _NEWNS = 0x4000_0000, 0x2_0000
_SLAVE_TREE = 1 << 19 | 1 << 14  # MS_SLAVE | MS_REC


def require(*command):
    """Skips the test unless `command`, a probe for some tool or right, succeeds."""
    if not shutil.which(command[0]):
        pytest.skip(f"needs the program {command[0]}")
    probe = subprocess.run(command, capture_output=True, text=True, check=False)
    if probe.returncode:
        pytest.skip(f"needs the right to run `{shlex.join(command)}`: {probe.stderr.strip()}")


def require_modules(*names):
    """Skips the test unless these are installed. Imports none of them."""
    for name in names:
        if not importlib.util.find_spec(name):
            pytest.skip(f"needs the module {name}")


class Host:
    """A network namespace. Pass it as `host=` to start a child there."""

    def __init__(self):
        self.name = f"towline-{os.getpid()}-{next(_numbers)}"
        self.prefix = ["ip", "netns", "exec", self.name]
        self.env = {"TOWLINE_INTERFACES": None}
        require("ip", "netns", "add", self.name)

    def enter(self):
        """Moves this process there, as `ip netns exec` would. It must have only one thread."""
        libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong
        with open(f"/run/netns/{self.name}") as namespace:
            if (
                libc.setns(namespace.fileno(), _NEWNET)
                or libc.unshare(_NEWNS)
                or libc.mount(None, b"/", None, word(_SLAVE_TREE), None)
                or libc.mount(self.name.encode(), b"/sys", b"sysfs", word(0), None)
            ):
                raise OSError(ctypes.get_errno(), f"could not enter {self.name}")

    def run(self, command):
        arguments = [*self.prefix, *shlex.split(command)]
        return subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout

    def configure(self, device, address):
        self.run(f"ip address add {address} dev {device} {'nodad' if ':' in address else ''}")
        self.run(f"ip link set {device} up")

    def throttle(self, rate, device="eth0"):
        """Limits what this host sends, to a rate such as "2mbit"."""
        require(
            *self.prefix,
            *f"tc qdisc add dev {device} root tbf rate {rate} burst 8k latency 50ms".split(),
        )

    def drop_packets(self):
        """Silently drops all that arrives, so that no sender learns of it."""
        require(*self.prefix, "nft", "add table inet cut")
        self.run("nft 'add chain inet cut in { type filter hook input priority 0; policy drop; }'")

    def admit_only(self, ports):
        """A firewall that lets in new connections to those ports alone."""
        self.drop_packets()
        for rule in "iif lo", "ct state established", f"tcp dport {ports}":
            self.run(f"nft add rule inet cut in {rule} accept")

    def admit_all(self):
        self.run("nft delete table inet cut")

    def publish(self, outer_port, port):
        """On the router of `behind_nat`: forwards a port to the inner host."""
        self.run(f"nft add rule ip nat in iif eth0 tcp dport {outer_port} dnat 172.30.0.2:{port}")


class Network:
    def __init__(self):
        self._hosts = []

    def host(self):
        """A new host, with loopback alone."""
        self._hosts.append(host := Host())
        host.run("ip link set lo up")
        return host

    def cable(self, a, a_address, b, b_address, device="eth0"):
        """Joins two hosts. Addresses carry their prefix length; both ends are named `device`."""
        a.run(f"ip link add {device} type veth peer name {device} netns {b.name}")
        a.configure(device, a_address)
        b.configure(device, b_address)
        eventually(lambda: all("state UP" in h.run(f"ip link show {device}") for h in (a, b)))

    def two_hosts(self):
        """10.7.0.1 and 10.7.0.2."""
        a, b = self.host(), self.host()
        self.cable(a, "10.7.0.1/24", b, "10.7.0.2/24")
        return a, b

    def behind_nat(self):
        """An inner host at 172.30.0.2, its router, and an outer host at 10.7.0.2. The outer one has
        no route to the inner, and sees it as 10.7.0.1.
        """
        inner, router, outer = self.host(), self.host(), self.host()
        self.cable(inner, "172.30.0.2/24", router, "172.30.0.1/24", "in0")
        self.cable(router, "10.7.0.1/24", outer, "10.7.0.2/24")
        inner.run("ip route add default via 172.30.0.1")
        router.run("sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'")
        require(*router.prefix, "nft", "add table ip nat")
        router.run("nft 'add chain ip nat out { type nat hook postrouting priority 100; }'")
        router.run("nft 'add chain ip nat in { type nat hook prerouting priority -100; }'")
        router.run("nft add rule ip nat out oif eth0 masquerade")
        return inner, router, outer

    def slow_hosts(self):
        """Two hosts with 2 Mbit/s between them, which is 250 KB in a second."""
        hosts = self.two_hosts()
        for host in hosts:
            host.throttle("2mbit")
        return hosts

    def close(self):
        for host in self._hosts:
            subprocess.run(["ip", "netns", "delete", host.name], check=True)
