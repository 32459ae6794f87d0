"""Actors that several tests use. Sub-pools import this module, so it imports little."""

import asyncio
import os

import xoscar as xo


class Counter(xo.Actor):
    def __init__(self, value=0, **others):
        super().__init__()
        self.value, self.others = value, others

    def add(self, n):
        self.value += n
        return self.value

    def get(self, name="value"):
        return getattr(self, name)

    def pid(self):
        return os.getpid()

    async def run(self, function, *args):
        result = function(self, *args)
        return await result if asyncio.iscoroutine(result) else result


class Gate(Counter):
    """Its `hold` lasts until `release`, and `events` tells how far each call has got."""

    def __init__(self):
        self.events, self.entered, self.released = [], asyncio.Event(), asyncio.Event()

    async def hold(self, name="hold", on_cancel=None):
        self.events.append(f"{name} began")
        self.entered.set()
        try:
            await self.released.wait()
        except asyncio.CancelledError:
            self.events.append(f"{name} cancelled")
            if on_cancel is None:
                raise
            return on_cancel
        self.events.append(f"{name} ended")
        return name

    def note(self, name):
        self.events.append(name)

    @xo.no_lock
    async def until_entered(self):
        await self.entered.wait()
        return list(self.events)

    @xo.no_lock
    def release(self):
        self.released.set()


class Growing(bytearray):
    """A bytearray to which buffer_ref() can keep a weak reference."""
