"""towline, with `await` and with `wait()`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import towline
from sides.collectives import CollectiveSide
from sides.common import Channel, main
from sides.job import Job
from sides.routes import check_network


@cache
def open_group(channel: Channel, ranks: int) -> towline.Group:
    return towline.Group(
        towline.open_store((channel.directory / "s").as_uri()), channel.rank, ranks
    )


class Towline(CollectiveSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.group = open_group(channel, job.ranks)

    def bind(self) -> Callable[[], Any]:
        alone = self.out is self.data or (self.rank and self.job.work in ("gather", "reduce"))
        arrays = [self.data] if alone else [self.data, self.out]
        return partial(getattr(self.group, self.job.work), *arrays)

    def measure(self, seconds: float) -> dict[str, Any]:
        with check_network(self.job.size):
            return super().measure(seconds)

    def close(self) -> dict[str, Any]:
        self.group.close().wait()
        return {}


class Blocking(Towline):
    def repeat(self, count: int) -> None:
        call = self.bind()
        for _ in range(count):
            call().wait()


class Awaiting(Towline):
    def repeat(self, count: int) -> None:
        async def loop(call: Callable[[], Any]) -> None:
            for _ in range(count):
                await call()

        self.runner.run(loop(self.bind()))


if __name__ == "__main__":
    main(Blocking, Awaiting)
