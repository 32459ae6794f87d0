"""`ucp._libs`: workers, endpoints and callbacks, without asyncio."""

import array
import concurrent.futures
import pickle
import threading
import time
import types
from types import SimpleNamespace

import numpy as np
import pytest
from ports import free_port
from ucp._libs import ucx_api
from ucp._libs.arr import Array
from ucp._libs.exceptions import (
    UCXBaseException,
    UCXCanceled,
    UCXCloseError,
    UCXConnectionReset,
    UCXError,
    UCXMsgTruncated,
)
from ucp._libs.ucx_api import AllocatorType, Feature, UCXAddress, UCXEndpoint
from ucp._libs.utils_test import (
    blocking_am_recv,
    blocking_am_send,
    blocking_flush,
    blocking_recv,
    blocking_send,
    non_blocking_recv,
    non_blocking_send,
)
from ucp_kit import (  # noqa: F401
    HOST,
    PATIENCE,
    SIZES,
    Calls,
    drive,
    each_transport,
    link,
    link_child,
    listen,
    low,
    new_worker,
    post,
)

from harness import pattern, same, within

# ruff: noqa: F811

LARGE = 4 << 20


def test_enums_have_their_members():
    features = "TAG RMA AMO32 AMO64 WAKEUP STREAM AM"
    assert {each.name for each in Feature} == set(features.split())
    assert {each.name for each in AllocatorType} == {"HOST", "CUDA", "UNSUPPORTED"}


def test_context_has_its_own_config():
    assert ucx_api.UCXContext(config_dict={"SEG_SIZE": "3M"}).get_config()["SEG_SIZE"] == "3M"
    assert ucx_api.UCXContext().get_config()["SEG_SIZE"] != "3M"


@pytest.mark.parametrize("missing", [Feature.TAG, Feature.AM, Feature.STREAM])
def test_missing_feature_is_refused(missing):
    worker = new_worker(feature_flags=tuple({Feature.TAG, Feature.AM, Feature.STREAM} - {missing}))
    ep = UCXEndpoint.create_from_worker_address(worker, worker.get_address(), True)
    data = Array(bytearray(1))
    uses = {
        Feature.TAG: [
            (ucx_api.tag_send_nb, ep, data, 1, 0),
            (ucx_api.tag_recv_nb, worker, data, 1, 0),
        ],
        Feature.AM: [(ucx_api.am_send_nbx, ep, data, 1), (ucx_api.am_recv_nb, ep)],
        Feature.STREAM: [
            (ucx_api.stream_send_nb, ep, data, 1),
            (ucx_api.stream_recv_nb, ep, data, 1),
        ],
    }
    for function, *args in uses[missing]:
        with pytest.raises(ValueError, match=f"must be created with `Feature.{missing.name}`"):
            function(*args, print)


@pytest.mark.usefixtures("each_transport")
def test_every_size_is_echoed_by_another_process(spawn):
    def echo(parent, worker, ep):
        for size in SIZES:
            blocking_recv(worker, ep, into := bytearray(size), tag=size)
            blocking_send(worker, ep, into)
            blocking_am_send(worker, ep, blocking_am_recv(worker, ep))
        drive(worker, parent.has_news)

    worker = new_worker()
    ep, child = link_child(worker, spawn, echo)
    for size in SIZES:
        blocking_send(worker, ep, pattern(size), tag=size)
        blocking_recv(worker, ep, into := bytearray(size))
        assert same(into, pattern(size))
        blocking_am_send(worker, ep, pattern(size, 1))
        message = blocking_am_recv(worker, ep)
        assert (type(message), message) == (bytearray, bytes(pattern(size, 1)))
    child.tell()


