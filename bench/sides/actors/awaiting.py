"""The loops of the libraries whose calls are spelt `await ref.method(...)`."""

import asyncio
from typing import Any

from sides.actors import ActorSide


class AwaitingSide(ActorSide):
    ref: Any

    def ask(self, method: str, *args: Any) -> Any:
        async def call() -> Any:
            return await getattr(self.ref, method)(*args)

        return self.runner.run(call())

    async def call(self, count: int) -> Any:
        ref = self.ref
        for _ in range(count):
            reply = await ref.add(1)
        return reply

    async def calls(self, count: int) -> Any:
        ref = self.ref
        for _ in range(count):
            replies = await asyncio.gather(*[ref.add(1) for _ in range(self.job.in_flight)])
        return max(replies)

    async def hand(self, count: int) -> Any:
        for left in reversed(range(count)):
            reply = await self.ref.take(self.array, left == 0)
        return reply
