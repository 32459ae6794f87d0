"""dlslime.rpc."""

# ruff: noqa: F811

import ctypes
import pickle
import threading

import pytest
from dlslime import rpc
from dlslime.rpc import RemoteRpcError, RpcError, RpcTimeoutError, method
from dlslime_kit import agents, in_thread, new_agent, stays_pending, url  # noqa: F401

from harness import LARGE, pattern


class Service:
    def __init__(self):
        self.entered, self.gate = threading.Semaphore(0), threading.Event()

    @method
    def add(self, a, b):
        return a + b

    @method()
    def block(self):
        self.entered.release()
        return self.gate.wait(20)

    @method(raw=True)
    def reverse(self, channel, ptr, nbytes):
        return ctypes.string_at(ptr, nbytes)[::-1]

    @method
    def unpicklable(self):
        return self.gate

    def hidden(self):
        return "secret"


class Parallel(Service):
    @method(parallel=True)
    def block_beside(self):
        return self.block()


def serving(agents, service):
    a, b = agents
    return rpc.proxy(a, "b", type(service)), in_thread(rpc.serve, b, service, "a")


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("TOWLINE_TOKEN", "a secret")


def test_arguments_and_results_travel_pickled_or_raw(link, token, agents):
    calls, server = serving(agents, Service())
    big = bytes(pattern(LARGE))
    futures = [calls.add([1], [{2}]), calls.add(big, b"!"), calls.reverse(big), calls.reverse(b"")]
    assert rpc.wait_all(futures) == [[1, {2}], big + b"!", big[::-1], b""]
    assert all(future.done() for future in futures)
    assert type(futures[2].wait(0)) is bytes
    agents[0].shutdown()
    assert server.result() is None


def test_call_may_come_before_the_server_and_a_timeout_loses_nothing(agents):
    a, b = agents
    calls = rpc.proxy(a, "b", Service)
    first, second = calls.add(1, 2), calls.add(3, 4)
    with pytest.raises(RpcTimeoutError) as caught:
        first.wait(timeout=0.01)
    assert isinstance(caught.value, RpcError)
    assert isinstance(caught.value, TimeoutError)
    rpc.serve_once(b, Service(), peer="a")
    assert (first.wait(20), second.done()) == (3, False)
    with pytest.raises(RpcTimeoutError):
        rpc.wait_all([first, second], timeout=0.01)
    rpc.serve_once(b, Service())
    assert rpc.wait_all([first, second], timeout=20) == [3, 7]


def test_server_may_start_before_its_peer_exists(new_agent):
    server = in_thread(rpc.serve, new_agent("b"), Service(), "a")
    assert stays_pending(server)
    (a := new_agent("a")).connect_to("b").wait()
    assert rpc.proxy(a, "b", Service).add(1, 2).wait(20) == 3


def test_failure_reaches_the_caller_and_the_server_goes_on(agents):
    class Forged(Service):
        hidden = method(lambda self: None)

    calls, _ = serving(agents, Service())
    with pytest.raises(RemoteRpcError, match="unsupported operand") as caught:
        calls.add(1, "2").wait()
    assert isinstance(caught.value, RpcError)
    assert caught.value.type_name == "TypeError"
    assert "return a + b" in caught.value.traceback
    with pytest.raises(RemoteRpcError, match="cannot pickle"):
        calls.unpicklable().wait()
    assert not hasattr(calls, "hidden")
    with pytest.raises(RemoteRpcError, match="exposes no method 'hidden'"):
        rpc.proxy(agents[0], "b", Forged).hidden().wait()
    assert calls.add(1, 2).wait() == 3


@pytest.mark.parametrize("kind", [Service, Parallel])
def test_handlers_run_one_at_a_time_also_for_two_peers(agents, new_agent, kind):
    calls, _ = serving(agents, service := kind())
    (c := new_agent("c")).connect_to("b").wait()
    in_thread(rpc.serve, agents[1], service, "c")
    futures = [calls.block(), calls.block(), rpc.proxy(c, "b", kind).block()]
    service.entered.acquire()
    assert not service.entered.acquire(timeout=0.05)
    service.gate.set()
    assert rpc.wait_all(futures) == [True] * 3


