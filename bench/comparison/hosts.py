"""The hosts of the TCP rows: network namespaces. A veth pair joins two, and a bridge more."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

DEVICE = "veth0"

# UCX and Open MPI read /sys, which shows the devices of the namespace that mounted it. `cat` keeps
# the namespaces alive until its input closes, which it does however this process ends.
HOLDER = "mount -t sysfs sysfs /sys && ip link set lo up && echo ready && exec cat"


@dataclass(frozen=True)
class Host:
    pid: int  # Of the process that holds its namespaces.
    address: str

    @property
    def prefix(self) -> list[str]:
        """A command that runs the rest of its arguments on this host."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--wd=."]
        return [*enter, "env", f"BENCH_ADDRESS={self.address}"]

    def run(self, command: str) -> None:
        subprocess.run([*self.prefix, *command.split()], check=True)


@contextlib.contextmanager
def open_host(address: str) -> Iterator[Host]:
    command = ["unshare", "--net", "--mount", "sh", "-c", HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        if not holder.stdout.readline():
            raise subprocess.CalledProcessError(holder.wait(), command)
        yield Host(holder.pid, address)


@contextlib.contextmanager
def open_hosts(congestion_control: str, count: int) -> Iterator[tuple[Host, ...]]:
    """The routes lock the congestion control, so no library can choose another for its sockets."""
    with contextlib.ExitStack() as stack:
        hosts = tuple(stack.enter_context(open_host(f"10.9.0.{n + 1}")) for n in range(count))
        if count == 2:
            hosts[0].run(f"ip link add {DEVICE} type veth peer name {DEVICE} netns {hosts[1].pid}")
        else:
            join_by_bridge(stack.enter_context(open_host("")), hosts)
        for host in hosts:
            host.run(f"ip link set {DEVICE} addrgenmode none")  # No IPv6 address.
            host.run(f"ip address add {host.address}/24 dev {DEVICE} noprefixroute")
            host.run(f"ip link set {DEVICE} up")
            host.run(f"ip route add 10.9.0.0/24 dev {DEVICE} congctl lock {congestion_control}")
        yield hosts


def join_by_bridge(switch: Host, hosts: tuple[Host, ...]) -> None:
    switch.run("ip link add name bridge0 up type bridge")
    for number, host in enumerate(hosts):
        switch.run(f"ip link add port{number} type veth peer name {DEVICE} netns {host.pid}")
        switch.run(f"ip link set port{number} master bridge0 up")
