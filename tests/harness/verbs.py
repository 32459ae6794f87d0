"""The Soft-RoCE devices of the guest that tests/rdma/run.sh boots."""

import contextlib
import ctypes
import json
import logging
import os
import subprocess
from pathlib import Path

from harness.checks import eventually

DEVICES = ["rxe0", "rxe1"]
PACKET = 4096  # The most bytes that one carries.

ENVIRONMENT = {
    # Each device reaches only itself, as when every rail has a switch of its own.
    "UCX_IB_ROCE_LOCAL_SUBNET": "y",
    # UCX 1.13 drops every datagram otherwise, since it learns their kind in a way that rxe lacks.
    "UCX_UD_VERBS_ETH_DGID_CHECK": "n",
    # UCX's own queues take a second to pin, for every worker.
    "UCX_IB_RX_QUEUE_LEN": "256",
    "UCX_IB_TX_BUFS_GROW": "64",
    "UCX_IB_RX_BUFS_GROW": "128",
}


def ucx_minor():
    version = [ctypes.c_uint() for _ in range(3)]
    ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD).ucp_get_version(*map(ctypes.byref, version))
    return version[1].value


def packets(device="rxe0"):
    """How many the device has sent, for all processes."""
    return int(Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts").read_text())


@contextlib.contextmanager
def counting():
    """Gives a dict, which afterwards has the packets that each device sent meanwhile."""
    before, sent = {device: packets(device) for device in DEVICES}, {}
    yield sent
    sent.update({device: packets(device) - before[device] for device in DEVICES})


def _resources(kind, pid):
    rows = json.loads(subprocess.check_output(["rdma", "--json", "resource", "show", kind]))
    # A row's "pid" is that of the thread that made it.
    return [row for row in rows if Path(f"/proc/{pid}/task/{row.get('pid')}").exists()]


def registrations(pid):
    """The kernel's list of what a process has registered: {(device, key): bytes}."""
    return {(row["ifname"], row["rkey"]): row["mrlen"] for row in _resources("mr", pid)}


def queue_pairs(pid):
    return len(_resources("qp", pid))


def record_warnings():
    """For a child. Gives a function that waits for `count` of towline's warnings about RDMA."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("towline").addHandler(handler)

    def warnings(count=1):
        eventually(lambda: sum("RDMA" in text for text in texts) >= count)
        return [text for text in texts if "RDMA" in text]

    return warnings
