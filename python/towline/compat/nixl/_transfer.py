"""A transfer request, which may be posted any number of times."""

import contextlib
import threading
import time
from concurrent.futures import Future
from typing import Any

import numpy as np

import towline
from towline.compat.nixl import _notifications
from towline.compat.nixl._descriptors import Rows
from towline.compat.nixl._memory import Memory
from towline.compat.nixl._prepared import ADDRESS, LENGTH, OWNER, Prepared, shifts_of
from towline.compat.nixl._registrations import DEVICE, NUMBER, SIZE, START
from towline.compat.nixl._remote import RegionConnection, RemoteAgent
from towline.compat.nixl._types import (
    NixlError,
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlNotAllowedError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlXferTelemetry,
)

_ERRORS: list[tuple[Any, type[NixlError]]] = [
    (towline.PeerLost | towline.ConnectError | towline.Timeout, nixlRemoteDisconnectError),
    (towline.NotFound, nixlNotFoundError),
    (towline.AuthError, nixlNotAllowedError),
    (towline.Cancelled, nixlCancelledError),
    (Exception, nixlBackendError),
]


def _microseconds() -> int:
    return time.monotonic_ns() // 1000


class _Run:
    """One posting. Its job starts `op`, perhaps later and on another thread, unless `stopped`."""

    def __init__(self, connection: RegionConnection, notification: bytes | None) -> None:
        self.connection, self.notification = connection, notification
        self.job: Future[None] | None = None
        self.op: towline.Op[Any] | None = None
        self.stopped: NixlError | None = None
        self.failure: NixlError | None = None
        self.began, self.posted, self.ended = _microseconds(), 0, 0


