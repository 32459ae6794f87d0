"""distilgpt2 trains under FSDP2 on two ranks, and replicas with another sharding follow it.

    python examples/weight_sync/main.py

One replica is killed, and another joins late. This program only starts the processes, and has them
take their steps in turn so that it can print a table.
"""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import common
import replica
import torch
import trainer

VERSIONS = 3


def run_rank(pipe: Connection, steps: Iterator[tuple[int, float]]) -> None:
    while pipe.recv():
        pipe.send(next(steps))


class Job:
    """A process for each rank of `role`."""

    def __init__(self, size: int, role: Callable[..., Iterator], *arguments: str) -> None:
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                target=run_rank, args=[theirs, role(*arguments, rank, size)], daemon=True
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def step(self) -> tuple[int, float]:
        for pipe in self.pipes:
            pipe.send(True)
        return max(pipe.recv() for pipe in self.pipes)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()


def main() -> None:
    torch.set_num_threads(1)
    common.load()  # Once, before the processes fork.
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        jobs = {
            "trainer": Job(2, trainer.train, store),
            "split": Job(2, replica.follow, store, "split"),
            "doomed": Job(1, replica.follow, store, "doomed"),
        }
        for step in range(1, VERSIONS + 1):
            if step == 2:
                jobs.pop("doomed").kill()
                print("the replica 'doomed' was killed")
            if step == VERSIONS:
                jobs["late"] = Job(1, replica.follow, store, "late")
            for name, job in jobs.items():
                version, loss = job.step()
                print(f"{name:>8} has version {version}, with a loss of {loss:.2f}", flush=True)
        for job in jobs.values():
            job.kill()


if __name__ == "__main__":
    main()
