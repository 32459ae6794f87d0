"""towline.actors."""

import secrets
from typing import Any

from sides.actors import Tally
from sides.actors.awaiting import AwaitingSide
from sides.common import main
from towline import actors


class TallyActor(Tally, actors.Actor):
    pass


class Awaiting(AwaitingSide):
    def start(self) -> None:
        self.pool = self.runner.run(actors.start_pool(token=secrets.token_hex()))
        self.ref = self.runner.run(self.pool.spawn(TallyActor))

    def close(self) -> dict[str, Any]:
        self.runner.run(self.pool.close())
        return {}


if __name__ == "__main__":
    main(None, Awaiting)
