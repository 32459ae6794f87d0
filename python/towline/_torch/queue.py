"""Running a group's collectives in order, each with the copies before and after it.

1. A Group keeps its own ops in order. So a collective that needs no copies starts at the call,
   unless a job is ahead of it.
2. Any other collective is a job, which runs in the background. It reads its inputs only when all
   before it have written their outputs. If the caller is about to wait for a job, and nothing is
   ahead of it, the job runs in the call instead.
3. After a job has failed in the background, this rank is out of step with the others, and later
   collectives could pair up wrongly. So they fail too, and the other ranks are told.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import towline
from towline._torch.executor import SerialExecutor
from towline._torch.tensors import Staging, Tensors
from towline._torch.work import CompletedWork, QueuedWork, Reporter, StartedWork, Work

# Starts an op, given `timeout=`.
Start = Callable[..., towline.Op[Any]]

_LEAST_SECONDS = 1e-6


class CollectiveQueue:
    def __init__(self, group: towline.Group, reporter: Reporter) -> None:
        self.group = group
        self.reporter = reporter
        self.jobs = SerialExecutor()
        self._started: deque[towline.Op[Any]] = deque()
        self._lock = threading.RLock()
        self._failure: BaseException | None = None

    def is_clear(self) -> bool:
        """Whether a collective that needs no copies may start now."""
        return self._failure is None and not self.jobs.busy

    def track(self, op: towline.Op[Any], result: Tensors) -> Work:
        """Returns the work of a collective that was started while the queue was clear."""
        if self._started:
            self._forget_ended()
        self._started.append(op)
        return StartedWork(op, result, self.reporter, self._forget_ended)

    def finish(self, op: towline.Op[Any], result: Tensors) -> Work:
        """Like track(), for a caller that is about to wait. Waiting here costs less."""
        try:
            op.wait()
        except towline.Error as error:
            raise self.reporter.translated(error) from error
        if self._started:
            self._forget_ended()
        return CompletedWork(result, self.reporter)

    def completed(self, result: Tensors) -> Work:
        return CompletedWork(result, self.reporter)

    def run(
        self,
        starts: Sequence[Start],
        staging: Staging,
        result: Tensors,
        timeout: float | None,
        *,
        blocking: bool,
        in_steps: bool = False,
    ) -> Work:
        """`in_steps` says that the starts read or write tensors themselves, as copies do."""
        unobstructed = self.is_clear()
        if unobstructed and not (staging.copies or in_steps):
            return self.track(_start_all(starts, timeout), result)
        pending = self._forget_ended()
        deadline = None if timeout is None else time.monotonic() + timeout
        if unobstructed and blocking and not pending:
            try:
                _perform(starts, staging, deadline)
            except towline.Error as error:
                raise self.reporter.translated(error) from error
            return self.completed(result)
        ended: Future[None] = Future()
        staging.hold()
        self.jobs.submit(partial(self._run_job, ended, starts, staging, deadline))
        return QueuedWork(ended, deadline, result, self.reporter)

    def join(self) -> None:
        """Waits for all collectives that have been called."""
        self.jobs.join()
        self._wait_for_started()

    def _forget_ended(self) -> bool:
        """Lets the ops that have ended release their tensors. Returns whether any is pending."""
        with self._lock:
            while self._started and self._started[0].done():
                self._started.popleft()
            return bool(self._started)

    def _wait_for_started(self) -> None:
        """Errors are ignored here: a failed op breaks the group, so the next start reports it."""
        for op in self._started.copy():
            with contextlib.suppress(towline.Error):
                op.wait()
        self._forget_ended()

    def _run_job(
        self, ended: Future[None], starts: Sequence[Start], staging: Staging, deadline: float | None
    ) -> None:
        self._wait_for_started()
        wanted = ended.set_running_or_notify_cancel()
        try:
            if self._failure is None and not wanted:
                self._leave(towline.Timeout("an earlier collective timed out before its turn"))
            if self._failure is None:
                _perform(starts, staging, deadline)
        except towline.Error as error:  # The group has told the other ranks.
            self._failure = error
        except BaseException as error:
            self._leave(error)
        staging.release()
        if wanted and self._failure is None:
            ended.set_result(None)
        elif wanted:
            ended.set_exception(self._failure)

    def _leave(self, failure: BaseException) -> None:
        self._failure = failure
        self.group.close()


def _start_all(starts: Sequence[Start], timeout: float | None) -> towline.Op[Any]:
    if len(starts) == 1:
        return starts[0](timeout=timeout)
    return towline.gather([start(timeout=timeout) for start in starts])


def _perform(starts: Sequence[Start], staging: Staging, deadline: float | None) -> None:
    staging.copy_in()
    timeout = None if deadline is None else max(deadline - time.monotonic(), _LEAST_SECONDS)
    _start_all(starts, timeout).wait()
    staging.copy_out()
