"""UCX rewrites libc as it loads, which can crash other threads. Only RDMA is worth that."""

import glob
import os
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, towline

libc = ctypes.CDLL("libc.so.6")
libc.getenv.restype = ctypes.c_char_p
before = ctypes.string_at(libc.munmap, 16)
options = {"transports": "tcp", "ucx": "MAX_RNDV_RAILS=1"}
with towline.Node(**options) as a, towline.Node(**options) as b:
    b.connect(a.listen().address).wait()
print(ctypes.string_at(libc.munmap, 16) != before, libc.getenv(b"UCX_MEM_EVENTS"))
"""


@pytest.mark.each_ucx
@pytest.mark.parametrize("asked", [None, "yes"])
def test_libc_is_rewritten_only_for_rdma_or_on_request(asked):
    env = {name: value for name, value in os.environ.items() if name != "UCX_MEM_EVENTS"}
    env |= {"UCX_MEM_EVENTS": asked} if asked else {}
    report = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True)
    wanted = bool(asked or glob.glob("/sys/class/infiniband/*/ports/*"))
    assert report == f"{wanted} {asked and asked.encode()}\n"
