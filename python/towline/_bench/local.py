"""The second process of a run on one host. Run as a module, this is that process."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator

import towline
from towline._bench.session import respond
from towline._bench.trial import Link
from towline._cli import FAILED, CommandError


@contextlib.contextmanager
def local_responder(transports: str | None) -> Iterator[Link]:
    """Starts a responder, and ends it on leaving. It also ends by itself if this process dies."""
    token = secrets.token_hex(16)
    env = {**os.environ, "TOWLINE_TOKEN": token}
    if transports is not None:
        env["TOWLINE_TRANSPORTS"] = transports
    with towline.Node(token=token, interfaces="lo", transports=transports) as node:
        command = [sys.executable, "-P", "-m", __name__, node.listen().address]
        # In a process group of its own, Ctrl-C reaches only us.
        with subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, process_group=0
        ) as child:
            try:
                yield Link(node, accept_from(node, child), token)
            finally:
                child.kill()
                child.wait()


def accept_from(node: towline.Node, child: subprocess.Popen[bytes]) -> towline.Peer:
    while child.poll() is None:
        with contextlib.suppress(towline.Timeout):
            return node.accept(timeout=0.1).wait()
    said = child.communicate()[1].decode(errors="replace").strip().splitlines()
    cause = said[-1] if said else f"exit status {child.returncode}"
    raise CommandError(f"the second process could not connect: {cause}")


def main(address: str) -> int:
    try:
        with towline.Node(interfaces="lo") as node:
            respond(Link(node, node.connect(address).wait()))
    except (CommandError, towline.Error, MemoryError) as error:
        print(error, file=sys.stderr)
        return FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
