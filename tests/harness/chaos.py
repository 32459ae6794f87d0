"""One process of the chaos test. It acts at random, checks what it can alone, and logs the rest.

A tag is (stream, number, channel). A stream is one direction of one connection, and its messages
are numbered in the order sent. A payload follows from its tag and size.
"""

import collections
import dataclasses
import random
import time

import numpy as np

import towline
from harness import EAGER, MEDIUM, KiB, MiB, eventually, pattern, same
from harness.system import QUIET_HOST

PEER_TIMEOUT = 0.6
LONGEST_FREEZE = 1.0
CHANNEL = 3  # The mask of a tag's channel.
BLANK, SCRIBBLE = 0xB1, 0x5C
MOST_PEERS, MOST_OPS = 6, 40

GONE = (towline.PeerLost, towline.Closed)
GAVE_UP = (towline.Cancelled, towline.Timeout)
EXPECTED = {
    "connect": (*GAVE_UP, towline.ConnectError, towline.Closed),
    "accept": (*GAVE_UP, towline.Closed),
    "send": (*GAVE_UP, *GONE),
    "recv": (*GAVE_UP, *GONE, towline.Truncated),
    "flush": (*GAVE_UP, *GONE),
    "close": (*GAVE_UP, towline.PeerLost),
}


def stream_of(tag):
    return tag >> 32


@dataclasses.dataclass(eq=False)
class Connection:
    peer: towline.Peer
    stream: int
    sent: int = 0
    draining: bool = False


@dataclasses.dataclass(eq=False)
class Task:
    kind: str
    op: towline.Op
    connection: Connection = None
    buffer: np.ndarray = None
    tag: int = 0
    mask: int = 0
    orderly: bool = False
    ended_at: float = None
    error: towline.Error = None
    lines: list = dataclasses.field(default_factory=list)
    callbacks: list = dataclasses.field(default_factory=list)
    detail: object = None


