"""Processes call each other, cancel and close at random, while the test freezes and kills them.

TOWLINE_SOAK=MINUTES repeats the test with new seeds; TOWLINE_SEED gives the first. Each process
checks that every request and reply is whole, that a reply is that of its own call, and that no
call runs twice or out of order.
"""

import asyncio
import collections
import contextlib
import itertools
import logging
import logging.handlers
import os
import random
import time

import numpy as np
import pytest

import towline
from harness import EAGER, Child, pattern, same
from harness.system import reserved

SOAK = 60 * float(os.environ.get("TOWLINE_SOAK", 0))
KINDS = [({}, {}), ({}, {"transports": "tcp"}), ({"TOWLINE_SINGLE_COPY": "off"}, {})]
SIZES = [0, 100, 100, 5000, EAGER - 32, EAGER, 300_000, 5 << 20]
WEIGHTS = [4, 4, 4, 4, 2, 2, 2, 0.2]
NAMES = ["plain", "async"]


class Worker:
    """A request is (line, serial, reply's size, seed), followed by bytes made from the seed."""

    def __init__(self, node, rng):
        self.node, self.rng = node, rng
        self.targets, self.serials = [], itertools.count(1)
        self.latest = collections.Counter()
        self.counts, self.faults = collections.Counter(), []
        node.serve("plain", lambda message: self.answer("plain", message))
        node.serve("async", self.answer_later)

    def answer(self, name, message):
        line, serial, size, seed = np.frombuffer(message.data[:32], np.int64).tolist()
        if serial <= self.latest[line, name]:
            self.faults.append(f"call {serial} ran twice or late")
        self.latest[line, name] = serial
        if not same(message.data[32:], pattern(message.size - 32, seed)):
            self.faults.append(f"request {serial} is damaged")
        if seed % 20 == 0:
            raise KeyError(seed)
        return pattern(size, seed + 1)

    async def answer_later(self, message):
        reply = self.answer("async", message)
        await asyncio.sleep(self.rng.choice([0, 0, 0.002]))
        return reply

    async def call(self, peer, line):
        rng, seed = self.rng, self.rng.getrandbits(40)
        size, reply_size = rng.choices(SIZES, WEIGHTS, k=2)
        request = [np.int64([line, next(self.serials), reply_size, seed]), pattern(size, seed)]
        op = peer.call(rng.choice(NAMES), request, timeout=rng.choice([None, None, None, 0.003]))
        if rng.random() < 0.15:
            await asyncio.sleep(rng.choice([0, 0.001]))
            op.cancel()
        try:
            assert same(await op, pattern(reply_size, seed + 1)), "the reply is another's"
            self.counts[peer.transports[0][0]] += 1
        except towline.Error as error:
            assert not isinstance(error, towline.RemoteError) or f"KeyError: {seed}" in str(error)
            self.counts[type(error).__name__] += 1
        request[1].fill(0)  # A copy that went on after the op would show as damage.

    async def converse(self):
        while self.targets is not None:
            try:
                peer = await self.node.connect(self.rng.choice(self.targets), timeout=1)
            except (towline.ConnectError, towline.Timeout):
                await asyncio.sleep(0.01)
                continue
            line = self.rng.getrandbits(62)
            for _ in range(self.rng.randrange(1, 8)):
                await asyncio.gather(*(self.call(peer, line) for _ in range(8)))
            last = asyncio.gather(*(self.call(peer, line) for _ in range(8)))
            await asyncio.sleep(self.rng.choice([0, 0.001]))
            if self.rng.random() < 0.3 and self.node.peers:
                self.rng.choice(self.node.peers).close()
            with contextlib.suppress(towline.PeerLost):
                await peer.close(abort=self.rng.random() < 0.3)
            await last


def work(parent, seed, options, address):
    log = logging.handlers.BufferingHandler(10**9)
    logging.getLogger("towline").addHandler(log)

    async def main():
        node = towline.Node(**options)
        worker = Worker(node, random.Random(seed))
        parent.tell(node.listen(address).address)
        worker.targets = parent.hear()
        talks = asyncio.gather(worker.converse(), worker.converse())
        while worker.targets is not None and not talks.done():
            await asyncio.sleep(0.01)
            assert not worker.faults
            if parent.has_news():
                worker.targets = parent.hear()
        await talks
        await node.close(abort=True)
        blame = [text for record in log.buffer if "out of turn" in (text := record.getMessage())]
        assert not worker.faults + blame
        return worker.counts

    return asyncio.run(main())


def play(seed, seconds):
    rng, children, targets = random.Random(seed), {}, {}
    with contextlib.ExitStack() as stack:

        def start(kind):
            env, options = KINDS[kind]
            address = stack.enter_context(reserved())  # Others may call it after its death.
            children[kind] = Child(work, rng.getrandbits(32), options, address, env=env)
            stack.callback(children[kind].finish, patient=False)
            targets[kind] = children[kind].hear()
            for child in children.values():
                child.tell(list(targets.values()))

        for kind in range(len(KINDS)):
            start(kind)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(rng.uniform(0, 0.3))
            kind = rng.randrange(len(KINDS))
            children[kind].freeze()
            time.sleep(rng.choice([0.002, 0.05, 0.2]))
            if rng.random() < 0.25:
                children[kind].kill()
                start(kind)
            children[kind].thaw()
        for child in children.values():
            child.tell(None)
        return sum((child.join() for child in children.values()), collections.Counter())


@pytest.mark.timeout(SOAK + 90)
def test_chaos_of_calls():
    first = int(os.environ.get("TOWLINE_SEED", random.randrange(10**9) if SOAK else 1))
    end, counts = time.monotonic() + SOAK, collections.Counter()
    wanted = {"shm", "tcp", "Cancelled", "Timeout", "Closed", "RemoteError"}
    for seed in itertools.count(first):
        print(f"TOWLINE_SEED={seed}", end=" ", flush=True)
        counts += play(seed, 15 if SOAK else 3)
        print(dict(counts), flush=True)
        if time.monotonic() > end and wanted <= counts.keys():
            break