def test_every_name_works_as_a_keyword_and_extra_arguments_follow():
    def welcome(conn_request, greeting, *, to):
        ep = UCXEndpoint.create_from_conn_request(
            worker=worker, conn_request=conn_request, endpoint_error_handling=True
        )
        to.append(ep)
        ucx_api.am_send_nbx(ep=ep, buffer=Array(greeting), nbytes=2, cb_func=Calls(), name="hi")

    worker, accepted = ucx_api.UCXWorker(context=ucx_api.UCXContext()), []
    extra = {"cb_args": (1, 2), "cb_kwargs": {"three": 3}}
    listener = ucx_api.UCXListener(
        worker=worker, port=0, cb_func=welcome, cb_args=(b"hi",), cb_kwargs={"to": accepted}
    )
    assert listener.ip and isinstance(listener.ip, str)
    ep = UCXEndpoint.create(
        worker=worker, ip_address=HOST, port=listener.port, endpoint_error_handling=True
    )
    assert ep.worker is worker
    sent, got, greeted, into = Calls(), Calls(), Calls(), np.zeros(LARGE, np.uint8)
    common = {"nbytes": LARGE, "tag": 4, "name": "label", **extra}
    send = ucx_api.tag_send_nb(ep=ep, buffer=Array(pattern(LARGE)), cb_func=sent, **common)
    receive = ucx_api.tag_recv_nb(worker=worker, buffer=Array(into), cb_func=got, ep=ep, **common)
    assert ucx_api.am_recv_nb(ep=ep, cb_func=greeted, **extra) is None
    assert send.info["status"] == receive.info["status"] == "pending"
    drive(worker, lambda: sent and got and greeted)
    assert [call[1:] for call in sent + got + greeted] == [(None, 1, 2, {"three": 3})] * 3
    assert sent[0][0].info["status"] == got[0][0].info["status"] == "finished"
    assert greeted[0][0] == b"hi"
    assert same(into, pattern(LARGE))


def test_send_that_is_done_at_once_never_calls_back(low):
    calls = Calls()
    assert ucx_api.tag_send_nb(low.client, Array(b"abcdef"), 3, 0, calls) is None
    blocking_recv(low.worker, low.server, into := bytearray(3))
    assert (into, calls) == (b"abc", [])


def test_probe_consumes_nothing_and_a_waiting_message_still_calls_back(low):
    assert low.worker.tag_probe(5) is False
    blocking_send(low.worker, low.client, b"abc", tag=5)
    assert drive(low.worker, lambda: low.worker.tag_probe(5)) is True
    assert (low.worker.tag_probe(5), low.worker.tag_probe(6)) == (True, False)
    into, calls = post(low.worker, 3, 5)
    drive(low.worker, lambda: calls)
    assert low.worker.progress() is None
    assert (into, [call[1] for call in calls]) == (b"abc", [None])
    assert low.worker.tag_probe(5) is False


def test_mask_chooses_bits_and_takes_only_tagged_messages(low):
    blocking_am_send(low.worker, low.client, b"a")
    ucx_api.stream_send_nb(low.client, Array(b"s"), 1, Calls())
    blocking_send(low.worker, low.client, b"1", tag=0x1F)
    blocking_send(low.worker, low.client, b"2", tag=0x2F)
    second, _ = post(low.worker, 1, 0x20, tag_mask=0xF0)
    first, calls = post(low.worker, 1, 0, tag_mask=0)
    drive(low.worker, lambda: calls and any(second))
    assert (first, second, blocking_am_recv(low.worker, low.server)) == (b"1", b"2", b"a")


def test_wrong_size_reaches_the_callback(low):
    receives = [post(low.worker, 4, 0, name="label")[1] for _ in range(3)]
    for message in b"ab", b"abcdef", b"abcd":
        blocking_send(low.worker, low.client, message)
    drive(low.worker, lambda: all(receives))
    short, long, right = (calls[0][1] for calls in receives)
    assert (type(short), type(long), right) == (UCXMsgTruncated, UCXError, None)
    assert "length mismatch: 2 (got) != 4 (expected)" in str(short)
    assert "Message truncated" in str(long)
    assert "label" in str(long)
    blocking_send(low.worker, low.client, b"ab")
    with pytest.raises(UCXMsgTruncated):
        blocking_recv(low.worker, low.server, bytearray(4))


