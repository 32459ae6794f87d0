"""Whole transfers of plain buffers, for programs on the low-level interface."""

from collections.abc import Callable
from typing import Any

from towline.compat.ucp._libs import ucx_api
from towline.compat.ucp._libs.arr import Array
from towline.compat.ucp._libs.ucx_api import UCXEndpoint, UCXRequest, UCXWorker


class _Outcome:
    """A callback that can be waited for."""

    def __init__(self) -> None:
        self._outcome: tuple[Any, Exception | None] | None = None

    def __call__(self, value: Any, exception: Exception | None) -> None:
        self._outcome = value, exception

    def wait(self, worker: UCXWorker) -> Any:
        while self._outcome is None:
            worker.progress()
            worker._state.cancel_failed()  # Or a receive from a dead peer would wait for ever.
        value, exception = self._outcome
        if exception:
            raise exception
        return value


def blocking_flush(obj: UCXEndpoint | UCXWorker) -> None:
    obj.flush(outcome := _Outcome())
    outcome.wait(obj.worker if isinstance(obj, UCXEndpoint) else obj)


def blocking_send(worker: UCXWorker, ep: UCXEndpoint, msg: Any, tag: int = 0) -> None:
    array = Array(msg)
    if ucx_api.tag_send_nb(ep, array, array.nbytes, tag, outcome := _Outcome()):
        outcome.wait(worker)


def blocking_recv(worker: UCXWorker, ep: UCXEndpoint | None, msg: Any, tag: int = 0) -> None:
    array = Array(msg)
    ucx_api.tag_recv_nb(worker, array, array.nbytes, tag, outcome := _Outcome(), ep=ep)
    outcome.wait(worker)


def blocking_am_send(worker: UCXWorker, ep: UCXEndpoint, msg: Any) -> None:
    array = Array(msg)
    if ucx_api.am_send_nbx(ep, array, array.nbytes, outcome := _Outcome()):
        outcome.wait(worker)


def blocking_am_recv(worker: UCXWorker, ep: UCXEndpoint) -> Any:
    ucx_api.am_recv_nb(ep, outcome := _Outcome())
    return outcome.wait(worker)


def _completed(request: object, exception: Exception | None, then: Callable[[], object]) -> None:
    if exception:
        raise exception
    then()


def non_blocking_send(
    worker: UCXWorker,
    ep: UCXEndpoint,
    msg: Any,
    started_cb: Callable[[], object],
    completed_cb: Callable[[], object],
    tag: int = 0,
) -> UCXRequest | None:
    array = Array(msg)
    started_cb()
    request = ucx_api.tag_send_nb(ep, array, array.nbytes, tag, _completed, (completed_cb,))
    if request is None:
        completed_cb()
    return request


def non_blocking_recv(
    worker: UCXWorker,
    ep: UCXEndpoint | None,
    msg: Any,
    started_cb: Callable[[], object],
    completed_cb: Callable[[], object],
    tag: int = 0,
) -> UCXRequest | None:
    array = Array(msg)
    started_cb()
    return ucx_api.tag_recv_nb(
        worker, array, array.nbytes, tag, _completed, cb_args=(completed_cb,), ep=ep
    )
