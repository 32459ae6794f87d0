"""The logger "towline"."""

import asyncio
import contextlib
import gc
import logging
import queue
import signal
import subprocess
import sys
import threading

import pytest

import towline
from harness import eventually, only, outcome


@pytest.fixture
def errors(caplog, new_node):
    """errors() gives the texts of the errors so far, once the callback thread has caught up."""
    gc.collect()

    def errors():
        idle = threading.Event()
        towline.gather([]).on_done(lambda op: idle.set())
        idle.wait()
        return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]

    errors()
    caplog.clear()
    return errors


def logged(caplog, text):
    return eventually(lambda: [record for record in caplog.records if text in record.getMessage()])


def test_lost_peer_is_a_warning(connected, caplog):
    peer, other = connected()
    other.kill()
    [record] = logged(caplog, f"lost the peer {peer.remote_address}")
    assert (record.name, record.levelname) == ("towline", "WARNING")
    assert "connected with" not in caplog.text


def test_peers_that_come_and_go_are_info(link, caplog):
    caplog.set_level(logging.INFO, "towline")
    with towline.Node() as node:
        address = node.listen().address
        node.connect(address).wait()
    for text in (f"listening on {address}", f"with {address} over {link}", f"the peer {address}"):
        assert [record.levelname for record in logged(caplog, text)] == ["INFO"]


@pytest.mark.parametrize("dropped", ["pending", "ended"])
def test_failure_that_nobody_looks_at_is_logged_once(pair, errors, dropped):
    op = pair[0].recv(bytearray(1), tag=7)
    if dropped == "pending":
        del op
    pair[1].send(b"long", tag=7)
    eventually(pair[0].probe)
    op = None
    eventually(errors)
    [text] = errors()
    assert text.startswith("recv() failed and nobody looked: Truncated: ")
    assert "(tag 7) has 4 bytes" in text


def test_ctrl_c_while_a_failure_is_logged_reaches_the_program(spawn):
    def drop_a_failed_op(parent):
        handler = logging.Handler()
        handler.emit = lambda record: signal.raise_signal(signal.SIGINT)
        logging.getLogger("towline").addHandler(handler)
        with towline.Node() as node:
            ops = [node.accept(timeout=0)]
            eventually(ops[0].done)
            try:
                ops.clear()
                threading.Event().wait(10)
            except KeyboardInterrupt:
                return "interrupted"

    assert spawn(drop_a_failed_op).join() == "interrupted"


@only("shm")
@pytest.mark.parametrize("dropped", ["pending", "ended", "done"])
def test_failure_in_a_gather_that_nobody_looks_at_is_logged_once(pair, errors, dropped):
    op = towline.gather([pair[0].recv(bytearray(1)), pair[0].recv(tag=1)])
    if dropped == "pending":
        del op
    pair[1].send(b"long")
    eventually(pair[0].probe)
    eventually(lambda: not pair[0].stats()["posted_receives"])
    if dropped == "done":
        eventually(op.done)
    op = None
    eventually(errors)
    [text] = errors()
    assert "failed and nobody looked: Truncated: " in text


@only("shm")
def test_failure_that_was_seen_or_asked_for_is_not_logged(pair, errors):
    async def awaited():
        with pytest.raises(towline.Timeout):
            await pair[0].recv(timeout=0)

    asyncio.run(awaited())
    assert outcome(towline.gather([pair[0].recv(timeout=0)])) is towline.Timeout
    seen = queue.SimpleQueue()
    pair[0].recv(timeout=0).on_done(lambda op: seen.put(type(op.exception())))
    assert seen.get() is towline.Timeout
    pair[0].recv().cancel()
    pair[0].recv()
    pair[0].close().wait()
    gc.collect()
    assert errors() == []


def test_callback_that_raises_is_logged_and_later_ones_run(errors, caplog):
    def broken(op):
        raise KeyError("the cause")

    towline.gather([]).on_done(broken)
    eventually(lambda: "KeyError: 'the cause'" in caplog.text)
    [text] = errors()
    assert "broken" in text


@only("shm")
def test_flood_of_records_is_bounded_and_counted(node, caplog):
    caplog.set_level(logging.INFO, "towline")
    entered, resume = threading.Event(), threading.Event()

    def stall(record):
        entered.set()
        return resume.wait()

    logging.getLogger("towline").addFilter(stall)
    try:
        for _ in range(1100):
            node.listen().close().wait()
            entered.wait()
    finally:
        resume.set()
        logging.getLogger("towline").removeFilter(stall)
    [record] = logged(caplog, "were dropped")
    assert caplog.text.count("listening on") + int(record.getMessage().split()[0]) == 1100


TROUBLE = """
import threading, towline
a, b = towline.Node(), towline.Node()
peer = b.connect(a.listen().address).wait()
peer.send(b"long")
a.accept().wait().recv(bytearray(1))
peer.flush().wait()
idle = threading.Event()
peer.flush().on_done(lambda op: 1 / 0)
b.close(abort=True).on_done(lambda op: idle.set())
idle.wait()
try:
    towline.Node(token="other").connect(a.listen().address).wait()
except towline.AuthError:
    input()
"""


@pytest.mark.parametrize(
    ("setup", "prefix"),
    [
        ("", "towline: "),
        ("import logging", "towline: "),
        ("import logging; logging.basicConfig()", "ERROR:towline:"),
    ],
)
def test_errors_are_printed_and_warnings_need_a_handler(link, setup, prefix):
    command = [sys.executable, "-c", setup + TROUBLE]
    pipe = subprocess.PIPE
    starts = "recv() failed and nobody looked", "the callback", "refused a connection"
    with subprocess.Popen(command, stdin=pipe, stderr=pipe, text=True) as program:
        printed = ""
        while not all(start in printed for start in starts):
            line = program.stderr.readline()
            assert line, printed
            printed += line
        program.stdin.write("\n")
        program.stdin.close()
        printed += program.stderr.read()
    assert program.returncode == 0
    for start in starts:
        assert printed.count(prefix + start) == 1
    assert "ZeroDivisionError" in printed
    assert "TOWLINE_TOKEN" in printed
    assert "basicConfig" in setup or "lost the peer" not in printed


def test_null_handler_silences_errors(link):
    setup = "import logging; logging.getLogger('towline').addHandler(logging.NullHandler())"
    command = [sys.executable, "-c", setup + TROUBLE]
    ran = subprocess.run(command, input="\n", capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")


def interrupt_each_look_at_the_level(parent):
    node, other = towline.Node(), towline.Node()
    store = towline.open_store("memory://")
    address = other.listen().address
    peer, directory = node.connect(address).wait(), node.join(store, name="first")
    calls = {
        "Node": towline.Node,
        "listen": node.listen,
        "connect": lambda: node.connect(address),
        "accept": node.accept,
        "open_store": lambda: towline.open_store("memory://"),
        "join": lambda: node.join(store, name="second"),
        "directory.connect": lambda: directory.connect("first"),
        "Group": lambda: towline.Group(store, 0, 1, node=node),
        "peer.close": peer.close,
        "node.close": node.close,
    }
    logger, missed = logging.getLogger("towline"), []
    logger.getEffectiveLevel = lambda: signal.raise_signal(signal.SIGINT)
    for name, call in calls.items():
        with contextlib.suppress(KeyboardInterrupt):
            call()
            missed.append(name)
    del logger.getEffectiveLevel
    node.close().wait()
    other.close().wait()
    return missed


def test_ctrl_c_is_not_lost_while_a_call_looks_at_the_loggers_level(spawn):
    assert spawn(interrupt_each_look_at_the_level).join() == []