def test_parallel_handlers_run_beside_each_other_and_beside_the_rest(agents):
    calls, _ = serving(agents, service := Parallel())
    futures = [calls.block(), calls.block_beside(), calls.block_beside()]
    assert all(service.entered.acquire(timeout=20) for _ in futures)
    service.gate.set()
    assert rpc.wait_all(futures) == [True] * 3


def test_shutdown_ends_serving_and_fails_the_calls_that_wait(link, agents):
    a, b = agents
    server = in_thread(rpc.serve, a, Service())
    waiter = in_thread(rpc.proxy(a, "b", Service).add(1, 2).wait)
    assert stays_pending(server, waiter)
    b.shutdown()
    assert type(waiter.exception()) is RpcError
    a.shutdown()
    assert server.result() is None


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.fixture
def no_token(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/dev/null")
    monkeypatch.setenv("TOWLINE_ALLOW_ANYONE", "1")


@pytest.mark.parametrize("link", ["tcp"], indirect=True)
def test_pickle_of_a_peer_that_is_not_trusted_is_refused(link, no_token, agents):
    calls, _ = serving(agents, Service())
    with pytest.raises(RemoteRpcError, match="TOWLINE_TOKEN"):
        calls.add(Bomb(), 1).wait(20)
    assert calls.reverse(b"raw").wait() == b"war"

    class Answering:
        add = method(raw=True)(lambda *_: pickle.dumps(Bomb()))

    future = rpc.proxy(agents[1], "a", Service).add(1, 2)
    rpc.serve_once(agents[0], Answering(), "b")
    with pytest.raises(RpcError, match="TOWLINE_TOKEN"):
        future.wait()


class InPlace:
    @method(raw=True, inplace=True)
    def twice(self, request, size, reply, capacity):
        if 2 * size <= capacity:
            ctypes.memmove(reply, ctypes.string_at(request, size) * 2, 2 * size)
        return 2 * size

    @method(raw=True)
    def capacity(self, channel, request, size):
        return [channel.size]


def test_in_place_methods_write_into_buffers_of_the_agents_size(link, agents):
    a, b = agents
    a._rpc_buffer_size = b._rpc_buffer_size = 16 + 100
    in_thread(lambda: rpc.serve(b, InPlace(), "a", max_workers=1))
    service = rpc.proxy(a, "b", InPlace)

    def writer(data):
        return lambda address, capacity: ctypes.memmove(address, data, len(data)) and len(data)

    futures = [service.twice(writer(data)) for data in (b"ab", b"", b"c")]
    assert rpc.wait_all(futures) == [b"abab", b"", b"cc"]
    assert pickle.loads(service.capacity(b"").wait()) == [100]
    with pytest.raises(RemoteRpcError, match="capacity is 100"):
        service.twice(writer(b"x" * 51)).wait()
    with pytest.raises(RuntimeError, match="capacity is 100"):
        service.twice(lambda address, capacity: capacity + 1)
    with pytest.raises(ValueError, match="requires raw"):
        method(inplace=True)


def test_rnr_monitor_counts_from_its_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr("dlslime.rpc.rnr._DEVICES", tmp_path)
    counter = tmp_path / "mlx5_0/ports/2/hw_counters/out_of_buffer"
    counter.parent.mkdir(parents=True)
    counter.write_text("5\n")
    monitor = rpc.SoftRnrMonitor()
    counter.write_text("8\n")
    assert (monitor.delta(), monitor.total_delta()) == ({"mlx5_0:2": 3}, 3)
    monitor.snapshot()
    assert (monitor.total_delta(), rpc.read_rnr_counter("mlx5_9")) == (0, -1)
