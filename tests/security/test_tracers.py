"""Who may trace a process that has connected. A library in front of libc notes each exception that
is asked of Yama, so the kernel need not have it."""

import os
import subprocess
import sys

import pytest

from harness import require
from harness.confinement import yama_stand_in
from harness.ucx import stand_in_ports

ANYONE = -1
SPY = r"""
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int prctl(int option, long a, long b, long c, long d)
{
    if (option == 0x59616d61)
        dprintf(1, "tracer %ld\n", a);
    return syscall(SYS_prctl, option, a, b, c, d);
}
"""
CONNECT = """
import os, towline
with towline.Node() as a, towline.Node() as b:
    b.connect(a.listen().address).wait()
"""
POOL = """
import asyncio
from towline import actors

async def main():
    async with await actors.start_pool(processes=1):
        pass

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    require("cc", "--version")
    path = tmp_path_factory.mktemp("spy") / "spy.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=SPY, text=True, check=True)
    return f"{os.environ.get('LD_PRELOAD', '')} {path}"


@pytest.fixture
def trace(spy):
    """Runs a program, and gives the id of the first process and the tracers that were named."""

    def trace(program, *prefix, **variables):
        command = [*prefix, sys.executable, "-c", program]
        env = {**os.environ, "LD_PRELOAD": spy, **variables}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            lines = process.stdout.readlines()
        assert process.returncode == 0
        return process.pid, {int(line.split()[-1]) for line in lines if "tracer" in line}

    return trace


def test_nobody_is_named_by_default(link, trace):
    assert trace(CONNECT, *yama_stand_in(1))[1] == set()


@pytest.mark.parametrize("loader", ["pass", "from towline.compat import starway"])
def test_ucx_names_nobody_whether_a_node_or_starway_loads_it(trace, tmp_path, loader):
    program = f"{loader}\n{CONNECT}\nassert 'libucp' in open('/proc/self/maps').read()"
    ports = stand_in_ports(tmp_path)
    settings = {"STARWAY_USE_SYSTEM_UCX": "false", **ports["env"]}
    assert trace(program, *ports["prefix"], *yama_stand_in(1), **settings)[1] == set()


def test_everyone_is_named_on_request(trace):
    assert trace(CONNECT, TOWLINE_SINGLE_COPY=" On\r")[1] == {ANYONE}


@pytest.mark.parametrize("mode", ["", "strict"])
def test_ranks_name_their_launcher_also_through_a_wrapper(trace, mode):
    run = [sys.executable, "-m", "towline", "run", "-n", "2", "--", "sh", "-c", '"$@"; exit', "sh"]
    launcher, named = trace(CONNECT, *run, TOWLINE_SINGLE_COPY=mode)
    assert named == (set() if mode else {launcher})


def test_processes_of_a_pool_name_its_owner(trace):
    owner, named = trace(POOL)
    assert named == {owner}


def test_a_launcher_that_is_no_ancestor_is_not_named(trace, spawn):
    bystander = spawn(lambda parent: parent.hear())
    assert trace(CONNECT, TOWLINE_LAUNCHER_PID=str(bystander.pid))[1] == set()
