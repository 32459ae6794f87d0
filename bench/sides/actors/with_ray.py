"""Ray, with ray.get(), which is faster than awaiting its references."""

from typing import Any

import ray

from sides.actors import ActorSide, Tally
from sides.common import main


class Blocking(ActorSide):
    def start(self) -> None:
        # Without this file Ray asks the clouds' metadata services, even with its statistics off.
        (self.channel.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        files = str(self.channel.directory / "r")  # Short, since sockets lie below it.
        ray.init(address="local", num_cpus=1, include_dashboard=False, _temp_dir=files)
        self.actor: Any = ray.remote(Tally).remote()

    def ask(self, method: str, *args: Any) -> Any:
        return ray.get(getattr(self.actor, method).remote(*args))

    def call(self, count: int) -> Any:
        add = self.actor.add.remote
        for _ in range(count):
            reply = ray.get(add(1))
        return reply

    def calls(self, count: int) -> Any:
        add = self.actor.add.remote
        for _ in range(count):
            replies = ray.get([add(1) for _ in range(self.job.in_flight)])
        return max(replies)

    def hand(self, count: int) -> Any:
        for left in reversed(range(count)):
            reply = ray.get(self.actor.take.remote(self.array, left == 0))
        return reply

    def close(self) -> dict[str, Any]:
        ray.shutdown()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
