"""Puts and gets on a peer's memory."""

import contextlib
import io
import operator
from typing import TYPE_CHECKING, Any

import towline
from towline import Op
from towline.compat.ucp._libs._mapping import PackedRemoteKey
from towline.compat.ucp._libs._request import Args, Function, Kwargs, UCXRequest
from towline.compat.ucp._libs.arr import _bytes, _memory
from towline.compat.ucp._libs.exceptions import UCXCloseError

if TYPE_CHECKING:
    from towline.compat.ucp._libs._endpoint import UCXEndpoint

_SMALL = 32 << 10


class UCXRkey:
    """A peer's mapped memory, as one endpoint reaches it. Made by that endpoint's unpack_rkey()."""

    def __init__(self, ep: "UCXEndpoint", packed: Any) -> None:
        self._address, name = PackedRemoteKey.from_buffer(packed)._unpack()
        self.ep = ep
        connection = ep._connection
        if opening := connection.opening:
            with contextlib.suppress(towline.Error):
                opening.wait()
            connection.opened(opening)
        if connection.peer is None or connection.ended:
            raise connection.error("unpack_rkey")
        self._region: towline.RemoteRegion | None = self._result(
            connection.peer.region(name), "unpack_rkey"
        )
        self._near = connection.remote_id == connection.state.id or any(
            transport == "shm" for transport, _ in connection.peer.transports
        )

    def close(self) -> None:
        self._region = None

    def _start(self, memory: Any, address: int, *, put: bool) -> Op[None]:
        self.ep.raise_on_error()
        if (region := self._region) is None:
            raise UCXCloseError("the rkey is closed: unpack it again")
        offset = address - self._address
        if not 0 <= offset <= region.size - memory.nbytes:
            raise IndexError(
                f"{memory.nbytes} bytes at {address:#x} are outside the rkey's memory, which has "
                f"{region.size} bytes at {self._address:#x}"
            )
        return (region.write if put else region.read)(memory, offset=offset)

    def _result(self, op: Op[Any], name: str) -> Any:
        try:
            return op.wait()
        except towline.Error as error:
            raise self.ep._connection.error(name, error) from None


class RemoteMemory:
    """The `length` bytes at the peer's address `base`. A `size` of 0 is all of `memory`."""

    def __init__(self, rkey: UCXRkey, base: int, length: int) -> None:
        self._rkey, self._base, self._length = rkey, operator.index(base), operator.index(length)

    def put_nbi(self, memory: Any, size: int = 0, offset: int = 0) -> bool:
        """Whether it is done. If not, a flush finishes it, and raises if it has failed."""
        return self._implicit("put_nbi", memory, size, offset)

    def get_nbi(self, memory: Any, size: int = 0, offset: int = 0) -> bool:
        """Returns like put_nbi()."""
        return self._implicit("get_nbi", memory, size, offset)

    def put_nb(
        self,
        memory: Any,
        cb_func: Function,
        cb_args: Args = None,
        cb_kwargs: Kwargs = None,
        offset: int = 0,
        size: int = 0,
    ) -> UCXRequest | None:
        """Returns like tag_send_nb(). Done means that the bytes are in the peer's memory."""
        return self._access(UCXRequest("put_nb", cb_func, cb_args, cb_kwargs), memory, size, offset)

    def get_nb(
        self,
        memory: Any,
        cb_func: Function,
        cb_args: Args = None,
        cb_kwargs: Kwargs = None,
        offset: int = 0,
        size: int = 0,
    ) -> UCXRequest | None:
        """Returns like tag_send_nb()."""
        return self._access(UCXRequest("get_nb", cb_func, cb_args, cb_kwargs), memory, size, offset)

    def _implicit(self, name: str, memory: Any, size: int, offset: int) -> bool:
        connection = self._rkey.ep._connection

        def note(request: UCXRequest, error: Exception | None) -> None:
            connection.access_error = connection.access_error or error

        return self._access(UCXRequest(name, note, None, None), memory, size, offset) is None

    def _access(
        self, request: UCXRequest, buffer: Any, size: int, offset: int
    ) -> UCXRequest | None:
        name, rkey = request.info["name"], self._rkey
        put = name.startswith("put")
        memory = _bytes(_memory(buffer, writable=not put))
        if not 0 <= size <= memory.nbytes:
            raise IndexError(f"size is {size}, but the buffer has {memory.nbytes} bytes")
        size = size or memory.nbytes
        if not 0 <= offset <= self._length - size:
            raise IndexError(
                f"{size} bytes at offset {offset} are outside remote memory of {self._length} bytes"
            )
        op = rkey._start(memory[:size], self._base + offset, put=put)
        if op.done() or (rkey._near and size <= _SMALL):
            rkey._result(op, name)
            return None
        rkey.ep._connection.follow_access(op, request, rkey.ep)
        return request


class UCXIO(io.RawIOBase):
    """A blocking file over the `length` bytes at the peer's address `dest`."""

    def __init__(self, dest: int, length: int, rkey: UCXRkey) -> None:
        self._rkey, self._dest, self._length = rkey, operator.index(dest), operator.index(length)
        self.pos = 0

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        return self._move(buffer, put=False)

    def write(self, buffer: Any, /) -> int:
        return self._move(buffer, put=True)

    def seek(self, pos: int, whence: int = io.SEEK_SET) -> int:
        """As in UCX-Py, SEEK_END counts from the current position."""
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END):
            raise ValueError(f"whence must be SEEK_SET, SEEK_CUR or SEEK_END, not {whence!r}")
        start = 0 if whence == io.SEEK_SET else self.pos
        self.pos = min(max(start + operator.index(pos), 0), self._length)
        return self.pos

    def _move(self, buffer: Any, *, put: bool) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        memory = _bytes(_memory(buffer, writable=not put))[: self._length - self.pos]
        self._rkey._result(self._rkey._start(memory, self._dest + self.pos, put=put), "UCXIO")
        self.pos += memory.nbytes
        return int(memory.nbytes)
