"""Ranks that fork from one process that has imported torch, since importing it takes seconds."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle

from harness import eventually

PATIENCE = 100  # Seconds, for all ranks to end.
TIMEOUT = timedelta(seconds=60)  # For what is sure to come.


class Late:
    """A module that is imported when it is first used, and not whenever tests are collected."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)

    def __reduce__(self):
        return importlib.import_module, (self._name,)


def await_stop(pid):
    def states():
        for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It was ending.
                yield stat.read_text().rpartition(")")[2].split()[0]

    eventually(lambda: set(states()) == {"T"}, TIMEOUT.seconds)


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    await_stop(pid)


def nursery(parent):
    """Hears (function, size, backend, env), and tells each rank's status and result."""
    gc.disable()  # It would slow the import, and make each rank copy all of torch's objects.
    importlib.import_module("torch._dynamo")  # Optimizers and DDP import it.
    gc.freeze()
    gc.enable()
    forks = multiprocessing.get_context("fork")
    while True:
        function, size, *settings = parent.hear()
        with tempfile.TemporaryDirectory() as directory:
            common = size, directory, forks.Barrier(size), *settings
            ranks = [
                forks.Process(target=_rank, args=[function, rank, *common]) for rank in range(size)
            ]
            for process in ranks:
                process.start()
            deadline = time.monotonic() + PATIENCE
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
                process.kill()
                process.join()
            parent.tell([(p.exitcode, _result(directory, rank)) for rank, p in enumerate(ranks)])


def _rank(function, rank, size, directory, finished, backend, env):
    import torch.distributed as dist

    os.environ.update(env)
    with open(f"{directory}/{rank}", "wb") as result:
        try:
            if backend:
                meeting = {"init_method": f"file://{directory}/store", "world_size": size}
                dist.init_process_group(backend, rank=rank, timeout=TIMEOUT, **meeting)
            cloudpickle.dump(function(rank), result)
            if "gloo" in map(dist.get_backend, dist.distributed_c10d._world.pg_map):
                finished.wait()  # On Gloo, a rank that leaves can fail another's last call.
            elif dist.is_initialized():
                dist.destroy_process_group()
        except BaseException:
            traceback.print_exc()
            raise SystemExit(1) from None


def _result(directory, rank):
    with open(f"{directory}/{rank}", "rb") as result:
        return cloudpickle.load(result) if result.peek() else None