def test_unfit_buffers_are_refused(low):
    strided = Array(np.zeros(8, np.uint8)[::2])
    with pytest.raises(ValueError):
        ucx_api.tag_send_nb(low.client, strided, 4, 0, print)
    for unfit in strided, Array(b"abcd"):
        with pytest.raises(ValueError):
            ucx_api.tag_recv_nb(low.worker, unfit, 4, 0, print)


@pytest.mark.ours
def test_misuse_is_refused(low):
    for nbytes in -1, 5:
        with pytest.raises(ValueError, match="the buffer has 4 bytes"):
            ucx_api.tag_send_nb(low.client, Array(b"abcd"), nbytes, 0, print)
    listener = ucx_api.UCXListener(low.worker, 0, requests := Calls())
    new = UCXEndpoint.create(low.worker, HOST, listener.port, True)
    for ep in new, low.client:
        with pytest.raises(ValueError, match="tag must be"):
            blocking_send(low.worker, ep, b"", tag=2**64)
    [(request,)] = drive(low.worker, lambda: requests)
    UCXEndpoint.create_from_conn_request(low.worker, request, True)
    with pytest.raises(UCXError, match="makes one endpoint"):
        UCXEndpoint.create_from_conn_request(low.worker, request, True)
    low.worker.close()
    for use in low.worker.progress, low.worker.get_address, lambda: post(low.worker, 1, 0):
        with pytest.raises(UCXCloseError):
            use()


def test_callbacks_run_inside_progress_and_may_post(spawn):
    def send(parent, worker, ep):
        for number in range(100):
            blocking_send(worker, ep, bytes([number]))
        ep.close()

    def note(request, exception, into):
        heard.append((into[0], threading.current_thread()))
        if len(heard) <= 50:
            start()

    def start():
        into = bytearray(1)
        ucx_api.tag_recv_nb(worker, Array(into), 1, 0, note, cb_args=(into,))

    worker, heard = new_worker(), []
    for _ in range(50):
        start()
    _ep, _ = link_child(worker, spawn, send)
    drive(worker, lambda: len(heard) == 100)
    assert sorted(heard, key=lambda pair: pair[0]) == [
        (number, threading.current_thread()) for number in range(100)
    ]


@pytest.mark.ours
def test_callbacks_keep_the_order_of_their_messages(low):
    order = []
    for number in range(20):
        ucx_api.tag_recv_nb(
            low.worker,
            Array(bytearray()),
            0,
            0,
            lambda *call: order.append(call[2]),
            cb_args=[number],
        )
        blocking_send(low.worker, low.client, b"")
        low.worker.tag_probe(1)
    assert order == []
    drive(low.worker, lambda: len(order) == 20)
    assert order == list(range(20))


def test_what_a_callback_raises_is_logged(low, caplog):
    ucx_api.tag_recv_nb(low.worker, Array(bytearray(1)), 1, 0, lambda *_: 1 / 0)
    _, later = post(low.worker, 1, 0)
    for _ in range(2):
        blocking_send(low.worker, low.client, b"x")
    drive(low.worker, lambda: later)
    assert "ZeroDivisionError" in caplog.text


def test_active_messages_serve_waiters_in_order_and_then_queue(low):
    sizes = []
    low.worker.register_am_allocator(
        lambda size: sizes.append(size) or np.empty(size, np.uint8), AllocatorType.HOST
    )
    waiters = [Calls(), Calls()]
    for waiter in waiters:
        ucx_api.am_recv_nb(low.server, waiter)
    assert low.server.am_probe() is False
    for message in b"a", b"bb", b"ccc":
        blocking_am_send(low.worker, low.client, message)
    assert drive(low.worker, low.server.am_probe) is True
    assert low.client.am_probe() is False
    ucx_api.am_recv_nb(low.server, at_once := Calls())
    calls = [*waiters[0], *waiters[1], *at_once]
    assert [(type(obj), bytes(obj), error) for obj, error in calls] == [
        (np.ndarray, message, None) for message in (b"a", b"bb", b"ccc")
    ]
    assert sizes == [1, 2, 3]