class Worker:
    def __init__(self, number, seed, log, options):
        self.rng, self.log = random.Random(f"{seed} {number}"), log
        self.node = towline.Node(peer_timeout=PEER_TIMEOUT, token=f"chaos {seed}", **options)
        self.next_stream, self.targets = number << 20, []
        self.connections, self.pending = [], []
        self.heard = {}  # The stream that comes from each peer.
        self.receives = collections.deque()  # In the order posted, which is the order logged.
        self.ended = {True: collections.deque(), False: collections.deque()}  # By success.

    def step(self):
        for task in [task for task in self.pending if task.op.done()]:
            self.end(task)
        self.log_receives()
        self.forget(self.ended[True], 0.05)
        self.forget(self.ended[False], LONGEST_FREEZE + 0.3)
        for connection in self.connections:
            if not connection.peer.alive and not connection.draining:
                self.drain(connection)
        if len(self.pending) >= MOST_OPS:
            self.rng.choice([self.cancel, self.wait, self.wait])()
        elif not self.connections:
            self.rng.choice([self.meet, self.wait])()
        else:
            actions = (
                self.send,
                self.recv,
                self.cancel,
                self.flush,
                self.wait,
                self.meet,
                self.close,
            )
            self.rng.choices(actions, [100, 110, 15, 4, 20, 4, 1])[0]()

    def finish(self):
        """Closing the node must end every op, and no buffer may change after that."""
        self.start("close", self.node.close())
        eventually(lambda: all(task.op.done() for task in self.pending))
        for task in list(self.pending):
            self.end(task)
        self.log_receives()
        assert self.node.stats()["pending_ops"] == 0
        for tasks in self.ended.values():
            self.forget(tasks, 0)

    def start(self, kind, op, connection=None, **fields):
        task = Task(kind, op, connection, **fields)
        op.on_done(lambda op, calls=task.callbacks: calls.append(op.done()))
        self.pending.append(task)
        if kind == "recv":
            self.receives.append(task)
        return task

    def any_size(self):
        limits = [64, 4 * KiB, EAGER, MEDIUM, 300 * KiB, 2 * MiB, 12 * MiB]
        limit = self.rng.choices(limits, [30, 25, 15, 8, 15, 5, 0.7])[0]
        return self.rng.choice([limit, limit + 1, *[self.rng.randrange(limit)] * 4])

    def any_timeout(self):
        return self.rng.choice([0.0002, 0.005, 0.1, 0.3])

    def scattered(self, buffer):
        if self.rng.random() < 0.8:
            return buffer
        cuts = self.rng.choices(range(len(buffer) + 1), k=self.rng.choices([3, 1100], [30, 1])[0])
        return np.split(buffer, sorted(cuts))

    def meet(self):
        waiting = {task.kind for task in self.pending}
        if "accept" not in waiting:
            self.start("accept", self.node.accept())
        if len(self.connections) < MOST_PEERS and self.targets and "connect" not in waiting:
            timeout = self.rng.choice([0.001, 0.5, 0.5, 0.5])
            self.start("connect", self.node.connect(self.rng.choice(self.targets), timeout=timeout))

    def send(self):
        connection = self.rng.choice(self.connections)
        connection.sent += 1
        tag = connection.stream << 32 | connection.sent << 2 | self.rng.randint(0, CHANNEL)
        buffer = pattern(self.any_size(), tag)
        timeout = self.rng.choice([None, self.any_timeout()])
        op = connection.peer.send(self.scattered(buffer), tag=tag, timeout=timeout)
        self.start("send", op, connection, buffer=buffer, tag=tag)

    def recv(self):
        source = self.rng.choice([self.node, *(c.peer for c in self.connections)])
        tag, mask = self.rng.randint(0, CHANNEL), self.rng.choice([0, 0, 1, CHANNEL])
        buffer = into = None
        if self.rng.random() < 0.7:
            found = source.probe(tag=tag, mask=mask)
            size = max(self.any_size(), found.size if found else self.any_size())
            into = self.scattered(buffer := np.full(size, BLANK, np.uint8))
        op = source.recv(into, tag=tag, mask=mask, timeout=self.any_timeout())
        self.start("recv", op, buffer=buffer, tag=tag, mask=mask)

    def drain(self, connection):
        """Takes the next message of a peer that has gone."""
        connection.draining = True
        self.start("recv", connection.peer.recv(), connection)

    def flush(self):
        self.start("flush", self.rng.choice([self.node, self.connections[0].peer]).flush())

    def close(self):
        connection = self.connections.pop(self.rng.randrange(len(self.connections)))
        orderly = self.rng.random() < 0.7
        self.start("close", connection.peer.close(abort=not orderly), connection, orderly=orderly)

    def cancel(self):
        if self.pending:
            self.rng.choice(self.pending).op.cancel()

    def wait(self):
        """Drives the node for a moment, or leaves that to its thread."""
        if self.rng.random() < 0.3:
            time.sleep(self.rng.uniform(0, 0.003))
        else:
            op = self.node.recv(tag=0, timeout=self.rng.uniform(0, 0.001))
            try:
                raise AssertionError(f"nobody sent {op.wait()}")
            except towline.Timeout:
                pass

    def end(self, task):
        self.pending.remove(task)
        task.ended_at, task.error = time.monotonic(), task.op.exception()
        assert task.error is None or isinstance(task.error, EXPECTED[task.kind]), task
        if task.kind == "recv":
            self.end_recv(task)
        elif task.kind == "send":
            assert same(task.buffer, pattern(len(task.buffer), task.tag)), task
            result = "withdrawn" if isinstance(task.error, GAVE_UP) else "sent"
            if not isinstance(task.error, GONE):
                print(result, task.tag, len(task.buffer), file=self.log)
        elif task.kind in ("connect", "accept") and not task.error:
            self.next_stream += 1
            self.connections.append(Connection(task.op.result(), self.next_stream))
            print("link", task.op.result().transports[0][0], file=self.log)
        elif task.orderly and not task.error:
            print("closed", task.connection.stream, file=self.log)
        if task.buffer is not None:
            task.buffer[:] = SCRIBBLE
        self.ended[task.error is None].append(task)

    def end_recv(self, task):
        written = 0
        if task.error is None:
            message = task.op.result()
            written = message.size
            data = message.data if task.buffer is None else task.buffer[:written]
            assert not (message.tag ^ task.tag) & task.mask, task
            assert same(data, pattern(written, message.tag)), (task, message)
            task.lines.append(("got", message.tag, written))
            self.heard[message.peer] = stream_of(message.tag)
        if isinstance(task.error, GONE) and not isinstance(task.error, towline.PeerClosed):
            task.lines.append(("broken",))
        elif task.buffer is not None:
            # Only a large message that was abandoned on its way leaves bytes behind.
            assert len(task.buffer) > EAGER or (task.buffer[written:] == BLANK).all(), task
        if task.connection in self.connections:
            task.connection.draining = False
            if isinstance(task.error, GONE):
                self.connections.remove(task.connection)
                stream = self.heard.pop(task.connection.peer, None)
                if stream and isinstance(task.error, towline.PeerClosed):
                    task.lines.append(("drained", stream))

    def log_receives(self):
        while self.receives and self.receives[0].ended_at:
            for line in self.receives.popleft().lines:
                print(*line, file=self.log)

    def forget(self, tasks, age):
        while tasks and tasks[0].ended_at + age <= time.monotonic():
            task = tasks.popleft()
            assert task.buffer is None or (task.buffer == SCRIBBLE).all(), task
            assert eventually(lambda calls=task.callbacks: calls) == [True], task
            assert type(task.op.exception()) is type(task.error), task


def work(parent, cast, number, seed, path, options):
    """Hears lists of targets to connect to, and then None."""
    with open(path, "w", buffering=1) as log:
        worker = cast(number, seed, log, options)
        parent.tell([worker.node.listen(QUIET_HOST).address, worker.node.address])
        while worker.targets is not None:
            for _ in range(10):
                worker.step()
            if parent.has_news():
                worker.targets = parent.hear()
        worker.finish()
