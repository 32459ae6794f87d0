"""The main program of a pool's process."""

import asyncio
import os
import traceback

from towline.actors import _token
from towline.actors._host import Host


def main(address: str, pool: str, token: bytes, index: int, expected: list[str]) -> None:
    """If an actor calls sys.exit(), the process ends at once: callers see that as its death."""
    _token.inherited = token
    with asyncio.Runner() as runner:
        try:
            runner.run(_serve(address, pool, token, index, expected))
        except SystemExit as leave:
            os._exit(leave.code if isinstance(leave.code, int) else 1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


async def _serve(address: str, pool: str, token: bytes, index: int, expected: list[str]) -> None:
    host = Host(address, pool, token, expected)
    await host.ask_keeper("started")(index, host.address)
    await host.dismissed.wait()
    await host.dismiss_all()
    await host.close()