@pytest.mark.ours
def test_active_messages_keep_their_order_at_every_size(low):
    sizes = [LARGE, 1, 0, 100_000, 2, LARGE + 1, 3]
    for size in sizes:
        ucx_api.am_send_nbx(low.client, Array(pattern(size)), size, Calls())
    for size in sizes:
        assert same(blocking_am_recv(low.worker, low.server), pattern(size))


def test_stream_has_no_boundaries(low):
    data, calls = pattern(LARGE), Calls()
    intos = [bytearray(size) for size in (3, 10, LARGE - 13)]
    for into in intos:
        ucx_api.stream_recv_nb(low.server, Array(into), len(into), calls)
    ucx_api.stream_send_nb(low.client, Array(data[:5]), 5, Calls())
    drive(low.worker, lambda: calls)
    assert len(calls) == 1
    ucx_api.stream_send_nb(low.client, Array(data[5:]), LARGE - 5, Calls())
    drive(low.worker, lambda: len(calls) == 3)
    assert [error for _, error in calls] == [None] * 3
    assert same(b"".join(intos), data)
    assert low.server.am_probe() is False


def test_non_blocking_helpers_report_the_start_and_the_end(low):
    for size in 1, LARGE:
        starts, ends, into = Calls(), Calls(), bytearray(size)
        assert non_blocking_recv(low.worker, low.server, into, starts, ends, tag=3) is not None
        request = non_blocking_send(low.worker, low.client, pattern(size), starts, ends, tag=3)
        assert (len(starts), len(ends)) == (2, int(request is None))
        drive(low.worker, lambda ends=ends: len(ends) == 2)
        assert same(into, pattern(size))


def test_address_is_a_read_only_buffer_that_pickles_and_hashes():
    address = new_worker().get_address()
    raw = bytes(address)
    assert 0 < address.length == len(raw) < 9900
    assert memoryview(address).readonly
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        copies = [pickle.loads(pool.submit(pickle.dumps, address).result())]
    for copy in [*copies, UCXAddress.from_buffer(bytearray(raw))]:
        assert (type(copy), bytes(copy), hash(copy)) == (UCXAddress, raw, hash(raw))
    assert address.close() is None


def test_worker_reaches_itself_by_its_address():
    worker = new_worker()
    ep = UCXEndpoint.create_from_worker_address(
        worker=worker, address=worker.get_address(), endpoint_error_handling=True
    )
    blocking_send(worker, ep, b"abc", tag=2)
    blocking_recv(worker, ep, into := bytearray(3), tag=2)
    assert into == b"abc"


def test_two_workers_that_swap_addresses_exchange_active_messages(spawn):
    def answer(parent):
        worker = new_worker()
        parent.tell(worker.get_address())
        ep = UCXEndpoint.create_from_worker_address(worker, parent.hear(), True)
        blocking_am_send(worker, ep, blocking_am_recv(worker, ep) * 2)
        drive(worker, parent.has_news)

    worker, children, ends = new_worker(), [spawn(answer), spawn(answer)], []
    for number, child in enumerate(children):
        ends.append(UCXEndpoint.create_from_worker_address(worker, child.hear(), True))
        child.tell(worker.get_address())
        blocking_am_send(worker, ends[-1], bytes([number]))
    assert [blocking_am_recv(worker, ep) for ep in reversed(ends)] == [b"\1\1", b"\0\0"]
    for child in children:
        child.tell()


@pytest.mark.parametrize("whose", ["endpoint", "worker"])
def test_flush_waits_for_a_new_endpoint(whose):
    worker = new_worker()
    listener, _accepted = listen(worker)
    ep = UCXEndpoint.create(worker, HOST, listener.port, True)
    ucx_api.tag_send_nb(ep, Array(b"abc"), 3, 7, Calls())
    flushed = ep if whose == "endpoint" else worker
    assert flushed.flush(calls := Calls()).info["status"] == "pending"
    assert drive(worker, lambda: calls)[0][1] is None
    assert worker.tag_probe(7)
    blocking_flush(flushed)


