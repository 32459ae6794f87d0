"""`ucp`: settings, the worker's life, exceptions and helpers."""

import asyncio
import ctypes
import hashlib
import importlib.util
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ucp
from ucp import exceptions
from ucp._libs import ucx_api
from ucp_kit import HOST, connect, connect_child, fresh_worker, heard, received, until  # noqa: F401


def test_exceptions_are_siblings():
    siblings = "Error CloseError Canceled ConnectionReset MsgTruncated NotConnected Unreachable"
    for name in siblings.split():
        kind = getattr(exceptions, f"UCX{name}")
        assert kind.__bases__ == (exceptions.UCXBaseException,)
        assert getattr(importlib.import_module("ucp._libs.exceptions"), f"UCX{name}") is kind
    assert exceptions.UCXBaseException.__bases__ == (Exception,)
    assert exceptions.UCXConfigError.__bases__ == (exceptions.UCXError,)
    assert exceptions.UCXWarning.__bases__ == (UserWarning,)
    for name in "UCXError", "UCXCloseError", "UCXCanceled":
        assert getattr(ucp, name) is getattr(exceptions, name)


def test_worker_is_made_on_first_use():
    program = """
import ucp
ucp.get_config(), ucp.get_ucx_version(), ucp.utils.hash64bits()
assert ucp.core._ctx is None
worker = ucp.get_ucp_worker()
assert ucp.core._ctx is not None and ucp.get_ucp_worker() == worker
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_flush_and_fence_make_no_worker():
    assert (await ucp.flush(), ucp.fence()) == (None, None)
    assert ucp.core._ctx is None


@pytest.mark.parametrize(("env_first", "expected"), [(False, "3M"), (True, "4M")])
def test_options_beat_the_environment_unless_told_otherwise(monkeypatch, env_first, expected):
    monkeypatch.setenv("UCX_SEG_SIZE", "4M")
    assert ucp.get_config()["SEG_SIZE"] == "4M"
    options = {"SEG_SIZE": "3M"}
    ucp.init(options, env_takes_precedence=env_first)
    assert ucp.get_config()["SEG_SIZE"] == expected
    assert options == {"SEG_SIZE": "3M"}


def test_config_maps_text_to_text(monkeypatch):
    monkeypatch.delenv("UCX_TLS", raising=False)
    for config in ucp.get_config(), ucx_api.get_current_options():
        assert config["TLS"] == "all"
        assert {type(text) for pair in config.items() for text in pair} == {str}


@pytest.mark.parametrize("name", ["SEG_SIZE", "RNDV_THRESH", "RNDV_SCHEME", "MAX_RNDV_RAILS"])
def test_bad_option_is_refused_and_leaves_no_worker(name):
    with pytest.raises(exceptions.UCXConfigError):
        ucp.init({name: "roomy"})
    assert ucp.core._ctx is None


@pytest.mark.ours
def test_transports_that_reach_nobody_are_refused():
    with pytest.raises(exceptions.UCXConfigError, match="reaches no peer"):
        ucp.init({"TLS": "pigeon"})


def test_second_init_is_refused():
    ucp.init()
    with pytest.raises(RuntimeError):
        ucp.init()


def test_init_logs_the_config(caplog):
    with caplog.at_level(logging.INFO, "ucx"):
        ucp.init({"SEG_SIZE": "3M"})
    assert any(r.name == "ucx" and r.levelno == logging.INFO for r in caplog.records)
    assert "SEG_SIZE" in caplog.text


@pytest.mark.parametrize("blocking", [True, False])
async def test_progress_mode_changes_no_result(blocking):
    ucp.init(blocking_progress_mode=blocking)
    client, server = await connect()
    await client.send(b"abc")
    assert await received(server, 3) == b"abc"


@pytest.mark.ours
@pytest.mark.parametrize(("layers", "path"), [("all", "shm"), ("tcp", "tcp/lo"), ("^sm", "tcp/lo")])
@pytest.mark.parametrize("by", ["environment", "options"])
async def test_ucx_tls_and_net_devices_choose_the_path(monkeypatch, layers, path, by):
    monkeypatch.delenv("TOWLINE_INTERFACES")
    monkeypatch.setenv("UCX_TLS", layers if by == "environment" else "sm")
    ucp.init({"TLS": layers, "SEG_SIZE": "16K"} if by == "options" else {})
    client, _ = await connect()
    assert path in client.ucx_info()
    assert ("posix" in ucp.get_active_transports()) == (path == "shm")


@pytest.mark.ours
@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("posix", "posix"),
        ("TCP, sysv", "sysv tcp"),
        ("sm,self", "cma posix self sysv"),
        ("^mm", "cma self tcp"),
        ("all", "cma posix self sysv tcp"),
    ],
)
def test_active_transports_have_ucx_names(layers, names):
    ucp.init({"TLS": layers})
    assert sorted(ucp.get_active_transports()) == names.split()


async def test_transfers_and_flushes_give_true():
    client, server = await connect()
    into = bytearray(1)
    results = [await client.send(b"a"), await server.recv(into), await client.am_send(b"b")]
    results += [await client.send(b"c", tag=5, force_tag=True), await ucp.recv(into, tag=5)]
    results += [await client.flush(), await ucp.flush()]
    assert results == [True] * 7
    assert client.cuda_support() is True
    address = ucp.get_worker_address()
    assert ctypes.string_at(address.address, address.length) == bytes(address)


async def test_reset_refuses_an_endpoint_whose_peer_has_aborted():
    client, server = await connect()
    server.abort()
    await until(client.closed)
    with pytest.raises(ucp.UCXError, match="not all Endpoints"):
        ucp.reset()


@pytest.mark.ours
async def test_loop_notices_the_close_of_the_oldest_of_many_endpoints():
    pairs = [await connect() for _ in range(12)]
    pairs[0][0].abort()
    await until(pairs[0][1].closed)


async def test_reset_works_before_init_and_with_addresses_and_closed_things():
    ucp.reset()
    address = ucp.get_worker_address()
    client, server = await connect()
    await client.close()
    await server.close()
    ucp.reset()
    assert ucp.core._ctx is None
    assert address.length > 0


async def test_reset_collects_garbage_first():
    cycle = [ucp.create_listener(print)]
    cycle.append(cycle)
    del cycle
    ucp.reset()
    assert ucp.core._ctx is None


@pytest.mark.parametrize("kind", ["listener", "endpoint"])
async def test_reset_refuses_once_while_something_is_open(kind):
    kept = ucp.create_listener(print) if kind == "listener" else await connect()
    text = r"Trying to reset UCX but not all Endpoints and/or Listeners are closed\(\)"
    with pytest.raises(ucp.UCXError, match=text):
        ucp.reset()
    ucp.reset()
    del kept


def test_address_is_that_of_the_named_interface(monkeypatch):
    from ucp._libs.utils import get_address

    assert ucp.get_address() == get_address() == HOST
    monkeypatch.setenv("UCXPY_IFNAME", "absent0")
    assert ucp.get_address(ifname="lo") == HOST
    with pytest.raises(OSError):
        ucp.get_address()


@pytest.mark.ours
def test_address_prefers_fast_interfaces_and_falls_back_on_loopback(network, spawn):
    def ask(parent):
        while parent.hear():
            parent.tell(importlib.import_module("ucp").get_address())

    here, there = network.host(), network.host()
    child = spawn(ask, host=here, env={"UCXPY_IFNAME": None})
    for number, device in enumerate(["wan0", "docker0", "enp1", "eth0", "ib0"]):
        network.cable(here, f"10.7.{number}.1/24", there, f"10.7.{number}.2/24", device)
        child.tell(True)
        assert child.hear() == (f"10.7.{number}.1" if number else HOST)


def test_hash64bits_is_the_start_of_a_sha1():
    expected = hashlib.sha1("('größe', 7, b'x')".encode()).hexdigest()[:16]
    assert ucp.utils.hash64bits("größe", 7, b"x") == int(expected, 16)


def test_get_event_loop_gives_the_running_one_or_a_new_one():
    async def ask():
        return ucp.utils.get_event_loop()

    loop, other = ucp.utils.get_event_loop(), ucp.utils.get_event_loop()
    assert loop.run_until_complete(ask()) is loop is not other
    loop.close()
    other.close()


def test_worker_describes_itself():
    version = ucp.get_ucx_version()
    assert [type(part) for part in version] == [int] * 3
    assert version == ucx_api.get_ucx_version() >= (1, 13, 0)
    assert ucp.__ucx_version__ == "{}.{}.{}".format(*version)
    assert ucp.__version__.startswith("0.45")
    assert isinstance(ucp.__git_commit__, str)
    assert isinstance(ucp.get_active_transports(), set)
    assert "tcp" in ucp.get_active_transports()
    assert ucp.get_ucp_worker() > 0
    assert "context" in ucp.get_ucp_context_info()
    assert "worker" in ucp.get_ucp_worker_info()


async def test_flush_delivers_what_was_sent():
    client, server = await connect()
    await client.send(b"abc")
    ucp.fence()
    await ucp.flush()
    while not server._ctx.worker.tag_probe(server._tags["msg_recv"]):
        ucp.progress()
    assert await received(server, 3) == b"abc"


def test_listener_serves_in_a_later_loop_that_is_given_the_worker(spawn):
    def call(parent, port):
        async def main():
            await (await ucp.create_endpoint(HOST, port)).send(b"abc")

        asyncio.run(main())

    async def listen():
        return ucp.create_listener(accepted.append)

    async def serve():
        while not accepted:
            await asyncio.sleep(0.001)
        return await received(accepted.pop(), 3)

    accepted = []
    listener = asyncio.run(listen())
    with asyncio.Runner() as runner:
        ucp.continuous_ucx_progress(runner.get_loop())
        spawn(call, listener.port)
        assert runner.run(serve()) == b"abc"


@pytest.mark.parametrize("api", ["ucp", pytest.param("towline", marks=pytest.mark.ours)])
def test_programs_in_the_manual_print_what_it_says(api):
    manual = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    section = manual.partition("\n## UCX-Py\n")[2].partition("\n## ")[0]
    (program,) = (p for p in re.findall(r"```python\n(.*?)```", section, re.DOTALL) if api in p)
    command = [sys.executable, "-W", "error", "-c", program]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"Both print `(.*)`", section)[1] in ran.stdout.splitlines()
    assert "Traceback" not in ran.stderr


@pytest.mark.ours
@pytest.mark.parametrize("whose", ["default", "named", "imported"])
def test_version_is_that_of_the_ucx_which_would_carry_rdma(monkeypatch, whose):
    program = """
