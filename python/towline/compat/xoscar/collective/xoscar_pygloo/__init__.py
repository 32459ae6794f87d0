"""Gloo's collectives as xoscar binds them, on a towline Group.

Calls block. A buffer is an address, and a size counts elements. Whatever fails raises RuntimeError.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

import towline
from towline.compat._gpu import gpu_array, on_host

from . import rendezvous as rendezvous
from . import transport as transport
from ._context import Context as Context
from ._context import as_gloo


class ReduceOp(IntEnum):
    """How elements are combined. The bit operations are for integers."""

    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
    BAND = 4
    BOR = 5
    BXOR = 6
    UNUSED = 7


class AllreduceAlgorithm(IntEnum):
    """Accepted, but towline picks the algorithm."""

    SUM = 0
    UNSPECIFIED = 0
    RING = 1
    BCUBE = 2


class GlooDataType_t(IntEnum):
    """The type of a buffer's elements."""

    glooInt8 = 0
    glooUint8 = 1
    glooInt32 = 2
    glooUint32 = 3
    glooInt64 = 4
    glooUint64 = 5
    glooFloat16 = 6
    glooFloat32 = 7
    glooFloat64 = 8


# The members are names of the module too.
for _kind in (ReduceOp, AllreduceAlgorithm, GlooDataType_t):
    globals().update(_kind.__members__)

_DTYPES = {kind: np.dtype(kind.name.removeprefix("gloo").lower()) for kind in GlooDataType_t}


def transport_tcp_available() -> bool:
    """Always true."""
    return True


def transport_uv_available() -> bool:
    """Always false: `transport.uv` is empty."""
    return False


def _array(address: int, size: int, datatype: GlooDataType_t) -> Any:
    dtype = _DTYPES[GlooDataType_t(datatype)]
    memory = towline.buffer(address, size * dtype.itemsize)
    array = gpu_array(memory)
    return np.frombuffer(memory, dtype) if array is None else array.view(dtype)


def _operator(reduceop: ReduceOp) -> str:
    return ReduceOp(reduceop).name.lower()


@as_gloo
def allreduce(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: GlooDataType_t,
    reduceop: ReduceOp = ReduceOp.SUM,
    algorithm: AllreduceAlgorithm = AllreduceAlgorithm.RING,
    tag: int = 0,
) -> None:
    """Combines every rank's `sendbuf` into every rank's `recvbuf`."""
    data, out = _array(sendbuf, size, datatype), _array(recvbuf, size, datatype)
    op = _operator(reduceop)
    context._group.allreduce(data, out, op=op, tag=tag, timeout=context._seconds).wait()


@as_gloo
def reduce(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: GlooDataType_t,
    reduceop: ReduceOp = ReduceOp.SUM,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Combines every rank's `sendbuf` into the root's `recvbuf`."""
    data, op = _array(sendbuf, size, datatype), _operator(reduceop)
    out = _array(recvbuf, size, datatype) if context.rank == root else None
    context._group.reduce(data, out, root=root, op=op, tag=tag, timeout=context._seconds).wait()


@as_gloo
def allgather(
    context: Context, sendbuf: int, recvbuf: int, size: int, datatype: GlooDataType_t, tag: int = 0
) -> None:
    """Puts every rank's `size` elements end to end in every rank's `recvbuf`."""
    data, out = _array(sendbuf, size, datatype), _array(recvbuf, size * context.size, datatype)
    context._group.allgather(data, out, tag=tag, timeout=context._seconds).wait()


allgatherv = allgather


@as_gloo
def gather(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: GlooDataType_t,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Puts every rank's `size` elements end to end in the root's `recvbuf`."""
    data = _array(sendbuf, size, datatype)
    out = _array(recvbuf, size * context.size, datatype) if context.rank == root else None
    context._group.gather(data, out, root=root, tag=tag, timeout=context._seconds).wait()


@as_gloo
def scatter(
    context: Context,
    sendbuf: Sequence[int],
    recvbuf: int,
    size: int,
    datatype: GlooDataType_t,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Gives each rank `size` elements, from its address in the root's list `sendbuf`."""
    data, out = None, _array(recvbuf, size, datatype)
    if context.rank == root:
        if len(sendbuf) != context.size:
            raise ValueError(f"sendbuf must list {context.size} addresses, not {len(sendbuf)}")
        data = np.concatenate([on_host(_array(address, size, datatype)) for address in sendbuf])
    context._group.scatter(data, out, root=root, tag=tag, timeout=context._seconds).wait()


@as_gloo
def broadcast(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: GlooDataType_t,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Copies the root's `sendbuf` into every rank's `recvbuf`."""
    data = _array(recvbuf, size, datatype)
    if context.rank == root:
        data[:] = on_host(_array(sendbuf, size, datatype))
    context._group.broadcast(data, root=root, tag=tag, timeout=context._seconds).wait()


@as_gloo
def all_to_all(
    context: Context, sendbuf: int, recvbuf: int, size: int, datatype: GlooDataType_t, tag: int = 0
) -> None:
    """Sends each rank an equal block of the `size` elements, and receives one from each."""
    data, out = _array(sendbuf, size, datatype), _array(recvbuf, size, datatype)
    context._group.all_to_all(data, out, tag=tag, timeout=context._seconds).wait()


@as_gloo
def reduce_scatter(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    recvElems: Sequence[int],
    datatype: GlooDataType_t,
    reduceop: ReduceOp = ReduceOp.SUM,
) -> None:
    """Combines every rank's `size` elements, and gives rank r the next `recvElems[r]` of them."""
    if len(recvElems) != context.size:
        raise ValueError(f"recvElems must list {context.size} counts, not {len(recvElems)}")
    data, out = _array(sendbuf, size, datatype), _array(recvbuf, recvElems[context.rank], datatype)
    op, timeout = _operator(reduceop), context._seconds
    context._group.reduce_scatter(data, out, op=op, counts=recvElems, timeout=timeout).wait()


@as_gloo
def send(
    context: Context, sendbuf: int, size: int, datatype: GlooDataType_t, peer: int, tag: int = 0
) -> None:
    """Sends to another rank, whose recv() names this rank and the same tag."""
    data = _array(sendbuf, size, datatype)
    context._group.send(data, peer, tag=tag, timeout=context._seconds).wait()


@as_gloo
def recv(
    context: Context, recvbuf: int, size: int, datatype: GlooDataType_t, peer: int, tag: int = 0
) -> None:
    """Receives what another rank sends with this tag."""
    out = _array(recvbuf, size, datatype)
    context._group.recv(out, peer, tag=tag, timeout=context._seconds).wait()


@as_gloo
def barrier(context: Context, tag: int = 0) -> None:
    """Returns once every rank has called it."""
    context._group.barrier(tag=tag, timeout=context._seconds).wait()