class Transfer:
    """`here` and `there` are rows of the prepared lists `local` and `remote`."""

    def __init__(
        self,
        memory: Memory,
        reads: bool,
        local: Prepared,
        here: Rows,
        remote: Prepared,
        there: Rows,
    ) -> None:
        if local.remote or not remote.remote:
            raise nixlInvalidParamError(
                'the local side is prepared for "NIXL_INIT_AGENT", and the remote side for an agent'
            )
        self.agent: RemoteAgent = remote.remote
        self.agent.require()
        if len(here) != len(there):
            raise nixlInvalidParamError(
                f"the local side has {len(here)} descriptors and the remote side {len(there)}: "
                "give as many of each"
            )
        if (unequal := here[:, LENGTH] != there[:, LENGTH]).any():
            first = unequal.argmax()
            raise nixlInvalidParamError(
                f"pair {first} has {here[first, LENGTH]} bytes on the local side and "
                f"{there[first, LENGTH]} on the remote side: give both the same length"
            )
        self.notification: bytes | None = None  # With its signature.
        self.merges = False  # Whether descriptors that adjoin on both sides count as one.
        self._memory, self._reads = memory, reads
        self._local, self._here, self._remote, self._there = local, here, remote, there
        self._lock = threading.RLock()
        self._run: _Run | None = None
        self._checked = local.table
        self._check_local()
        self._buffers = self._local_buffers()

    def _check_local(self) -> None:
        table = self._memory.table
        if table is not self._checked:
            alive = np.isin(self._local.registrations[:, NUMBER], table.rows[:, NUMBER])
            self._local.refuse(self._here[:, OWNER], np.flatnonzero(~alive))
            self._checked = table

    def _local_buffers(self) -> list[tuple[Any, Any, Rows]]:
        """For each access: its buffer, which descriptors it moves, and their offsets in the buffer.

        Only the blocks of a buffer are touched, so one serves for all host memory, gaps included.
        On a GPU, each allocation must be a piece of its own, and each device has its own access.
        """
        local, here, on_gpu = self._local, self._here, self._memory.gpu_buffers
        if not on_gpu or on_gpu.keys().isdisjoint(local.numbers):
            offsets = np.where(here[:, LENGTH], here[:, ADDRESS] - local.low, 0)
            return [(towline.buffer(local.low, local.high - local.low), slice(None), offsets)]
        accesses: list[tuple[Any, Any, Rows]] = []
        devices = local.registrations[here[:, OWNER], DEVICE]
        for device in np.unique(devices):
            which = devices == device
            owners, places = np.unique(here[which, OWNER], return_inverse=True)
            used = local.registrations[owners]
            pieces = [
                on_gpu.get(number) or towline.buffer(start, size)
                for number, start, size in used[:, [NUMBER, START, SIZE]].tolist()
            ]
            shifts = shifts_of(used[:, START], used[:, SIZE])
            accesses.append((pieces, which, here[which, ADDRESS] + shifts[places]))
        return accesses

    def post(self, notification: bytes | None) -> bool:
        """Whether it has ended already. A notification replaces that of earlier postings."""
        if self._run and not self._has_ended(self._run):
            raise nixlRepostActiveError("the transfer is still in progress: wait for its end")
        self.notification = notification or self.notification
        run = _Run(self.agent.connection(), self.notification)
        with self._lock:
            self._check_local()
            self._run = run
        # One access carries the notification, if it can. Otherwise the job sends it afterwards.
        afterwards = bool(run.notification) and (
            len(self._buffers) > 1 or len(run.notification or b"") > _notifications.PART_SIZE
        )
        waits = afterwards or not self._remote.is_known_to(run.connection)
        try:
            run.job = run.connection.run(lambda: self._start(run, afterwards), waits=waits)
        except Exception as error:
            self._end(run, error)
        run.posted = _microseconds()
        return self._outcome(run, poll=False)

    def _start(self, run: _Run, afterwards: bool) -> None:
        whole, there = self._remote.concatenate(run.connection), self._there
        self._remote.refuse(there[:, OWNER], whole.gone)
        assert whole.region
        move = whole.region.read if self._reads else whole.region.write
        notify = None if afterwards else run.notification
        blocks = np.empty_like(there)
        blocks[:, 1] = there[:, ADDRESS] + whole.shifts[there[:, OWNER]]
        blocks[:, 2] = there[:, LENGTH]
        with self._lock:
            if run.stopped:
                return
            ops = []
            try:
                for buffer, which, offsets in self._buffers:
                    blocks[which, 0] = offsets
                    ops.append(move(buffer, blocks=blocks[which], notify=notify))
            finally:
                run.op = ops[0] if len(ops) == 1 else towline.gather(ops)
        if afterwards and run.notification:
            run.op.wait()
            _notifications.send(run.connection.peer(), run.notification)

    def _has_ended(self, run: _Run, poll: bool = True) -> bool:
        if run.ended:
            return True
        if run.job and not run.job.done():
            time.sleep(0)  # The job needs the GIL, which a program that polls would keep.
        elif run.job and (failure := run.job.exception()):
            self._end(run, failure)
        elif run.op and (run.op.poll() if poll else run.op.done()):
            self._end(run, run.op.exception())
        return bool(run.ended)

    def _end(self, run: _Run, failure: BaseException | None) -> None:
        if failure:
            self._halt(run)
        with self._lock:
            if run.ended:
                return
            if failure:
                run.failure = run.stopped or self._translate(failure)
            run.ended = _microseconds()
        if isinstance(run.failure, nixlRemoteDisconnectError):
            self.agent.remove()  # As NIXL does. vLLM takes it as its cue to fetch new metadata.

    def _translate(self, failure: BaseException) -> NixlError:
        if isinstance(failure, NixlError):
            return failure
        kind = next(ours for theirs, ours in _ERRORS if isinstance(failure, theirs))
        verb = "read from" if self._reads else "write to"
        cause = str(failure)
        if kind is nixlNotFoundError:
            cause = "it has deregistered that memory. Make new handles from its new metadata"
        return kind(f"the {verb} the agent {self.agent.name!r} failed: {cause}")

    def _outcome(self, run: _Run, poll: bool = True) -> bool:
        ended = self._has_ended(run, poll)
        if run.failure:
            # A copy, since its traceback holds the caller's frames, and so the agent.
            raise type(run.failure)(*run.failure.args)
        return ended

    def _posted(self) -> _Run:
        if not self._run:
            raise nixlNotPostedError("the transfer has not been posted: call transfer() first")
        return self._run

    def check(self) -> bool:
        """Whether it has succeeded. Raises if it has failed."""
        return self._outcome(self._posted())

    def _halt(self, run: _Run) -> None:
        if run.op:
            run.op.cancel()
            with contextlib.suppress(towline.Error):
                run.op.wait()

    def stop(self, reason: NixlError) -> None:
        """When this returns, nothing touches the transfer's memory on either side."""
        with self._lock:
            run = self._run
            if not run or run.ended:
                return
            run.stopped = reason
        self._halt(run)
        if not run.op or run.op.exception():
            self._end(run, reason)

    def is_moving(self, numbers: Rows) -> bool:
        """Whether it is in progress, and has a block in one of those local registrations."""
        with self._lock:  # A posting that has passed its check must be seen here.
            if not self._run or self._run.ended:
                return False
        return bool(np.isin(self._local.registrations[self._here[:, OWNER], NUMBER], numbers).any())

    @property
    def size(self) -> int:
        return int(self._here[:, LENGTH].sum())

    def telemetry(self) -> nixlXferTelemetry:
        run = self._posted()
        self._outcome(run)
        joins = np.full(len(self._here) - 1, self.merges)
        for rows in self._here, self._there:
            joins &= rows[:-1, ADDRESS] + rows[:-1, LENGTH] == rows[1:, ADDRESS]
            joins &= rows[:-1, OWNER] == rows[1:, OWNER]
        took = max(run.ended, run.posted) - run.began if run.ended else 0
        count = len(self._here) - int(joins.sum())
        return nixlXferTelemetry(run.began, run.posted - run.began, took, self.size, count)
