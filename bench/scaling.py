"""Measures how time and memory grow when there is ten times as much of something.

    scaling.py [TEXT]

Only the cases whose name holds TEXT are run. Each run has a fresh process. Its time covers making,
using and closing all the things; its memory is what they add, in that process and its children,
when all exist. The figures are medians of three runs.
"""

import asyncio
import contextlib
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import smaps

import towline
from towline import actors

# A case yields when it is ready, when all its things exist, and when they are gone.
Steps = Iterator[None]


@contextlib.contextmanager
def pair(transport: str = "shm") -> Iterator[tuple[towline.Node, towline.Peer, towline.Peer]]:
    """A node, another's peer for it, and its own for that other."""
    with towline.Node(transports=transport) as a, towline.Node(transports=transport) as b:
        yield a, b.connect(a.listen().address).wait(), a.accept().wait()


def shuffled(count: int) -> list[int]:
    return random.Random(1).sample(range(count), count)


def peers(transport: str, count: int) -> Steps:
    with pair(transport) as (server, _, _), towline.Node(transports=transport) as client:
        address = server.listen().address
        client.connect(address).wait()
        server.accept().wait()
        yield
        links = [(client.connect(address).wait(), server.accept().wait()) for _ in range(count)]
        for ours, theirs in links:
            ours.send(b"ping").wait()
            assert server.recv().wait().peer is theirs
        yield
        towline.gather([ours.close() for ours, _ in links]).wait()
        yield


def posted_receives(count: int) -> Steps:
    with pair() as (_, sender, receiver):
        order = shuffled(count)
        yield
        receives = [receiver.recv(tag=tag) for tag in range(count)]
        yield
        for tag in order:
            sender.send(b"ping", tag=tag).wait()
            assert receives[tag].wait().tag == tag
        yield


def queued_messages(count: int) -> Steps:
    with pair() as (_, sender, receiver):
        order = shuffled(count)
        yield
        for tag in range(count):
            sender.send(b"ping", tag=tag).wait()
        sender.flush().wait()
        yield
        for tag in order:
            assert receiver.recv(tag=tag).wait().tag == tag
        yield


def blocks(transport: str, count: int) -> Steps:
    size = 16 << 10
    with pair(transport) as (owner, peer, _):
        source, into = np.ones((count, size), np.uint8), np.full((count, size), 2, np.uint8)
        source[:, 0] = np.arange(count)
        order = shuffled(count)
        rows = np.array([(i * size, j * size, size) for i, j in enumerate(order)])
        owner.expose("kv", source)
        remote = peer.region("kv").wait()
        yield
        remote.read(into, blocks=rows).wait()
        yield
        yield
        assert (into[:, 0] == source[order, 0]).all()


def regions(count: int) -> Steps:
    with pair() as (owner, peer, _):
        into = bytearray(8)
        yield
        exposed = [owner.expose(str(i), bytearray(i.to_bytes(8))) for i in range(count)]
        remotes = [peer.region(str(i)).wait() for i in range(count)]
        for i in shuffled(count):
            remotes[i].read(into).wait()
            assert into == i.to_bytes(8)
        yield
        towline.gather([region.close() for region in exposed]).wait()
        yield


def keys(kind: str, count: int) -> Steps:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(towline.serve_store()) as served,
    ):
        url = {"memory": "memory://", "file": Path(folder).as_uri(), "TCP": served.url}[kind]
        with contextlib.closing(towline.open_store(url)) as store:
            names = [f"key/{i}" for i in shuffled(count)]
            yield
            for name in names:
                store.set(name, name.encode(), ttl=600)
            assert all(store.get(name) == name.encode() for name in names)
            assert len(store.keys("key/")) == count
            yield
            for name in names:
                store.delete(name)
            yield


class Echo(actors.Actor):
    def echo(self, value: int) -> int:
        return value


def many_actors(count: int) -> Steps:
    async def start(count: int) -> list[actors.ActorRef]:
        refs = [await pool.spawn(Echo) for _ in range(count)]
        assert [await ref.echo(i) for i, ref in enumerate(refs)] == list(range(count))
        return refs

    async def stop(refs: list[actors.ActorRef]) -> None:
        for ref in refs:
            await actors.stop(ref)

    async def close() -> None:
        await pool.close()

    with asyncio.Runner() as runner:
        pool = runner.run(actors.start_pool(token=os.urandom(16).hex()))
        runner.run(stop(runner.run(start(1))))
        yield
        refs = runner.run(start(count))
        yield
        runner.run(stop(refs))
        yield
        runner.run(close())


# Each with its usual size.
CASES: dict[str, tuple[Callable[[int], Steps], int]] = {
    "Peers on one host": (partial(peers, "shm"), 100),
    "Peers over TCP": (partial(peers, "tcp"), 100),
    "Posted receives": (posted_receives, 10_000),
    "Queued messages": (queued_messages, 10_000),
    "16 KiB blocks in a batch": (partial(blocks, "shm"), 4096),
    "16 KiB blocks over TCP": (partial(blocks, "tcp"), 4096),
    "Regions": (regions, 1000),
    "Keys in memory": (partial(keys, "memory"), 10_000),
    "Keys in files": (partial(keys, "file"), 1000),
    "Keys over TCP": (partial(keys, "TCP"), 1000),
    "Actors": (many_actors, 200),
}


def memory(pid: int) -> int:
    """In KiB, with shared pages divided among their users."""
    own = smaps.kibibytes(pid, "Pss_Anon", "Pss_Shmem")
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}").glob("task/*/children"))
    return own + sum(memory(int(child)) for child in children.split())


def measure(name: str, count: int) -> tuple[float, int]:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    steps = CASES[name][0](count)

    def timed_step() -> float:
        start = time.perf_counter()
        next(steps)
        return time.perf_counter() - start

    next(steps)
    before = memory(os.getpid())
    seconds = timed_step()
    added = memory(os.getpid()) - before
    seconds += timed_step()
    next(steps, None)
    return seconds, added


def main(text: str = "") -> None:
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as processes:
        for name, (_, usual) in CASES.items():
            for count in (usual, 10 * usual) if text.lower() in name.lower() else ():
                runs = processes.map(measure, [name] * 3, [count] * 3)
                seconds, kib = map(statistics.median, zip(*runs, strict=True))
                each = f"{seconds / count * 1e6:8.1f} µs {kib * 1024 / count:9.0f} B each"
                print(f"{name:<26}{count:>8}{each}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
