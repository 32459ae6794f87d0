"""Moves NumPy arrays between two processes. One side uses asyncio, and the other blocks.

Run it as it is for shared memory, or with TOWLINE_TRANSPORTS=tcp for TCP.
"""

import asyncio
import multiprocessing
import time

import numpy as np

import towline

SHAPE = (4096, 4096)
ROUNDS = 10
MATRIX, RECEIVED, SUMS = 1, 2, 3  # Tags.


def worker(address: str) -> None:
    """Receives matrices, and returns the sums of their rows."""
    with towline.Node(interfaces="lo") as node:
        peer = node.connect(address).wait()
        matrix = np.ones(SHAPE, np.float32)
        for _ in range(ROUNDS):
            peer.recv(matrix, tag=MATRIX).wait()  # Straight into the array.
            peer.send(b"", tag=RECEIVED).wait()
            peer.send(matrix.sum(axis=1), tag=SUMS).wait()


async def send_matrices(peer: towline.Peer) -> None:
    matrix = np.random.default_rng(0).random(SHAPE, np.float32)
    seconds = []
    for _ in range(ROUNDS):
        matrix += 1
        start = time.perf_counter()
        await peer.send(matrix, tag=MATRIX)
        await peer.recv(tag=RECEIVED)
        seconds.append(time.perf_counter() - start)

        message = await peer.recv(tag=SUMS)  # With no array given, towline allocates.
        np.testing.assert_array_equal(np.frombuffer(message.data, np.float32), matrix.sum(axis=1))

    transports = ", ".join(name for name, _device in peer.transports)
    speed = matrix.nbytes / np.median(seconds) / 1e9
    print(f"Sent {ROUNDS} matrices of {matrix.nbytes >> 20} MiB to another process.")
    print(f"{speed:.1f} GB/s over {transports}, and its row sums match ours.")


async def main() -> None:
    async with towline.Node(interfaces="lo") as node:
        address = node.listen("127.0.0.1:0").address
        process = multiprocessing.get_context("spawn").Process(target=worker, args=(address,))
        process.start()
        await send_matrices(await node.accept(timeout=30))
    process.join()


if __name__ == "__main__":
    asyncio.run(main())