def test_refused_connection_fails_what_was_queued():
    worker = new_worker()
    ep = UCXEndpoint.create(worker, HOST, free_port(), True)
    assert ep.is_alive() is True
    with pytest.raises(UCXBaseException):
        blocking_send(worker, ep, pattern(LARGE))
    assert ep.is_alive() is False
    with pytest.raises(UCXBaseException):
        ep.raise_on_error()


def leave(parent, worker, ep):
    drive(worker, parent.has_news)
    ep.close()


@pytest.mark.parametrize("how", ["closes", "dies"])
def test_receives_of_a_failed_endpoint_wait_to_be_cancelled(spawn, how):
    worker = new_worker()
    ep, child = link_child(worker, spawn, leave)
    ep.set_close_callback(closings := Calls())
    (_, tied), (_, free) = post(worker, 1, 0, ep=ep), post(worker, 1, 0)
    ucx_api.am_recv_nb(ep, active := Calls())
    assert ep.raise_on_error() is None
    assert worker.cancel_inflight_messages() == 0
    child.tell() if how == "closes" else child.kill()
    drive(worker, lambda: not ep.is_alive())
    worker.progress()
    assert (ep.is_alive(), closings, tied, active) == (False, [()], [], [])
    assert worker.cancel_inflight_messages() == 2
    drive(worker, lambda: tied and active)
    for calls, name in (tied, "tag_recv_nb"), (active, "am_recv"):
        [(_, error)] = calls
        assert type(error) is UCXCanceled
        assert name in error.args[0]
    with pytest.raises(UCXConnectionReset):
        ep.raise_on_error()
    ep.close()
    assert (closings, free, worker.cancel_inflight_messages()) == ([()], [], 0)


@pytest.mark.ours
def test_peers_exit_shows_only_in_progress_and_never_hangs_a_helper(spawn):
    worker = new_worker()
    ep, child = link_child(worker, spawn, leave)
    child.tell()
    child.join()
    assert ep.is_alive() is True
    with pytest.raises(UCXCanceled):
        blocking_recv(worker, ep, bytearray(1))
    with pytest.raises(UCXCanceled):
        blocking_am_recv(worker, ep)
    assert ep.is_alive() is False


def test_endpoint_without_error_handling_is_always_alive(low):
    client, server = link(low.worker, error_handling=False)
    client.close()
    low.client.close()
    drive(low.worker, lambda: not low.server.is_alive())
    assert server.is_alive() is True


def test_close_cancels_its_receives_and_calls_back_once(low):
    low.client.set_close_callback(closings := Calls())
    _, tied = post(low.worker, 1, 0, ep=low.client)
    ucx_api.am_recv_nb(low.client, active := Calls())
    low.client.close()
    low.client.close()
    drive(low.worker, lambda: tied and active)
    assert [type(error) for _, error in tied + active] == [UCXCanceled] * 2
    assert closings == [()]


@pytest.mark.usefixtures("each_transport")
def test_close_flushes_what_a_new_endpoint_had_queued(spawn):
    def send_and_close(parent, port):
        ep = UCXEndpoint.create(new_worker(), HOST, port, True)
        ucx_api.tag_send_nb(ep, Array(b"abc"), 3, 1, Calls())
        ucx_api.tag_send_nb(ep, Array(pattern(LARGE)), LARGE, 2, Calls())
        ep.close()

    worker = new_worker()
    listener, _accepted = listen(worker)
    (small, first), (large, second) = post(worker, 3, 1), post(worker, LARGE, 2)
    spawn(send_and_close, listener.port)
    drive(worker, lambda: first and second)
    assert small == b"abc"
    assert same(large, pattern(LARGE))


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_endpoint_may_end_straight_after_accept(how):
    def turn_away(request):
        ep = UCXEndpoint.create_from_conn_request(worker, request, True)
        if how == "closed":
            ep.close()

    worker = new_worker()
    listener = ucx_api.UCXListener(worker, 0, turn_away)
    ep = UCXEndpoint.create(worker, HOST, listener.port, True)
    drive(worker, lambda: not ep.is_alive())
    with pytest.raises(UCXBaseException):
        ep.raise_on_error()


