"""The Soft-RoCE devices of the guest that tests/rdma/run.sh boots."""

import contextlib
import ctypes
import json
import os
import subprocess
from pathlib import Path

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


def registrations(pid):
    """The kernel's list of what a process has registered: {(device, key): bytes}."""
    rows = json.loads(subprocess.check_output(["rdma", "--json", "resource", "show", "mr"]))
    # A row's "pid" is that of the thread that registered.
    rows = [row for row in rows if Path(f"/proc/{pid}/task/{row.get('pid')}").exists()]
    return {(row["ifname"], row["rkey"]): row["mrlen"] for row in rows}
