"""xoscar, called from the pool's own main process, which reaches the actor by a Unix socket."""

from typing import Any

import xoscar
from xoscar.backends.allocate_strategy import ProcessIndex

from sides.actors import Tally
from sides.actors.awaiting import AwaitingSide
from sides.common import main


class TallyActor(Tally, xoscar.Actor):
    pass


class Awaiting(AwaitingSide):
    def start(self) -> None:
        self.pool = self.runner.run(xoscar.create_actor_pool("127.0.0.1", n_process=1))
        where = {"address": self.pool.external_address, "allocate_strategy": ProcessIndex(1)}
        self.ref = self.runner.run(xoscar.create_actor(TallyActor, **where))

    def close(self) -> dict[str, Any]:
        self.runner.run(self.pool.stop())
        return {}


if __name__ == "__main__":
    # The pool's process must be able to import the actor's class.
    from sides.actors import with_xoscar

    main(None, with_xoscar.Awaiting)