def test_closing_a_context_closes_all_below_it():
    context = ucx_api.UCXContext()
    worker = ucx_api.UCXWorker(context)
    _listener, _accepted = listen(worker, port=(port := free_port()))
    client, server = link(worker)
    client.set_close_callback(closings := Calls())
    server.set_close_callback(closings)
    context.close()
    assert closings == [(), ()]
    other = new_worker()
    with pytest.raises(UCXBaseException):
        blocking_flush(UCXEndpoint.create(other, HOST, port, True))


@pytest.mark.ours
def test_endpoint_dropped_on_another_thread_calls_back_on_the_programs(low):
    threads = []
    low.client.set_close_callback(lambda: threads.append(threading.current_thread()))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(delattr, low, "client").result()
    assert threads == []
    drive(low.worker, lambda: not low.server.is_alive())
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize(
    "obj",
    [
        b"abc",
        b"",
        bytearray(b"abc"),
        array.array("d", [1, 2]),
        np.array(3),
        np.zeros((2, 3), np.int16),
        np.zeros((2, 3), order="F"),
        np.zeros((4, 6))[::2, 1::3],
        memoryview(b"abcdef")[::2],
    ],
    ids=lambda obj: f"{type(obj).__name__}{memoryview(obj).strides}",
)
def test_array_describes_a_buffer_as_memoryview_does(obj):
    described, view = Array(obj), memoryview(obj)
    names = "nbytes readonly itemsize ndim shape strides c_contiguous f_contiguous contiguous"
    for name in names.split():
        assert getattr(described, name) == getattr(view, name), name
    assert described.obj is view.obj
    assert described.cuda is False
    assert described.ptr > 0
    if isinstance(obj, np.ndarray):
        assert described.ptr == obj.ctypes.data


def test_array_describes_gpu_memory_without_touching_it():
    interface = {"shape": (2, 3), "strides": None, "typestr": "<f4", "data": (0x1000, True)}
    described = Array(obj := types.SimpleNamespace(__cuda_array_interface__=interface))
    assert (described.cuda, described.obj, described.ptr) == (True, obj, 0x1000)
    assert (described.nbytes, described.shape, described.strides) == (24, (2, 3), (12, 4))
    assert (described.readonly, described.c_contiguous, described.f_contiguous) == (
        True,
        True,
        False,
    )


@pytest.mark.ours
@pytest.mark.parametrize("dtype", [object, [("count", "u8"), ("thing", object)]])
def test_array_of_python_objects_is_refused(low, dtype):
    objects = Array(np.empty(4, dtype))
    for nbytes in 8, objects.nbytes:
        with pytest.raises(ValueError, match="Python objects"):
            ucx_api.tag_recv_nb(low.worker, objects, nbytes, 0, print)
        with pytest.raises(ValueError, match="Python objects"):
            ucx_api.stream_recv_nb(low.server, objects, nbytes, print)
        with pytest.raises(ValueError, match="Python objects"):
            ucx_api.tag_send_nb(low.client, objects, nbytes, 0, print)
    blocking_send(low.worker, low.client, b"\7")
    blocking_recv(low.worker, low.server, named := np.zeros(1, [("O", "u1")]))
    assert named["O"] == 7


@pytest.mark.ours
def test_callback_that_asks_for_the_next_active_message_drains_a_long_queue(low):
    def take(message, exception):
        heard.append(int.from_bytes(message))
        if len(heard) < count:
            ucx_api.am_recv_nb(low.server, take)

    count, heard = 2000, []
    for number in range(count):
        blocking_am_send(low.worker, low.client, number.to_bytes(2))
    blocking_flush(low.client)
    low.worker.progress()
    ucx_api.am_recv_nb(low.server, take)
    drive(low.worker, lambda: len(heard) == count)
    assert heard == list(range(count))


