"""Callbacks and plain handlers that wait."""

import hashlib
import os
import queue
import subprocess
import sys
import threading
import time

import pytest

import towline
from harness import MiB, eventually, only, outcome

MAX_THREADS = 256


def call_soon(function):
    towline.gather([]).on_done(lambda op: function())


def spin(event):
    while not event.is_set():
        pass


@pytest.fixture
def served(node, new_node):
    """A peer that leads to `node`."""
    return new_node().connect(node.listen().address).wait()


def test_handler_may_wait_for_a_call_to_another_handler_of_its_process(node, new_node, served):
    back = new_node()
    to_back = node.connect(back.address).wait()
    back.serve("get", lambda message: bytes(message.data).upper())
    node.serve("get", lambda message: to_back.call("get", message.data).wait())
    words = [b"word %d" % i for i in range(20)]
    replies = towline.gather([served.call("get", word) for word in words], timeout=60).wait()
    assert replies == [word.upper() for word in words]


@pytest.mark.parametrize("wait", [threading.Event.wait, spin])
def test_handler_that_waits_holds_up_only_its_own_calls(node, served, wait):
    resume, ran, seen = threading.Event(), threading.Event(), []

    def stall(message):
        seen.append(bytes(message.data))
        wait(resume)

    node.serve("stall", stall)
    node.serve("ping", lambda message: b"pong")
    try:
        calls = [served.call("stall", word) for word in (b"a", b"b", b"c")]
        eventually(lambda: seen)
        assert served.call("ping", timeout=60).wait() == b"pong"
        call_soon(ran.set)
        assert ran.wait(60)
        assert seen == [b"a"]
    finally:
        resume.set()
    towline.gather(calls).wait()
    assert seen == [b"a", b"b", b"c"]


@only("shm")
def test_callback_may_wait_for_one_that_became_ready_with_it(pair):
    op, second, results = pair[0].recv(), threading.Event(), queue.SimpleQueue()
    op.on_done(lambda op: results.put(second.wait(60)))
    op.on_done(lambda op: second.set())
    pair[1].send(b"")
    assert results.get()


@pytest.mark.alone  # A callback that takes a second is overtaken, whatever holds it up.
def test_callbacks_that_do_not_wait_run_one_at_a_time_in_order():
    steps, ended = [], threading.Event()

    def compute(number):
        steps.append(number)
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        steps.append(number)

    for number in range(40):
        call_soon(lambda number=number: compute(number))
    call_soon(ended.set)
    assert ended.wait(60)
    assert steps == sorted([*range(40)] * 2)


@pytest.mark.alone
def test_callback_that_only_lacks_a_core_is_not_overtaken(spawn):
    def program(parent):
        def compute():
            os.nice(19)  # For this thread alone.
            steps.put(hashlib.sha256(block) and "computed")

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        block, steps, start = bytes(16 * MiB), queue.SimpleQueue(), time.monotonic()
        call_soon(compute)
        call_soon(lambda: steps.put(time.monotonic() - start))
        while time.monotonic() < start + 0.3:
            hashlib.sha256(block)
        return steps.get(), steps.get()

    first, _ = spawn(program).join()
    assert first == "computed" or first > 0.9


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
def test_handler_that_waits_for_itself_gets_an_error_and_serves_on(node, served, names):
    def pass_on(name):
        def handler(message):
            if message.size:
                towline.gather([served.call(name, message.data)]).wait()

        return handler

    for name, following in zip(names, names[1:] + names[0], strict=True):
        node.serve(name, pass_on(following))
    with pytest.raises(towline.RemoteError, match=r"deadlock.*async def"):
        served.call("a", b"go on", timeout=60).wait()
    assert served.call("a", timeout=60).wait() == b""


def test_handler_that_waits_long_for_its_name_on_another_node_is_no_deadlock(
    node, new_node, served
):
    back = new_node()
    to_back = node.connect(back.address).wait()
    back.serve("get", lambda message: outcome(back.recv(timeout=0.3)).__name__.encode())
    node.serve("get", lambda message: to_back.call("get").wait())
    assert served.call("get", timeout=60).wait() == b"Timeout"


CROWD = """
import os, sys, threading, time, towline
def threads():
    return len(os.listdir("/proc/self/task"))
node, entered, last = towline.Node(), [], threading.Event()
gate = node.recv()
def wait(op):
    entered.append(op)
    try:
        gate.wait()
    except towline.Cancelled:
        pass
gate.on_done(id)
before = threads()
for _ in range(int(sys.argv[1]) + 1):
    towline.gather([]).on_done(wait)
towline.gather([]).on_done(lambda op: last.set())
input()
while len(entered) < int(sys.argv[1]):
    time.sleep(0.01)
print(len(entered), last.is_set())
gate.cancel()
last.wait()
while threads() > before:
    time.sleep(0.01)
print(len(entered))
"""


def test_past_the_limit_callbacks_wait_their_turn_and_spare_threads_end():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", CROWD, str(MAX_THREADS)]
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert f"{MAX_THREADS} callbacks are waiting" in process.stderr.readline()
            said, warned = process.communicate("\n", timeout=60)
        finally:
            process.kill()
    assert (said, warned) == (f"{MAX_THREADS} False\n{MAX_THREADS + 1}\n", "")
