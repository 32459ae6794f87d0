"""A sub-pool's process, with the interface of asyncio's. A restart makes a new one."""

import asyncio
import os
import signal


class Process(asyncio.subprocess.Process):
    """towline's pool waits for the real process, and tells the main pool how it ended."""

    stdin = stdout = stderr = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def _ended(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)

    @property
    def returncode(self) -> int | None:
        return self._status.result() if self._status.done() else None

    async def wait(self) -> int:
        return await asyncio.shield(self._status)

    async def communicate(self, input: object = None) -> tuple[None, None]:  # type: ignore[override]
        await self.wait()
        return None, None

    def send_signal(self, signal: int) -> None:
        if self._status.done():
            raise ProcessLookupError(f"process {self.pid} has ended")
        os.kill(self.pid, signal)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