@pytest.mark.ours
def test_receive_that_a_cancelled_one_posts_waits_for_the_next_cancel(low):
    def again(message, exception):
        errors.append(type(exception))
        if len(errors) < 10:
            ucx_api.am_recv_nb(low.server, again)

    errors = []
    ucx_api.am_recv_nb(low.server, again)
    low.client.close()
    drive(low.worker, lambda: not low.server.is_alive())
    assert [low.worker.cancel_inflight_messages() for _ in range(2)] == [1, 1]
    assert errors == [UCXCanceled] * 2


@pytest.mark.ours
@pytest.mark.usefixtures("each_transport")
@pytest.mark.parametrize("kind", ["active", "stream", "tagged"])
def test_close_flushes_a_large_send_that_the_peer_takes_a_moment_later(spawn, kind):
    def send_and_close(parent, worker, ep):
        pytest.MonkeyPatch().setattr("ucp._libs._connection.CLOSE_TIMEOUT", PATIENCE)
        data = Array(pattern(LARGE))
        if kind == "tagged":
            ucx_api.tag_send_nb(ep, data, LARGE, 0, calls := Calls())
        else:
            send = ucx_api.am_send_nbx if kind == "active" else ucx_api.stream_send_nb
            send(ep, data, LARGE, calls := Calls())
        parent.tell()
        ep.close()
        return [error for _, error in calls]

    worker = new_worker()
    ep, child = link_child(worker, spawn, send_and_close)
    child.hear()
    time.sleep(0.05)  # A close that does not wait is over by now.
    into = bytearray(LARGE)
    if kind == "active":
        into = blocking_am_recv(worker, ep)
    elif kind == "tagged":
        blocking_recv(worker, ep, into)
    else:
        ucx_api.stream_recv_nb(ep, Array(into), LARGE, calls := Calls())
        drive(worker, lambda: calls or not ep.is_alive())
    assert same(into, pattern(LARGE))
    assert child.join() == [None]


@pytest.mark.ours
def test_sends_that_nobody_takes_delay_closing_by_one_second_in_all():
    worker, calls = new_worker(), Calls()
    links = [link(worker) for _ in range(30)]
    data = Array(pattern(LARGE))
    for client, _ in links:
        ucx_api.tag_send_nb(client, data, LARGE, 0, calls)
    with within(25):
        for client, _ in links:
            client.close()
    assert [type(error) for _, error in calls] == [UCXCanceled] * 30


@pytest.mark.ours
def test_progress_looks_at_no_more_ops_when_more_receives_are_posted(low, monkeypatch):
    looked_at = []

    def done(op):
        looked_at.append(op)
        return op.done()

    def work_of_a_progress(tags):
        for tag in tags:
            post(low.worker, 1, tag)
        looked_at.clear()
        low.worker.progress()
        return len(looked_at)

    monkeypatch.setattr("towline.compat.ucp._libs._worker_state.Op", SimpleNamespace(done=done))
    assert 0 < work_of_a_progress(range(100)) == work_of_a_progress(range(100, 5000))


def test_many_posted_receives_call_back_in_order_and_closing_cancels_the_rest(low):
    ended, buffers = [], [bytearray(1) for _ in range(200)]

    def note(request, error, index):
        ended.append((index, type(error).__name__))

    for index, into in enumerate(buffers):
        ucx_api.tag_recv_nb(low.worker, Array(into), 1, 3, note, cb_args=(index,), ep=low.server)
    for index in range(150):
        blocking_send(low.worker, low.client, bytes([index]), tag=3)
    drive(low.worker, lambda: len(ended) == 150)
    assert ended == [(index, "NoneType") for index in range(150)]
    assert b"".join(buffers[:150]) == bytes(range(150))
    low.server.close()
    assert sorted(ended[150:]) == [(index, "UCXCanceled") for index in range(150, 200)]
