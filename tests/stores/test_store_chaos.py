"""Clients use a served store, while the test freezes, kills and restarts them and the server.

TOWLINE_SOAK=MINUTES repeats the test with new seeds; TOWLINE_SEED gives the first.
"""

import contextlib
import itertools
import os
import random
import time

import pytest
from store_kit import TcpServer

import towline
from harness import Child, eventually

SOAK = 60 * float(os.environ.get("TOWLINE_SOAK", 0))
AWAY = (towline.ConnectError, towline.PeerLost, towline.Timeout)


class Register:
    """A key that one client writes, and every value that it may hold. The server may lose it."""

    def __init__(self, store, key):
        self.store, self.key, self.possible = store, key, {None}

    def write(self, value, call):
        self.possible.add(value)
        if call() is not False:
            self.possible = {None, value}

    def read(self, timeout):
        try:
            value = self.store.get(self.key, timeout=timeout)
        except towline.NotFound:
            value = None
        assert value in self.possible, f"{self.key} holds {value[:40]}, which it should not"
        return value


def step(rng, store, register, counts):
    value = f"{register.key} {rng.random()}".encode() * rng.choice([1, 1, 1, 5000])
    match rng.randrange(5):
        case 0:
            register.write(value, lambda: store.set(register.key, value))
        case 1:
            old = register.read(0)
            register.write(value, lambda: store.compare_set(register.key, old, value))
        case 2:
            register.write(None, lambda: store.delete(register.key))
            register.read(0.005)
        case 3:
            counts["adds"] += 1
            assert 1 <= store.add(f"n of {register.key}", 1) <= counts["adds"]
        case _:
            assert set(store.keys(register.key)) <= {register.key}
    register.read(0)


def work(parent, url, name, seed):
    rng, counts = random.Random(seed), {"adds": 0, "steps": 0}
    patience, store = rng.choice([0.2, 5]), None
    while not store:
        with contextlib.suppress(towline.ConnectError):
            store = towline.open_store(url, timeout=patience)
    with store, towline.Node() as node:
        register = Register(store, f"key {seed}.")
        node.join(url, name=name, lease=0.3, metadata=seed)
        parent.tell()
        while not (parent.has_news() and counts["steps"]):
            with contextlib.suppress(*AWAY):
                step(rng, store, register, counts)
                counts["steps"] += 1
            time.sleep(rng.uniform(0, 0.005))
        parent.hear()
        parent.tell(counts["steps"])
        parent.hear()


def run(seed, seconds, stack):
    def start(name):
        seeds[name] = next(numbers)
        clients[name] = Child(work, server.url, name, seeds[name])
        stack.callback(clients[name].finish, patient=False)
        clients[name].hear()

    rng, numbers, clients, seeds = random.Random(seed), itertools.count(seed * 10**6), {}, {}
    server = stack.enter_context(contextlib.closing(TcpServer()))
    server.start()
    for name in "abc":
        start(name)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(rng.uniform(0, 0.1))
        name = rng.choice(["a", "b", "c", None, None])
        victim = clients[name] if name else server
        victim.freeze()
        time.sleep(rng.choice([0.002, 0.05, 0.35]))
        if rng.random() < 0.5:
            victim.thaw()
        elif name:
            victim.kill()
            start(name)
        else:
            server.restart()
    directory = stack.enter_context(towline.Node()).join(server.url, name="judge", metadata=0)
    listed = {**seeds, "judge": 0}
    eventually(lambda: {n: m.metadata for n, m in directory.members().items()} == listed, 30)
    assert all(directory.connect(name).wait().alive for name in clients)
    for client in clients.values():
        client.tell()
    assert sum(client.hear() for client in clients.values()) > 0


@pytest.mark.timeout(SOAK + 90)
def test_store_chaos():
    end = time.monotonic() + SOAK
    for seed in itertools.count(int(os.environ.get("TOWLINE_SEED", 1))):
        print("seed", seed)
        with contextlib.ExitStack() as stack:
            run(seed, 10 if SOAK else 3, stack)
        if time.monotonic() >= end:
            break
