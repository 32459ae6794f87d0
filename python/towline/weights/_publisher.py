"""A rank of the trainer."""

import asyncio
import contextlib
import functools
import logging
import operator
from collections.abc import Mapping
from typing import Any, Literal

from towline import _core, _log
from towline._stores import Directory
from towline.weights import _compare, _state, _tracker
from towline.weights._announcer import Announcer
from towline.weights._closing import Closing
from towline.weights._concurrency import in_thread
from towline.weights._listing import Scope, call_name
from towline.weights._ops import Ops, ignore
from towline.weights._snapshot import Layout, Snapshot

SIZE_MAX, KEEP_MAX = 65536, 1024

# Over RDMA, a region's close waits for its readers. After this many seconds, other memory is used.
_CLOSE_PATIENCE = 0.1

# By default, a copy stays on the GPU if that has this many times its size free.
_GPU_ROOM = 8


def integer(what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None


def _within(what: str, value: int, least: int, most: int) -> int:
    if not least <= (value := integer(what, value)) <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {value}")
    return value


class Publisher(Closing):
    """One of the `size` ranks that publish the versions of a model under `name`.

    It keeps a copy of the newest `keep` versions of its part, until it or its node is closed.
    Making it blocks, as Node.join() does. `device` is where it keeps the copies of GPU tensors: by
    default on their GPU, if a copy takes at most an eighth of the memory that is free there.
    """

    __module__ = "towline.weights"

    def __init__(
        self,
        directory: Directory,
        name: str,
        *,
        rank: int = 0,
        size: int = 1,
        keep: int = 2,
        device: Literal["cpu", "cuda"] | None = None,
    ) -> None:
        size = _within("size", size, 1, SIZE_MAX)
        rank = _within("rank", rank, 0, size - 1)
        self._keep = _within("keep", keep, 1, KEEP_MAX)
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f"device must be 'cpu', 'cuda' or None, not {device!r}")
        self._device = device
        scope = Scope(directory, name)
        self._node, self._label = scope.node, f"rank {rank} of {name!r}"
        self._ops = Ops(self._node, f"the publisher of {name!r}")
        self._turn = asyncio.Lock()
        self._snapshots: dict[str, Snapshot] = {}  # By their ids, the oldest first.
        self._newest: int | None = None
        self._pending: list[int] = []
        self._comparer, self._tracker = _compare.Comparer(self._snapshots), _tracker.Tracker()
        self._serving = False
        self._announcer = Announcer(scope, rank, size)

    def __repr__(self) -> str:
        return f"<towline.weights.Publisher {self._label}>"

    def publish(self, state: Mapping[str, Any], *, version: int) -> _core.Op[None]:
        """Copies `state`, in the place of the oldest version if `keep` are held.

        The op ends when the tensors may change again, and waits for no replica. `version` is higher
        than the last. Replicas see it once every rank has published it.
        """
        version = integer("version", version)
        earlier = [each for each in (*self._pending, self._newest) if each is not None]
        if earlier and version <= max(earlier):
            raise ValueError(
                f"versions must grow, and {self._label} has published {max(earlier)} already: "
                f"pass a higher one than {version}"
            )
        tensors = _state.describe(state, writable=False)
        self._pending.append(version)

        def cleanup() -> None:
            _state.release(tensors)
            self._pending.remove(version)

        work = functools.partial(self._publish, tensors, version)
        return self._ops.start("publish", work, cleanup)

    def close(self, *, timeout: float | None = None) -> _core.Op[None]:
        """Withdraws its versions, and frees the rank. May be called again."""
        return self._ops.close(self._close, timeout)

    async def _publish(self, tensors: list[_state.Tensor], version: int) -> None:
        async with self._turn:
            self._serve(True)
            try:
                layout, memory, on_gpu = await self._make_room(tensors)
                await layout.fill(memory, on_gpu)
                snapshot = Snapshot(self._node, version, layout, memory, on_gpu)
                self._snapshots[snapshot.publication.id] = snapshot
                self._tracker.add(snapshot.publication.id)
                self._newest = version
            finally:  # Also after a failure, by which the oldest version may have gone.
                self._announcer.announce([each.publication for each in self._snapshots.values()])
            with contextlib.suppress(asyncio.CancelledError):  # It is too late for that.
                await self._announcer.flush()

    async def _make_room(
        self, tensors: list[_state.Tensor]
    ) -> tuple[Layout, memoryview, _core._Bytes | None]:
        layout = Layout(tensors, use_gpu=self._device != "cpu")
        memory, on_gpu = await self._take_oldest()
        if not on_gpu or (on_gpu.device, on_gpu.nbytes) != (layout.gpu, layout.gpu_size):
            on_gpu = None
            if layout.gpu_size and not (on_gpu := await self._allocate_on_gpu(layout)):
                layout = Layout(tensors, use_gpu=False)
        if memory is None or len(memory) != layout.size:
            del memory
            memory = await in_thread(functools.partial(self._node.allocate, layout.size))
        return layout, memory, on_gpu

    async def _take_oldest(self) -> tuple[memoryview | None, _core._Bytes | None]:
        """Withdraws a version if `keep` are held, and gives its memory if that is free."""
        if len(self._snapshots) == self._keep:
            oldest, closing = self._withdraw_oldest()
            if not closing.done():
                await asyncio.wait([asyncio.ensure_future(closing)], timeout=_CLOSE_PATIENCE)
            if closing.done() and not closing.exception():
                return oldest.memory, oldest.on_gpu
        return None, None

    async def _allocate_on_gpu(self, layout: Layout) -> _core._Bytes | None:
        reserve = 0 if self._device else (_GPU_ROOM - 1) * layout.gpu_size
        allocate = functools.partial(_core._allocate_on_gpu, layout.gpu, layout.gpu_size, reserve)
        try:
            return await in_thread(allocate)
        except MemoryError as error:
            if self._device:
                raise MemoryError(
                    f"{self._label} has no room for a copy on the GPU ({error}). Or lower keep, or "
                    "pass device='cpu'"
                ) from None
            _log.emit(logging.INFO, f"{self._label} keeps a version in host memory: {error}")
            return None

    def _withdraw_oldest(self) -> tuple[Snapshot, _core.Op[list[None]]]:
        oldest = self._snapshots.pop(next(iter(self._snapshots)))
        self._tracker.remove(oldest.publication.id)
        self._comparer.clear()
        ignore(closing := oldest.close())
        return oldest, closing

    def _serve(self, serving: bool) -> None:
        if serving != self._serving:
            for method, server in (
                (_compare.METHOD, self._comparer),
                (_tracker.METHOD, self._tracker),
            ):
                name = call_name(self._announcer.id, method)
                self._node.serve(name, server.answer if serving else None)
            self._serving = serving

    async def _close(self) -> None:
        self._serve(False)
        while self._snapshots:
            self._withdraw_oldest()
        await self._announcer.close()