import ctypes, json, subprocess, sys, ucp
if sys.argv[1] == "imported":
    import libucx
    libucx.load_library()
version = ucp.get_ucx_version()
assert ("libucs" in open("/proc/self/maps").read()) == (sys.argv[1] == "imported")
if sys.argv[1] == "imported":
    parts = [ctypes.c_uint() for _ in range(3)]
    ctypes.CDLL("libucp.so.0").ucp_get_version(*map(ctypes.byref, parts))
    assert version == tuple(part.value for part in parts), (version, parts)
else:
    doctor = [sys.executable, "-m", "towline", "doctor", "--json"]
    report = subprocess.run(doctor, stdout=subprocess.PIPE).stdout  # Its self-tests do not matter.
    [text] = (each["text"] for each in json.loads(report)["findings"] if each["topic"] == "ucx")
    assert text.startswith("UCX {}.{}.{} from".format(*version)), (version, text)
"""
    if whose == "named":
        wheel = Path(importlib.util.find_spec("libucx").origin).parent
        monkeypatch.setenv("TOWLINE_UCX_LIBRARY", str(wheel / "lib/libucp.so.0"))
    monkeypatch.setenv("TOWLINE_TRANSPORTS", "tcp,rdma")
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "30")  # This limits each of the doctor's checks.
    subprocess.run([sys.executable, "-c", program, whose], check=True)


@pytest.mark.ours
@pytest.mark.parametrize("whose", ["endpoint", "worker"])
async def test_flush_waits_for_a_stopped_peer(spawn, whose):
    async def idle(parent, ep):
        await heard(parent)

    ep, child = await connect_child(spawn, idle)
    child.freeze()
    await ep.send(b"abc")
    flush = asyncio.create_task((ep if whose == "endpoint" else ucp).flush())
    assert (await asyncio.wait([flush], timeout=0.05))[1] == {flush}
    child.thaw()
    await flush
