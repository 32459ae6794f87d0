"""Running functions one at a time, without holding up towline's other callbacks."""

import threading
from collections import deque
from collections.abc import Callable

import towline
from towline import _core


class SerialExecutor:
    """Runs its functions in order, on a callback thread. They must not raise."""

    def __init__(self) -> None:
        self._functions: deque[Callable[[], object]] = deque()  # The first one is running.
        self._emptied = threading.Condition()

    @property
    def busy(self) -> bool:
        return bool(self._functions)

    def submit(self, function: Callable[[], object]) -> None:
        with self._emptied:
            if not self._functions:
                towline.gather([]).on_done(self._run)
            self._functions.append(function)

    def join(self, seconds: float | None = None) -> None:
        with self._emptied:
            if self._functions:
                _core._let_others_run()
                self._emptied.wait_for(lambda: not self._functions, seconds)

    def _run(self, _: object) -> None:
        with self._emptied:
            more = self.busy
        while more:
            self._functions[0]()
            with self._emptied:
                self._functions.popleft()
                if not (more := self.busy):
                    self._emptied.notify_all()
