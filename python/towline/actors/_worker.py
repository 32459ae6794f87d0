"""The main program of a pool's process."""

import asyncio
import os
import sys
import time
import traceback
from typing import NoReturn

from towline._exit import shut_down
from towline.actors import _token
from towline.actors._exit import send_last_tells
from towline.actors._host import Host
from towline.actors._output import note_stdout


def main(
    address: str, pool: str, token: bytes, index: int, expected: list[str], stdout_tail: int
) -> None:
    """If an actor calls sys.exit(), the process ends at once: callers see that as its death."""
    note_stdout(stdout_tail)
    _token.inherited = token
    hosts: list[Host] = []

    async def serve() -> None:
        since = time.monotonic()
        hosts.append(host := Host(address, pool, token, expected))
        await host.ask_supervisor("started")(index, host.address, since)
        await host.shutdown_requested.wait()
        await host.stop_all_actors()
        await host.close()

    with asyncio.Runner() as runner:
        try:
            runner.run(serve())
        except SystemExit as leave:
            if not isinstance(leave.code, int | None):
                print(leave.code, file=sys.stderr)
            _die(hosts, leave.code if isinstance(leave.code, int) else 1)
        except BaseException:
            traceback.print_exc()
            _die(hosts, 1)


def _die(hosts: list[Host], status: int) -> NoReturn:
    """Callers lose the process at once, but what it has sent to others still arrives."""
    try:
        for host in hosts:
            host.node.close(abort=True)
        send_last_tells()
        shut_down()
    finally:
        os._exit(status)
