"""The main program of a pool's process."""

import asyncio
import importlib
import os
import sys
import time
import traceback
from typing import NoReturn

from towline._exit import shut_down
from towline.actors import _routes, _token
from towline.actors._exit import send_last_tells
from towline.actors._host import Host
from towline.actors._output import note_stdout


def main(
    address: str,
    pool: str,
    owner: str,
    token: bytes,
    index: int,
    expected: list[str],
    stdout_tail: int,
    uvloop: bool,
) -> None:
    """If an actor calls sys.exit(), the process ends at once: callers see that as its death.

    `pool` is the address that the pool goes by, and `owner` leads to it from this host.
    """
    note_stdout(stdout_tail)
    _token.inherited = token
    _routes.exact[pool] = owner
    # If the owner goes by the address that it is bound to, so do its processes.
    advertise = _routes.split(pool)[0] if pool == owner else None
    hosts: list[Host] = []

    async def serve() -> None:
        since = time.monotonic()
        hosts.append(host := Host(address, pool, token, expected, advertise))
        _routes.learn(pool, host.address, host.local_address)
        await host.ask_supervisor("started")(index, host.address, host.local_address, since)
        await host.shutdown_requested.wait()
        await host.stop_all_actors()
        await host.close()

    new_loop = importlib.import_module("uvloop").new_event_loop if uvloop else None
    with asyncio.Runner(loop_factory=new_loop) as runner:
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
