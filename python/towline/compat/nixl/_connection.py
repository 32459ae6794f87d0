"""A connection, with the work that waits for it."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import towline


class Connection:
    """NIXL's calls do not wait for another agent. Work that has to, as for the connection or for a
    lookup, goes to a backlog, and later work queues behind it so that the order is kept.

    A thread runs the backlog while there is one, and the process does not exit before it has. Each
    job ends at the latest once the other side has been silent for `peer_timeout`, and all that are
    behind it then fail at once.
    """

    def __init__(
        self, node: towline.Node, target: bytes | tuple[str, int], *, retry: bool = False
    ) -> None:
        self._connect = node.connect(target, retry=retry, timeout=node.peer_timeout)
        self._lock = threading.RLock()
        self._backlog: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._thread: threading.Thread | None = None

    def peer(self) -> towline.Peer:
        """For jobs."""
        return self._connect.wait()

    @property
    def _made(self) -> bool:
        return self._connect.done() and not self._connect.exception()

    @property
    def alive(self) -> bool:
        return self._made and self.peer().alive

    @property
    def lost(self) -> bool:
        return self._connect.done() and not self.alive

    @property
    def busy(self) -> bool:
        return bool(self._backlog)

    def run(self, job: Callable[[], None], *, waits: bool = False) -> Future[None] | None:
        """Runs the job now, and gives None, unless it `waits` or must queue. A failure to connect
        always goes to the future, however soon it is known."""
        with self._lock:
            if not waits and not self._backlog and self._made:
                job()
                return None
            return self._queue(job)

    def _queue(self, job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._backlog.append((job, future))
        if self._backlog[0][1] is future:
            thread = threading.Thread(target=self._work, name="towline-nixl", daemon=False)
            try:
                thread.start()
            except RuntimeError:
                self._backlog.clear()
                raise
            self._thread = thread
        return future

    def _work(self) -> None:
        with self._lock:
            job, future = self._backlog[0]
        while True:
            try:
                job()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return
                job, future = self._backlog[0]

    def close(self) -> None:
        """Behind the backlog, and without waiting. Accesses that are in flight still finish."""
        with self._lock:
            if self._backlog:
                self._queue(self._close)
            else:
                self._close()

    def _close(self) -> None:
        self._connect.cancel()
        with contextlib.suppress(towline.Error):
            self.peer().close()

    def drain(self) -> None:
        """Waits for the backlog. Garbage collection calls this anywhere, also in a thread that is
        starting and holds a lock that Thread.join() needs. So it waits for the last job instead."""
        with self._lock:
            last = self._backlog[-1][1] if self._backlog else None
        if last and self._thread and self._thread.ident != threading.get_ident():
            last.exception()
