"""Receives that are given up just as their message arrives from another process.

The receiver asks for each message, and gives its receive up after a while. Its lead over the sender
shrinks when the message came first and grows when not, so the two stay neck and neck.
"""

import asyncio
import os
import random
import struct
import time

import pytest

import towline
from harness import MEDIUM

RACES = {"shm": 18_000, "tcp": 7_000}  # For each of the four ways: 100,000 in all.
STEP, LIMIT = 2e-6, 300e-6  # Of the lead, in seconds.
FOLLOWER = b"the message behind it"


def payload(number):
    size = MEDIUM + 8 if number % 64 == 0 else 64
    return (number + 1).to_bytes(8) * (size // 8)


def dawdle(peer, seconds):
    """Lets messages arrive, without waiting for any."""
    end = time.perf_counter() + seconds
    peer.probe()
    while time.perf_counter() < end:
        os.sched_yield()
        peer.probe()


def serve(side):
    while (request := side.peer.recv().wait()).size:
        dawdle(side.peer, *struct.unpack("d", request.data))
        data = payload(request.tag)
        towline.gather([side.peer.send(data), side.peer.send(FOLLOWER)]).wait()


async def by_cancel(peer, into, delay):
    op = peer.recv(into)
    dawdle(peer, delay)
    op.cancel()
    try:
        return await op
    except towline.Cancelled:
        return None


async def by_timeout(peer, into, delay):
    try:
        return await peer.recv(into, timeout=delay)
    except towline.Timeout:
        return None


async def by_wait_for(peer, into, delay):
    try:
        return await asyncio.wait_for(peer.recv(into), delay)
    except TimeoutError:
        return None


async def by_task_cancel(peer, into, delay):
    async def receive():
        return await peer.recv(into)

    task = asyncio.create_task(receive())
    await asyncio.sleep(0)
    dawdle(peer, delay)
    task.cancel()
    try:
        return await task
    except asyncio.CancelledError:
        return None


async def race(peer, give_up, races):
    """Gives the number of messages that came in time to reach the buffer."""
    rng, lead, in_time = random.Random(1), 0.0, 0
    for number in range(races):
        expected = payload(number)
        into, scribble = bytearray(len(expected)), b"\xff" * len(expected)
        delay = lead + rng.uniform(-STEP, STEP)
        peer.send(struct.pack("d", -delay), tag=number)
        message = await give_up(peer, into, max(delay, 1e-9))
        as_it_ended = bytes(into)
        into[:] = scribble

        arrived = as_it_ended == expected
        assert arrived or not (message or any(as_it_ended))
        if not message:
            assert peer.recv(timeout=10).wait().data == expected
        assert peer.recv(timeout=10).wait().data == FOLLOWER
        assert into == scribble

        in_time += arrived
        lead = max(lead - STEP, -LIMIT) if arrived else min(lead + STEP, LIMIT)
    return in_time


@pytest.mark.alone
@pytest.mark.parametrize("give_up", [by_cancel, by_timeout, by_wait_for, by_task_cancel])
@pytest.mark.tls
def test_each_message_is_received_once_and_in_order(link, connected, give_up):
    peer, other = connected()
    other.start(serve)
    races = 1_000 if peer.encrypted else RACES[link]
    in_time = asyncio.run(race(peer, give_up, races))
    peer.send(b"")
    other.hear()
    assert peer.probe() is None
    assert peer.stats()["messages_received"] == 2 * races
    assert 0.01 * races < in_time < 0.99 * races, "the two sides did not race"
