"""A process of the chaos test that also exposes regions, and reads and writes its peers'.

A region's first half is pattern(size), and is only read. Its second half begins as zeros, and
writers fill parts of it with the same pattern. No two regions of a process have the same size.
"""

import dataclasses
import itertools
import time

import numpy as np

import towline
from harness import KiB, MiB, pattern, same
from harness.chaos import BLANK, EXPECTED, GAVE_UP, GONE, SCRIBBLE, Task, Worker

NOTICES = 1  # A tag space.
EXPECTED |= dict.fromkeys(["region", "read", "write"], (*GAVE_UP, *GONE, towline.NotFound))
EXPECTED["shut"] = GAVE_UP


@dataclasses.dataclass
class Exposed:
    region: towline.Region
    memory: np.ndarray


class RegionWorker(Worker):
    def __init__(self, *args):
        super().__init__(*args)
        self.exposed, self.remotes, self.serials = {}, [], itertools.count(1)

    def step(self):
        super().step()
        while self.node.probe(space=NOTICES):
            notice = self.node.recv(space=NOTICES, timeout=0)
            if notice.done() and not notice.exception():
                self.check_notice(notice.result())
        if self.connections and len(self.pending) < 30 and self.rng.random() < 0.25:
            self.rng.choices([self.replace, self.look_up, self.access], [1, 4, 12])[0]()

    def replace(self):
        name = self.rng.choice("ab")
        if old := self.exposed.pop(name, None):
            self.start("shut", old.region.close(), detail=old)
        size = self.rng.choice([4 * KiB, 200 * KiB, 4 * MiB]) + 16 * next(self.serials)
        allocated = self.rng.random() < 0.5
        memory = np.frombuffer(self.node.allocate(size) if allocated else bytearray(size), np.uint8)
        memory[: size // 2] = pattern(size, size)[: size // 2]
        memory[size // 2 :] = BLANK
        region = self.node.expose(name, self.scattered(memory), writable=True)
        self.exposed[name] = Exposed(region, memory)

    def look_up(self):
        peer, wait = self.rng.choice(self.connections).peer, self.rng.random() < 0.5
        self.start("region", peer.region(self.rng.choice("ab"), wait=wait, timeout=0.3))

    def access(self):
        if not self.remotes:
            return
        remote, reads = self.rng.choice(self.remotes), self.rng.random() < 0.5
        half = remote.size // 2
        length = min(self.rng.choice([8, 500, 16 * KiB, half]), half)
        start = self.rng.randint(0, half - length) + (0 if reads else half)
        count = self.rng.randint(1, (half - start % half) // length)
        blocks = [(i * length, i * length, length) for i in self.rng.sample(range(count), count)]
        expected = pattern(remote.size, remote.size)[start : start + count * length]
        options = {"offset": start, "blocks": blocks, "space": NOTICES}
        options["timeout"] = self.rng.choice([None, None, self.any_timeout()])
        if reads:
            op = remote.read(self.scattered(buffer := np.zeros_like(expected)), **options)
        else:
            notice = np.array([remote.size, start, len(expected)])
            op = remote.write(self.scattered(buffer := expected.copy()), notify=notice, **options)
        self.start("read" if reads else "write", op, buffer=buffer, detail=(remote, expected))

    def check_notice(self, message):
        """A write that fails may have delivered bytes that the writer has overwritten since, or
        the zeros that fill the rest of a chunk."""
        size, start, length = np.frombuffer(message.data, int)
        for memory in [one.memory for one in self.exposed.values() if len(one.memory) == size]:
            seen = memory[start : start + length].copy()
            expected = pattern(size, int(size))[start : start + length]
            assert ((seen == expected) | (seen == SCRIBBLE) | (seen == 0)).all(), (
                size,
                start,
                length,
            )
            print("region notified", file=self.log)

    def end(self, task):
        error = task.op.exception()
        if task.kind == "region" and not error:
            self.remotes = [*self.remotes[-5:], task.op.result()]
        elif task.kind == "read" and not error:
            assert same(task.buffer, task.detail[1]), task
            print("region read", file=self.log)
        elif task.kind in ("read", "write") and error and not isinstance(error, GAVE_UP):
            self.remotes = [remote for remote in self.remotes if remote is not task.detail[0]]
        elif task.kind == "shut" and error:
            self.start("shut", task.detail.region.close(), detail=task.detail)
        elif task.kind == "shut":
            self.watch(task)
        super().end(task)

    def watch(self, task):
        """The memory of a closed region is checked as late as that of an op that has failed."""
        task.detail.memory[:] = SCRIBBLE
        later = Task("shut", task.op, buffer=task.detail.memory, callbacks=task.callbacks)
        later.ended_at = time.monotonic()
        self.ended[False].append(later)
        print("region closed", file=self.log)
