"""`towline serve`: runs a store."""

import argparse
import contextlib
import signal
import time

import towline


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a store in memory, and prints its URL. It ends at Ctrl-C or SIGTERM. "
        "Callers need its token: TOWLINE_TOKEN, or else that in ~/.config/towline/token."
    )
    parser.add_argument(
        "address",
        metavar="ADDR",
        nargs="?",
        default="127.0.0.1:0",
        help="host:port, or :port for every interface (default: a free port on loopback)",
    )


def run(args: argparse.Namespace) -> int:
    with towline.serve_store(args.address) as store, contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(store.url, flush=True)
        while True:
            time.sleep(1)  # A signal that another thread took would not end a longer sleep.
    return 0
