"""Objects that live in other processes, whose methods are called as if they were here.

class Counter(actors.Actor):
    count = 0

    def add(self, n):
        self.count += n
        return self.count

async with await actors.start_pool(processes=2) as pool:
    counter = await pool.spawn(Counter)
    assert await counter.add(3) == 3
"""

from towline._objects import Snapshot
from towline.actors import _exit  # noqa: F401 (It registers its handler.)
from towline.actors._actor import Actor, concurrent
from towline.actors._copies import BufferRef, FileRef, buffer_ref, copy_to, file_ref
from towline.actors._pool import Pool, connect, start_pool
from towline.actors._ref import ActorRef, exists, kill, locate, stop

__all__ = [
    "Actor",
    "ActorRef",
    "BufferRef",
    "FileRef",
    "Pool",
    "Snapshot",
    "buffer_ref",
    "concurrent",
    "connect",
    "copy_to",
    "exists",
    "file_ref",
    "kill",
    "locate",
    "start_pool",
    "stop",
]
