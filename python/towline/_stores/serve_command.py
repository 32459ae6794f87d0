"""`towline serve`: runs a store."""

import argparse
import signal
import threading

import towline


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a store in memory, and prints its URL. It ends at Ctrl-C or SIGTERM. "
        "With TOWLINE_TOKEN set, only those who know that token get in."
    )
    parser.add_argument(
        "address",
        metavar="ADDR",
        nargs="?",
        default="127.0.0.1:0",
        help="host:port, or :port for every interface (default: a free port on loopback)",
    )


def run(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with towline.serve_store(args.address) as store:
            print(store.url, flush=True)
            threading.Event().wait()
    except KeyboardInterrupt:
        pass
    return 0
